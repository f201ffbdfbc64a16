/* Everything that a store bills for, sorted into saves, runs and owners. Objects are classified by
 * their records, or by their names if they have no record. */
#pragma once

#include "backends/store.h"

enum content {
    CONTENT_CHECKPOINTS,
    CONTENT_FILES,
    CONTENT_RECORDS,
    /* A mount shows none of the following. */
    CONTENT_TRASH,
    CONTENT_EXPIRED,
    CONTENT_UNFINISHED,
    CONTENT_OLD_VERSIONS,
    CONTENT_CONFLICTS,
    CONTENT_UNCLAIMED,
    CONTENT_COUNT,
};

/* One generation of a save, or all the other files of a run. */
struct group {
    char *path;
    char *run;
    char *owner; /* NULL if it is unknown, or differs from file to file */
    bool is_checkpoint;
    bool pinned;
    bool tagged;                       /* it has the tag that lifecycle rules select */
    const struct stored_data *largest; /* of its present objects, or NULL */
    uint64_t bytes;
};

/* An object, an old version or an unfinished upload. */
struct stored_data {
    struct store_item item;
    bool present; /* it is an object, as opposed to the other two */
    enum content content;
    struct group *group;
    const char *owner; /* or NULL */
};

struct inventory {
    int64_t now;
    bool has_lifecycle;     /* the store is one that takes such rules */
    GPtrArray *stored_data; /* struct stored_data */
    GPtrArray *groups;      /* struct group */
    GPtrArray *gaps;        /* a sentence for each thing that could not be counted */
    GStringChunk *strings;
};

/* Of `scope`, a path in the store or "". Only reads. The caller clears `inventory`, even after a
 * failure. */
int inventory_take(struct store *store, const char *scope, struct inventory *inventory,
                   struct error *error);
void inventory_clear(struct inventory *inventory);
#define auto_inventory __attribute__((cleanup(inventory_clear)))

/* The steps of inventory_take() that follow the listing. */

/* Sets each item's content and group, and drops the items outside `scope`. */
void inventory_sort(struct inventory *inventory, const GPtrArray *record_scan, const char *scope);
int inventory_find_owners(struct inventory *inventory, struct store *store, struct error *error);
void inventory_add_gap(struct inventory *inventory, const char *format, ...) G_GNUC_PRINTF(2, 3);
