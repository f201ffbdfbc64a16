#pragma once

#include "cache/model/unit.h"

/* Not locked. Deletes a unit's local files for good, if `allowed` still says so once the tree and
 * the cache are locked. Logs `why`, unless it is NULL. */
int drop_unit(struct cache *cache, struct unit *unit,
              bool (*allowed)(struct cache *, struct unit *), const char *why);
