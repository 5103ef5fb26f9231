/* The formats in which weights are held. Each is widened to float32 as it is loaded. */

typedef enum { TW_FLOAT32, TW_FLOAT16, TW_BFLOAT16, TW_INT8 } tw_storage;

typedef int8_t tw_bytes __attribute__((vector_size(TW_LANES), aligned(1), may_alias));
typedef uint16_t tw_halves __attribute__((vector_size(2 * TW_LANES), aligned(2), may_alias));

/* GCC widens a vector of integers in halves, or lane by lane. */
#if defined(__AVX2__) && defined(TW_AVX) && TW_LANES > 4
#define TW_AVX2
#endif

TW_INLINE size_t tw_word_bytes(tw_storage storage) {
  return storage == TW_FLOAT32 ? 4 : storage == TW_INT8 ? 1 : 2;
}

TW_INLINE tw_words tw_halves_as_words(const tw_halves *from) {
  tw_words wide;
#if defined(TW_AVX2)
  __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "m"(*from));
#elif defined(TW_NEON)
  __asm__("uxtl %0.4s, %1.4h" : "=w"(wide) : "w"(*from));
#else
  wide = __builtin_convertvector(*from, tw_words);
#endif
  return wide;
}

/* Weights in this format are finite. */
TW_INLINE tw_vec tw_from_float16(const tw_halves *from) {
  tw_vec wide;
#if defined(TW_AVX2) && defined(__F16C__)
  __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*from));
#elif defined(TW_NEON)
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(*from));
#else
  const tw_words bits = tw_halves_as_words(from);
  const tw_mask size = (tw_mask)(bits & 0x7fff);
  const tw_vec normal = (tw_vec)((size << 13) + ((127 - 15) << 23));
  wide = tw_select(size < 0x400, __builtin_convertvector(size, tw_vec) * 0x1p-24f, normal);
  wide = (tw_vec)((tw_words)wide | (bits & 0x8000) << 16);
#endif
  return wide;
}

TW_INLINE tw_vec tw_from_int8(const tw_bytes *from) {
  tw_mask wide;
#if defined(TW_AVX2)
  __asm__("vpmovsxbd %1, %0" : "=v"(wide) : "m"(*from));
#elif defined(TW_NEON)
  float four;
  memcpy(&four, from, sizeof four);
  __asm__("sxtl %0.8h, %1.8b\n\tsxtl %0.4s, %0.4h" : "=w"(wide) : "w"(four));
#else
  wide = __builtin_convertvector(*from, tw_mask);
#endif
  return __builtin_convertvector(wide, tw_vec);
}

/* A vector of weights, from number `at` on. Those in int8 are yet to be scaled. */
TW_INLINE tw_vec tw_widened(tw_storage storage, const void *weights, size_t at) {
  const void *from = (const char *)weights + at * tw_word_bytes(storage);
  if (storage == TW_FLOAT32) return *(const tw_any_vec *)from;
  if (storage == TW_FLOAT16) return tw_from_float16(from);
  if (storage == TW_BFLOAT16) return (tw_vec)(tw_halves_as_words(from) << 16);
  return tw_from_int8(from);
}
