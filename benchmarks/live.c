/* For live.py. Prints the median, the 99.9th percentile and the first of many calls of an exported
 * model in microseconds, and the page faults of them all. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>

#include "model.h"

enum { BLOCK = 64, CALLS = 50000 };

static model_state state;
static double times[CALLS];

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e6 + time.tv_nsec * 1e-3;
}

static long faults(void) {
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(void) {
  float in[BLOCK], out[BLOCK];
  for (int i = 0; i < BLOCK; i++) in[i] = (float)rand() / (float)RAND_MAX - 0.5f;
  for (int i = 0; i < CALLS; i++) times[i] = now();
  model_init(&state);
  long count = -faults();
  for (int i = 0; i < CALLS; i++) {
    double start = now();
    model_process(&state, in, BLOCK, out);
    times[i] = now() - start;
  }
  count += faults();
  double first = times[0];
  qsort(times, CALLS, sizeof *times, ascending);
  printf("%.1f %.1f %.1f %ld\n", times[CALLS / 2], times[CALLS - CALLS / 1000], first, count);
}
