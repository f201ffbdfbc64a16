#include "base/socket.h"

#include "base/scope.h"

int socket_listen(const struct addrinfo *place, int backlog)
{
    auto_close int fd =
        or_errno(socket(place->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (fd < 0)
        return fd;
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) < 0 ||
        bind(fd, place->ai_addr, place->ai_addrlen) < 0 || listen(fd, backlog) < 0)
        return -errno;
    return steal_fd(&fd);
}
