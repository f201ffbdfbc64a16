/* Derives from a unit's state the next task that it needs. All are called locked. */
#pragma once

#include "cache/model/unit.h"

enum task {
    TASK_NONE,
    TASK_DORMANT,  /* no work now, but there may be later */
    TASK_DEFERRED, /* work that must wait briefly for other work */
    /* The scheduler does these two. */
    TASK_RELEASE, /* release the files of a removed generation */
    TASK_FORGET,
    /* Workers do the rest. */
    TASK_COMMIT,
    TASK_ABANDON,
    TASK_RETIRE,
    TASK_TIDY,
    TASK_EVICT,
};

static inline bool task_is_for_worker(enum task task)
{
    return task >= TASK_COMMIT;
}

/* Whether there is work that `wait` has to wait for. */
static inline bool task_is_pending(enum task task)
{
    return task != TASK_NONE && task != TASK_DORMANT;
}

/* Relies on a fresh scheduler_plan(). */
enum task task_of(struct cache *cache, const struct unit *unit);
/* What TASK_RETIRE takes out of the archive, or NULL. Borrowed. */
struct manifest *task_retiree(const struct cache *cache, const struct unit *unit);
/* The bytes that TASK_COMMIT has to send from this disk. */
uint64_t task_bytes_to_send(struct cache *cache, const struct unit *unit);
