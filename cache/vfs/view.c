#include "cache/vfs/view.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>

#include "base/file.h"
#include "base/path.h"
#include "base/scope.h"

static const struct view *const views[] = {&tiers_view, &weights_view};

static const struct view *find(const char *path)
{
    for (size_t i = 0; i < G_N_ELEMENTS(views); i++)
        if (path_within(path, views[i]->name))
            return views[i];
    return NULL;
}

static const char *below_name(const char *path)
{
    path += strcspn(path, "/");
    return path + (*path == '/');
}

bool cache_is_view(const char *path)
{
    return find(path) != NULL;
}

const char *cache_view_target(const char *path)
{
    const struct view *view = find(path);
    return view ? view->target(below_name(path)) : path;
}

int view_stat(struct cache_call *call, const char *path, struct stat *attributes)
{
    return find(path)->stat(call, below_name(path), attributes);
}

int view_open(struct cache_call *call, const char *path, struct exported **file)
{
    const struct view *view = find(path);
    return view && view->open ? view->open(call, below_name(path), file) : 0;
}

/* In the form that getdents64() gives. */
void view_add_entry(GByteArray *entries, const char *name, ino_t inode, mode_t mode)
{
    struct dirent64 entry = {.d_ino = inode, .d_type = IFTODT(mode)};
    size_t length = offsetof(struct dirent64, d_name) + strlen(name) + 1;
    entry.d_reclen = (length + _Alignof(struct dirent64) - 1) & ~(_Alignof(struct dirent64) - 1);
    entry.d_off = entries->len + entry.d_reclen;
    g_strlcpy(entry.d_name, name, sizeof entry.d_name);
    g_byte_array_append(entries, (const guint8 *)&entry, entry.d_reclen);
}

int view_opendir(struct cache_call *call, const char *path)
{
    g_autoptr(GByteArray) entries = g_byte_array_new();
    int rc = find(path)->list(call, below_name(path), entries);
    return rc < 0 ? rc : view_open_entries(entries);
}

int view_open_entries(const GByteArray *entries)
{
    auto_close int fd = or_errno(memfd_create("listing", MFD_CLOEXEC));
    int rc = fd < 0 || !entries ? fd : file_write_exactly(fd, entries->data, entries->len, 0);
    return rc < 0 ? rc : steal_fd(&fd);
}

int view_replace(int fd, int listing)
{
    auto_close int owned = listing;
    return owned < 0 ? owned : dup3(owned, fd, O_CLOEXEC) < 0 ? -errno : 0;
}

int view_readdir(int fd, off_t offset, void *entries, size_t size)
{
    int length = or_errno(pread(fd, entries, size, offset));
    int whole = 0;
    while (length - whole > (int)offsetof(struct dirent64, d_name)) {
        const struct dirent64 *entry = (const void *)((const char *)entries + whole);
        /* The caller can seek anywhere, even into a name. */
        if (entry->d_off != offset + whole + entry->d_reclen || entry->d_reclen > length - whole)
            break;
        whole += entry->d_reclen;
    }
    return length < 0 ? length : whole;
}
