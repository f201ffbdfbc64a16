/* The inodes that the kernel knows, and their names. A node holds no descriptor. It stands for
 * whatever is at its path, which no rename can change between cache_enter() and cache_leave().
 *
 * Lock order: a node's `opening`, the cache's tree, then `nodes.lock`. The calls here take
 * `nodes.lock` themselves. */
#pragma once

#include <glib.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/stat.h>

#include "fs/libfuse.h"

struct file_version {
    ino_t inode;
    off_t size;
    int64_t modified;
};

struct node {
    /* Held from opening a backing file until its handle is in `handles`, so that handles are added
     * in the order of opening. */
    pthread_mutex_t opening;

    atomic_bool is_unnamed; /* it was made by O_TMPFILE, and has not had a name yet */

    /* The rest is guarded by `nodes.lock`. */
    uint64_t references;    /* the kernel's lookups, the names below it, and its handles */
    GSList *names;          /* several for hard links; none once it is removed or displaced */
    GHashTable *children;   /* by name; NULL until there is one */
    ino_t shared_inode;     /* its key in `nodes.hard_links`, or 0 */
    struct stat attributes; /* as last reported */
    bool removed;           /* the kernel unlinked its last name, or renamed over it */

    /* Managed by handles.c. */
    struct {
        GQueue handles;             /* all of one backing file */
        ino_t inode;                /* of that file */
        int backing_id;             /* 0 on the ordinary path */
        struct file_version cached; /* whose pages the kernel may have; inode 0 if unknown */
        struct cache_file *kept;    /* see handles_keep() */
        pid_t refused; /* the last thread whose open was refused, to force a new lookup */
        /* When its last loan for writing ended; see loans.h. It may be read without the lock. */
        _Atomic int64_t lent_until;
    } open;
};

static inline bool node_is_lent(const struct node *node)
{
    return node->open.lent_until == INT64_MAX;
}

struct nodes {
    pthread_mutex_t lock;
    struct node *root;
    GHashTable *all;
    GHashTable *hard_links; /* by st_ino */
};

void nodes_init(struct nodes *nodes);
void nodes_clear(struct nodes *nodes);

struct node *nodes_get(const struct nodes *nodes, fuse_ino_t id);
fuse_ino_t nodes_id(const struct nodes *nodes, const struct node *node);

/* The path of `node`, or of `name` in it if that is not NULL. The caller frees it. NULL if no name
 * leads there any more. */
char *nodes_path(struct nodes *nodes, const struct node *node, const char *name);

/* Whether the node's newest name ends with `suffix`. The caller holds `nodes.lock`. */
bool nodes_has_suffix(const struct node *node, const char *suffix);

/* The node for an entry that has these attributes, with one more reference. */
struct node *nodes_look_up(struct nodes *nodes, struct node *parent, const char *name,
                           const struct stat *attributes);
/* The same for an entry that was just made: a hard link to `node`, or something new if NULL.
 * `name` is NULL for O_TMPFILE. */
struct node *nodes_add(struct nodes *nodes, struct node *parent, const char *name,
                       struct node *node, const struct stat *attributes);
/* The node at a name, with one more reference, or NULL. */
struct node *nodes_hold(struct nodes *nodes, struct node *parent, const char *name);
/* Drops references. It may close a file, so the tree must not be locked. */
void nodes_release(struct nodes *nodes, struct node *node, uint64_t count);

/* Inode numbers are reused. So before a lookup matches a hard link by number, the caller checks
 * that the path from nodes_hard_link_path() still has that number. If not, it calls
 * nodes_drop_hard_link(). */
char *nodes_hard_link_path(struct nodes *nodes, ino_t inode);
void nodes_drop_hard_link(struct nodes *nodes, ino_t inode);

/* Call these after an unlink, rmdir or rename that the kernel requested. */
void nodes_remove(struct nodes *nodes, struct node *parent, const char *name);
void nodes_rename(struct nodes *nodes, struct node *parent, const char *name,
                  struct node *new_parent, const char *new_name, bool exchange);

/* Call after a rename that the kernel did not request, when no node has the name `to`. Processes
 * that are inside a directory then follow it. False if either path is not known. */
bool nodes_move(struct nodes *nodes, const char *from, const char *to);

/* Removes all of a node's names, so that the next lookup makes a new node. */
void nodes_displace(struct nodes *nodes, struct node *node);

/* Reports something stale in the kernel's cache: the entry `name` of directory `id`, or if `name`
 * is NULL, the attributes of `id`. Called with `nodes.lock` held. */
typedef void nodes_stale(void *context, fuse_ino_t id, const char *name);
/* Call after a change that the kernel did not request. The arguments are those of
 * cache_change_observer. */
void nodes_changed(struct nodes *nodes, const char *path, bool same_contents, nodes_stale *stale,
                   void *context);
