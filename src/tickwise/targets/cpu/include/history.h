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

TW_INLINE int64_t tw_end_of(const char *state) { return ((const tw_clock *)state)->end; }

typedef enum { TW_CONSTANT, TW_REFLECT, TW_REPLICATE } tw_padding;

/* A ring of `capacity` frames of `frame` elements, `offset` bytes into a stream's state. */
typedef struct {
  size_t offset, element_bytes, frame;
  int64_t capacity, depth, per_tick; /* `depth` frames precede those of the current tick */
  /* The rest is for a history that is read outside the signal. */
  int64_t delay, left, right; /* `left` frames are read before the signal, and `right` after it */
  tw_padding padding;
  union { /* for TW_CONSTANT */
    float as_float;
    double as_double;
    uint8_t as_uint8_t;
    int8_t as_int8_t;
    int16_t as_int16_t;
    int32_t as_int32_t;
    int64_t as_int64_t;
  } value;
} tw_history;

TW_INLINE tw_ring tw_ring_of(const tw_history *h, char *state) {
  uint64_t age = (uint64_t)(((const tw_clock *)state)->tick - TW_FIRST_TICK);
  size_t oldest = (size_t)(age * (uint64_t)h->per_tick % (uint64_t)h->capacity);
  return (tw_ring){.base = state + h->offset, .head = oldest * h->frame};
}

/* The same for each item of a batch: tick 0 of every stream, then tick 1, and so on. */
TW_INLINE void tw_rings_of(tw_ring *rings, const tw_history *h, char *const *states, size_t streams,
                           size_t items) {
  for (size_t s = 0; s < streams; s++) rings[s] = tw_ring_of(h, states[s]);
  for (size_t i = streams; i < items; i++) {
    tw_ring earlier = rings[i - streams];
    size_t head = earlier.head + (size_t)h->per_tick * h->frame;
    rings[i] = (tw_ring){.base = earlier.base, .head = tw_wrap(head, (size_t)h->capacity * h->frame)};
  }
}

TW_INLINE char *tw_frame_at(const tw_history *h, char *state, int64_t index) {
  int64_t slot = index + h->delay + h->depth - TW_FIRST_TICK * h->per_tick;
  return state + h->offset + (size_t)(slot % h->capacity) * h->frame * h->element_bytes;
}

TW_HELPER void tw_fill(char *to, const void *value, size_t element_bytes, size_t count) {
  size_t bytes = count * element_bytes;
  if (count) memcpy(to, value, element_bytes);
  for (size_t done = element_bytes; done < bytes; done *= 2)
    memcpy(to + done, to, done < bytes - done ? done : bytes - done);
}

TW_INLINE void tw_pad_past(const tw_history *h, char *state) {
  tw_fill(state + h->offset, &h->value, h->element_bytes, (size_t)h->depth * h->frame);
}

/* Offline, a layer pads its own input. In a stream, the slots around the signal hold whatever
 * the layer before made of nothing; this overwrites them with the padding. */
TW_HELPER void tw_mend_edges(const tw_history *h, char *state, size_t ticks, int64_t length) {
  int64_t first = ((const tw_clock *)state)->tick * h->per_tick - h->delay;
  int64_t stop = first + (int64_t)ticks * h->per_tick, oldest = first - h->depth;
  size_t bytes = h->frame * h->element_bytes;
  if (h->padding == TW_CONSTANT) {
    for (int64_t f = tw_most(first, -h->left); f < tw_least(stop, 0); f++)
      tw_fill(tw_frame_at(h, state, f), &h->value, h->element_bytes, h->frame);
    for (int64_t f = tw_most(first, length); f < tw_least(stop, length + h->right); f++)
      tw_fill(tw_frame_at(h, state, f), &h->value, h->element_bytes, h->frame);
    return;
  }
  for (int64_t f = tw_most(oldest, -h->left); f < 0; f++) {
    int64_t source = h->padding == TW_REFLECT ? -f : 0;
    if (source < stop) memcpy(tw_frame_at(h, state, f), tw_frame_at(h, state, source), bytes);
  }
  for (int64_t f = tw_most(first, length); f < tw_least(stop, length + h->right); f++) {
    int64_t source = h->padding == TW_REFLECT ? 2 * (length - 1) - f : length - 1;
    if (source >= oldest) memcpy(tw_frame_at(h, state, f), tw_frame_at(h, state, source), bytes);
  }
}
