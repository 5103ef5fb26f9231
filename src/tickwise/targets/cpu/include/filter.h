/* A convolution with very many taps, and no added latency.
 *
 * The taps are cut into partitions of `block`. The newest is applied directly. The others only
 * read blocks of input that are complete, so they are applied as products of spectra, and that work
 * is spread over the block before the one that needs it. */

typedef struct {
  size_t taps, inputs, outputs;
  size_t block;   /* a power of two, unless it holds all the taps */
  size_t spectra; /* one for each partition but the newest */
} tw_filter;

/* What a stream keeps for it. All of this follows from the ring, and is built anew if zeroed. */
typedef struct {
  size_t is_built, fill, blocks; /* `fill` frames follow the complete `blocks` */
  size_t gathered;               /* the partitions that are in `sums` */
  /* For how many more frames an input that the spectra leave out is in the window. */
  size_t nan_frames, huge_frames;
  size_t padding[2];
  float floats[]; /* for each input, two blocks and its spectra; for each output, a tail and a sum */
} tw_filter_cache;

/* Frame `i` starts at `base + tw_wrap(start + i * step, capacity)`. */
typedef struct {
  const float *base;
  size_t start, step, capacity, channel_step;
} tw_frames;

#define TW_LARGEST_IN_SPECTRUM 1e25f

TW_INLINE float tw_sample(tw_frames x, size_t frame, size_t channel) {
  return x.base[tw_wrap(x.start + frame * x.step, x.capacity) + channel * x.channel_step];
}

TW_INLINE float *tw_recent(tw_filter f, tw_filter_cache *cache, size_t input) {
  return cache->floats + input * (1 + f.spectra) * 2 * f.block;
}

TW_INLINE float *tw_spectrum(tw_filter f, tw_filter_cache *cache, size_t input, size_t block) {
  return tw_recent(f, cache, input) + (1 + block % f.spectra) * 2 * f.block;
}

TW_INLINE float *tw_tail(tw_filter f, tw_filter_cache *cache, size_t output) {
  return tw_recent(f, cache, f.inputs) + output * 3 * f.block;
}

/* Of one output and one input: the newest taps, then the spectrum of each older partition. */
TW_INLINE const float *tw_taps(tw_filter f, const float *weights, size_t output, size_t input) {
  return weights + (output * f.inputs + input) * (1 + 2 * f.spectra) * f.block;
}

#define TW_DEFINE_BUTTERFLY(name, type)                                                        \
  TW_INLINE void name(float *z, size_t n, size_t half, const float *root, int is_inverse) {   \
    type *a = (type *)z, *ai = (type *)(z + n), *b = (type *)(z + half), *bi = (type *)(z + n + half); \
    const type c = *(const type *)root, s = *(const type *)(root + n), x = *a, xi = *ai;       \
    if (is_inverse) {                                                                          \
      const type y = *b * c + *bi * s, yi = *bi * c - *b * s;                                  \
      *a = x + y, *ai = xi + yi, *b = x - y, *bi = xi - yi;                                    \
    } else {                                                                                   \
      const type y = x - *b, yi = xi - *bi;                                                    \
      *a = x + *b, *ai = xi + *bi, *b = y * c - yi * s, *bi = yi * c + y * s;                  \
    }                                                                                          \
  }
TW_DEFINE_BUTTERFLY(tw_butterflies, tw_any_vec)
TW_DEFINE_BUTTERFLY(tw_butterfly, float)

/* In place, on `n` real parts and then `n` imaginary ones. Spectra are in bit-reversed order. */
TW_INLINE void tw_fft(float *z, size_t n, const float *roots, int is_inverse) {
  for (size_t stage = 1; stage < n; stage *= 2) {
    const size_t half = is_inverse ? stage : n / stage / 2;
    for (size_t at = 0; at < n; at += 2 * half)
      if (half < TW_LANES)
        for (size_t k = 0; k < half; k++) tw_butterfly(z + at + k, n, half, roots + half + k, is_inverse);
      else
        for (size_t k = 0; k < half; k += TW_LANES)
          tw_butterflies(z + at + k, n, half, roots + half + k, is_inverse);
  }
}

