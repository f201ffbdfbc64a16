/* Changes to this node's tree that follow from what its peers do. Paths may be a peer's, so no
 * symlink is followed. */
#pragma once

#include "cache/peers/run.h"
#include "cache/vfs.h"

/* Holds the tree's lock exclusively, and puts off the slow freeing of files until it is released.
 */
struct edit {
    struct shared_run *run;
    struct cache_call call;
    GPtrArray *doomed;
    GArray *unlinked;                 /* descriptors */
    const struct peer_change *change; /* that this node is following, or NULL */
    int64_t number;                   /* of that change */
    bool told;                        /* the kernel has been told of the whole change */
    bool requested; /* by a call on this node: the kernel knows of it, and it spares nothing */
};

struct edit edit_begin(struct shared_run *run);
void edit_end(struct edit *edit);
#define EDIT_SCOPE(name, run) __attribute__((cleanup(edit_end))) struct edit name = edit_begin(run)

/* Makes a directory or symlink whose parent exists. */
int edit_make(struct edit *edit, const struct peer_file *file);
/* Makes the directories above `path`, with the attributes that they have in `parents`. On rank 0,
 * -ENOTDIR if something else has one of the names. */
int edit_make_parents(struct edit *edit, const char *path, const GPtrArray *parents);
/* Renames the file `name` of work/ to `path`, as a file that was written here. */
int edit_put(struct edit *edit, const char *name, const char *path);

/* unlinkat(), which also forgets that the path was written. */
int edit_unlink(struct edit *edit, const char *path, int flags);
/* Removes all at and below `path`, except what has yet to be reported. */
int edit_purge(struct edit *edit, const char *path);
/* Gives way to another node's version of a file. One in a committed save stays in the tree, unseen,
 * until the next commit replaces it. A loose one stays in the archive. */
int edit_yield(struct edit *edit, const char *path);
/* The names at and below `path` have gone, so such loose files must now leave the archive. */
void edit_retire_superseded(struct edit *edit, const char *path);
/* Tells the kernel that the name has gone, or with `to` has moved, unless it asked for that. */
void edit_tell(struct edit *edit, const char *path, const char *to);

/* For the other ranks: makes a change of rank 0's log. It can be repeated. */
int edit_follow(struct edit *edit, const struct peer_change *change);

/* This needs only a shared lock. `change->path` must exist. */
int edit_set_attributes(struct cache_call *call, const struct peer_change *change);
