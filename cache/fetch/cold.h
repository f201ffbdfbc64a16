/* Finds out which archived objects are cold or have expired, while adding few requests to a
 * listing.
 *
 * A save is examined when its directory is listed, in three cases: the listing suggests a change; a
 * read or a command has asked for it; or the save is old enough for a lifecycle rule to act on it,
 * and has not been examined for some hours. Of the last kind a listing takes only a few, unless it
 * finds that one has expired. Findings are kept in memory. Nothing here changes the
 * archive. */
#pragma once

#include "backends/archive/object_status.h"
#include "cache/model/contents.h"

struct cold_table *cold_table_new(void);
void cold_table_free(struct cold_table *table);

/* These are called locked. */

/* Whether the object behind a content was cold when last seen. */
bool cold_has_content(struct cache *cache, const struct token *content);
/* If the archive still records an expired generation under the unit's name, returns a reference to
 * it, so that a new save can replace it. Otherwise NULL. */
struct manifest *cold_expired(struct cache *cache, const struct unit *unit);

/* These are not called locked. */

/* Like archive_list_sparingly(), but omits the records of expired saves. Adds the expired records
 * that it already has to `known`. */
int cold_list(struct cache *cache, const char *directory, GHashTable *known,
              struct listing *listing, struct error *error);
/* Like object_status_find(), and also remembers which objects are cold. */
int cold_examine(struct cache *cache, const struct object_query *query, struct whereabouts **found,
                 struct error *error);
/* Examines the objects behind a unit's stubs now. 1 if one is cold, else 0 or an errno. */
int cold_needs_restore(struct cache *cache, const struct unit *unit, struct error *error);
/* Like object_confirm_all(), for copies of entries that contents_source() gave. If an object has
 * moved since then, as after an undelete, this updates its entry and checks the new key. */
int cold_confirm(struct cache *cache, struct manifest *sources, struct error *error);
/* A download of this content failed with `rc`. */
void cold_note_failure(struct cache *cache, const struct token *content, int rc);
/* Has the evicted saves under `path` examined, unless that was done recently, and waits briefly for
 * the results. If the archive is down, it returns without them. */
void cold_freshen(struct cache *cache, const char *path);

/* An archived manifest, and those of its entries that some stubs read from. */
struct supply {
    char *directory;
    struct manifest *manifest;
    GHashTable *entries; /* a set */
};

/* Locked. An array of struct supply for the unit's stubs at or below `path`. The caller unrefs
 * it. */
GPtrArray *cold_supplies(struct cache *cache, const struct unit *unit, const char *path);
