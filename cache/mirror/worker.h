/* The threads that run the tasks that the scheduler hands out. A task runs without the cache's
 * lock, while its unit is marked `busy`. */
#pragma once

#include "cache/mirror/mirror.h"
#include "cache/model/unit.h"

int workers_start(struct cache *cache);
/* Not locked. Runs the lane's next task in this thread, or returns false if it has none. */
bool worker_step(struct cache *cache, enum lane lane);

/* The tasks. UNIT_CHANGED means that the unit changed meanwhile, which is not an error. */
int task_commit(struct cache *cache, struct unit *unit, struct error *error);
int task_abandon(struct cache *cache, struct unit *unit, struct error *error);
int task_retire(struct cache *cache, struct unit *unit, struct error *error);
int task_tidy(struct cache *cache, struct unit *unit, struct error *error);
int task_evict(struct cache *cache, struct unit *unit, struct error *error);

/* Call before a loose file's object is overwritten or deleted. Fetches the object if a stub still
 * depends on it, because the stub was renamed or is still open. */
int task_rescue_stub(struct cache *cache, struct unit *unit, struct error *error);
