#include "cache/disk/mark.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/xattr.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/scope.h"
#include "cache/policy/config.h"

/* A version digit and the content, then for a stub its nonce and mtime in hex, or for a recalled
 * file an "r". That just fits inside an ext4 inode of 256 bytes, so that a stub takes no block. */
#define MARK_NAME CACHE_XATTR_PREFIX "mark"
#define MARK_VERSION '1'
#define PLAIN_LENGTH (1 + TOKEN_LENGTH)
#define NONCE_DIGITS 8
#define STUB_LENGTH (PLAIN_LENGTH + NONCE_DIGITS + 16)
#define UNFILLED "1unfilled"
/* Followed by the errno. A release that does not know this mark refuses the file with EIO. */
#define LOST "1lost"
#define STAMP_NAME CACHE_XATTR_PREFIX "stamp"

/* Serialises temporary changes of mode. Two at once on one file could leave the temporary mode in
 * place. */
static pthread_mutex_t loan_lock = PTHREAD_MUTEX_INITIALIZER;

/* Runs `attempt`. On -EACCES, gives the owner read and write permission, runs it again, and
 * restores the mode. `fd` may be O_PATH. */
static int as_owner(int fd, int (*attempt)(int fd, void *argument), void *argument)
{
    int rc = attempt(fd, argument);
    if (rc != -EACCES)
        return rc;
    LOCK_SCOPE(&loan_lock);
    g_autofree char *link = g_strdup_printf("/proc/self/fd/%d", fd);
    struct stat attributes;
    if (fstat(fd, &attributes) < 0 || chmod(link, attributes.st_mode | S_IRUSR | S_IWUSR) < 0)
        return rc;
    rc = attempt(fd, argument);
    (void)chmod(link, attributes.st_mode);
    return rc;
}

static int try_reopen(int fd, void *flags)
{
    return file_reopen(fd, *(int *)flags);
}

int reopen_as_owner(int fd, int flags)
{
    return as_owner(fd, try_reopen, &flags);
}

int open_as_owner(int root_fd, const char *path, int flags)
{
    int fd = file_open_beneath(root_fd, path, flags, 0);
    if (fd != -EACCES)
        return fd;
    auto_close int handle = file_open_beneath(root_fd, path, O_PATH, 0);
    return handle < 0 ? handle : reopen_as_owner(handle, flags);
}

static int try_read(int fd, void *text)
{
    return or_errno(fgetxattr(fd, MARK_NAME, text, STUB_LENGTH));
}

static int try_write(int fd, void *text)
{
    if (text)
        return or_errno(fsetxattr(fd, MARK_NAME, text, strlen(text), 0));
    return fremovexattr(fd, MARK_NAME) == 0 || errno == ENODATA ? 0 : -errno;
}

static int parse(char *text, int length, struct mark *mark)
{
    *mark = (struct mark){0};
    if (length == -ENODATA || g_str_equal(text, UNFILLED))
        return 0;
    if (length < 0)
        return length == -ERANGE ? -EIO : length;
    if (g_str_has_prefix(text, LOST)) {
        mark->lost = -(int)CLAMP(g_ascii_strtoll(text + strlen(LOST), NULL, 10), 1, 255);
        return 0;
    }
    mark->recalled = length == PLAIN_LENGTH + 1;
    if (text[0] != MARK_VERSION ||
        (length != PLAIN_LENGTH && length != STUB_LENGTH && !mark->recalled))
        return -EIO;
    if (length == STUB_LENGTH) {
        mark->stub = true;
        mark->mtime = (int64_t)g_ascii_strtoull(text + PLAIN_LENGTH + NONCE_DIGITS, NULL, 16);
        text[PLAIN_LENGTH + NONCE_DIGITS] = '\0';
        mark->nonce = (uint32_t)g_ascii_strtoull(text + PLAIN_LENGTH, NULL, 16);
    }
    text[PLAIN_LENGTH] = '\0';
    return token_parse(text + 1, &mark->content) ? 0 : -EIO;
}

int mark_read(int fd, struct mark *mark)
{
    char text[STUB_LENGTH + 1] = "";
    return parse(text, as_owner(fd, try_read, text), mark);
}

int mark_read_path(const char *absolute_path, struct mark *mark)
{
    char text[STUB_LENGTH + 1] = "";
    int length = or_errno(lgetxattr(absolute_path, MARK_NAME, text, STUB_LENGTH));
    if (length != -EACCES)
        return parse(text, length, mark);
    auto_close int handle = or_errno(open(absolute_path, O_PATH | O_NOFOLLOW | O_CLOEXEC));
    struct stat attributes;
    if (handle >= 0 && fstat(handle, &attributes) == 0 && !S_ISREG(attributes.st_mode))
        return parse(text, -ENODATA, mark);
    auto_close int fd = handle < 0 ? handle : reopen_as_owner(handle, O_RDONLY);
    return fd < 0 ? fd : mark_read(fd, mark);
}

int mark_write(int fd, const struct mark *mark)
{
    char text[STUB_LENGTH + 1];
    g_snprintf(text, mark->stub ? sizeof text : PLAIN_LENGTH + 1, "%c%s%08" PRIx32 "%016" PRIx64,
               MARK_VERSION, mark->content.text, mark->nonce, (uint64_t)mark->mtime);
    if (mark->recalled)
        g_strlcat(text, "r", sizeof text);
    if (mark->lost)
        g_snprintf(text, sizeof text, LOST "%d", -mark->lost);
    return as_owner(fd, try_write, mark_exists(mark) || mark->lost ? text : NULL);
}

bool mark_is_unfilled(int directory_fd)
{
    char text[STUB_LENGTH + 1] = "";
    return as_owner(directory_fd, try_read, text) != -ENODATA;
}

int mark_set_unfilled(int directory_fd, bool unfilled)
{
    return as_owner(directory_fd, try_write, unfilled ? (char *)UNFILLED : NULL);
}

static int try_read_stamp(int fd, void *stamp)
{
    return or_errno(fgetxattr(fd, STAMP_NAME, stamp, sizeof(int64_t)));
}

static int try_write_stamp(int fd, void *stamp)
{
    return or_errno(fsetxattr(fd, STAMP_NAME, stamp, sizeof(int64_t), 0));
}

int64_t mark_read_stamp(int fd)
{
    int64_t stamp = 0;
    return as_owner(fd, try_read_stamp, &stamp) == sizeof stamp ? stamp : 0;
}

int mark_write_stamp(int fd, int64_t stamp)
{
    return as_owner(fd, try_write_stamp, &stamp);
}

void mark_apply(const struct mark *mark, struct stat *attributes)
{
    if (mark->stub) {
        attributes->st_mtim = clock_to_timespec(mark->mtime);
        /* If a file has no blocks, tar --sparse archives it as zeros without reading it. */
        attributes->st_blocks = MAX(attributes->st_blocks, 1);
    }
}
