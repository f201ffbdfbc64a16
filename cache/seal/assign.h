/* Sorts paths into units, by asking formats/ what each is. None of these is called locked. */
#pragma once

#include "cache/model/unit.h"

/* Places every path that has changed since the last call. */
void assign_changes(struct cache *cache);

/* Notes as changed whatever no unit owns in a directory, and with `deep` in those below it. */
void assign_directory(struct cache *cache, const char *path, bool deep);

/* Checks that a unit's members are still its own, and finds those that have joined it. `placed` is
 * a set of paths, shared between calls, that saves classifying their parents each time. */
void assign_unit(struct cache *cache, struct unit *unit, GHashTable *placed);
GHashTable *assign_placed_new(void);
