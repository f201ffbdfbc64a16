/* The calls of local.h on open files. */
#include "cache/vfs/file.h"

#include <fcntl.h>

#include "base/file.h"
#include "base/path.h"
#include "cache/disk/held.h"
#include "cache/disk/writeback.h"
#include "cache/model/contents.h"
#include "cache/model/dropped.h"
#include "cache/model/links.h"
#include "cache/model/members.h"
#include "cache/model/series.h"
#include "cache/vfs/call.h"
#include "cache/vfs/copy_on_write.h"
#include "cache/vfs/exporter.h"
#include "cache/vfs/local.h"
#include "cache/vfs/view.h"
#include "formats/pointer.h"

#define KEPT_FLAGS (O_ACCMODE | O_SYNC | O_DSYNC)

/* Few programs expect EINTR from a file, so a signal interrupts only a read that has waited this
 * long. */
#define INTERRUPTIBLE_AFTER (2 * SECOND)

struct cache_file {
    struct cache *cache;
    int fd;
    ino_t inode;
    struct stub *stub;         /* NULL if it was opened with all its bytes */
    struct exported *exported; /* or NULL */
    bool writer;
    bool exact; /* nothing is read ahead for it */
    char *path; /* a writer's, to tell the sealer when it closes; under the cache's lock */
    /* As local_file_path() last found them; under the cache's lock. */
    off_t seen_size;
    int64_t seen_mtime;
};

/* -EIO for a file that the disk has lost or damaged. */
static int check_readable(struct cache *cache, int fd, const struct stat *attributes)
{
    struct mark mark;
    int rc = mark_read(fd, &mark);
    if (rc < 0 || mark.lost || writeback_check(cache->disk, attributes->st_ino) < 0)
        return rc < 0 ? rc : -EIO;
    LOCK_SCOPE(&cache->lock);
    return contents_fit_size(cache, &mark.content, (uint64_t)attributes->st_size) ? 0 : -EIO;
}

/* Takes `fd`. */
static int wrap(struct cache *cache, int fd, const char *path, int flags, struct cache_file **file)
{
    auto_close int owned = fd;
    bool writer = open_writes(flags);
    struct stat attributes;
    struct stub *stub = NULL;
    int rc = or_errno(fstat(fd, &attributes));
    if (rc == 0 && !S_ISREG(attributes.st_mode))
        rc = -ESTALE;
    if (rc == 0 && (flags & O_ACCMODE) != O_WRONLY && !(writer && attributes.st_size == 0))
        rc = check_readable(cache, fd, &attributes);
    if (rc == 0)
        rc = writer ? writeback_open(cache->disk, fd, attributes.st_ino)
                    : fetch_open(cache, fd, &stub);
    if (rc < 0)
        return rc;
    *file = g_new(struct cache_file, 1);
    **file = (struct cache_file){.cache = cache,
                                 .fd = steal_fd(&owned),
                                 .inode = attributes.st_ino,
                                 .stub = stub,
                                 .writer = writer,
                                 .seen_size = -1,
                                 .exact = flags & O_DSYNC,
                                 .path = writer ? g_strdup(path) : NULL};
    LOCK_SCOPE(&cache->lock);
    g_hash_table_add(cache->open_files->all, *file);
    if (writer)
        g_hash_table_add(cache->open_files->writers, *file);
    return 0;
}

/* Prefetches the unit's small files that are called `name`, or if that is NULL, those of one node's
 * part. */
static void request_small_files(struct cache *cache, const struct unit *unit, const char *name,
                                unsigned part)
{
    if (!unit->sealed || !unit_is_evicted(unit))
        return;
    FOR_EACH (struct entry, entry, unit->sealed->entries)
        if (entry->size > 0 && entry->size < SMALL_FILE &&
            (name ? g_str_equal(path_name(entry->path), name) : entry->part == part))
            fetch_ahead(cache, &entry->content);
}

static bool is_first_time(struct series *series, const char *what)
{
    return series && g_hash_table_add(series->prefetched, g_strdup(what));
}

/* A program that opens one small file of a checkpoint usually opens the others next. Orbax opens
 * the same file in every other checkpoint. Prefetching both saves a round trip for each file. If
 * many nodes wrote the checkpoint, only rank 0's part and this file's part are prefetched. */
static void anticipate(struct cache *cache, const char *path, const struct entry *source)
{
    if (source->size >= SMALL_FILE)
        return;
    LOCK_SCOPE(&cache->lock);
    struct unit *unit = members_owner(cache, path);
    if (!unit || !unit_is_save(unit))
        return;
    if (!unit->anticipated)
        request_small_files(cache, unit, NULL, 0);
    unit->anticipated = true;
    g_autofree char *part = g_strdup_printf("%s/%u", unit->name, source->part);
    if (source->part > 0 && is_first_time(unit->series, part))
        request_small_files(cache, unit, NULL, source->part);
    if (is_first_time(unit->series, path_name(path)))
        FOR_EACH (struct unit, other, unit->series->units)
            request_small_files(cache, other, path_name(path), 0);
}

