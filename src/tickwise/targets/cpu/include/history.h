/* A stream's clock, and the rings in which it keeps the recent frames of a tensor. */

typedef struct {
  int64_t received; /* units of input so far */
  int64_t tick;     /* the next one to run */
  int64_t end;      /* the total once it is known, else TW_NO_END */
} tw_clock;

/* `head` is the element at which the oldest frame that is still needed begins. */
typedef struct {
  char *base;
  size_t head;
} tw_ring;

TW_INLINE size_t tw_wrap(size_t at, size_t capacity) {
  return at < capacity ? at : at - capacity;
}

TW_INLINE int64_t tw_least(int64_t a, int64_t b) { return a < b ? a : b; }
TW_INLINE int64_t tw_most(int64_t a, int64_t b) { return a > b ? a : b; }

/* A ring of `capacity` frames of `frame` elements, which advances `per_tick` frames a tick. */
TW_INLINE tw_ring tw_ring_of(char *state, size_t offset, size_t capacity, size_t per_tick,
                             size_t frame) {
  uint64_t age = (uint64_t)(((const tw_clock *)state)->tick - TW_FIRST_TICK);
  return (tw_ring){state + offset, (size_t)(age * per_tick % capacity) * frame};
}

/* The same for each item of a batch: tick 0 of every stream, then tick 1, and so on. */
TW_INLINE void tw_rings_of(tw_ring *rings, char *const *states, size_t streams, size_t items,
                           size_t offset, size_t capacity, size_t per_tick, size_t frame) {
  for (size_t s = 0; s < streams; s++)
    rings[s] = tw_ring_of(states[s], offset, capacity, per_tick, frame);
  for (size_t i = streams; i < items; i++) {
    tw_ring earlier = rings[i - streams];
    rings[i] = (tw_ring){earlier.base, tw_wrap(earlier.head + per_tick * frame, capacity * frame)};
  }
}

typedef enum { TW_CONSTANT, TW_REFLECT, TW_REPLICATE } tw_padding;

typedef struct {
  tw_padding padding;
  const void *value; /* one element, for TW_CONSTANT */
  size_t element_bytes, frame, offset;
  int64_t capacity, depth, per_tick, delay; /* `depth` frames precede those of the current tick */
  int64_t left, right;                      /* frames read before and after the signal */
} tw_edges;

TW_INLINE char *tw_frame_at(const tw_edges *e, char *state, int64_t index) {
  int64_t slot = index + e->delay + e->depth - TW_FIRST_TICK * e->per_tick;
  return state + e->offset + (size_t)(slot % e->capacity) * e->frame * e->element_bytes;
}

TW_HELPER void tw_fill(char *to, const void *value, size_t element_bytes, size_t count) {
  size_t bytes = count * element_bytes;
  if (count) memcpy(to, value, element_bytes);
  for (size_t done = element_bytes; done < bytes; done *= 2)
    memcpy(to + done, to, done < bytes - done ? done : bytes - done);
}

/* Offline, a layer pads its own input. In a stream, the slots around the signal hold whatever
 * the layer before made of nothing; this overwrites them with the padding. */
TW_HELPER void tw_mend_edges(const tw_edges *e, char *state, int64_t ticks, int64_t length) {
  int64_t first = ((const tw_clock *)state)->tick * e->per_tick - e->delay;
  int64_t stop = first + ticks * e->per_tick, oldest = first - e->depth;
  size_t bytes = e->frame * e->element_bytes;
  if (e->padding == TW_CONSTANT) {
    for (int64_t f = tw_most(first, -e->left); f < tw_least(stop, 0); f++)
      tw_fill(tw_frame_at(e, state, f), e->value, e->element_bytes, e->frame);
    for (int64_t f = tw_most(first, length); f < tw_least(stop, length + e->right); f++)
      tw_fill(tw_frame_at(e, state, f), e->value, e->element_bytes, e->frame);
    return;
  }
  for (int64_t f = tw_most(oldest, -e->left); f < 0; f++) {
    int64_t source = e->padding == TW_REFLECT ? -f : 0;
    if (source < stop) memcpy(tw_frame_at(e, state, f), tw_frame_at(e, state, source), bytes);
  }
  for (int64_t f = tw_most(first, length); f < tw_least(stop, length + e->right); f++) {
    int64_t source = e->padding == TW_REFLECT ? 2 * (length - 1) - f : length - 1;
    if (source >= oldest) memcpy(tw_frame_at(e, state, f), tw_frame_at(e, state, source), bytes);
  }
}
