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
