/* The leader's decision on a round: it counts the answers, and commits the save when they allow. */
#pragma once

#include "job/leader.h"
#include "job/round.h"

struct decision {
    bool over;
    /* The notice's next state. If the round is over, it applies only if nothing was committed. */
    enum notice_state state;
    char *why; /* the caller's, even after a failure */
    bool stalled;
};

/* Blocks on the store. */
int round_decide(const struct leader *leader, const struct notice *notice, struct round *round,
                 int64_t now, struct decision *decision, struct error *error);
