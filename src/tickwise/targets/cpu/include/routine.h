/* What the kernels of a routine need beyond those of a stream. */

/* The nearest float16, ties to even. Adding 2^13 times the leading bit drops 13 bits. */
TW_INLINE tw_vec tw_to_half(tw_vec x) {
  tw_vec size = tw_abs(x);
  tw_mask leading = (tw_mask)tw_clamp(size, 0x1p-14f, 0x1p15f) & 0x7f800000;
  tw_vec rounder = (tw_vec)leading * 0x1p13f, rounded = size + rounder - rounder;
  rounded = tw_select(size >= 65520.0f, tw_splat(INFINITY), rounded);
  return (tw_vec)((tw_mask)rounded | ((tw_mask)x & INT32_MIN));
}

/* SplitMix64. */
TW_INLINE uint64_t tw_mix(uint64_t z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
  z = (z ^ z >> 27) * 0x94d049bb133111ebu;
  return z ^ z >> 31;
}

TW_INLINE uint32_t tw_random_bits(uint64_t key, uint64_t position) {
  return tw_mix(key + (position + 1) * 0x9e3779b97f4a7c15u) >> 32;
}

TW_INLINE float tw_unit_interval(uint32_t bits) { return (float)(int32_t)(bits >> 8) * 0x1p-24f; }

/* A total order on positions: by key, NaN above all, and equal keys by position. */
#define TW_BELOW(a, b) ((a) < (b) || ((b) != (b) && (a) == (a)))
#define TW_BEFORE(key, descending, i, j) \
  (TW_BELOW(key(i), key(j)) ? !descending : TW_BELOW(key(j), key(i)) ? descending : (i) < (j))

/* Heapsort, which needs no memory beside `order`. It first builds the heap, then empties it. */
#define TW_ARGSORT(order, count, key, descending)                                             \
  for (size_t i = 0; i < count; i++) order[i] = (int64_t)i;                                   \
  for (size_t unbuilt = count / 2, size = count; size > 1;) {                                 \
    size_t hole = unbuilt ? --unbuilt : --size;                                               \
    int64_t sinking = order[hole];                                                            \
    if (hole == size) order[hole] = order[0], hole = 0;                                       \
    for (size_t child; (child = 2 * hole + 1) < size; hole = child) {                         \
      child += child + 1 < size && TW_BEFORE(key, descending, order[child], order[child + 1]); \
      if (!TW_BEFORE(key, descending, sinking, order[child])) break;                          \
      order[hole] = order[child];                                                             \
    }                                                                                         \
    order[hole] = sinking;                                                                    \
  }
