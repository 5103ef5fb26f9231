/* What a model's generated code is given, and the tables in which it describes itself. */

/* A model needs only some of these. */
#define TW_GIVEN __attribute__((unused))
#define TW_BLOCKS                                                                     \
  TW_GIVEN const char *weights, TW_GIVEN const char *shared, TW_GIVEN char *scratch, \
      TW_GIVEN char *const *states

/* A step computes `ticks` ticks of each of `streams` streams. Each such tick is an item, and
 * `states` has the state of each item's stream. `at_edge` is set near the ends of a stream. */
#define TW_STEP_PARAMETERS                                                       \
  TW_BLOCKS, TW_GIVEN size_t streams, TW_GIVEN size_t ticks, TW_GIVEN int at_edge, \
      TW_GIVEN tw_team *team, TW_GIVEN uint64_t *profile
#define TW_STEP_ARGUMENTS weights, shared, scratch, states, streams, ticks, at_edge, team, profile
#define TW_SETUP_PARAMETERS TW_BLOCKS, TW_GIVEN const char *const *fixed

/* A tensor lies some bytes into one of four blocks. Large weights have a block of their own, which
 * the code for streams and for pools shares. Tensors in the scratch live for a part of a step, and
 * share memory with others that are not needed at the same time. */
#define TW_SHARED(type, bytes) ((const type *)(shared + (bytes)))
#define TW_WEIGHTS(type, bytes) ((const type *)(weights + (bytes)))
#define TW_SCRATCH(type, bytes) ((type *)(scratch + (bytes)))
#define TW_STATE(type, bytes) ((type *)(states[0] + (bytes)))

typedef struct {
  int64_t unit_bytes;
  int64_t scratch; /* where the step reads it */
  int64_t queue;   /* where the state holds the units that do not fill a tick yet */
} tw_input;

typedef struct {
  int64_t frame_bytes;
  int64_t scratch;         /* where the step leaves it */
  int64_t per_tick, delay; /* in frames */
} tw_output;
