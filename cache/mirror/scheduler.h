/* Applies the policy: decides what is mirrored, evicted and dropped, and hands out the tasks. */
#pragma once

#include "cache/model/unit.h"

/* Locked. Sets every checkpoint's `action`, and makes due what the policy says. */
void scheduler_plan(struct cache *cache);
/* Locked. Sets `protection`, which scheduler_plan() does for all but the resting checkpoints. */
void scheduler_protect(struct cache *cache, bool resting_too);

/* Not locked. `*room_at`, 0 at first, is when free space is next measured. Returns how long the
 * cache was kept locked. */
int64_t scheduler_pass(struct cache *cache, int64_t *room_at);
void *scheduler_run(void *context);
