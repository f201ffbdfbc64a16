/* Lets commands wait for, and describe, the jobs that this node is in. Called locked. */
#pragma once

#include "cache/model/membership.h"

enum goal {
    GOAL_SETTLED, /* every save without a writer is sealed or torn */
    GOAL_IDLE,
    GOAL_ARCHIVED, /* idle, after making the newest of each series due */
    GOAL_DRAINED,  /* the same, with a shorter quiet time */
};

struct job_wait {
    const char *why; /* borrowed until the cache is unlocked; NULL if nothing is pending */
    bool stalled;
    int64_t signs; /* keeps changing while the other nodes are working */
};

/* Tells what a command that started at `began` must still wait for. It also makes the jobs at,
 * above or below `path` poll the archive more often. */
struct job_wait jobs_await(struct cache *cache, const char *path, enum goal goal, int64_t began);

typedef json_t *peers_describer(struct cache *cache, const struct membership *membership);

/* An array, the caller's, of {run, job, rank, nodes, waiting: [{path, why, stalled}], peers}. */
json_t *jobs_describe(struct cache *cache, const char *path, peers_describer *describe_peers);
