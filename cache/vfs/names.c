/* The calls of local.h that look up, make, remove and rename entries. */
#include "cache/vfs/local.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/syscall.h>

#include "base/file.h"
#include "base/path.h"
#include "cache/disk/ctime.h"
#include "cache/disk/tree.h"
#include "cache/disk/writeback.h"
#include "cache/listing/lister.h"
#include "cache/model/dropped.h"
#include "cache/model/folder.h"
#include "cache/model/links.h"
#include "cache/model/members.h"
#include "cache/vfs/call.h"
#include "cache/vfs/file.h"
#include "cache/vfs/view.h"

int local_stat(struct cache_call *call, const char *path, struct stat *attributes)
{
    struct cache *cache = call->cache;
    /* The kernel is not told when something moves to another tier. */
    call->fleeting = cache_is_view(path);
    if (call->fleeting)
        return view_stat(call, path, attributes);
    int rc = call_need_parent(call, path) ?: call_need_fresh(call, path, false);
    if (rc == 0)
        rc = tree_stat(cache->disk, path, attributes, NULL);
    call->fleeting = rc == -ENOENT && call_sees_dropped(call, path, attributes);
    if (call->fleeting)
        return 0;
    if (rc == -ENOENT) {
        g_autofree char *parent = path_parent(path);
        LOCK_SCOPE(&cache->lock);
        folder_want_fresh(cache, parent);
    }
    /* find(1) takes a link count of 2 to mean that there are no subdirectories. */
    if (rc == 0 && S_ISDIR(attributes->st_mode)) {
        LOCK_SCOPE(&cache->lock);
        attributes->st_nlink = folder_lacks_entries(cache, path) ? 1 : attributes->st_nlink;
    }
    return rc;
}

int local_readlink(struct cache_call *call, const char *path, char **target)
{
    char text[PATH_MAX];
    int length = or_errno(
        readlinkat(call->cache->disk->tree_fd, cache_view_target(path), text, sizeof text));
    if (length >= 0)
        *target = g_strndup(text, (size_t)length);
    return MIN(length, 0);
}

static int freshen(struct cache_call *call, const char *path)
{
    lister_freshen(call->cache, path, FRESHEN_ONE);
    return 0;
}

int local_opendir(struct cache_call *call, const char *path)
{
    struct cache *cache = call->cache;
    if (cache_is_view(path))
        return view_opendir(call, path);
    int rc = call_need_filled(call, path);
    if (rc < 0)
        return rc;
    {
        /* A job that resumes on a node that was away must see what other nodes saved meanwhile. */
        LOCK_SCOPE(&cache->lock);
        if (folder_is_stale(cache, path))
            return call_defer(call, freshen, path);
        folder_want_fresh(cache, path);
    }
    int fd = open_as_owner(cache->disk->tree_fd, path, O_RDONLY | O_DIRECTORY);
    struct stat attributes;
    return fd == -ENOENT && call_sees_dropped(call, path, &attributes) ? view_open_entries(NULL)
                                                                       : fd;
}

int cache_readdir(int fd, off_t offset, void *entries, size_t size)
{
    int length =
        or_errno(lseek(fd, offset, SEEK_SET) < 0 ? -1 : syscall(SYS_getdents64, fd, entries, size));
    return length == -ENOTDIR ? view_readdir(fd, offset, entries, size) : length;
}

int cache_statfs(struct cache *cache, struct statvfs *space)
{
    return or_errno(fstatvfs(cache->disk->tree_fd, space));
}

static int finish_creating(struct cache_call *call, const char *path, int rc)
{
    if (rc == 0)
        call_created(call, path);
    return rc;
}

int local_mkdir(struct cache_call *call, const char *path, mode_t mode)
{
    int rc = call_may_create(call, path);
    return rc < 0 ? rc
                  : finish_creating(call, path,
                                    or_errno(mkdirat(call->cache->disk->tree_fd, path, mode)));
}

int local_mknod(struct cache_call *call, const char *path, mode_t mode, dev_t device)
{
    int rc = call_may_create(call, path);
    return rc < 0
               ? rc
               : finish_creating(call, path,
                                 or_errno(mknodat(call->cache->disk->tree_fd, path, mode, device)));
}

int local_symlink(struct cache_call *call, const char *target, const char *path)
{
    int rc = g_utf8_validate(target, -1, NULL) ? call_may_create(call, path) : -EILSEQ;
    if (rc == 0)
        rc = finish_creating(call, path,
                             or_errno(symlinkat(target, call->cache->disk->tree_fd, path)));
    if (rc == 0)
        links_note(call->cache, path);
    return rc;
}

