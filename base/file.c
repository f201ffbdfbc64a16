#include "base/file.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"

int file_open_beneath(int root_fd, const char *path, int flags, mode_t mode)
{
    struct open_how how = {
        .flags = (unsigned)(flags | O_CLOEXEC | O_NOFOLLOW),
        .mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? mode & 07777 : 0,
        .resolve = RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS,
    };
    return or_errno(syscall(SYS_openat2, root_fd, path_or_dot(path), &how, sizeof how));
}

int file_reopen(int fd, int flags)
{
    char link[32];
    g_snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return or_errno(open(link, flags | O_CLOEXEC));
}

int file_link(int fd, int directory_fd, const char *name)
{
    char link[32];
    g_snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return or_errno(linkat(AT_FDCWD, link, directory_fd, name, AT_SYMLINK_FOLLOW));
}

/* fchmodat() refuses AT_SYMLINK_NOFOLLOW before glibc 2.32. */
int file_chmod(int root_fd, const char *path, mode_t mode)
{
    auto_close int fd = file_open_beneath(root_fd, path, O_PATH, 0);
    struct stat found;
    int rc = fd < 0 ? fd : or_errno(fstat(fd, &found));
    if (rc < 0 || S_ISLNK(found.st_mode))
        return rc < 0 ? rc : -EOPNOTSUPP;
    char link[32];
    g_snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return or_errno(chmod(link, mode));
}

int file_read_exactly(int fd, void *buffer, size_t length, uint64_t offset)
{
    for (size_t done = 0; done < length;) {
        ssize_t count = TEMP_FAILURE_RETRY(
            pread(fd, (char *)buffer + done, length - done, (off_t)(offset + done)));
        if (count <= 0)
            return count < 0 ? -errno : -ENODATA;
        done += (size_t)count;
    }
    return 0;
}

int file_write_exactly(int fd, const void *buffer, size_t length, uint64_t offset)
{
    for (size_t done = 0; done < length;) {
        ssize_t count = TEMP_FAILURE_RETRY(
            pwrite(fd, (const char *)buffer + done, length - done, (off_t)(offset + done)));
        if (count < 0)
            return -errno;
        done += (size_t)count;
    }
    return 0;
}

int file_copy(int from, int to)
{
    off_t read_at = 0;
    off_t write_at = 0;
    ssize_t count;
    do
        count = TEMP_FAILURE_RETRY(copy_file_range(from, &read_at, to, &write_at, 1 << 30, 0));
    while (count > 0);
    return or_errno(count);
}

int file_visit(int root_fd, const char *path, file_visitor *visit, void *context)
{
    auto_close int fd = file_open_beneath(root_fd, path, O_RDONLY | O_DIRECTORY, 0);
    if (fd < 0)
        return fd;
    DIR *directory = fdopendir(fd);
    if (!directory)
        return -errno;
    steal_fd(&fd);

    const struct dirent *entry;
    while (errno = 0, (entry = readdir(directory)))
        if (!g_str_equal(entry->d_name, ".") && !g_str_equal(entry->d_name, ".."))
            visit(context, dirfd(directory), entry);
    int rc = -errno;
    closedir(directory);
    return rc;
}

static void add_name(void *names, int directory_fd G_GNUC_UNUSED, const struct dirent *entry)
{
    g_ptr_array_add(names, g_strdup(entry->d_name));
}

int file_list(int root_fd, const char *path, GPtrArray **names)
{
    g_autoptr(GPtrArray) found = g_ptr_array_new_with_free_func(g_free);
    int rc = file_visit(root_fd, path, add_name, found);
    if (rc < 0)
        return rc;
    g_ptr_array_sort(found, text_compare);
    *names = g_steal_pointer(&found);
    return 0;
}

int file_remove_tree(int root_fd, const char *path)
{
    if (unlinkat(root_fd, path, 0) == 0 || errno == ENOENT)
        return 0;
    if (errno != EISDIR)
        return -errno;

    /* Without root, a read-only directory cannot be emptied. */
    (void)fchmodat(root_fd, path, S_IRWXU, 0);
    g_autoptr(GPtrArray) names = NULL;
    int rc = file_list(root_fd, path, &names);
    if (rc < 0)
        return rc;
    FOR_EACH (char, name, names) {
        g_autofree char *child = path_join(path, name);
        rc = file_remove_tree(root_fd, child);
        if (rc < 0)
            return rc;
    }
    return or_errno(unlinkat(root_fd, path, AT_REMOVEDIR));
}

int file_check_writeback(int fd)
{
    /* The range lies past the end of any file, so there is no page to wait for. */
    return or_errno(sync_file_range(fd, INT64_MAX - 1, 1, SYNC_FILE_RANGE_WAIT_BEFORE));
}

bool file_is_full(int rc)
{
    return rc == -ENOSPC || rc == -EDQUOT;
}

bool file_is_missing(int rc)
{
    return rc == -ENOENT || rc == -ENOTDIR || rc == -ELOOP;
}
