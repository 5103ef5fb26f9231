/* Softmax attention of one query over a range of keys. */

/* Entry `i` starts at `base + tw_wrap(start + i * step, capacity)`. */
typedef struct {
  const float *base;
  size_t start, step, capacity;
} tw_entries;

TW_INLINE const float *tw_entry(tw_entries e, size_t i) {
  return e.base + tw_wrap(e.start + i * e.step, e.capacity);
}

TW_INLINE tw_vec tw_partial_dot(const float *a, const float *b, size_t size) {
  tw_vec sum = tw_splat(0.0f);
  TW_UNROLL for (size_t at = 0; at + TW_LANES <= size; at += TW_LANES)
    sum += tw_load(a + at, TW_LANES) * tw_load(b + at, TW_LANES);
  size_t rest = size % TW_LANES;
  if (!rest) return sum;
  tw_vec last = tw_load(a + size - rest, rest) * tw_load(b + size - rest, rest);
  return sum + tw_select(tw_first_lanes(rest), last, tw_splat(0.0f));
}

/* Adds up `width` floats of each value from `at` on, in `chains` independent sums. */
TW_INLINE void tw_mix(float *out, tw_entries values, size_t at, size_t width, size_t first,
                      size_t count, const float *weights, float scale) {
  size_t vectors = (width + TW_LANES - 1) / TW_LANES, chains = 8 / vectors, i = 0;
  tw_vec sum[8] = {0};
  for (; i + chains <= count; i += chains)
    TW_UNROLL for (size_t c = 0; c < chains; c++)
      TW_UNROLL for (size_t v = 0; v < vectors; v++)
        sum[c * vectors + v] += weights[i + c] *
            tw_load(tw_entry(values, first + i + c) + at + v * TW_LANES, tw_lanes_in(width, v));
  for (; i < count; i++)
    TW_UNROLL for (size_t v = 0; v < vectors; v++)
      sum[v] += weights[i] *
          tw_load(tw_entry(values, first + i) + at + v * TW_LANES, tw_lanes_in(width, v));
  TW_UNROLL for (size_t v = 0; v < vectors; v++) {
    TW_UNROLL for (size_t c = 1; c < chains; c++) sum[v] += sum[c * vectors + v];
    tw_store(out + at + v * TW_LANES, sum[v] * scale, tw_lanes_in(width, v));
  }
}

/* `scores` has room for `window` floats, rounded up to whole vectors. */
TW_INLINE void tw_attend(float *out, const float *query, tw_entries keys, tw_entries values,
                         size_t key_size, size_t value_size, int64_t first, int64_t stop,
                         int64_t window, float *scores) {
  /* The range of a query outside the signal is garbage, like its result. */
  first = tw_most(0, tw_least(first, window - 1));
  size_t count = (size_t)(tw_most(first + 1, tw_least(stop, window)) - first);
  tw_vec peak = tw_splat(-INFINITY), total = tw_splat(0.0f);
  for (size_t i = 0; i < count; i += TW_LANES) {
    tw_vec dots[TW_LANES];
    TW_UNROLL for (size_t lane = 0; lane < TW_LANES; lane++) {
      size_t key = (size_t)first + (i + lane < count ? i + lane : i);
      dots[lane] = tw_partial_dot(query, tw_entry(keys, key), key_size);
    }
    tw_vec score = tw_select(tw_first_lanes(count - i), tw_sum_runs(dots, TW_LANES), tw_splat(-INFINITY));
    tw_store(scores + i, score, TW_LANES);
    peak = tw_at_least(score, peak);
  }
  float highest = tw_fold_max(peak, TW_LANES)[0];
  for (size_t i = 0; i < count; i += TW_LANES) {
    tw_vec weight = tw_exp(tw_load(scores + i, TW_LANES) - highest);
    tw_store(scores + i, weight, TW_LANES);
    total += weight;
  }
  float scale = 1.0f / tw_fold_add(total, TW_LANES)[0];
  size_t block = 8 * TW_LANES, rest = value_size % block;
  for (size_t at = 0; at + block <= value_size; at += block)
    tw_mix(out, values, at, block, (size_t)first, count, scores, scale);
  if (rest) tw_mix(out, values, value_size - rest, rest, (size_t)first, count, scores, scale);
}
