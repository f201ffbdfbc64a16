/* Before a job starts, its rank 0 takes over the run's previous job and finishes it. It commits the
 * saves that were due or that the policy protects. It also commits the newest checkpoint of each
 * series whose parts are all in the archive or on enrolled nodes. It leaves out the saves that
 * the new job carries over. Not thread-safe. */
#pragma once

#include "job/carry.h"
#include "job/leader.h"

struct takeover {
    struct leader *leader; /* NULL until the board is ours */
    int64_t seized;        /* the board's sequence when it was taken over */
    bool *present;
    GPtrArray *candidates; /* notices, newest first, that have had no round yet */
    GPtrArray *carried;    /* as carry_choose(), from the first step on */
    GPtrArray *uncarried;  /* the same, if these nodes cannot carry them */
};

void takeover_clear(struct takeover *takeover);

/* Blocks on the store. Call it, once all have enrolled, until it returns 1. */
int takeover_step(struct takeover *takeover, const struct roll_call *roll_call,
                  const struct leader_host *host, int64_t now, struct error *error);
/* A round that it is waiting for, a stalled one if there is any, or NULL. Borrowed. */
const struct notice *takeover_awaited(const struct takeover *takeover);
