#include "fs/handles.h"

#include <fcntl.h>

#include "base/clock.h"
#include "base/scope.h"
#include "fs/passthrough.h"

#define LARGE_FILE ((off_t)16 << 20)

static bool same_version(struct file_version left, struct file_version right)
{
    return left.inode == right.inode && left.size == right.size && left.modified == right.modified;
}

/* Direct reads of a stub can be interrupted. A large file is seldom read twice, so caching its
 * pages a second time only costs time. Safetensors files are the exception: they are mapped, and
 * each new mapping of a direct file would drop its cached pages. */
static bool is_better_read_directly(const struct handle *handle, const struct stat *backing)
{
    return !cache_file_is_local(handle->file) ||
           (backing->st_size >= LARGE_FILE && !nodes_has_suffix(handle->node, ".safetensors"));
}

/* Writers bypass the page cache, which would split their writes and copy them once more. */
static bool wants_direct_io(const struct handle *handle, int flags, const struct stat *backing)
{
    const struct node *node = handle->node;
    /* Cached reads wait for one of the kernel's background slots. Reads of .weights/ may hold them
     * all, and wait in turn for an exporter, which reads with this flag. */
    if ((flags & (O_ACCMODE | O_DSYNC)) == (O_RDONLY | O_DSYNC))
        return true;
    if ((flags & O_ACCMODE) == O_RDONLY)
        return passthrough_direct_io_maps() && is_better_read_directly(handle, backing);
    if (passthrough_direct_io_maps())
        return true;
    /* Older kernels cannot map a file that is open for direct I/O, and do not keep its writes
     * coherent with other opens' mappings. */
    return (flags & O_ACCMODE) == O_WRONLY && node->open.handles.length == 0;
}

static bool has_writer(const struct node *node)
{
    for (const GList *at = node->open.handles.head; at; at = at->next) {
        if (((const struct handle *)at->data)->writes)
            return true;
    }
    return false;
}

/* Needs `nodes.lock`. `backing_id` is used only by a node's first handle. */
static void join_node(struct handle *handle, int flags, const struct stat *backing, int backing_id)
{
    struct node *node = handle->node;
    struct file_version version = {backing->st_ino, backing->st_size,
                                   clock_from_timespec(backing->st_mtim)};
    if (node->open.handles.length == 0) {
        node->open.inode = backing->st_ino;
        node->open.backing_id = backing_id;
    }
    handle->backing_id = node->open.backing_id;
    if (!handle->backing_id) {
        handle->beside_loan = node_is_lent(node);
        handle->direct = handle->beside_loan || wants_direct_io(handle, flags, backing);
        handle->keep_cache = same_version(node->open.cached, version);
    }
    g_queue_push_tail_link(&node->open.handles, &handle->link);
    node->references++;

    /* Do not trust cached pages of a file that has a writer: mtime is too coarse to show every
     * write. */
    node->open.cached = version;
    if (has_writer(node))
        node->open.cached.inode = 0;
}

static struct handle *borrow_open(struct nodes *nodes, const struct node *node)
{
    LOCK_SCOPE(&nodes->lock);
    struct handle *handle = node->open.handles.head ? node->open.handles.head->data : NULL;
    if (handle)
        handle->references++;
    return handle;
}

/* With the node's `opening` held, or on a node that nobody else knows. */
int handle_adopt(struct nodes *nodes, struct node *node, struct cache_file *file, int flags,
                 struct handle **handle)
{
    /* Held so that the node's mode and backing file last until this handle has joined. */
    g_autoptr(handle_reference) other = borrow_open(nodes, node);
    struct stat backing;
    int rc = or_errno(fstat(cache_file_fd(file), &backing));
    if (rc == 0 && other && node->open.inode != backing.st_ino) {
        nodes_displace(nodes, node);
        rc = -ESTALE;
    }
    if (rc < 0) {
        cache_file_close(file);
        return rc;
    }

    int backing_id = 0;
    if (!other && passthrough_in_use() && cache_file_is_local(file))
        backing_id = passthrough_register(cache_file_fd(file));

    *handle = g_new(struct handle, 1);
    **handle = (struct handle){.nodes = nodes,
                               .node = node,
                               .file = file,
                               .writes = (flags & O_ACCMODE) != O_RDONLY,
                               .references = 1,
                               .link.data = *handle};
    LOCK_SCOPE(&nodes->lock);
    join_node(*handle, flags, &backing, MAX(backing_id, 0));
    return 0;
}

struct handle *handle_hold(struct handle *handle)
{
    LOCK_SCOPE(&handle->nodes->lock);
    handle->references++;
    return handle;
}

