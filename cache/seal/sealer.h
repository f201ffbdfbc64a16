/* Decides when what was written is finished. */
#pragma once

#include "cache/model/state.h"

struct sealer {
    pthread_mutex_t lock; /* one thread at a time assigns changed paths to units */

    /* Guarded by the cache's lock. */
    GHashTable *unseen;   /* directories that a fault of the disk kept from being read */
    GHashTable *unplaced; /* path to struct change, for changes that were held up or put off */
    uint64_t largest_unnumbered; /* like a series' `largest`, for saves that have none */
    int64_t unnumbered_at;
};

struct sealer *sealer_new(void);
void sealer_free(struct sealer *sealer);

/* Not locked. Looks at every unit whose time has come. */
void sealer_pass(struct cache *cache);
void *sealer_run(void *context);
