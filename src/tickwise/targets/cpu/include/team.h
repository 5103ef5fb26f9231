/* Threads that split the streams of a call. Waking a sleeping thread takes longer than many
 * steps do, so a helper watches for the next call for a moment before it sleeps. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#define TW_WATCH_NANOSECONDS 200000

enum { TW_IDLE, TW_OFFERED, TW_TAKEN, TW_DISMISSED };

typedef struct tw_team tw_team;

typedef struct {
  _Alignas(128) atomic_int status;
  tw_team *team;
  pthread_t thread;
  char *scratch;
  tw_call call;
  int64_t first, stop;
} tw_helper;

struct tw_team {
  int64_t (*count)(const tw_call *);
  void (*run)(const tw_call *, int64_t, int64_t);
  pthread_mutex_t lock;
  pthread_cond_t wake;
  int64_t size;
  tw_helper helpers[];
};

static int64_t tw_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void tw_take_share(tw_helper *helper) {
  int offered = TW_OFFERED;
  if (!atomic_compare_exchange_strong(&helper->status, &offered, TW_TAKEN)) return;
  helper->team->run(&helper->call, helper->first, helper->stop);
  helper->status = TW_IDLE;
}

static int tw_is_called(tw_helper *helper) {
  int status = helper->status;
  return status == TW_OFFERED || status == TW_DISMISSED;
}

static void *tw_serve(void *argument) {
  tw_helper *helper = argument;
  while (helper->status != TW_DISMISSED) {
    for (int64_t until = tw_now() + TW_WATCH_NANOSECONDS; !tw_is_called(helper) && tw_now() < until;)
      sched_yield();
    if (!tw_is_called(helper)) {
      pthread_mutex_lock(&helper->team->lock);
      while (!tw_is_called(helper)) pthread_cond_wait(&helper->team->wake, &helper->team->lock);
      pthread_mutex_unlock(&helper->team->lock);
    }
    tw_take_share(helper);
  }
  return NULL;
}

static void tw_wake(tw_team *team) {
  pthread_mutex_lock(&team->lock);
  pthread_cond_broadcast(&team->wake);
  pthread_mutex_unlock(&team->lock);
}

/* Starts as many of `size` helpers as the system allows, each with its own scratch. */
tw_team *tw_team_start(void *count, void *run, char *const *scratch, int64_t size) {
  tw_team *team = aligned_alloc(128, sizeof(tw_team) + (size_t)size * sizeof(tw_helper));
  if (!team) return NULL;
  *team = (tw_team){.count = count, .run = run, .lock = PTHREAD_MUTEX_INITIALIZER,
                    .wake = PTHREAD_COND_INITIALIZER};
  sigset_t all, before; /* signals are for the caller's threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (; team->size < size; team->size++) {
    tw_helper *helper = &team->helpers[team->size];
    *helper = (tw_helper){.status = TW_IDLE, .team = team, .scratch = scratch[team->size]};
    if (pthread_create(&helper->thread, NULL, tw_serve, helper)) break;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return team;
}

void tw_team_stop(tw_team *team) {
  for (int64_t i = 0; i < team->size; i++) team->helpers[i].status = TW_DISMISSED;
  tw_wake(team);
  for (int64_t i = 0; i < team->size; i++) pthread_join(team->helpers[i].thread, NULL);
  free(team);
}

/* Like `tw_advance`, for a push. Each thread gets about the same amount of input. */
int64_t tw_team_advance(tw_team *team, const tw_call *call) {
  int64_t result = team->count(call), total = 0, given = 0, stop = call->streams;
  if (result == TW_PAST_LIMIT) return result;
  for (int64_t s = 0; s < call->streams; s++) total += call->units[s];
  for (int64_t i = 0; i < team->size; i++) {
    tw_helper *helper = &team->helpers[i];
    helper->stop = stop;
    while (stop > 1 && given < total * (i + 1) / (team->size + 1)) given += call->units[--stop];
    if (stop == helper->stop) continue;
    helper->first = stop;
    helper->call = *call;
    helper->call.scratch = helper->scratch;
    helper->status = TW_OFFERED;
  }
  if (stop < call->streams) tw_wake(team);
  team->run(call, 0, stop);
  for (int64_t i = 0; i < team->size; i++) tw_take_share(&team->helpers[i]); /* if it is late */
  for (int64_t i = 0; i < team->size; i++)
    while (team->helpers[i].status != TW_IDLE) sched_yield();
  return result;
}