int local_link(struct cache_call *call, const char *from, const char *to)
{
    struct cache *cache = call->cache;
    int rc = cache_is_view(from) ? -EROFS : call_may_create(call, to);
    if (rc == 0)
        rc = or_errno(linkat(cache->disk->tree_fd, from, cache->disk->tree_fd, to, 0));
    if (rc < 0)
        return rc;
    call_wrote(call, to);
    return 0;
}

int local_remove(struct cache_call *call, const char *path, int flags)
{
    struct cache *cache = call->cache;
    if (cache_is_view(path))
        return -EROFS;
    struct stat attributes;
    int rc = or_errno(fstatat(cache->disk->tree_fd, path, &attributes, AT_SYMLINK_NOFOLLOW));
    if (rc == -ENOENT && call_sees_dropped(call, path, &attributes)) {
        LOCK_SCOPE(&cache->lock);
        dropped_forget(cache, path);
        return 0;
    }
    if (rc != 0 || (rc = or_errno(unlinkat(cache->disk->tree_fd, path, flags))) < 0)
        return rc;
    writeback_note_unlinked(cache->disk, attributes.st_ino);
    ctime_forget(cache->disk, attributes.st_ino);
    LOCK_SCOPE(&cache->lock);
    dropped_forget(cache, path);
    members_note_gone(cache, path);
    members_note_parent(cache, path);
    return 0;
}

int local_unlink(struct cache_call *call, const char *path)
{
    return local_remove(call, path, 0);
}

int local_rmdir(struct cache_call *call, const char *path)
{
    int rc = call_need_filled(call, path);
    return rc < 0 ? rc : local_remove(call, path, AT_REMOVEDIR);
}

static int await_subtree(struct cache_call *call, const char *path)
{
    struct fetch_patience patience = call_patience(call);
    return lister_await_tree(call->cache, path, &patience, NULL);
}

/* A directory must be listed in full before it moves, or its unlisted entries would stay in the
 * archive under the old name. */
static int need_subtree(struct cache_call *call, const char *path)
{
    struct stat attributes;
    if (fstatat(call->cache->disk->tree_fd, path, &attributes, AT_SYMLINK_NOFOLLOW) < 0)
        return file_is_missing(-errno) ? 0 : -errno;
    LOCK_SCOPE(&call->cache->lock);
    return S_ISDIR(attributes.st_mode) && folder_find_unfilled(call->cache, path)
               ? call_defer(call, await_subtree, path)
               : 0;
}

static void note_moved_away(struct cache *cache, const char *path, bool directory)
{
    if (directory)
        members_note_subtree_gone(cache, path);
    else
        members_note_gone(cache, path);
}

int local_rename(struct cache_call *call, const char *from, const char *to, unsigned flags)
{
    int rc = cache_is_view(from) ? -EROFS : call_may_create(call, to);
    if (rc == 0)
        rc = need_subtree(call, from);
    if (rc == 0)
        rc = need_subtree(call, to);
    return rc < 0 ? rc : local_move(call, from, to, flags);
}

int local_move(struct cache_call *call, const char *from, const char *to, unsigned flags)
{
    struct cache *cache = call->cache;
    int tree_fd = cache->disk->tree_fd;
    struct stat moved = {0};
    struct stat replaced = {0};
    if (fstatat(tree_fd, from, &moved, AT_SYMLINK_NOFOLLOW) < 0 ||
        (fstatat(tree_fd, to, &replaced, AT_SYMLINK_NOFOLLOW) < 0 && errno != ENOENT) ||
        renameat2(tree_fd, from, tree_fd, to, flags) < 0)
        return -errno;
    if (moved.st_ino == replaced.st_ino)
        return 0;

    writeback_note_unlinked(cache->disk, replaced.st_ino);
    bool from_directory = S_ISDIR(moved.st_mode);
    bool to_directory = S_ISDIR(replaced.st_mode);
    bool exchange = flags & RENAME_EXCHANGE;
    {
        LOCK_SCOPE(&cache->lock);
        file_note_renamed(cache, from, to, exchange);
        links_note_renamed(cache, from);
        note_moved_away(cache, from, from_directory);
        /* A file renamed over another is that one's next generation. */
        if (to_directory || from_directory || exchange)
            note_moved_away(cache, to, to_directory);
        if (exchange)
            members_note_change(cache, from, CHANGE_REWRITE);
        members_note_parent(cache, from);
        dropped_forget(cache, from);
    }
    call_wrote(call, to);
    if (!from_directory)
        links_note(cache, to);
    return 0;
}
