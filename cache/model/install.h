/* Puts a generation in the tree, from held files or as stubs. */
#pragma once

#include "cache/model/unit.h"

struct installation {
    struct manifest *manifest; /* every file has a content */
    /* If not NULL, it becomes the unit's record, and `manifest`, which is in it, the unit's base.
     */
    const struct record *record;
    uint64_t touches;            /* of the unit, when the caller decided on this */
    int displaced_fd;            /* where the unit's present members go, or -1 to delete them */
    const struct manifest *part; /* if not NULL, this must still be what the unit has sealed */
};

/* Not locked. Each member appears whole, and one that is replaced is never
 * absent. UNIT_CHANGED if the unit was touched; -EEXIST if something else has one of the names. */
int install(struct cache *cache, struct unit *unit, const struct installation *installation);

/* Locked. A copy of an archived record in which the files of `*manifest` have contents: those that
 * the unit has for them, or new ones. `*manifest` is changed to point into the copy. */
struct record *install_name_contents(struct cache *cache, const struct unit *unit,
                                     const struct record *record, struct manifest **manifest);

/* Locked, and with the tree locked exclusively. Takes the unit's members out of the tree, as rm -r
 * would. With `doomed`, tree_delete() on that then frees their space. Otherwise they go into the
 * directory `to_fd`. */
int install_undo(struct cache *cache, struct unit *unit, GPtrArray *doomed, int to_fd);
