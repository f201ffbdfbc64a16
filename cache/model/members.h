/* Which unit each path of the tree belongs to, and which have changed. All are called locked. */
#pragma once

#include "cache/model/unit.h"

struct change {
    int64_t at; /* steady clock */
    int64_t order;
    bool put_off;    /* it was below this path, whose classification has been put off */
    bool has_writer; /* it was made through the mount, by this process: */
    uint64_t writer;
};

/* The save that `path` is in, or else the unit that it is. Borrowed, or NULL. */
struct unit *members_owner(struct cache *cache, const char *path);

/* Takes the path from any other unit. Returns whether it is new to this one. */
bool members_add(struct cache *cache, struct unit *unit, const char *path);
/* Makes the members those of `sealed`, which the cache itself has just put in the tree. */
void members_from_sealed(struct cache *cache, struct unit *unit);
/* Empties the unit's members. Unlike members_note_gone(), it does not mark the unit as removed. */
void members_clear(struct cache *cache, struct unit *unit);

/* The entry at `path`, with all below it, has left the tree or its unit. A unit left with no member
 * is removed. */
void members_note_gone(struct cache *cache, const char *path);
/* The same for a directory that was not empty. */
void members_note_subtree_gone(struct cache *cache, const char *path);

enum change_kind {
    CHANGE_CLOSE,  /* the kernel may report it late, so it has no say in the order of saves */
    CHANGE_EXTEND, /* leaves the bytes that are there alone */
    CHANGE_REWRITE,
};

/* Something at `path` was made or changed. */
void members_note_change(struct cache *cache, const char *path, enum change_kind kind);
/* After members_note_change(): the process that made it. */
void members_note_writer(struct cache *cache, const char *path, uint64_t process);
/* The list of entries of the directory that holds `path` changed. */
void members_note_parent(struct cache *cache, const char *path);

/* Hands the unit to the sealer. */
void members_touch(struct cache *cache, struct unit *unit, int64_t at);
/* The same for every unit in the tree that has this content, under whichever hard link. */
void members_touch_holders(struct cache *cache, const struct token *content);
/* The sealer has finished with it, and found it settled, torn or an orphan. */
void members_settle(struct cache *cache, struct unit *unit, enum tree_state outcome);
