/* The names of checkpoints that were dropped while their writer was running.
 *
 * Many trainers keep a list of their saves, remove the oldest, and die if it is gone. So the
 * processes that saved a dropped checkpoint, and their children, can still look its names up and
 * remove them. No listing shows them, their directories are empty, and their files cannot be
 * opened. They are kept in memory only. All of these are called locked. */
#pragma once

#include "cache/model/unit.h"

/* For cache->dropped. */
GTree *dropped_new(void);

/* Call it just before the unit's files are deleted. */
void dropped_add(struct cache *cache, const struct unit *unit);
bool dropped_has(struct cache *cache, const char *path);
/* Whether `process` may see the name. */
bool dropped_stat(struct cache *cache, const char *path, uint64_t process, struct stat *attributes);
/* The name, and all below it, has been removed or used again. */
void dropped_forget(struct cache *cache, const char *path);