/* to = a * b, or to += a * b, for `n` complex numbers. */
TW_INLINE void tw_multiply(float *to, const float *a, const float *b, size_t n, int adds) {
  for (size_t k = 0; k < n; k += TW_LANES) {
    const tw_vec x = tw_load(a + k, TW_LANES), xi = tw_load(a + n + k, TW_LANES);
    const tw_vec y = tw_load(b + k, TW_LANES), yi = tw_load(b + n + k, TW_LANES);
    const tw_vec real = adds ? tw_load(to + k, TW_LANES) : tw_splat(0.0f);
    const tw_vec imaginary = adds ? tw_load(to + n + k, TW_LANES) : tw_splat(0.0f);
    tw_store(to + k, real + x * y - xi * yi, TW_LANES);
    tw_store(to + n + k, imaginary + x * yi + xi * y, TW_LANES);
  }
}

/* Adds partitions to the sums for block number `target`, oldest first, until `count` are in. */
TW_INLINE void tw_gather_spectra(tw_filter f, tw_filter_cache *cache, const float *weights,
                                 size_t target, size_t count) {
  for (; cache->gathered < count; cache->gathered++)
    for (size_t o = 0; o < f.outputs; o++)
      for (size_t i = 0; i < f.inputs; i++) {
        const float *taps = tw_taps(f, weights, o, i) + (2 * (f.spectra - cache->gathered) - 1) * f.block;
        const float *input = tw_spectrum(f, cache, i, target + cache->gathered);
        tw_multiply(tw_tail(f, cache, o) + f.block, taps, input, f.block, 1);
      }
}

/* Two blocks are the real and the imaginary parts of one. With a twist, a complex transform of
 * that convolves them, and what wraps around spoils only the half that is not needed. */
TW_INLINE void tw_end_block(tw_filter f, tw_filter_cache *cache, const float *tables) {
  for (size_t i = 0; i < f.inputs; i++) {
    float *recent = tw_recent(f, cache, i);
    if (f.spectra) {
      float *spectrum = tw_spectrum(f, cache, i, cache->blocks);
      tw_multiply(spectrum, recent, tables + 2 * f.block, f.block, 0);
      tw_fft(spectrum, f.block, tables, 0);
    }
    memcpy(recent, recent + f.block, f.block * sizeof(float));
  }
  cache->blocks++;
  cache->fill = 0;
}

TW_INLINE void tw_begin_block(tw_filter f, tw_filter_cache *cache, const float *weights,
                              const float *tables) {
  tw_gather_spectra(f, cache, weights, cache->blocks, f.spectra);
  cache->gathered = 0;
  const float *twist = tables + 2 * f.block;
  for (size_t o = 0; o < f.outputs; o++) {
    float *tail = tw_tail(f, cache, o), *sum = tail + f.block;
    tw_fft(sum, f.block, tables, 1);
    for (size_t k = 0; k < f.block; k++) tail[k] = sum[f.block + k] * twist[k] - sum[k] * twist[f.block + k];
    memset(sum, 0, 2 * f.block * sizeof(float));
  }
}

/* A value that would spoil whole spectra is noted, and counts as 0 in them. */
TW_INLINE void tw_take_frame(tw_filter f, tw_filter_cache *cache, tw_frames x, size_t frame) {
  cache->nan_frames -= cache->nan_frames > 0;
  cache->huge_frames -= cache->huge_frames > 0;
  for (size_t i = 0; i < f.inputs; i++) {
    float value = tw_sample(x, frame, i);
    if (!(fabsf(value) <= TW_LARGEST_IN_SPECTRUM)) {
      *(isnan(value) ? &cache->nan_frames : &cache->huge_frames) = f.taps;
      value = 0;
    }
    tw_recent(f, cache, i)[f.block + cache->fill] = value;
  }
  cache->fill++;
}

