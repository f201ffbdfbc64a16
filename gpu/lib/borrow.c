#include "borrow.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <unistd.h>

#define REQUEST "{\"version\":1,\"command\":\"borrow\",\"path\":\"\"}\n"
#define PATIENCE_SECONDS 30

static int connect_to(const struct sockaddr_un *address)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    struct timeval patience = {.tv_sec = PATIENCE_SECONDS};
    if (setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0 &&
        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) == 0 &&
        connect(fd, (const struct sockaddr *)address, sizeof *address) == 0)
        return fd;
    close(fd);
    return -1;
}

static bool send_text(int socket, const char *text)
{
    size_t length = strlen(text);
    return send(socket, text, length, MSG_NOSIGNAL) == (ssize_t)length;
}

static int connect_as_owner(const char *cache)
{
    int directory = open(cache, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0)
        return -1;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/control.sock", directory);
    int socket = connect_to(&address);
    close(directory);
    return socket;
}

static int connect_as_guest(int fd)
{
    char invitation[128] = "", greeting[160], owner[16];
    if (fgetxattr(fd, "user.ckptfs.invitation", invitation, sizeof invitation - 1) < 0)
        return -1;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (sscanf(invitation, "%100s %*s %15s", address.sun_path + 1, owner) != 2 ||
        strncmp(invitation, "ckptfs-", strlen("ckptfs-")) != 0)
        return -1;
    int socket = connect_to(&address);
    if (socket < 0)
        return -1;

    /* Check who is listening: in another network namespace, any process could have bound this
     * address. */
    struct ucred peer;
    char listener[16] = "";
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0)
        snprintf(listener, sizeof listener, "%u", peer.uid);
    snprintf(greeting, sizeof greeting, "{\"invitation\":\"%s\"}\n", invitation);
    if (strcmp(listener, owner) == 0 && send_text(socket, greeting))
        return socket;
    close(socket);
    return -1;
}

static bool ask_for_ticket(int socket, char ticket[TICKET_SIZE])
{
    if (!send_text(socket, REQUEST))
        return false;
    char line[128] = "";
    for (size_t length = 0; !strchr(line, '\n');) {
        ssize_t got = TEMP_FAILURE_RETRY(recv(socket, line + length, sizeof line - 1 - length, 0));
        if (got <= 0 || (length += (size_t)got) == sizeof line - 1)
            return false;
    }
    return sscanf(line, "{\"ticket\":\"%63[^\"]", ticket) == 1;
}

static int receive_descriptor(int socket)
{
    int fd = -1;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_LEN(sizeof fd)];
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    if (recvmsg(socket, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT) != 1)
        return -1;
    const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof fd))
        memcpy(&fd, CMSG_DATA(header), sizeof fd);
    return fd;
}

static const char *explain_refusal(int code)
{
    switch (code) {
    case ENODATA:
        return "it is being fetched from the archive";
    case EPERM:
        return "the daemon lends files to other users only as root, on Linux 5.12 or later";
    default:
        return strerror(code);
    }
}

static int refuse(int code, const char *cause, const char **why)
{
    *why = cause;
    return -code;
}

static int exchange(int socket, int fd, unsigned long request, const char **why)
{
    char ticket[TICKET_SIZE] = "";
    if (!ask_for_ticket(socket, ticket))
        return refuse(EPROTO, "its daemon is busy, or too old to lend files", why);
    if (ioctl(fd, request, ticket) < 0)
        return refuse(errno, explain_refusal(errno), why);
    int backing = receive_descriptor(socket);
    return backing >= 0 ? backing : refuse(EPROTO, "no descriptor arrived", why);
}

int borrow_backing_file(int fd, unsigned long request, const char **why)
{
    char cache[PATH_MAX] = "";
    if (fgetxattr(fd, "user.ckptfs.control", cache, sizeof cache - 1) < 0)
        return refuse(ENOTSUP, "it is on FUSE, and no ckptfs daemon answers for it", why);
    int socket = connect_as_owner(cache);
    if (socket < 0)
        socket = connect_as_guest(fd);
    if (socket < 0)
        return refuse(ECONNREFUSED, "its daemon's socket cannot be reached from here", why);
    int backing = exchange(socket, fd, request, why);
    close(socket);
    return backing;
}
