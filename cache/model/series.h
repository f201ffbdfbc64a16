/* The checkpoints of one directory whose names differ only in numbers. All are called locked. */
#pragma once

#include "cache/model/unit.h"

struct series {
    char *key;
    char *directory;
    bool is_piece;    /* by name_is_piece_directory() */
    GPtrArray *units; /* borrowed; see series_sorted() */
    bool sorted;
    guint resting;      /* so many of the oldest units need no planning until one of them changes */
    bool has_had_state; /* some checkpoint of it has had optimizer state */
    bool unsaved;
    GHashTable *prefetched; /* names of small files that have been fetched across the series */

    /* Kept in the index. */
    unsigned since_due; /* seals since the last one that was due */
    int64_t sealed_at;  /* wall clock */
    int64_t interval;   /* usual time between saves */
    uint64_t largest;   /* of its recent saves, in bytes */
};

struct series *series_find(const struct cache *cache, const char *directory, const char *name);
struct series *series_get(struct cache *cache, const char *directory, const char *name);
void series_free(struct series *series);
bool series_any_in(const struct cache *cache, const char *directory);

/* Its units, oldest first. Borrowed. */
const GPtrArray *series_sorted(struct series *series);
/* Those of them that are not resting. The caller unrefs the array. */
GPtrArray *series_awake(struct series *series);
/* The newest that is sealed and neither removed nor doubtful, or NULL. */
struct unit *series_newest(struct series *series);

/* A checkpoint's *siblings* have its step, in other series beside it: optim_5.pt and model_5.pt.
 * If the checkpoints before this one had a sibling that it lacks, returns the last one's. Only
 * siblings at or below `path` count. Borrowed, or NULL. */
const struct unit *series_find_unmatched(struct cache *cache, const struct unit *unit,
                                         const char *path);
/* If this checkpoint has only weights, the last one before it that has optimizer state. Borrowed,
 * or NULL. */
struct unit *series_find_resumable(const struct unit *unit);
/* Has the unit planned again, if it was resting. */
void series_wake(struct unit *unit);
/* Moves the unit to the series that its manifest names. */
void series_update(struct cache *cache, struct unit *unit);
/* Notes the time, and the bytes on the disk, of a checkpoint that was sealed for the first time. */
void series_note_sealed(struct unit *unit, uint64_t bytes);
/* Counts it, and makes it due if it is an Nth. */
void series_count(struct cache *cache, struct unit *unit);
/* Restarts the count, and makes due what must be archived with this one. */
void series_note_due(struct cache *cache, struct unit *unit);
/* Carries the count of a renamed run over. */
void series_inherit(struct series *series, const struct series *from);

/* Not locked. The run that a directory belongs to: the nearest, from itself up, that holds a
 * series, or else itself. The caller frees it. */
char *run_of(struct cache *cache, const char *directory);