TW_INLINE void tw_build_cache(tw_filter f, tw_filter_cache *cache, const float *tables, tw_frames x) {
  size_t frame = 0, channel = 0;
  while (frame < f.taps - 1 && tw_sample(x, frame, channel) == 0) /* silence leaves it as it is */
    if (++channel == f.inputs) channel = 0, frame++;
  cache->fill = (f.block - (f.taps - 1 - frame) % f.block) % f.block;
  for (; frame < f.taps - 1; frame++) {
    tw_take_frame(f, cache, x, frame);
    if (cache->fill == f.block) tw_end_block(f, cache, tables);
  }
  cache->is_built = 1;
}

/* The outputs of `count` frames that have been taken, the first of them at `at` in its block. */
TW_INLINE void tw_newest_taps(tw_filter f, tw_filter_cache *cache, const float *weights, size_t at,
                              size_t count, float *out, size_t out_step) {
  for (size_t o = 0; o < f.outputs; o++) {
    tw_vec sums[8] = {0};
    for (size_t i = 0; i < f.inputs; i++) {
      const float *taps = tw_taps(f, weights, o, i), *recent = tw_recent(f, cache, i) + at + 1;
      for (size_t k = 0; k < f.block; k += TW_LANES)
        TW_UNROLL for (size_t r = 0; r < count; r++)
          sums[r] += tw_load(taps + k, TW_LANES) * tw_load(recent + r + k, TW_LANES);
    }
    TW_UNROLL for (size_t r = 0; r < count; r++)
      out[r * out_step + o] = tw_fold_add(sums[r], TW_LANES)[0] + tw_tail(f, cache, o)[at + r];
  }
}

/* For a window that holds infinity or nearly so. `plain` is [outputs, taps, inputs]. */
TW_HELPER float tw_every_tap(tw_frames x, size_t first, const float *plain, size_t taps, size_t inputs) {
  float sum = 0;
  for (size_t k = 0; k < taps * inputs; k++) sum += plain[k] * tw_sample(x, first + k / inputs, k % inputs);
  return sum;
}

/* `x` begins with the window of the first of the `rows`. */
TW_INLINE void tw_run_filter(tw_filter f, tw_filter_cache *cache, const float *weights,
                             const float *tables, tw_frames x, size_t rows, float *out, size_t out_step) {
  const float *plain = tw_taps(f, weights, f.outputs, 0);
  if (!cache->is_built) tw_build_cache(f, cache, tables, x);
  for (size_t row = 0, count; row < rows; row += count, out += count * out_step) {
    const size_t at = cache->fill;
    if (at == 0 && f.spectra) tw_begin_block(f, cache, weights, tables);
    count = rows - row >= 8 && f.block - at >= 8 ? 8 : 1;
    unsigned with_nan = 0, with_huge = 0;
    for (size_t r = 0; r < count; r++) {
      tw_take_frame(f, cache, x, row + r + f.taps - 1);
      with_nan |= (unsigned)(cache->nan_frames > 0) << r;
      with_huge |= (unsigned)(cache->huge_frames > 0) << r;
    }
    if (count == 8) tw_newest_taps(f, cache, weights, at, 8, out, out_step);
    else tw_newest_taps(f, cache, weights, at, 1, out, out_step);
    for (size_t r = 0; (with_nan | with_huge) >> r; r++)
      for (size_t o = 0; o < f.outputs && ((with_nan | with_huge) >> r & 1); o++)
        out[r * out_step + o] =
            with_nan >> r & 1 ? NAN : tw_every_tap(x, row + r, plain + o * f.taps * f.inputs, f.taps, f.inputs);
    if (f.spectra)
      tw_gather_spectra(f, cache, weights, cache->blocks + 1, (f.spectra - 1) * cache->fill / f.block);
    if (cache->fill == f.block) tw_end_block(f, cache, tables);
  }
}
