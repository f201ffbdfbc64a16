/* The states of a unit, which only unit_state.c changes. docs/architecture.md lists them. All of
 * these are called locked. None writes the index: call unit_changed() after changing what it keeps,
 * which is all but `tree`. */
#pragma once

#include "cache/model/state.h"

/* What the tree holds, as far as the sealer knows. */
enum tree_state {
    TREE_SETTLED, /* the sealed generation, or nothing */
    /* In these three the unit is *dirty*: the sealer has yet to finish with it. */
    TREE_CHANGED,
    TREE_OPEN,    /* a file is open or mapped for writing */
    TREE_BLOCKED, /* a fault of the disk, or a limit, keeps it from being sealed */
    TREE_TORN,    /* it was left incomplete or damaged */
    TREE_ORPHAN,  /* it has a stub whose object the index does not know */
    TREE_STATE_COUNT,
};

/* Where the bytes of the sealed generation are. Any of these can follow any other, because a new
 * generation can take the place of the old. */
enum bytes_state {
    BYTES_LOCAL,
    BYTES_EVICTED, /* its large files are stubs */
    BYTES_FETCHED, /* it was evicted, and some of it is on the disk again */
};

/* How far its removal has got. */
enum presence {
    PRESENT,
    REMOVED,         /* `sealed` has left the tree, whatever is being written in its place */
    REMOVED_BY_NAME, /* by `ckptfs rm`, which waits for no upload and no newer commit */
    FORGOTTEN,       /* it has left the cache and the index, and only references remain */
    PRESENCE_COUNT,
};

struct unit_state {
    enum tree_state tree;
    enum bytes_state bytes;
    enum presence presence;
    bool due; /* `sealed` is to be committed */
};

struct unit;

/* With CKPTFS_CHECKS, these two abort on a transition that their table does not allow. */
void unit_set_tree(struct cache *cache, struct unit *unit, enum tree_state tree);
void unit_set_presence(struct cache *cache, struct unit *unit, enum presence presence);
/* Makes it REMOVED, unless it has got further than that. */
void unit_note_removed(struct cache *cache, struct unit *unit);

void unit_set_bytes(struct cache *cache, struct unit *unit, enum bytes_state bytes);
/* Makes an evicted unit BYTES_FETCHED. It does call unit_changed(). */
void unit_note_fetched(struct cache *cache, struct unit *unit);

/* Only sets the flag. unit_make_due() also applies the policy. */
void unit_set_due(struct cache *cache, struct unit *unit, bool due);

/* With CKPTFS_CHECKS, aborts if the unit contradicts itself or the cache's tables. */
void unit_check(struct cache *cache, const struct unit *unit);
