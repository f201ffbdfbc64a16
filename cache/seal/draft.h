/* A unit as the tree has it now, on its way to becoming a sealed generation. None of these is
 * called locked. Each gives UNIT_CHANGED if the unit was touched after the draft was begun. */
#pragma once

#include "cache/disk/tree.h"
#include "cache/model/unit.h"
#include "formats/inspect.h"

struct draft {
    struct cache *cache;
    struct unit *unit;
    uint64_t touches;
    uint64_t rewrites;
    GPtrArray *names;          /* of the members, sorted */
    struct manifest *manifest; /* private until it is sealed */
    struct manifest *previous; /* the sealed generation that this would replace, or NULL */
    enum extent extent;        /* set before it is inspected */
    uint64_t allocated_bytes;  /* on the disk; set when the files are held */
    uint64_t older_bytes;    /* in files whose mtime is from before they were made; set then too */
    uint64_t newer_bytes;    /* in the others */
    struct arrival arrival;  /* of the older files */
    struct tree_marks marks; /* of the entries of `manifest` */
};

/* Reads the members. The caller clears the draft, even after a failure. */
int draft_begin(struct cache *cache, struct unit *unit, struct draft *draft);
void draft_clear(struct draft *draft);
#define auto_draft __attribute__((cleanup(draft_clear)))

/* Locked, unlike the rest. Whether the unit is as it was when the draft was begun. */
static inline bool draft_is_current(const struct draft *draft)
{
    return !unit_is_forgotten(draft->unit) && draft->unit->touches == draft->touches;
}

/* Whether it is the previous generation in every respect, or in all but attributes. */
bool draft_is_unchanged(const struct draft *draft);
bool draft_has_same_files(const struct draft *draft);

bool draft_only_lost_files(const struct draft *draft);
/* The previous generation's entries whose paths are gone. The caller unrefs the array. */
GPtrArray *draft_lost_entries(const struct draft *draft);

/* An entry that is open or mapped for writing, or NULL. */
const struct entry *draft_find_writer(const struct draft *draft);
/* Checks the formats, and records the layout and the best checkpoints in the manifest. */
int draft_inspect(struct draft *draft, const char *previous_layout, struct inspection *inspection);
/* The same for files in the directory `fd`. The draft needs no cache or unit. */
int draft_inspect_at(struct draft *draft, int fd, const char *previous_layout,
                     struct inspection *inspection);

/* Marks and holds every file, after which a writer gets a file of its own. */
int draft_hold(struct draft *draft);
/* Blocks until the files, their names and their holds are durable. `*refused` tells whether a
 * failure was that of a sync, which cannot be tried again. */
int draft_sync(const struct draft *draft, bool *refused);
