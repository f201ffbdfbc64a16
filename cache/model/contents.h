/* Who refers to each content: sealed generations, which need its bytes, and archived manifests,
 * which supply them. All are called locked, and what they return is borrowed. */
#pragma once

#include "cache/model/unit.h"

struct holder {
    struct unit *unit;
    const struct manifest *manifest;
    const struct entry *entry;
    bool archived; /* from the unit's record, rather than its `sealed` or `sending` */
};

/* Brings the table into line with the unit's manifests. */
void contents_update(struct cache *cache, struct unit *unit);

/* The holders of a content; never NULL. */
const GPtrArray *contents_holders(struct cache *cache, const struct token *content);
/* An object that has these bytes, a current one if there is any, or NULL. */
const struct holder *contents_source(struct cache *cache, const struct token *content);
/* Whether a generation that is sealed, being sent or in a replica set has it. With `saves_only`,
 * not a loose file. */
bool contents_are_sealed(struct cache *cache, const struct token *content, bool saves_only);
/* Whether it is known to have reached the disk: a save was sealed with it, or it was archived. */
bool contents_were_synced(struct cache *cache, const struct token *content);
/*
 * False if a file with this content should have another size, which means that the disk is damaged.
 */
bool contents_fit_size(struct cache *cache, const struct token *content, uint64_t size);
/* Whether held/ has the bytes themselves, not a stub. */
bool contents_are_local(struct cache *cache, const struct token *content);

/* The ids of the unit's archived entries that hold the only copy of something still in use. The
 * caller unrefs the set. */
GHashTable *contents_needed_from(struct cache *cache, const struct unit *unit);
/* The same for those whose bytes are current under another name. */
GHashTable *contents_copied_from(struct cache *cache, const struct unit *unit);

/* The removed unit whose sealed files are exactly those of `manifest`, or NULL. Of several, one
 * that is still due. */
struct unit *contents_predecessor(struct cache *cache, const struct manifest *manifest);

/* What became of a removed save depends on which of its files still have names in the tree. For a
 * save of many files, asking the disk takes too long to do locked, so a *census* notes the few that
 * do. A file that has lost its last name gets no other while the save stays removed. */
bool contents_await_census(const struct unit *unit);
/* Not locked. */
void contents_take_census(struct cache *cache, struct unit *unit);

enum succession {
    SUCCESSION_NONE,      /* some of its files were deleted, and the others are accounted for */
    SUCCESSION_UNSETTLED, /* some are in the tree under names that are not sealed yet */
    SUCCESSION_PENDING,   /* other units have some, and have yet to archive them */
    SUCCESSION_COMPLETE,  /* it was renamed: other units have archived all of them */
};

/* What has become of the files of a manifest that has left its place in the tree. */
enum succession contents_succession(struct cache *cache, const struct unit *unit,
                                    const struct manifest *manifest);

/* Whether some of them are in the tree under other names, and not archived there yet. */
static inline bool contents_are_moving(struct cache *cache, const struct unit *unit,
                                       const struct manifest *manifest)
{
    enum succession succession = contents_succession(cache, unit, manifest);
    return succession == SUCCESSION_UNSETTLED || succession == SUCCESSION_PENDING;
}
