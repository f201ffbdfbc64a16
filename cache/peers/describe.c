#include "cache/peers/describe.h"

#include "base/file.h"
#include "base/path.h"
#include "cache/disk/tree.h"
#include "cache/model/contents.h"
#include "cache/model/members.h"
#include "cache/vfs/local.h"

int describe_stat(struct shared_run *run, const char *path, struct stat *attributes)
{
    g_autofree char *parent = path_parent(path);
    auto_close int fd =
        file_open_beneath(run->cache->disk->tree_fd, parent, O_PATH | O_DIRECTORY, 0);
    int rc =
        fd < 0
            ? fd
            : or_errno(fstatat(fd, path_or_dot(path_name(path)), attributes, AT_SYMLINK_NOFOLLOW));
    return rc == -ELOOP || rc == -ENOTDIR ? -ENOENT : rc;
}

static bool is_committed(struct cache *cache, const struct token *content)
{
    LOCK_SCOPE(&cache->lock);
    const struct holder *source = contents_source(cache, content);
    return source && unit_is_save(source->unit);
}

/* A file that cannot be read goes without, and gives its error to whoever reads it. */
static GBytes *read_text(struct cache *cache, int fd, size_t size)
{
    struct cache_file *file = NULL;
    g_autofree char *text = g_malloc(size + 1);
    if (local_file_adopt(cache, or_errno(fcntl(fd, F_DUPFD_CLOEXEC, 0)), O_RDONLY, &file) < 0)
        return NULL;
    int rc = file_read_exactly(fd, text, size, 0);
    local_file_close(file);
    return rc < 0 ? NULL : g_bytes_new_take(g_steal_pointer(&text), size);
}

int describe_file(struct shared_run *run, const char *path, bool with_text, struct peer_file **file)
{
    struct cache *cache = run->cache;
    g_autoptr(GPtrArray) entries = g_ptr_array_new_with_free_func((GDestroyNotify)entry_free);
    g_autoptr(GHashTable) stubs = g_hash_table_new(NULL, NULL);
    struct stat attributes;
    int rc = describe_stat(run, path, &attributes);
    /* The stamp is read first, so that it is never newer than what is described. */
    bool regular = rc == 0 && S_ISREG(attributes.st_mode);
    auto_close int fd =
        regular ? open_as_owner(cache->disk->tree_fd, path, O_RDONLY | O_NONBLOCK) : -1;
    int64_t stamp = fd >= 0 ? mark_read_stamp(fd) : 0;
    if (rc == 0)
        rc = regular && fd < 0 ? fd
                               : tree_describe(cache->disk, "", path, false, entries,
                                               &(struct tree_marks){.stubs = stubs});
    if (rc < 0 || entries->len == 0)
        return rc < 0 ? rc : -ENOENT;

    struct entry *entry = entries->pdata[0];
    struct peer_file *made = *file = peer_file_new(path);
    made->mode = (attributes.st_mode & S_IFMT) | entry->mode;
    made->uid = entry->uid;
    made->gid = entry->gid;
    made->mtime = entry->mtime;
    made->size = regular ? entry->size : (uint64_t)attributes.st_size;
    made->inode = attributes.st_ino;
    made->target = g_steal_pointer(&entry->target);
    made->xattrs = g_steal_pointer(&entry->xattrs);
    made->owner = run->rank;
    made->stamp = stamp;
    made->archived = entry->content.text[0] && is_committed(cache, &entry->content);
    if (with_text && regular && made->size <= PEER_MAX_TEXT && g_hash_table_size(stubs) == 0)
        made->text = read_text(cache, fd, made->size);
    return 0;
}

bool describe_is_own(struct shared_run *run, const struct peer_file *file)
{
    struct cache *cache = run->cache;
    if (file->stamp || file->archived)
        return file->stamp != 0;
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = members_owner(cache, file->path);
    /* A pointer without a stamp came with its checkpoint. */
    return !g_hash_table_contains(cache->links, file->path) &&
           (!unit || unit_is_dirty(unit) ||
            (unit->reason != REASON_RECOVERED && !unit_is_orphan(unit)));
}

bool describe_has_committed(struct shared_run *run, const struct peer_file *file)
{
    struct stat attributes;
    struct mark mark;
    return describe_stat(run, file->path, &attributes) == 0 &&
           tree_stat(run->cache->disk, file->path, &attributes, &mark) == 0 && mark_exists(&mark) &&
           (uint64_t)attributes.st_size == file->size &&
           clock_from_timespec(attributes.st_mtim) == file->mtime;
}
