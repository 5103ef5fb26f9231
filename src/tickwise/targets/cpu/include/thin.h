/* Vectors that span several frames of a ring, and so may run past its end. */

/* The `count` floats from `at` on, which is yet to wrap. Other lanes are arbitrary. */
TW_INLINE tw_vec tw_ring_load(const float *ring, size_t at, size_t capacity, size_t count) {
  at = tw_wrap(at, capacity);
  const tw_vec x = tw_load(ring + at, TW_LANES);
  if (__builtin_expect(at + count <= capacity, 1)) return x;
  /* A ring is never the first thing in a state, so the lanes before its start can be read. */
  return tw_select(tw_first_lanes(capacity - at), x, tw_load(ring + at - capacity, TW_LANES));
}

/* Where `count` floats from `at` on lie in a row: in the ring, or else in `spare`, which must have
 * room for two more vectors. */
TW_INLINE const float *tw_ring_span(const float *ring, size_t at, size_t capacity, size_t count,
                                    float *spare) {
  at = tw_wrap(at, capacity);
  if (__builtin_expect(at + count <= capacity, 1)) return ring + at;
  for (size_t i = 0; i < capacity - at; i += TW_LANES)
    tw_store(spare + i, tw_load(ring + at + i, TW_LANES), TW_LANES);
  for (size_t i = capacity - at; i < count; i += TW_LANES)
    tw_store(spare + i, tw_load(ring + at + i - capacity, TW_LANES), TW_LANES);
  return spare;
}

TW_HELPER void tw_store_around(float *ring, size_t at, size_t capacity, const float *x, size_t count) {
  for (size_t lane = 0; lane < count; lane++) ring[tw_wrap(at + lane, capacity)] = x[lane];
}

TW_INLINE void tw_ring_store(float *ring, size_t at, size_t capacity, tw_vec x, size_t count) {
  at = tw_wrap(at, capacity);
  if (__builtin_expect(at + count <= capacity, 1)) {
    tw_store(ring + at, x, count);
  } else {
    float lanes[TW_LANES];
    tw_store(lanes, x, TW_LANES);
    tw_store_around(ring, at, capacity, lanes, count);
  }
}
