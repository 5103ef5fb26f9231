/* The register tile of a matrix product: inputs are broadcast, outputs lie across the lanes.
 * Every size is a constant at the call, so all inner loops unroll and `sum` stays in registers. */

typedef struct {
  size_t rows, vectors;
  size_t chains; /* copies of each sum, where one tile is too small to hide an FMA's latency */
  size_t fold;   /* neighbouring inputs that share a vector, where outputs alone cannot fill it */
  size_t unroll; /* a multiple of `chains` */
  tw_storage storage;
  size_t ahead; /* how many bytes ahead to prefetch the weights; 0 if they stay in the cache */
  size_t slowness; /* the prefetches advance 2^slowness times as slowly as the weights */
} tw_tile;

/* Where several tiles read one panel, the first would wait for memory while the others leave it
 * idle. So each of them fetches a part of the next panel. */
TW_INLINE tw_tile tw_tile_among(tw_tile t, size_t number, size_t tiles, const float *panel, size_t bytes) {
  if (tiles < 2) return t;
  t.slowness = (size_t)(63 - __builtin_clzll(tiles));
  const size_t part = number & (((size_t)1 << t.slowness) - 1);
  t.ahead = (uintptr_t)panel + bytes + (part * bytes >> t.slowness) - ((uintptr_t)panel >> t.slowness);
  return t;
}

/* `fold` floats, repeated across the lanes. */
TW_INLINE tw_vec tw_repeat(const float *x, size_t fold) {
  if (fold == 1) return tw_splat(*x);
  if (fold == TW_LANES) return *(const tw_any_vec *)x;
  tw_vec y;
#if defined(TW_AVX) && TW_LANES > 4
  if (fold == 2) __asm__("vbroadcastsd %1, %0" : "=v"(y) : "m"(*(const float(*)[2])x));
#ifdef TW_AVX512
  else if (fold == 4) __asm__("vbroadcastf32x4 %1, %0" : "=v"(y) : "m"(*(const float(*)[4])x));
  else __asm__("vbroadcastf64x4 %1, %0" : "=v"(y) : "m"(*(const float(*)[8])x));
#else
  else __asm__("vbroadcastf128 %1, %0" : "=x"(y) : "m"(*(const float(*)[4])x));
#endif
#else
#define TW_REPEATED(lane) x[lane % fold]
  y = (tw_vec){TW_EACH_LANE(TW_REPEATED)};
#endif
  return y;
}

TW_INLINE void tw_prefetch(const void *from, size_t bytes) {
  TW_UNROLL for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch((const char *)from + at);
}

/* GCC would hold the constants of the ops that follow a tile in registers, and spill the sums. */
TW_INLINE void tw_free_registers(void) {
#if defined(TW_AVX512) && defined(__x86_64__)
  __asm__ volatile("" ::: "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24",
                   "xmm25", "xmm26", "xmm27", "xmm28", "xmm29", "xmm30", "xmm31");
#endif
#if defined(TW_AVX) && defined(__x86_64__)
  __asm__ volatile("" ::: "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",
                   "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
#endif
}

TW_INLINE const char *tw_tile_clear(tw_tile t, tw_vec *sum, const float *panel) {
  tw_free_registers();
  TW_UNROLL for (size_t i = 0; i < t.chains * t.rows * t.vectors; i++) sum[i] = tw_splat(0.0f);
  return (const char *)panel;
}

/* Starts each sum from the bias that opens a panel. Returns the weights that follow. */
TW_INLINE const char *tw_tile_start(tw_tile t, tw_vec *sum, const float *panel) {
  const tw_vec *bias = (const tw_vec *)panel;
  tw_free_registers();
  TW_UNROLL for (size_t i = 0; i < t.chains * t.rows * t.vectors; i++)
    sum[i] = i < t.rows * t.vectors ? bias[i % t.vectors] : tw_splat(0.0f);
  return (const char *)(bias + t.vectors);
}

TW_INLINE void tw_tile_step(tw_tile t, tw_vec *sum, const float *const *x, size_t at,
                            const char *weights) {
  tw_vec factors[8];
  TW_UNROLL for (size_t v = 0; v < t.vectors; v++) {
    factors[v] = tw_widened(t.storage, weights, v * TW_LANES);
    if (t.rows > 1) factors[v] = tw_held(factors[v]);
  }
  TW_UNROLL for (size_t r = 0; r < t.rows; r++) {
    tw_vec input = tw_repeat(x[r] + at, t.fold);
    if (TW_LANES == 16 && t.vectors == 1) sum[r] += input * factors[0]; /* one instruction, broadcast too */
    else TW_UNROLL for (size_t v = 0; v < t.vectors; v++)
      sum[r * t.vectors + v] = tw_add_product(sum[r * t.vectors + v], input, factors[v]);
  }
}

/* Adds `depth` inputs of each row, `stride` floats apart. Returns the weights that follow. */
TW_INLINE const char *tw_tile_add(tw_tile t, tw_vec *sum, const float *const *x, size_t depth,
                                  size_t stride, const char *weights) {
  size_t steps = depth / t.fold, size = t.rows * t.vectors, k = 0;
  const size_t bytes = t.vectors * TW_LANES * tw_word_bytes(t.storage);
  stride *= t.fold;
  TW_ROLLED for (; k + t.unroll <= steps; k += t.unroll) {
    if (t.ahead) tw_prefetch((const void *)(((uintptr_t)weights >> t.slowness) + t.ahead), t.unroll * bytes);
    TW_UNROLL for (size_t u = 0; u < t.unroll; u++, weights += bytes)
      tw_tile_step(t, sum + u % t.chains * size, x, (k + u) * stride, weights);
  }
  TW_UNROLL for (size_t u = 0; u < steps % t.unroll; u++, weights += bytes)
    tw_tile_step(t, sum + u % t.chains * size, x, (k + u) * stride, weights);
  return weights;
}

/* Output vector `v` of row `r`. It is spread over `fold` sums, or over all there are. */
TW_INLINE tw_vec tw_tile_result(tw_tile t, const tw_vec *sum, size_t r, size_t v) {
  tw_vec part[TW_LANES];
  TW_UNROLL for (size_t i = 0; i < t.fold; i++) {
    size_t at = v * t.fold + i < t.vectors ? v * t.fold + i : v * t.fold;
    part[i] = sum[r * t.vectors + at];
    TW_UNROLL for (size_t c = 1; c < t.chains; c++) part[i] += sum[(c * t.rows + r) * t.vectors + at];
  }
  return tw_sum_runs(part, t.fold);
}
