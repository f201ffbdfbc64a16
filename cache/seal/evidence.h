/* Whether a save with no proof of its own is whole, judged by the earlier saves of its series.
 *
 * A marker file, a pointer, or a lone file that passes its check is proof. Any other save is
 * *doubtful* if it lacks something that the last whole save had. The doubt is cleared when one of
 * its writers goes on to a later save, when a pointer names it afterwards, or when the user pins
 * it. */
#pragma once

#include "cache/model/series.h"
#include "formats/inspect.h"

/* Locked. A save is being judged: notes that its writers have outlived their earlier saves. */
void evidence_note_writers(struct cache *cache, const struct unit *unit);
/* Locked. Clears the doubt about the series' saves whose writers have outlived them. */
void evidence_clear_doubts(struct cache *cache, struct series *series);

/* Locked. References to the manifests that the save `name` of the series should be compared with:
 * the last whole one first, and then those that were whole with fewer files than the one before.
 * Parts are left out. `series_name` may be NULL. The caller unrefs the array. */
GPtrArray *evidence_precedents(struct cache *cache, const char *directory, const char *series_name,
                               const char *name);

/* Needs no lock. What the save lacks, for people, or NULL. The caller frees it. `step` may be
 * -1. */
char *evidence_find_lack(const struct manifest *save, int64_t step, const GPtrArray *precedents);
/* Needs no lock. Notes in the facts of a new save, which has no marker, why it is doubtful. */
void evidence_judge(struct manifest *save, const struct inspection *inspection,
                    const GPtrArray *precedents);
/* Needs no lock. Whether `entries` are of a later step than `usual`, and have at least one file.
 * Each must be one that frameworks write beside their weights, and that `usual` has too. A
 * directory of metrics for each step does not count. */
bool evidence_is_beginning(const GPtrArray *entries, int64_t step, const struct manifest *usual);
