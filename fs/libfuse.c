#include "fs/libfuse.h"

#include <errno.h>
#include <fcntl.h>
#include <glib.h>
#include <stdint.h>
#include <sys/uio.h>
#include <unistd.h>

#if LIBFUSE_AT_LEAST(14)

static ssize_t splice_reply(int from, off_t *from_offset, int to, off_t *to_offset, size_t length,
                            unsigned flags, G_GNUC_UNUSED void *context)
{
    return splice(from, from_offset, to, to_offset, length, flags);
}

void libfuse_hook(struct fuse_session *session, struct fuse_custom_io hooks)
{
    hooks.splice_send = splice_reply;
    (void)fuse_session_custom_io(session, &hooks, fuse_session_fd(session));
}

#endif

#if LIBFUSE_AT_LEAST(18)

#define OPCODE_STATX 52

struct header {
    uint32_t length;
    int32_t code; /* a request's opcode, or a reply's error */
    uint64_t unique;
};

static ssize_t read_request(int fd, void *buffer, size_t size, G_GNUC_UNUSED void *context)
{
    for (;;) {
        ssize_t length = read(fd, buffer, size);
        const struct header *request = buffer;
        if (length < (ssize_t)sizeof *request || request->code != OPCODE_STATX)
            return length;
        struct header reply = {sizeof reply, -ENOSYS, request->unique};
        if (write(fd, &reply, sizeof reply) < 0 && errno != ENOENT)
            return -1;
    }
}

static ssize_t write_reply(int fd, struct iovec *parts, int count, G_GNUC_UNUSED void *context)
{
    return writev(fd, parts, count);
}

void libfuse_refuse_statx(struct fuse_session *session)
{
    libfuse_hook(session, (struct fuse_custom_io){.read = read_request, .writev = write_reply});
}

#else

void libfuse_refuse_statx(G_GNUC_UNUSED struct fuse_session *session)
{
}

#endif
