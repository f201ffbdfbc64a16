/* The *ledger* is rank 0's view of a job's replicas. It is rebuilt from the nodes' statements, and
 * stored nowhere. A save becomes safe in these steps:
 *   1. Every node that has a part offers it.
 *   2. The plan asks for the parts. Once every node has answered, the host judges their union.
 *   3. The plan names a new set, and each owner keeps its part from being changed or deleted.
 *   4. Partners fetch the parts. A series has one set at this step at a time, which runs to
 *      its end. The next is then the newest, so a slow link skips saves.
 *   5. The set is safe, and the sets before it are dropped, unless their saves are due.
 * It has no clock or I/O of its own, and is not thread-safe. */
#pragma once

#include "job/statement.h"

struct ledger_host {
    void *context;
    /* Makes the union of the parts, of which `by_rank` may lack any. Returns UNION_NOT_WHOLE with
     * the reason, or -EAGAIN. `age` is the time since the parts last changed. */
    int (*judge)(void *context, const struct notice *save, struct manifest *const *by_rank,
                 int64_t age, struct manifest **merged, struct error *error);
    /* Whether the archive has the save as it was at `saved_at`. For a save that is not `due`, a
     * later one of its series will do. */
    bool (*is_archived)(void *context, const struct notice *save, int64_t saved_at, bool due);
    /* Whether a save that no node offers any more was removed on purpose. */
    bool (*was_removed)(void *context, const struct replica_set *set);
};

struct ledger;

/* `names` are the nodes', and may be short. `wall` is the time of day, which must have grown since
 * the job's last ledger was made. */
struct ledger *ledger_new(const struct token *job, struct placement placement,
                          const GPtrArray *names, const struct ledger_host *host, int64_t wall);
/* Accepts NULL. */
void ledger_free(struct ledger *ledger);

/* Takes `statement`, which replaces the node's last. It has effect at the next step. */
void ledger_hear(struct ledger *ledger, unsigned rank, struct statement *statement);
/* `now` is on any steady clock. Call it often: it does little unless there is news. */
void ledger_step(struct ledger *ledger, int64_t now);

/* It grows whenever the nodes should ask for the plan again. */
int64_t ledger_serial(const struct ledger *ledger);
struct plan *ledger_plan(const struct ledger *ledger, unsigned rank);

/* Has every node make a new statement. Returns a value for ledger_check(). */
int64_t ledger_refresh(struct ledger *ledger);
/* Returns 1 once the nodes have made those statements, and the newest save of each series at or
 * below `path` is safe or has committed. Until then `error` says why not, and it returns 0, or
 * -EAGAIN if waiting is not likely to help. */
int ledger_check(const struct ledger *ledger, const char *path, int64_t refresh,
                 struct error *error);
