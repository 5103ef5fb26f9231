/* One row of taps of a depthwise convolution, for some neighbouring outputs and `width` channels. */

typedef struct {
  size_t outputs, width, taps, stride;
  size_t input_step, weight_step; /* floats from tap to tap */
} tw_slide;

TW_INLINE void tw_slide_add(tw_slide s, tw_vec *sums, const float *pixels, const float *weights) {
  const size_t vectors = (s.width + TW_LANES - 1) / TW_LANES;
  __asm__("" : "+r"(pixels), "+r"(weights)); /* or GCC keeps a pointer for each pixel */
  TW_UNROLL for (size_t v = 0; v < vectors; v++) {
    const size_t at = v * TW_LANES, lanes = tw_lanes_in(s.width, v);
    tw_vec factors[7];
    TW_UNROLL for (size_t k = 0; k < s.taps; k++)
      factors[k] = tw_held(tw_load(weights + k * s.weight_step + at, lanes));
    TW_UNROLL for (size_t i = 0; i < (s.outputs - 1) * s.stride + s.taps; i++) {
      const tw_vec x = tw_held(tw_load(pixels + i * s.input_step + at, lanes));
      TW_UNROLL for (size_t k = 0; k < s.taps; k++) {
        const size_t r = (i - k) / s.stride;
        if (k <= i && (i - k) % s.stride == 0 && r < s.outputs)
          sums[r * vectors + v] = tw_add_product(sums[r * vectors + v], x, factors[k]);
      }
    }
  }
}

/* The pixels of the next outputs lie side by side. Each group of channels fetches its share of
 * them, so that memory is read in order. */
TW_INLINE void tw_slide_prefetch(tw_slide s, const float *pixels, size_t channel) {
  const size_t count = s.outputs * s.stride;
  const size_t ahead = (count + s.taps - s.stride) * s.input_step + (count - 1) * channel;
  tw_prefetch((const void *)((uintptr_t)pixels + 4 * ahead), 4 * count * s.width);
}
