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

/* The keys that a query sees. Those of a query outside the signal are garbage, like its result. */
TW_INLINE tw_range tw_visible(int64_t first, int64_t stop, int64_t window) {
  first = tw_most(0, tw_least(first, window - 1));
  return (tw_range){(size_t)first, (size_t)tw_most(first + 1, tw_least(stop, window))};
}

/* Of the vector of keys from `first` on. Those from `stop` on get minus infinity. */
TW_INLINE tw_vec tw_scores(const float *query, tw_entries keys, size_t size, size_t first, size_t stop) {
  tw_vec dots[TW_LANES];
  TW_UNROLL for (size_t lane = 0; lane < TW_LANES; lane++)
    dots[lane] = tw_partial_dot(query, tw_entry(keys, first + lane < stop ? first + lane : first), size);
  return tw_select(tw_first_lanes(stop - first), tw_sum_runs(dots, TW_LANES), tw_splat(-INFINITY));
}

/* Turns scores into weights, and returns what these are yet to be multiplied by. */
TW_INLINE float tw_softmax(float *scores, size_t count) {
  tw_vec peak = tw_splat(-INFINITY), total = tw_splat(0.0f);
  for (size_t i = 0; i < count; i += TW_LANES) peak = tw_at_least(tw_load(scores + i, TW_LANES), peak);
  const float highest = tw_fold_max(peak, TW_LANES)[0];
  for (size_t i = 0; i < count; i += TW_LANES) {
    const tw_vec weight = tw_exp(tw_load(scores + i, TW_LANES) - highest);
    tw_store(scores + i, weight, TW_LANES);
    total += weight;
  }
  return 1.0f / tw_fold_add(total, TW_LANES)[0];
}

/* Adds up `width` floats of each value from `at` on, in `chains` independent sums. */
TW_INLINE void tw_mix_part(float *out, tw_entries values, size_t at, size_t width, size_t first,
                           size_t count, const float *weights, float scale, int adds) {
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
    float *to = out + at + v * TW_LANES;
    TW_UNROLL for (size_t c = 1; c < chains; c++) sum[v] += sum[c * vectors + v];
    const size_t lanes = tw_lanes_in(width, v);
    sum[v] = adds ? sum[v] * scale + tw_load(to, lanes) : sum[v] * scale;
    tw_store(to, sum[v], lanes);
  }
}

TW_INLINE void tw_mix(float *out, tw_entries values, size_t size, size_t first, size_t count,
                      const float *weights, float scale, int adds) {
  const size_t block = 8 * TW_LANES, rest = size % block;
  for (size_t at = 0; at + block <= size; at += block)
    tw_mix_part(out, values, at, block, first, count, weights, scale, adds);
  if (rest) tw_mix_part(out, values, size - rest, rest, first, count, weights, scale, adds);
}

/* `scores` has room for the window, rounded up to whole vectors. */
TW_INLINE void tw_attend(float *out, const float *query, tw_entries keys, tw_entries values,
                         size_t key_size, size_t value_size, tw_range seen, float *scores) {
  const size_t count = seen.stop - seen.first;
  for (size_t i = 0; i < count; i += TW_LANES)
    tw_store(scores + i, tw_scores(query, keys, key_size, seen.first + i, seen.stop), TW_LANES);
  tw_mix(out, values, value_size, seen.first, count, scores, tw_softmax(scores, count), 0);
}

/* Fetches the next vector's worth of entries while the heads work on this one. Each of the `heads`
 * asks for its `part`, so that memory is read in order, a whole frame at a time. */
TW_INLINE void tw_fetch_entries(tw_entries e, size_t first, size_t stop, size_t part, size_t parts,
                                size_t floats) {
  for (size_t i = TW_LANES * part / parts; i < TW_LANES * (part + 1) / parts && first + i < stop; i++)
    for (size_t at = 0; at < floats; at += 16) __builtin_prefetch(tw_entry(e, first + i) + at, 0, 2);
}
