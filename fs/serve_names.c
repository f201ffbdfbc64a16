/* Handlers that find, make, remove and move names. Each updates the nodes before it unlocks the
 * tree, so that the two always agree. */
#include <fcntl.h>
#include <stdio.h>

#include "cache/vfs.h"
#include "fs/handles.h"

struct entry {
    struct node *node;
    struct stat attributes;
};

static void reply_entry(fuse_req_t req, const struct request *request, int rc, struct entry *entry)
{
    if (rc < 0) {
        fuse_reply_err(req, -rc);
        return;
    }
    if (handles_correct(request, entry->node, &entry->attributes) && request->call.fleeting) {
        /* Another node replaced the file, so no open here will displace the node. The kernel
         * repeats the lookup. */
        nodes_displace(request->nodes, entry->node);
        nodes_release(request->nodes, entry->node, 1);
        fuse_reply_err(req, ESTALE);
        return;
    }
    struct fuse_entry_param reply = request_entry(request, entry->node, &entry->attributes);
    if (fuse_reply_entry(req, &reply) == -ENOENT) /* the caller has gone */
        nodes_release(request->nodes, entry->node, 1);
}

static void check_hard_link(const struct request *request, const char *path, ino_t inode)
{
    g_autofree char *other = nodes_hard_link_path(request->nodes, inode);
    if (!other || g_str_equal(other, path))
        return;
    /* The other path has been looked up before, so the cache has nothing to wait for. */
    struct cache_call call = {.cache = request->call.cache};
    struct stat attributes;
    if (cache_stat(&call, other, &attributes) < 0 || attributes.st_ino != inode)
        nodes_drop_hard_link(request->nodes, inode);
    g_free(call.prepare_path);
}

static int look_up(struct request *request, const char *path, const char *name, struct entry *entry)
{
    int rc = cache_stat(&request->call, path, &entry->attributes);
    if (rc < 0)
        return rc;
    if (!S_ISDIR(entry->attributes.st_mode) && entry->attributes.st_nlink > 1)
        check_hard_link(request, path, entry->attributes.st_ino);
    entry->node = nodes_look_up(request->nodes, request->node, name, &entry->attributes);
    return 0;
}

static void on_lookup(fuse_req_t req, fuse_ino_t parent, const char *name)
{
    struct request request = request_begin(req, parent);
    struct entry entry = {0};
    request.call.current = true;
    int rc = AT_PATH(&request, CACHE_SHARED, name, look_up(&request, path, name, &entry));
    reply_entry(req, &request, rc, &entry);
}

static void on_forget(fuse_req_t req, fuse_ino_t id, uint64_t count)
{
    struct request request = request_begin(req, id);
    nodes_release(request.nodes, request.node, count);
    fuse_reply_none(req);
}

/* Adds a node after the call that made `path` and returned `rc`. For a hard link, the caller sets
 * `entry->node`. */
static int made(struct request *request, int rc, const char *path, const char *name,
                struct entry *entry)
{
    if (rc == 0)
        rc = cache_stat(&request->call, path, &entry->attributes);
    if (rc == 0)
        entry->node =
            nodes_add(request->nodes, request->node, name, entry->node, &entry->attributes);
    return rc;
}

static void on_mkdir(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode)
{
    struct request request = request_begin(req, parent);
    struct entry entry = {0};
    int rc = AT_PATH(&request, CACHE_SHARED, name,
                     made(&request, cache_mkdir(&request.call, path, mode), path, name, &entry));
    reply_entry(req, &request, rc, &entry);
}

static void on_mknod(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode, dev_t device)
{
    struct request request = request_begin(req, parent);
    struct entry entry = {0};
    int rc =
        AT_PATH(&request, CACHE_SHARED, name,
                made(&request, cache_mknod(&request.call, path, mode, device), path, name, &entry));
    reply_entry(req, &request, rc, &entry);
}

static void on_symlink(fuse_req_t req, const char *target, fuse_ino_t parent, const char *name)
{
    struct request request = request_begin(req, parent);
    struct entry entry = {0};
    int rc =
        AT_PATH(&request, CACHE_SHARED, name,
                made(&request, cache_symlink(&request.call, target, path), path, name, &entry));
    reply_entry(req, &request, rc, &entry);
}

static int make_link(struct request *request, const char *path, const char *name,
                     const struct handle *open, struct entry *entry)
{
    g_autofree char *from = nodes_path(request->nodes, entry->node, NULL);
    int rc = from                              ? cache_link(&request->call, from, path)
             : open && entry->node->is_unnamed ? cache_file_link(&request->call, open->file, path)
                                               : -ESTALE;
    return made(request, rc, path, name, entry);
}

