#include "fs/passthrough.h"

#include <fcntl.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

#include "base/file.h"
#include "base/scope.h"

/* The kernel's ABI is spelled out here because distributions ship headers older than kernels. */
struct backing_map {
    int32_t fd;
    uint32_t flags;
    uint64_t padding;
};
#define BACKING_OPEN _IOW(229, 1, struct backing_map)
#define BACKING_CLOSE _IOW(229, 2, uint32_t)

static struct {
    int device;
    bool wanted;
    bool offered;
    bool in_use;
    bool direct_io_maps;
    char reason[200];
} state;

#if LIBFUSE_AT_LEAST(17)

static void intercept(G_GNUC_UNUSED struct fuse_session *session)
{
}

void passthrough_negotiate(struct fuse_conn_info *connection)
{
    fuse_set_feature_flag(connection, FUSE_CAP_HANDLE_KILLPRIV_V2);
    fuse_set_feature_flag(connection, FUSE_CAP_PARALLEL_DIROPS);
    state.direct_io_maps = fuse_set_feature_flag(connection, FUSE_CAP_DIRECT_IO_ALLOW_MMAP);
    state.offered = state.wanted && fuse_set_feature_flag(connection, FUSE_CAP_PASSTHROUGH);
}

static void name_backing(struct fuse_file_info *info, int backing_id)
{
    info->backing_id = backing_id;
}

#elif LIBFUSE_AT_LEAST(14)

/* This libfuse does not know the newer flags, so I/O hooks add them to its replies. */

enum {
    OPCODE_INIT = 26,
    OPCODE_CREATE = 35,
    OPCODE_TMPFILE = 51,
    INIT_PARALLEL_DIROPS = 1 << 18,
    INIT_HANDLE_KILLPRIV_V2 = 1 << 28,
    INIT_EXTENDED = 1 << 30,
    INIT2_DIRECT_IO_ALLOW_MMAP = 1 << 4,
    INIT2_PASSTHROUGH = 1 << 5,
    OPEN_PASSTHROUGH = 1 << 7,
};

struct init_request {
    uint32_t length, opcode, rest_of_header[8];
    uint32_t major, minor, max_readahead, flags, flags2;
};

struct init_reply {
    uint32_t major, minor, max_readahead, flags, limits[4], flags2, max_stack_depth;
};

struct open_reply {
    uint64_t handle;
    uint32_t flags;
    int32_t backing_id;
};

/* One thread reads, handles and answers a request, so these apply to the thread's next reply. */
static _Thread_local struct init_request offer;
static _Thread_local int next_backing_id;

static ssize_t read_request(int fd, void *buffer, size_t size, G_GNUC_UNUSED void *context)
{
    ssize_t length = read(fd, buffer, size);
    struct init_request *request = buffer;
    /* The two have the same form, and this libfuse knows only one. */
    if (length >= (ssize_t)offsetof(struct init_request, major) &&
        request->opcode == OPCODE_TMPFILE)
        request->opcode = OPCODE_CREATE;
    if (length >= (ssize_t)offsetof(struct init_request, flags2) && request->opcode == OPCODE_INIT)
        memcpy(&offer, request, MIN((size_t)length, sizeof offer));
    return length;
}

static void amend_init(struct init_reply *reply)
{
    reply->flags |= offer.flags & (INIT_PARALLEL_DIROPS | INIT_HANDLE_KILLPRIV_V2 | INIT_EXTENDED);
    if (!(offer.flags & INIT_EXTENDED))
        return;
    state.direct_io_maps = offer.flags2 & INIT2_DIRECT_IO_ALLOW_MMAP;
    reply->flags2 |= offer.flags2 & INIT2_DIRECT_IO_ALLOW_MMAP;
    state.offered = state.wanted && (offer.flags2 & INIT2_PASSTHROUGH);
    if (state.offered) {
        reply->flags2 |= INIT2_PASSTHROUGH;
        reply->max_stack_depth = 1;
    }
}

