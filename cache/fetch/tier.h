/* Where the bytes of a unit or a path are. */
#pragma once

#include "cache/model/unit.h"

enum tier {
    TIER_LOCAL,
    TIER_BOTH,
    TIER_ARCHIVE,
    TIER_COLD,
    TIER_COUNT
};

const char *tier_name(enum tier tier);

/* Locked. */
enum tier tier_of_unit(struct cache *cache, const struct unit *unit);
/* Not locked. The tier of the save, loose file or pointer that `path` belongs to. */
enum tier tier_of_member(struct cache *cache, const char *path);
/* Not locked. A directory is `local` if anything in it is only on this disk. Otherwise it has the
 * coldest tier of anything in it. */
enum tier tier_of_path(struct cache *cache, const char *path);