void handle_close(struct handle *handle)
{
    struct node *node = handle->node;
    pthread_mutex_lock(&handle->nodes->lock);
    bool unused = --handle->references == 0;
    if (unused)
        g_queue_unlink(&node->open.handles, &handle->link);
    bool last = node->open.handles.length == 0;
    pthread_mutex_unlock(&handle->nodes->lock);
    if (!unused)
        return;

    if (last && handle->backing_id)
        passthrough_unregister(handle->backing_id);
    cache_file_close(handle->file);
    nodes_release(handle->nodes, node, 1);
    g_free(handle);
}

static int reopen(const struct request *request, int flags, struct cache_file **file)
{
    g_autoptr(handle_reference) other = borrow_open(request->nodes, request->node);
    pthread_mutex_lock(&request->nodes->lock);
    struct cache_file *source = other ? other->file : request->node->open.kept;
    pthread_mutex_unlock(&request->nodes->lock);
    return source ? cache_file_reopen(source, flags, file) : -ESTALE;
}

/* Whether an open of a nameless node really means that file. The kernel may still reach a displaced
 * node by its old name, and data written there would be lost. So the first open is refused, which
 * forces a new lookup. If the same thread comes back, it is opening this file through
 * /proc/self/fd. */
static bool means_nameless_file(const struct request *request)
{
    struct node *node = request->node;
    LOCK_SCOPE(&request->nodes->lock);
    bool came_back = request->thread && node->open.refused == request->thread;
    node->open.refused = request->thread;
    return node->removed || came_back;
}

static int try_open(struct request *request, int flags, struct handle **handle)
{
    LOCK_SCOPE(&request->node->opening);
    struct cache_file *file = NULL;
    cache_enter(request->call.cache, CACHE_SHARED);
    g_autofree char *path = nodes_path(request->nodes, request->node, NULL);
    int rc = path ? cache_file_open(&request->call, path, flags, 0, &file) : -ESTALE;
    cache_leave(request->call.cache);

    if (!path && means_nameless_file(request))
        rc = reopen(request, flags, &file);
    return rc < 0 ? rc : handle_adopt(request->nodes, request->node, file, flags, handle);
}

int handle_open(struct request *request, int flags, struct handle **handle)
{
    int rc;
    do {
        rc = try_open(request, flags & ~(O_CREAT | O_EXCL), handle);
    } while (cache_should_retry(&request->call, &rc));
    return rc;
}

struct handle *handle_of(const struct fuse_file_info *info)
{
    return GSIZE_TO_POINTER(info->fh);
}

bool handle_has_company(const struct handle *handle)
{
    LOCK_SCOPE(&handle->nodes->lock);
    return handle->node->open.handles.length > 1;
}

struct handle *handles_borrow(const struct request *request)
{
    struct handle *handle = borrow_open(request->nodes, request->node);
    if (handle)
        return handle;
    LOCK_SCOPE(&request->node->opening);
    struct cache_file *file;
    if (reopen(request, O_RDONLY, &file) == 0)
        (void)handle_adopt(request->nodes, request->node, file, O_RDONLY, &handle);
    return handle;
}

bool handles_keep(struct nodes *nodes, struct node *node, struct cache_file *file)
{
    LOCK_SCOPE(&nodes->lock);
    if (node->names || node->open.kept)
        return false;
    node->open.kept = file;
    return true;
}

bool handles_correct(const struct request *request, struct node *node, struct stat *attributes)
{
    /* O_TRUNC replaces the file a moment before the node is displaced. If the kernel saw the new
     * size in between, readers of the old file would get an early end of file. */
    pthread_mutex_lock(&request->nodes->lock);
    bool replaced = node->open.handles.length > 0 && node->open.inode != attributes->st_ino;
    pthread_mutex_unlock(&request->nodes->lock);
    g_autoptr(handle_reference) handle = replaced ? borrow_open(request->nodes, node) : NULL;
    struct stat open;
    if (!handle || cache_file_stat(handle->file, &open) < 0 || open.st_size == attributes->st_size)
        return false;
    *attributes = open;
    return true;
}

void handles_end_all(struct nodes *nodes, bool close_writers)
{
    FOR_EACH_VALUE (struct node, node, nodes->all) {
        for (GList *link; (link = g_queue_pop_head_link(&node->open.handles));) {
            g_autofree struct handle *handle = link->data;
            if (close_writers || !handle->writes)
                cache_file_close(handle->file);
        }
        g_clear_pointer(&node->open.kept, cache_file_close);
    }
}