static ssize_t write_reply(int fd, struct iovec *parts, int count, G_GNUC_UNUSED void *context)
{
    const struct iovec *body = &parts[count - 1];
    if (offer.opcode == OPCODE_INIT && body->iov_len >= sizeof(struct init_reply))
        amend_init(body->iov_base);
    if (next_backing_id) {
        /* The replies to OPEN and to CREATE both end with this struct. */
        struct open_reply *reply = (void *)((char *)body->iov_base + body->iov_len - sizeof *reply);
        reply->flags |= OPEN_PASSTHROUGH;
        reply->backing_id = next_backing_id;
    }
    offer.opcode = 0;
    next_backing_id = 0;
    return writev(fd, parts, count);
}

static void intercept(struct fuse_session *session)
{
    libfuse_hook(session, (struct fuse_custom_io){.read = read_request, .writev = write_reply});
}

void passthrough_negotiate(G_GNUC_UNUSED struct fuse_conn_info *connection)
{
}

static void name_backing(G_GNUC_UNUSED struct fuse_file_info *info, int backing_id)
{
    next_backing_id = backing_id;
}

#else

static void intercept(G_GNUC_UNUSED struct fuse_session *session)
{
}

void passthrough_negotiate(G_GNUC_UNUSED struct fuse_conn_info *connection)
{
}

static void name_backing(G_GNUC_UNUSED struct fuse_file_info *info, G_GNUC_UNUSED int backing_id)
{
}

#endif

void passthrough_attach(struct fuse_session *session, bool wanted)
{
    state.device = fuse_session_fd(session);
    state.wanted = wanted;
    intercept(session);
}

/* Why passthrough cannot be used, or NULL. It tries a registration, because negotiation succeeds
 * even where every registration will be refused. */
static char *find_obstacle(const char *directory)
{
    if (!state.wanted)
        return g_strdup("--no-passthrough was given");
    if (!LIBFUSE_AT_LEAST(14))
        return g_strdup("passthrough needs a build with libfuse 3.14 or later");
    if (!state.offered)
        return g_strdup("the kernel offers no passthrough; it needs Linux 6.9 or later");

    auto_close int fd = or_errno(open(directory, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
    int id = fd < 0 ? fd : passthrough_register(fd);
    if (id == -EPERM)
        return g_strdup("passthrough needs CAP_SYS_ADMIN; mount as root, outside user namespaces");
    if (id == -ELOOP)
        return g_strdup("the cache is on a stacked filesystem such as overlayfs; use ext4 or XFS");
    if (id < 0)
        return g_strdup_printf("a trial of passthrough failed: %s", g_strerror(-id));
    passthrough_unregister(id);
    return NULL;
}

void passthrough_probe(const char *directory)
{
    g_autofree char *obstacle = find_obstacle(directory);
    state.in_use = !obstacle;
    g_strlcpy(state.reason, obstacle ? obstacle : "the kernel reads and writes local files itself",
              sizeof state.reason);
}

bool passthrough_in_use(void)
{
    return state.in_use;
}

const char *passthrough_reason(void)
{
    return state.reason;
}

bool passthrough_direct_io_maps(void)
{
    return state.direct_io_maps;
}

int passthrough_register(int fd)
{
    /* The kernel keeps the registered file open, and a writable one would block the lease that
     * sealing takes. For each open, the kernel reopens the file with the application's access
     * mode. */
    auto_close int read_only = file_reopen(fd, O_RDONLY);
    if (read_only < 0)
        return read_only;
    return or_errno(ioctl(state.device, BACKING_OPEN, &(struct backing_map){.fd = read_only}));
}

void passthrough_unregister(int backing_id)
{
    /* Fails only when the connection has gone, and the registration with it. */
    (void)ioctl(state.device, BACKING_CLOSE, &(uint32_t){(uint32_t)backing_id});
}

int passthrough_reply_open(fuse_req_t req, const struct fuse_entry_param *entry,
                           struct fuse_file_info *info, int backing_id)
{
    name_backing(info, backing_id);
    return entry ? fuse_reply_create(req, entry, info) : fuse_reply_open(req, info);
}
