/* Merges a schedule into a bucket's lifecycle rules. S3 can only replace them all, with no
 * condition, so nobody else should be changing them meanwhile. */
#pragma once

#include "admin/lifecycle/schedule.h"

struct bucket_rules {
    struct store_lifecycle stored;
    char *others; /* the XML of every rule that is not the schedule's */
    unsigned other_count;
    GPtrArray *hazards;    /* ids of those that delete records, or make them cold */
    bool expires_versions; /* some rule deletes the old versions of the data under the prefix */
    bool expires_records;  /* and those of the records */
    bool in_place;         /* the schedule's rules are there already */
};

/* The caller clears `rules`, even after a failure. */
int lifecycle_read(struct store *store, const struct schedule *schedule, struct bucket_rules *rules,
                   struct error *error);
void bucket_rules_clear(struct bucket_rules *rules);
#define auto_bucket_rules __attribute__((cleanup(bucket_rules_clear)))

/* Succeeds only if the bucket gives back what was written. Otherwise it puts `before` back, and if
 * even that fails gives -ENOTRECOVERABLE. */
int lifecycle_apply(struct store *store, const struct schedule *schedule,
                    const struct bucket_rules *before, struct error *error);
