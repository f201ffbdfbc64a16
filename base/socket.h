/* TCP sockets. */
#pragma once

#include <netdb.h>

/* Returns a non-blocking listening descriptor, which is the caller's, or a negative errno. */
int socket_listen(const struct addrinfo *place, int backlog);
