/* Notices large files that look like a series but are not recognised as one. They are all mirrored
 * and kept, which the user should know. Both are called locked. */
#pragma once

#include "cache/model/unit.h"

/* Logs a suggestion for the directory of a unit that was just sealed, once. */
void suggest_after_seal(struct cache *cache, const struct unit *unit);
/* Each directory at or below `path` that has such files, to a sentence about them. The caller
 * unrefs the table. */
GHashTable *suggest_all(struct cache *cache, const char *path);
