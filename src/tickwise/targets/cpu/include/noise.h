/* SplitMix64. */
TW_INLINE uint64_t tw_scramble(uint64_t z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
  z = (z ^ z >> 27) * 0x94d049bb133111ebu;
  return z ^ z >> 31;
}

TW_INLINE uint32_t tw_random_bits(uint64_t key, uint64_t position) {
  return tw_scramble(key + (position + 1) * 0x9e3779b97f4a7c15u) >> 32;
}

TW_INLINE float tw_unit_interval(uint32_t bits) { return (float)(int32_t)(bits >> 8) * 0x1p-24f; }
