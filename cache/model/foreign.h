/* Units for what another tool put in the archive. Each file is a loose file, and each directory has
 * no record, until some node adopts the save that they form. All of these are called locked. */
#pragma once

#include "cache/model/unit.h"

bool unit_is_foreign(const struct unit *unit);
/* The object of a loose file that lies unchanged at its own key, or NULL. `unit` may be NULL. The
 * result is borrowed. */
const struct entry *foreign_object(const struct unit *unit);

/* Whether `unit`, which may be NULL, can become that entry of an adopted save. */
bool foreign_may_be_grouped(const struct unit *unit, const struct entry *entry);
/* Whether a foreign entry beside the checkpoint is named as a later one of its series. */
bool foreign_has_successor(struct cache *cache, const struct unit *unit);

/* Whether other units have the names of `manifest`, an adopted generation of `unit`. */
bool foreign_holds(struct cache *cache, const struct unit *unit, const struct manifest *manifest);
/* Gives its files the contents of the loose files that have the same objects. */
void foreign_share_contents(struct cache *cache, const struct unit *unit,
                            struct manifest *manifest);
/* With the tree locked exclusively too. Forgets those other units, so that none of them deletes its
 * object, and gives their names to `unit`. Returns 1 if the tree already matches the manifest, and
 * 0 if not. UNIT_CHANGED if one of them is busy, and -EEXIST if they hold anything else. */
int foreign_hand_over(struct cache *cache, struct unit *unit, const struct manifest *manifest);

/* Adds the manifests of a series to an array of manifests, and sorts that by step. */
void foreign_add_neighbours(struct cache *cache, const char *directory, const char *series_name,
                            GPtrArray *neighbours);
/* Needs no lock. The `order` for another tool's save. It is the time of its largest file, moved as
 * far as the steps require, since an upload's times follow the names. Each gap leaves room for the
 * steps in between, so saves can be adopted in any order. */
int64_t foreign_order(const struct manifest *manifest, const GPtrArray *neighbours);
/* Whether most bytes of a new save are those of foreign files. */
bool foreign_wrote_most(struct cache *cache, const struct manifest *manifest);
