/* The calls of shared.h that open and create files. Bytes are only ever written to this node's own
 * tree, so writing to another node's file first makes it this node's. */
#include "base/file.h"
#include "base/path.h"
#include "cache/disk/tree.h"
#include "cache/peers/describe.h"
#include "cache/peers/edit.h"
#include "cache/peers/locate.h"
#include "cache/peers/remote.h"
#include "cache/peers/report.h"
#include "cache/peers/shared.h"
#include "cache/vfs/call.h"
#include "cache/vfs/local.h"

/* This node's tree may lack the directories, or have a version that no node sees any more. */
static int make_way(struct edit *edit, const char *path)
{
    struct shared_run *run = edit->run;
    g_autoptr(GPtrArray) parents = run_recall_parents(run, path);
    struct stat attributes;
    int rc = run->rank == 0 ? 0 : edit_make_parents(edit, path, parents);
    if (rc < 0 || run->rank == 0 || describe_stat(run, path, &attributes) < 0 ||
        run_has_written(run, path))
        return rc;
    edit->requested = true;
    if (!S_ISDIR(attributes.st_mode))
        return edit_unlink(edit, path, 0);
    return edit_purge(edit, path) < 0 ? -EIO : edit_make_parents(edit, path, parents);
}

static int prepare_to_create(struct cache_call *call, const char *path)
{
    g_autoptr(shared_run) run = run_find(call->cache, path);
    call->done = true;
    if (!run)
        return 0;
    EDIT_SCOPE(edit, run);
    edit.call.thread = call->thread;
    return make_way(&edit, path);
}

/* The kernel has just been told that the name is free. */
static int need_free_name(struct shared_run *run, struct cache_call *call, const char *path)
{
    g_autofree char *parent = path_parent(path);
    struct stat attributes;
    int rc = call_check_name(path);
    if (rc < 0 || call->done || run->rank == 0 ||
        (describe_stat(run, parent, &attributes) == 0 && S_ISDIR(attributes.st_mode) &&
         describe_stat(run, path, &attributes) == -ENOENT))
        return rc;
    return call_defer(call, prepare_to_create, path);
}

static int copy_remote(struct shared_run *run, struct cache_call *call, struct peer_file *file,
                       int to)
{
    struct cache_file *from = NULL;
    int rc = local_file_adopt(run->cache, remote_open(run, file), O_RDONLY, &from);
    if (rc < 0)
        return rc;
    if ((rc = cache_file_await(call, from, 0, file->size)) == 0)
        rc = file_copy(cache_file_fd(from), to);
    local_file_close(from);
    return rc;
}

static int take_over(struct cache_call *call, const char *path, bool with_bytes)
{
    g_autoptr(shared_run) run = run_find(call->cache, path);
    struct known known = {0};
    if (run)
        (void)run_recall(run, path, &known);
    g_autoptr(peer_file) file = known.file;
    if (!file || file->owner == run->rank || !S_ISREG(file->mode))
        return 0;
    struct entry entry = {.mode = file->mode & ALLPERMS,
                          .uid = file->uid,
                          .gid = file->gid,
                          .mtime = clock_wall(),
                          .xattrs = file->xattrs};
    struct token name = token_new();
    auto_close int fd = tree_make_file(call->cache->disk, name.text, &entry);
    int rc = fd < 0 ? fd : with_bytes ? copy_remote(run, call, file, fd) : 0;
    EDIT_SCOPE(edit, run);
    g_ptr_array_add(edit.doomed, g_strdup(name.text));
    edit.call.thread = call->thread;
    /* Another caller may have been quicker. */
    if (rc < 0 || run_has_written(run, path))
        return rc;
    if ((rc = make_way(&edit, path)) == 0 && (rc = edit_put(&edit, name.text, path)) == 0)
        run_note_written(run, path, true);
    return rc;
}

static int take_over_name(struct cache_call *call, const char *path)
{
    return take_over(call, path, false);
}

static int take_over_file(struct cache_call *call, const char *path)
{
    return take_over(call, path, true);
}

/* Appending leaves the bytes that a peer may be reading as they are. */
static int stamp(int fd, int flags)
{
    bool appends = (flags & (O_ACCMODE | O_APPEND | O_TRUNC)) == (O_WRONLY | O_APPEND);
    int64_t earlier = mark_read_stamp(fd);
    return appends && earlier ? 0 : mark_write_stamp(fd, MAX(clock_wall(), earlier + 1));
}

int shared_file_open(struct shared_run *run, struct cache_call *call, const char *path, int flags,
                     mode_t mode, struct cache_file **file)
{
    g_autoptr(peer_file) remote = NULL;
    call->fleeting = true;
    int rc = flags & O_CREAT ? need_free_name(run, call, path) : locate(run, call, path, &remote);
    if (rc < 0)
        return rc;
    if (remote && !S_ISREG(remote->mode))
        return -ESTALE;
    if (remote && open_writes(flags))
        return call_defer(call, flags & O_TRUNC ? take_over_name : take_over_file, path);
    if (remote)
        return local_file_adopt(run->cache, remote_open(run, remote), flags, file);
    rc = local_file_open(call, path, flags, mode, file);
    if (rc < 0 || !(open_writes(flags) || flags & O_CREAT))
        return rc;
    run_note_written(run, path, open_writes(flags));
    if ((rc = stamp(cache_file_fd(*file), flags)) < 0) {
        run_note_written(run, path, false);
        g_clear_pointer(file, local_file_close);
    }
    return rc;
}

static int report_link(struct cache_call *call, const char *path)
{
    g_autoptr(shared_run) run = run_find(call->cache, path);
    if (run)
        (void)report_now(run);
    call->done = true;
    call->outcome = 1;
    return 0;
}

int shared_link(struct shared_run *run, struct cache_call *call, const char *from, const char *path,
                mode_t mode)
{
    if (call->outcome > 0)
        return 0;
    g_autoptr(peer_file) remote = NULL;
    int rc = from ? locate(run, call, from, &remote) : 0;
    if (rc >= 0)
        rc = remote ? -EXDEV : need_free_name(run, call, path);
    if (rc == 0)
        rc = from ? local_link(call, from, path) : local_mknod(call, path, mode, 0);
    if (rc < 0)
        return rc;
    run_note_written(run, path, false);
    return call_defer(call, report_link, path);
}

void shared_file_closed(struct cache_file *file, bool wait)
{
    struct cache *cache = local_file_cache(file);
    if (cache->shared_runs->count == 0 || !local_file_is_writer(file))
        return;
    g_autoptr(shared_run) run = NULL;
    {
        SHARED_SCOPE(cache->disk);
        bool changed;
        g_autofree char *path = local_file_path(file, &changed);
        if (!path || !(run = run_find(cache, path)))
            return;
        if (wait || changed)
            run_note_written(run, path, false);
        if (!wait)
            run_note_if_pointer(run, path);
    }
    if (wait)
        (void)report_now(run);
}
