/* Joining a job, in stages that each wait for something:
 *   1. What the last job wrote here is sealed or set aside.
 *   2. The node enrols, and archives the newest of what it saved alone.
 *   3. Once all have enrolled, rank 0 chooses the saves to carry over from replicas, and leads the
 *      last job to its end.
 *   4. The node sets its remaining parts aside, and lists the run afresh.
 *   5. Rank 0 picks the checkpoint. The others learn it, and then do stage 4.
 *   6. The node puts its share of the carried saves in its tree, and becomes a member.
 *   7. Peers make sure that they can reach rank 0, and it them.
 * Nodes that only read leave the run's job alone. They enrol, learn the checkpoint and form a
 * swarm. */
#pragma once

#include "cache/commands/command.h"
#include "job/takeover.h"
#include "peer/roster.h"

struct joiner {
    struct cache *cache;
    struct command command;
    const char *run;
    struct roll_call roll_call;
    struct takeover takeover;
    GPtrArray *carried; /* struct carried; NULL until it is known */
    int64_t began;
    int64_t stage_began;
    char *why; /* what the stage is waiting for, unless that is the roll call */
    bool stalled;
    bool settled; /* stage 1 is over, so this node knows which of its saves is the newest */

    /* For a node that joins as a peer. */
    struct peer_key key;
    int listener;
    uint64_t peer_bandwidth;
    int64_t member_since;
};

/* Goes through this node's stages, and blocks meanwhile. Not locked. After a failure, the caller
 * undoes what they began. */
int join_run_stages(struct joiner *joiner, struct error *error);
