/* Keeps space free for the next save. The daemon may never see the writes, so it frees the space in
 * advance. It also frees space when a read finds the disk full. */
#pragma once

#include "cache/model/state.h"

struct space {
    uint64_t used; /* by the cache */
    uint64_t free;
    uint64_t free_inodes;
    uint64_t reserve;
};

/* None is called locked. Measuring what is used walks the whole cache. */
void room_measure(struct cache *cache, bool with_used, struct space *space);
/* With `urgent`, a reader has found the disk full. */
void room_make(struct cache *cache, bool urgent);

/* Whether a replica of this size would leave the reserve free. If not, it asks for what can be
 * freed without an upload. */
bool room_admit_replica(struct cache *cache, uint64_t bytes);
/* Call it often while replicas are kept. A save may turn out larger than the reserve, and then they
 * must go before it fills the disk. */
void room_watch_replicas(struct cache *cache);