static void drop_privileges(int fd)
{
    struct stat attributes;
    if (fstat(fd, &attributes) < 0)
        return;
    mode_t privileges = S_ISUID | (attributes.st_mode & S_IXGRP ? S_ISGID : 0);
    if (attributes.st_mode & privileges)
        (void)fchmod(fd, attributes.st_mode & 07777 & ~privileges);
}

static int open_to_write(struct cache_call *call, const char *path, int flags)
{
    struct cache *cache = call->cache;
    int rc = writable_prepare(call, path, flags);
    if (rc < 0)
        return rc;
    int fd = open_as_owner(cache->disk->tree_fd, path, flags & (KEPT_FLAGS | O_TRUNC));
    if (fd >= 0 && call->uid != 0)
        drop_privileges(fd);
    LOCK_SCOPE(&cache->lock);
    members_note_change(
        cache, path, (flags & (O_APPEND | O_TRUNC)) == O_APPEND ? CHANGE_EXTEND : CHANGE_REWRITE);
    return fd;
}

static int create(struct cache_call *call, const char *path, int flags, mode_t mode)
{
    int rc = call_may_create(call, path);
    if (rc < 0)
        return rc;
    int fd = file_open_beneath(call->cache->disk->tree_fd, path,
                               (flags & KEPT_FLAGS) | O_CREAT | O_EXCL, mode);
    if (fd >= 0)
        call_created(call, path);
    return fd;
}

/* Takes `exported`. */
static int wrap_exported(struct cache *cache, struct exported *exported, struct cache_file **file)
{
    *file = g_new(struct cache_file, 1);
    **file = (struct cache_file){
        .cache = cache, .fd = exported_placeholder(exported), .exported = exported};
    LOCK_SCOPE(&cache->lock);
    g_hash_table_add(cache->open_files->all, *file);
    return 0;
}

int local_file_open(struct cache_call *call, const char *path, int flags, mode_t mode,
                    struct cache_file **file)
{
    struct cache *cache = call->cache;
    if (cache_is_view(path) && (open_writes(flags) || flags & O_CREAT))
        return -EROFS;
    struct exported *exported = NULL;
    int opened = view_open(call, path, &exported);
    if (opened < 0 || exported)
        return opened ?: wrap_exported(cache, exported, file);
    path = cache_view_target(path);
    if (call_need_fresh(call, path, true))
        return CACHE_RETRY;
    int fd = flags & O_CREAT ? create(call, path, flags, mode) : -EEXIST;
    if (fd == -EEXIST && (flags & (O_CREAT | O_EXCL)) != (O_CREAT | O_EXCL))
        fd = open_writes(flags) ? open_to_write(call, path, flags)
                                : open_as_owner(cache->disk->tree_fd, path, O_RDONLY | O_NONBLOCK);
    struct stat dropped;
    if (fd == -ENOENT && open_writes(flags) && call_sees_dropped(call, path, &dropped)) {
        /* The kernel then looks the name up again, and can create it. */
        LOCK_SCOPE(&cache->lock);
        dropped_forget(cache, path);
        return -ESTALE;
    }
    int rc = fd < 0 ? fd : wrap(cache, fd, path, flags, file);
    if (rc == 0 && (*file)->stub)
        anticipate(cache, path, fetch_entry((*file)->stub));
    return rc;
}

int local_file_open_unnamed(struct cache_call *call, const char *directory, int flags, mode_t mode,
                            struct cache_file **file)
{
    struct disk *disk = call->cache->disk;
    auto_close int fd =
        cache_is_view(directory)
            ? -EROFS
            : file_open_beneath(disk->tree_fd, directory, (flags & KEPT_FLAGS) | O_TMPFILE, mode);
    if (fd < 0)
        return fd;
    struct stat above;
    bool inherits =
        fstatat(disk->tree_fd, path_or_dot(directory), &above, 0) == 0 && above.st_mode & S_ISGID;
    if (call->uid != disk->uid || call->gid != disk->gid)
        (void)!fchown(fd, call->uid, inherits ? above.st_gid : call->gid);
    return wrap(call->cache, steal_fd(&fd), NULL, flags, file);
}

int local_file_link(struct cache_call *call, struct cache_file *file, const char *path)
{
    struct cache *cache = call->cache;
    int rc = call_may_create(call, path) ?: file_link(file->fd, cache->disk->tree_fd, path);
    if (rc < 0)
        return rc;
    call_wrote(call, path);
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct cache_file, writer, cache->open_files->writers)
        if (writer->inode == file->inode && !writer->path)
            writer->path = g_strdup(path);
    return 0;
}

int local_file_adopt(struct cache *cache, int fd, int flags, struct cache_file **file)
{
    return fd < 0 ? fd : wrap(cache, fd, NULL, flags, file);
}

struct cache *local_file_cache(const struct cache_file *file)
{
    return file->cache;
}

bool local_file_is_writer(const struct cache_file *file)
{
    return file->writer;
}

