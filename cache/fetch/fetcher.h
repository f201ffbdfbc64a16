/* The queues of blocks to fetch, for fetch.c. All of these are called with the fetcher's lock. */
#pragma once

#include "cache/fetch/stub.h"

/* How long a failure is remembered. The kernel repeats a failed read at once, and the repeat must
 * not wait for the whole timeout again. */
#define FAILURE_MEMORY SECOND

struct fetcher {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    GHashTable *stubs; /* by content */
    GQueue urgent;     /* struct request */
    GQueue ahead;
    GQueue unopened;    /* struct head_start */
    GQueue unsynced;    /* references to stubs that have new blocks, oldest first */
    unsigned workers;   /* fixed */
    unsigned running;   /* how many requests are under way */
    int64_t served_at;  /* when the last one ended */
    int64_t block_time; /* as in struct download, when connections are not in each other's way */
    struct ahead_credit credit;
    struct token last_shard; /* the latest to be read whole and in turn */
};

void fetcher_enqueue(struct fetcher *fetcher, struct stub *stub, uint64_t block, bool urgent);
/* Has the first blocks of a file fetched, whether or not anyone opens it. */
void fetcher_give_head_start(struct fetcher *fetcher, const struct token *content, uint64_t blocks,
                             bool leaves_last);
/* The most blocks that are worth fetching with one request. */
unsigned fetcher_longest_span(const struct fetcher *fetcher, const struct stub *stub);

/* These drop the lock for a while. */

/* Forgets the blocks that the disk may have lost. `rc` is the result of a sync, or 0. */
void fetcher_check_disk(struct cache *cache, struct stub *stub, int rc);
void fetcher_finish_if_whole(struct cache *cache, struct stub *stub);
/* Syncs the stubs that are waiting for a pause, and lets go of them. */
void fetcher_sync_all(struct cache *cache);
/* Drops a reference. */
void fetcher_release(struct cache *cache, struct stub *stub);
