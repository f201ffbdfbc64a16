/* Applies the policy: decides what is mirrored, evicted and dropped, and hands out the tasks. */
#pragma once

#include "cache/model/unit.h"

/* Locked. Sets every checkpoint's `action` and `protection`, and makes due what the policy says. */
void scheduler_plan(struct cache *cache);

/* Not locked. `*room_at`, 0 at first, is when free space is next measured. Returns how long the
 * cache was kept locked. */
int64_t scheduler_pass(struct cache *cache, int64_t *room_at);
void *scheduler_run(void *context);
