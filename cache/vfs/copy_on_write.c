/* Keeps the sealed bytes in the cheapest way that applies:
 *   - If nothing needs them, or the archive has them, the link in held/ is deleted.
 *   - If the writer truncates the file, the tree gets a new, empty file. Earlier readers keep the
 *     old one.
 *   - Otherwise held/ gets a copy.
 * A stub is first fetched whole, unless it is being truncated. */
#include "cache/vfs/copy_on_write.h"

#include <fcntl.h>

#include "base/file.h"
#include "base/path.h"
#include "cache/disk/ctime.h"
#include "cache/disk/held.h"
#include "cache/disk/tree.h"
#include "cache/model/contents.h"
#include "cache/model/members.h"
#include "cache/vfs/call.h"

static int fetch_first(struct cache_call *call, const char *path)
{
    struct cache *cache = call->cache;
    struct stub *stub = NULL;
    auto_close int fd = open_as_owner(cache->disk->tree_fd, path, O_RDONLY | O_NONBLOCK);
    int rc = file_is_missing(fd) ? 0 : fd < 0 ? fd : fetch_open(cache, fd, &stub);
    struct fetch_patience patience = call_patience(call);
    if (stub)
        rc = fetch_whole(cache, stub, &patience, NULL);
    fetch_close(cache, stub);
    return rc;
}

static int copy_first(struct cache_call *call, const char *path)
{
    struct mark mark;
    auto_close int fd = open_as_owner(call->cache->disk->tree_fd, path, O_RDONLY | O_NONBLOCK);
    int rc = fd < 0 ? fd : mark_read(fd, &mark);
    if (rc != 0 || !mark_exists(&mark) || mark.stub)
        return file_is_missing(rc) ? 0 : rc;
    CTIME_SCOPE(call->cache->disk, fd, NULL);
    return held_unshare(call->cache->disk, fd, &mark.content);
}

static int replace_with_empty(struct cache *cache, const char *path)
{
    g_autofree char *directory = path_parent(path);
    g_autoptr(GPtrArray) entries = g_ptr_array_new_with_free_func((GDestroyNotify)entry_free);
    int rc = tree_describe(cache->disk, directory, path_name(path), false, entries, NULL);
    if (rc < 0 || entries->len == 0)
        return rc < 0 ? rc : -ENOENT;
    struct entry *entry = entries->pdata[0];
    entry->content = (struct token){""};
    struct token name = token_new();
    auto_close int fd = tree_make_file(cache->disk, name.text, entry);
    rc = fd < 0 ? fd : tree_replace_file(cache->disk, name.text, path);
    if (rc < 0)
        tree_delete_one(cache->disk, name.text);
    return rc;
}

enum claim {
    CLAIM_NONE,
    CLAIM_ARCHIVED, /* a save has the bytes, and so does the archive */
    CLAIM_SOLE,
};

static enum claim find_claim(struct cache *cache, const struct token *content)
{
    LOCK_SCOPE(&cache->lock);
    if (!contents_are_sealed(cache, content, true))
        return CLAIM_NONE;
    const struct holder *source = contents_source(cache, content);
    bool safe = source && source->manifest->state == MANIFEST_CURRENT;
    const GPtrArray *holders = contents_holders(cache, content);
    FOR_EACH (struct holder, holder, holders)
        safe &= holder->archived || unit_is_archived(holder->unit);
    return safe ? CLAIM_ARCHIVED : CLAIM_SOLE;
}

/* Whether the removal of the mark must be synced. Overwritten bytes can reach the disk before it
 * does, and after a power cut the file would still look sealed. Truncating and appending are safe,
 * because they change the size, and the journal orders that after the removal. */
static bool needs_sync(struct cache *cache, const struct mark *mark, int flags)
{
    LOCK_SCOPE(&cache->lock);
    return !(flags & O_TRUNC) && (flags & (O_ACCMODE | O_APPEND)) != (O_WRONLY | O_APPEND) &&
           contents_were_synced(cache, &mark->content);
}

/* `shared` is true if held/ links to this same inode. */
static int remove_mark(struct cache *cache, const char *path, const struct mark *mark, bool shared,
                       int flags)
{
    auto_close int fd = open_as_owner(cache->disk->tree_fd, path, O_RDONLY);
    if (fd < 0)
        return fd;
    CTIME_SCOPE(cache->disk, fd, NULL);
    int rc = shared ? or_errno(unlinkat(cache->disk->held_fd, mark->content.text, 0)) : 0;
    if (rc == 0)
        rc = mark_write(fd, &(struct mark){0});
    if (rc == 0 && needs_sync(cache, mark, flags))
        rc = or_errno(fsync(fd));
    if (rc < 0 && mark_write(fd, mark) == 0 && shared)
        (void)held_link(cache->disk, fd, &mark->content);
    LOCK_SCOPE(&cache->lock);
    members_touch_holders(cache, &mark->content);
    return rc;
}

int writable_prepare(struct cache_call *call, const char *path, int flags)
{
    struct cache *cache = call->cache;
    struct mark mark;
    struct stat attributes;
    LOCK_SCOPE(&cache->disk->mark_lock);
    int rc = tree_stat(cache->disk, path, &attributes, &mark);
    if (rc == 0 && mark.lost && flags & O_TRUNC)
        return replace_with_empty(cache, path);
    if (rc < 0 || !mark_exists(&mark))
        return rc;

    struct held held = held_look(cache->disk, &mark.content);
    if (held.failure < 0)
        return held.failure;
    bool shared = held.inode == attributes.st_ino;
    enum claim claim = shared ? find_claim(cache, &mark.content) : CLAIM_NONE;
    if (flags & O_TRUNC && attributes.st_nlink == 1 && (mark.stub || claim != CLAIM_NONE))
        return replace_with_empty(cache, path);
    if (mark.stub)
        return call_defer(call, fetch_first, path);
    if (claim == CLAIM_SOLE)
        return call_defer(call, copy_first, path);
    cache->rewrites++;
    return remove_mark(cache, path, &mark, shared, flags);
}
