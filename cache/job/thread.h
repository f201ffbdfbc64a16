/* One thread does this node's work in all the training jobs that it has joined. */
#pragma once

#include "cache/model/membership.h"

struct jobs {
    /* Held while reading or writing a job's messages. It is taken before every other lock, and is
     * the only one that is held while waiting for the network. */
    pthread_mutex_t lock;

    /* Guarded by the cache's lock. */
    pthread_cond_t wake;
    GPtrArray *joining; /* the runs that a command is joining */
};

struct jobs *jobs_new(void);
/* Frees the cache's memberships too. */
void jobs_free(struct cache *cache);

/* These are not called locked. */

int memberships_load(struct cache *cache, struct error *error);
void *jobs_run(void *context);
/* Makes this node a member of a job, which is durable on return. Copies what it needs from
 * `model`. */
int membership_begin(struct cache *cache, const struct membership *model, struct error *error);
/* As cache_leave_jobs(). */
void memberships_leave(struct cache *cache);

/* Locked. Marks the memberships of runs at or below `path` as over. Returns true once the thread
 * has removed them all. */
bool memberships_end(struct cache *cache, const char *path);