char *local_file_path(struct cache_file *file, bool *changed)
{
    struct cache *cache = file->cache;
    struct stat named;
    LOCK_SCOPE(&cache->lock);
    if (!file->path || fstatat(cache->disk->tree_fd, file->path, &named, AT_SYMLINK_NOFOLLOW) < 0 ||
        named.st_ino != file->inode)
        return NULL;
    int64_t mtime = clock_from_timespec(named.st_mtim);
    *changed = named.st_size != file->seen_size || mtime != file->seen_mtime;
    file->seen_size = named.st_size;
    file->seen_mtime = mtime;
    return g_strdup(file->path);
}

int cache_file_reopen(struct cache_file *file, int flags, struct cache_file **again)
{
    if (file->exported)
        return -ESTALE;
    struct mark mark = {0};
    int rc = open_writes(flags) ? mark_read(file->fd, &mark) : 0;
    if (rc < 0 || mark_exists(&mark))
        return rc < 0 ? rc : -ESTALE;
    return local_file_adopt(file->cache, reopen_as_owner(file->fd, flags & (KEPT_FLAGS | O_TRUNC)),
                            flags, again);
}

void local_file_close(struct cache_file *file)
{
    struct cache *cache = file->cache;
    struct stat attributes;
    bool may_point = file->writer && fstat(file->fd, &attributes) == 0 && attributes.st_size > 0 &&
                     attributes.st_size <= POINTER_MAX_SIZE;
    close(file->fd);
    if (file->writer)
        writeback_close(cache->disk, file->inode);
    fetch_close(cache, file->stub);
    if (file->exported)
        exported_close(file->exported);
    {
        LOCK_SCOPE(&cache->lock);
        g_hash_table_remove(cache->open_files->all, file);
        g_hash_table_remove(cache->open_files->writers, file);
        if (file->path)
            members_note_change(cache, file->path, CHANGE_CLOSE);
    }
    if (file->path && may_point && pointer_has_name(path_name(file->path)))
        links_note(cache, file->path);
    g_free(file->path);
    g_free(file);
}

int cache_file_fd(const struct cache_file *file)
{
    return file->fd;
}

bool cache_file_is_local(struct cache_file *file)
{
    return file->stub ? fetch_is_complete(file->stub) : !file->exported;
}

bool cache_file_is_exported(const struct cache_file *file)
{
    return file->exported != NULL;
}

int cache_file_read(struct cache_call *call, struct cache_file *file, uint64_t offset,
                    size_t length, cache_sink *sink, void *context)
{
    return exported_read(call, file->exported, offset, length, sink, context);
}

struct read_wait {
    struct fetch_patience caller;
    int64_t began;
};

static int check_reader(void *context)
{
    const struct read_wait *wait = context;
    return clock_steady() - wait->began < INTERRUPTIBLE_AFTER
               ? 0
               : wait->caller.check(wait->caller.context);
}

int cache_file_await(struct cache_call *call, struct cache_file *file, uint64_t offset,
                     uint64_t length)
{
    struct read_wait wait = {call_patience(call), clock_steady()};
    struct fetch_patience patience = {check_reader, &wait};
    if (!file->stub)
        return 0;
    int rc = (file->exact ? fetch_exactly : fetch_range)(file->cache, file->stub, offset, length,
                                                         &patience, NULL);
    return call_errno(rc);
}

int cache_file_sync(struct cache_file *file, bool data_only)
{
    return file->exported ? 0 : writeback_sync(file->cache->disk, file->fd, data_only);
}

int cache_file_stat(struct cache_file *file, struct stat *attributes)
{
    if (file->exported)
        return exported_stat(file->exported, attributes);
    struct mark mark = {0};
    int rc = file->writer ? 0 : mark_read(file->fd, &mark);
    if (rc == 0)
        rc = or_errno(fstat(file->fd, attributes));
    if (rc == 0)
        held_apply(file->cache->disk, &mark, attributes);
    return rc;
}

static bool move_path(char **path, const char *from, const char *to)
{
    if (!*path || !path_within(*path, from))
        return false;
    g_autofree char *before = *path;
    *path = g_strconcat(to, before + strlen(from), NULL);
    return true;
}

void file_note_renamed(struct cache *cache, const char *from, const char *to, bool exchange)
{
    FOR_EACH_VALUE (struct cache_file, file, cache->open_files->writers)
        if (!move_path(&file->path, from, to) && exchange)
            move_path(&file->path, to, from);
}

void file_close_all(struct cache *cache)
{
    g_autoptr(GList) files = g_hash_table_get_values(cache->open_files->all);
    for (const GList *at = files; at; at = at->next)
        local_file_close(at->data);
}

struct open_files *open_files_new(void)
{
    struct open_files *files = g_new(struct open_files, 1);
    *files = (struct open_files){g_hash_table_new(NULL, NULL), g_hash_table_new(NULL, NULL)};
    return files;
}

void open_files_free(struct open_files *files)
{
    g_hash_table_unref(files->all);
    g_hash_table_unref(files->writers);
    g_free(files);
}
