/* How the threads of a team share one piece of work. */

#define TW_OPTIONAL static inline __attribute__((unused))

typedef struct {
  size_t part, parts;
} tw_share;

typedef void tw_work(tw_share share, const void *given);

/* team.h has the rest of it. `share_out` returns once every part is done. */
typedef struct tw_team {
  void (*share_out)(struct tw_team *team, tw_work *work, const void *given);
} tw_team;

typedef struct {
  size_t first, stop;
} tw_range;

/* Parts meet at multiples of `grain`, so each tile is the same however many parts there are. */
TW_OPTIONAL tw_range tw_range_of(tw_share share, size_t total, size_t grain) {
  if (share.parts == 1) return (tw_range){0, total};
  size_t grains = (total + grain - 1) / grain, next = share.part + 1;
  size_t stop = next == share.parts ? total : grains * next / share.parts * grain;
  return (tw_range){grains * share.part / share.parts * grain, stop};
}

/* Leaves the work to the first parts. Returns whether this is one of them. */
TW_OPTIONAL int tw_share_among_first(tw_share *share, size_t parts) {
  if (share->parts > parts) share->parts = parts;
  return share->part < parts;
}

TW_OPTIONAL void tw_share_out(tw_team *team, tw_work *work, const void *given) {
  if (team) team->share_out(team, work, given);
  else work((tw_share){0, 1}, given);
}
