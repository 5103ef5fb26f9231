/* A 3x3 convolution in squares of 2x2 outputs, with 16 products for each in place of 36.
 *
 * Inputs and weights are both transformed as they are needed, so weights stay as small as they are
 * stored. No output depends on an input outside its own 3x3 window. */

#define TW_POINTS 16

/* The 4x4 pixels of `image` from row `y` and column `x` on, a vector of channels at a time.
 * At an odd edge the last row or column repeats, which only changes outputs that do not exist. */
TW_INLINE void tw_transform_pixels(float *to, size_t point_step, const float *image, size_t y, size_t x,
                                   size_t height, size_t width, size_t y_step, size_t x_step,
                                   size_t channels) {
  const size_t rows[4] = {0, y_step, 2 * y_step, (y + 1 < height ? 3 : 2) * y_step};
  const size_t columns[4] = {0, x_step, 2 * x_step, (x + 1 < width ? 3 : 2) * x_step};
  image += y * y_step + x * x_step;
  TW_ROLLED for (size_t at = 0; at < channels; at += TW_LANES) {
    tw_vec d[4][4];
    TW_UNROLL for (size_t i = 0; i < 4; i++) {
      tw_vec p[4];
      TW_UNROLL for (size_t j = 0; j < 4; j++) p[j] = tw_load(image + rows[i] + columns[j] + at, TW_LANES);
      d[i][0] = p[0] - p[2], d[i][1] = p[1] + p[2], d[i][2] = p[2] - p[1], d[i][3] = p[1] - p[3];
    }
    TW_UNROLL for (size_t j = 0; j < 4; j++) {
      const tw_vec v[4] = {d[0][j] - d[2][j], d[1][j] + d[2][j], d[2][j] - d[1][j], d[1][j] - d[3][j]};
      TW_UNROLL for (size_t i = 0; i < 4; i++) tw_store(to + (4 * i + j) * point_step + at, v[i], TW_LANES);
    }
  }
}

/* `count` floats of each of nine taps, which lie `tap_step` weights apart from number `first` on.
 * The halves that belong to the inner points are left to `tw_square_result`. */
TW_INLINE void tw_transform_weights(tw_storage storage, float *to, size_t point_step, const float *panel,
                                    size_t first, size_t tap_step, size_t count) {
  TW_ROLLED for (size_t at = 0; at < count; at += TW_LANES) {
    tw_vec g[3][4];
    TW_UNROLL for (size_t i = 0; i < 3; i++) {
      tw_vec w[3];
      TW_UNROLL for (size_t j = 0; j < 3; j++) w[j] = tw_widened(storage, panel, first + (3 * i + j) * tap_step + at);
      g[i][0] = w[0], g[i][1] = w[0] + w[2] + w[1], g[i][2] = w[0] + w[2] - w[1], g[i][3] = w[2];
    }
    TW_UNROLL for (size_t j = 0; j < 4; j++) {
      const tw_vec u[4] = {g[0][j], g[0][j] + g[2][j] + g[1][j], g[0][j] + g[2][j] - g[1][j], g[2][j]};
      TW_UNROLL for (size_t i = 0; i < 4; i++) tw_store(to + (4 * i + j) * point_step + at, u[i], TW_LANES);
    }
  }
}

/* Adds to the sums of `t.rows` squares at one point, or starts them. */
TW_INLINE void tw_add_products(tw_tile t, float *totals, int starts, const float *pixels, size_t square_step,
                               const float *weights, size_t depth) {
  tw_vec sums[32];
  const float *rows[8];
  TW_UNROLL for (size_t r = 0; r < t.rows; r++) rows[r] = pixels + r * square_step;
  tw_tile_clear(t, sums, weights);
  tw_tile_add(t, sums, rows, depth, 1, (const char *)weights);
  tw_vec *total = (tw_vec *)totals;
  if (!starts) TW_UNROLL for (size_t i = 0; i < t.rows * t.vectors; i++) sums[i] += total[i];
  TW_UNROLL for (size_t i = 0; i < t.rows * t.vectors; i++) total[i] = sums[i];
}

/* The four outputs of a square, row by row. */
TW_INLINE void tw_square_result(tw_vec *outputs, const float *totals, size_t point_step) {
  tw_vec left[4], right[4];
  TW_UNROLL for (size_t i = 0; i < 4; i++) {
    tw_vec m[4];
    TW_UNROLL for (size_t j = 0; j < 4; j++) m[j] = tw_load(totals + (4 * i + j) * point_step, TW_LANES);
    left[i] = m[0] + 0.5f * (m[1] + m[2]), right[i] = 0.5f * (m[1] - m[2]) - m[3];
  }
  outputs[0] = left[0] + 0.5f * (left[1] + left[2]), outputs[1] = right[0] + 0.5f * (right[1] + right[2]);
  outputs[2] = 0.5f * (left[1] - left[2]) - left[3], outputs[3] = 0.5f * (right[1] - right[2]) - right[3];
}