static void on_link(fuse_req_t req, fuse_ino_t id, fuse_ino_t parent, const char *name)
{
    struct request source = request_begin(req, id);
    struct request request = request_begin(req, parent);
    struct entry entry = {.node = source.node};
    g_autoptr(handle_reference) open = handles_borrow(&source);
    int rc = AT_PATH(&request, CACHE_SHARED, name, make_link(&request, path, name, open, &entry));
    reply_entry(req, &request, rc, &entry);
}

static void on_readlink(fuse_req_t req, fuse_ino_t id)
{
    struct request request = request_begin(req, id);
    g_autofree char *target = NULL;
    int rc = AT_PATH(&request, CACHE_SHARED, NULL, cache_readlink(&request.call, path, &target));
    if (rc < 0)
        fuse_reply_err(req, -rc);
    else
        fuse_reply_readlink(req, target);
}

/* Updates the nodes after the call that removed `name` and returned `rc`. */
static int removed(const struct request *request, int rc, const char *name)
{
    if (rc == 0)
        nodes_remove(request->nodes, request->node, name);
    return rc;
}

static void on_unlink(fuse_req_t req, fuse_ino_t parent, const char *name)
{
    struct request request = request_begin(req, parent);
    fuse_reply_err(req, -AT_PATH(&request, CACHE_SHARED, name,
                                 removed(&request, cache_unlink(&request.call, path), name)));
}

static void on_rmdir(fuse_req_t req, fuse_ino_t parent, const char *name)
{
    struct request request = request_begin(req, parent);
    fuse_reply_err(req, -AT_PATH(&request, CACHE_EXCLUSIVE, name,
                                 removed(&request, cache_rmdir(&request.call, path), name)));
}

struct move {
    const char *name;
    struct node *new_parent;
    const char *new_name;
    unsigned flags;
    struct node *replaced;            /* held; NULL if the new name is free */
    struct cache_file *replaced_file; /* to be closed once the tree is unlocked */
};

/* Opens the file that a rename will replace, for handles_keep(). If that fails, a racing open only
 * has to repeat its lookup. */
static void open_replaced(const struct request *request, const char *path, struct move *move)
{
    struct cache_call call = {.cache = request->call.cache};
    struct stat attributes;
    if (cache_stat(&call, path, &attributes) == 0 && S_ISREG(attributes.st_mode))
        (void)cache_file_open(&call, path, O_RDONLY, 0, &move->replaced_file);
    g_free(call.prepare_path);
}

static int move_name(struct request *request, const char *from, struct move *move)
{
    g_autofree char *to = nodes_path(request->nodes, move->new_parent, move->new_name);
    if (!to)
        return -ESTALE;
    if (move->replaced && !move->replaced_file)
        open_replaced(request, to, move);
    int rc = cache_rename(&request->call, from, to, move->flags);
    if (rc < 0)
        return rc;
    nodes_rename(request->nodes, request->node, move->name, move->new_parent, move->new_name,
                 move->flags & RENAME_EXCHANGE);
    if (move->replaced_file && handles_keep(request->nodes, move->replaced, move->replaced_file))
        move->replaced_file = NULL;
    return 0;
}

static void on_rename(fuse_req_t req, fuse_ino_t parent, const char *name, fuse_ino_t new_parent,
                      const char *new_name, unsigned flags)
{
    if (flags & ~(unsigned)(RENAME_NOREPLACE | RENAME_EXCHANGE)) {
        fuse_reply_err(req, EINVAL);
        return;
    }
    struct request request = request_begin(req, parent);
    struct move move = {.name = name,
                        .new_parent = nodes_get(request.nodes, new_parent),
                        .new_name = new_name,
                        .flags = flags};
    if (!flags)
        move.replaced = nodes_hold(request.nodes, move.new_parent, new_name);
    int rc = AT_PATH(&request, CACHE_EXCLUSIVE, name, move_name(&request, path, &move));
    if (move.replaced_file)
        cache_file_close(move.replaced_file);
    if (move.replaced)
        nodes_release(request.nodes, move.replaced, 1);
    fuse_reply_err(req, -rc);
}

void serve_names(struct fuse_lowlevel_ops *handlers)
{
    handlers->lookup = on_lookup;
    handlers->forget = on_forget;
    handlers->mkdir = on_mkdir;
    handlers->mknod = on_mknod;
    handlers->symlink = on_symlink;
    handlers->link = on_link;
    handlers->readlink = on_readlink;
    handlers->unlink = on_unlink;
    handlers->rmdir = on_rmdir;
    handlers->rename = on_rename;
}
