/* Open files, and how the kernel does I/O on each.
 *
 * The kernel allows an inode one backing file and one mode, passthrough or ordinary, until its last
 * release. But the cache may put a new backing file under a name at any time. So if an open gets a
 * different file from the one that the node's other handles have, the node loses its names and the
 * open fails with -ESTALE. The kernel then looks the name up again and opens a new node.
 *
 * The tree must not be locked during these calls. */
#pragma once

#include "fs/request.h"

struct handle {
    struct nodes *nodes;
    struct node *node;
    struct cache_file *file;
    int backing_id; /* for passthrough, or 0 */
    bool writes;
    bool direct;          /* it bypasses the kernel's page cache */
    bool keep_cache;      /* pages from earlier opens are still right */
    bool beside_loan;     /* it was opened while the file could grow without the kernel knowing */
    atomic_bool swapping; /* see loan_is_swapping() */

    /* Guarded by `nodes.lock`. */
    bool lent;
    unsigned references;
    GList link;
};

/* Opens the request's node by name. If it has no name, reopens a file that the node has open. */
int handle_open(struct request *request, int flags, struct handle **handle);
/* Takes over `file`, which is the first open of a new node. */
int handle_adopt(struct nodes *nodes, struct node *node, struct cache_file *file, int flags,
                 struct handle **handle);
/* Add and drop a reference. */
struct handle *handle_hold(struct handle *handle);
void handle_close(struct handle *handle);
typedef struct handle handle_reference;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(handle_reference, handle_close)

struct handle *handle_of(const struct fuse_file_info *info);
/* Whether the kernel may be reading the file's pages through another handle. */
bool handle_has_company(const struct handle *handle);

/* A reference to any handle of the request's node, or NULL. Use it to reach a file that has no
 * name. */
struct handle *handles_borrow(const struct request *request);

/* Keeps `file`, which a rename has just replaced, open until the kernel forgets `node`. An open
 * that had already looked the name up then succeeds, as it does on a local disk. If the node has
 * other names, this returns false and the caller still owns `file`. Unlike the other calls, it may
 * be made with the tree locked. */
bool handles_keep(struct nodes *nodes, struct node *node, struct cache_file *file);

/* If the node's handles are of an older file with a different size, replaces attributes that were
 * read by name with that file's, and returns true. */
bool handles_correct(const struct request *request, struct node *node, struct stat *attributes);

/* Ends all handles when nothing is served any more. With `close_writers` false, files open for
 * writing are left to cache_close(), so that the cache does not take them for finished. */
void handles_end_all(struct nodes *nodes, bool close_writers);
