/* The functions of tree.h that only read. */
#include <fcntl.h>
#include <linux/limits.h>
#include <sys/xattr.h>

#include "base/file.h"
#include "base/json.h"
#include "base/path.h"
#include "cache/disk/held.h"
#include "cache/disk/tree.h"
#include "cache/disk/writeback.h"

int tree_stat(struct disk *disk, const char *path, struct stat *attributes, struct mark *mark)
{
    /* Read the mark first. A fetch restores the mtime before it clears the stub's mark, so this
     * order always gives the true mtime. */
    struct mark own;
    mark = mark ? mark : &own;
    g_autofree char *absolute = path_join(disk->tree_path, path);
    int rc = mark_read_path(absolute, mark);
    if (rc == 0)
        rc = or_errno(fstatat(disk->tree_fd, path_or_dot(path), attributes, AT_SYMLINK_NOFOLLOW));
    if (rc != 0)
        return rc;
    held_apply(disk, mark, attributes);
    int failure = writeback_unmarked_loss(disk, attributes->st_ino);
    if (failure < 0)
        *mark = (struct mark){.lost = failure};
    return 0;
}

uint64_t tree_local_bytes(const struct mark *mark, const struct stat *attributes)
{
    uint64_t size = (uint64_t)attributes->st_size;
    uint64_t allocated = (uint64_t)attributes->st_blocks * 512;
    return mark->stub ? MIN(size, allocated) : size;
}

static int read_xattrs(const char *absolute, json_t **xattrs)
{
    int length = or_errno(llistxattr(absolute, NULL, 0));
    g_autofree char *names = length > 0 ? g_malloc(XATTR_LIST_MAX) : NULL;
    length = names ? or_errno(llistxattr(absolute, names, XATTR_LIST_MAX)) : length;
    for (int at = 0; names && at < length; at += (int)strlen(names + at) + 1) {
        const char *name = names + at;
        if (!g_str_has_prefix(name, "user.") || g_str_has_prefix(name, CACHE_XATTR_PREFIX))
            continue;
        g_autofree char *value = g_malloc(XATTR_SIZE_MAX);
        int size = or_errno(lgetxattr(absolute, name, value, XATTR_SIZE_MAX));
        if (size == -ENODATA || size == -EACCES)
            continue;
        if (size < 0)
            return size;
        g_autoptr(GBytes) bytes = g_bytes_new(value, (size_t)size);
        *xattrs = *xattrs ? *xattrs : json_object();
        json_object_set_new(*xattrs, name, json_from_bytes(bytes));
    }
    return MIN(length, 0);
}

struct walk {
    struct disk *disk;
    const char *directory;
    bool deep;
    GPtrArray *entries;
    struct tree_marks *marks;
};

static int describe(const struct walk *walk, const char *relative, unsigned depth)
{
    g_autofree char *path = path_join(walk->directory, relative);
    g_autofree char *absolute = path_join(walk->disk->tree_path, path);
    struct stat attributes;
    struct mark mark;
    int rc = tree_stat(walk->disk, path, &attributes, &mark);
    mode_t mode = rc < 0 ? 0 : attributes.st_mode;
    if (!S_ISREG(mode) && !S_ISDIR(mode) && !S_ISLNK(mode))
        return rc;
    if (depth > TREE_MAX_DEPTH || walk->entries->len >= TREE_MAX_ENTRIES)
        return -E2BIG;

    struct entry *entry = g_new(struct entry, 1);
    *entry = (struct entry){
        .path = g_strdup(relative),
        .type = S_ISREG(mode)   ? ENTRY_FILE
                : S_ISDIR(mode) ? ENTRY_DIRECTORY
                                : ENTRY_SYMLINK,
        .mode = mode & 07777,
        .uid = attributes.st_uid,
        .gid = attributes.st_gid,
        .mtime = clock_from_timespec(attributes.st_mtim),
        .target = S_ISLNK(mode) ? g_file_read_link(absolute, NULL) : NULL,
        .size = S_ISREG(mode) ? (uint64_t)attributes.st_size : 0,
        .content = mark.content,
    };
    g_ptr_array_add(walk->entries, entry);
    if (mark.stub && walk->marks)
        g_hash_table_add(walk->marks->stubs, entry);
    if (mark.lost && walk->marks) {
        walk->marks->lost = entry;
        walk->marks->failure = mark.lost;
    }
    rc = read_xattrs(absolute, &entry->xattrs);
    if (rc < 0)
        return rc;
    if (S_ISLNK(mode) && !entry->target)
        return -ENOENT;
    if (!S_ISDIR(mode) || !walk->deep)
        return 0;

    g_autoptr(GPtrArray) names = NULL;
    rc = file_list(walk->disk->tree_fd, path, &names);
    for (guint i = 0; rc == 0 && i < names->len; i++) {
        g_autofree char *child = path_join(relative, names->pdata[i]);
        rc = describe(walk, child, depth + 1);
    }
    return rc;
}

int tree_describe(struct disk *disk, const char *directory, const char *name, bool deep,
                  GPtrArray *entries, struct tree_marks *marks)
{
    return describe(&(struct walk){disk, directory, deep, entries, marks}, name, 0);
}

void tree_measure(struct disk *disk, const char *top, const char *path, struct usage *usage)
{
    g_autofree char *relative = path_join(top, path);
    g_autofree char *absolute = path_join(disk->config->directory, relative);
    struct stat attributes;
    struct mark mark;
    g_autoptr(GPtrArray) names = NULL;
    if (lstat(absolute, &attributes) < 0)
        return;
    if (S_ISREG(attributes.st_mode) && mark_read_path(absolute, &mark) == 0) {
        usage->bytes += (uint64_t)attributes.st_size;
        usage->local_bytes += tree_local_bytes(&mark, &attributes);
        usage->allocated_bytes += (uint64_t)attributes.st_blocks * 512;
        usage->files++;
        usage->stubs += mark.stub;
    } else if (S_ISDIR(attributes.st_mode) && file_list(disk->root_fd, relative, &names) == 0) {
        FOR_EACH (char, name, names)
            tree_measure(disk, relative, name, usage);
    }
}
