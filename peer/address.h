/* Where a node listens for its peers. An address is numeric: "10.0.0.7:4000" or "[fd00::7]:4000".
 * Returned strings are the caller's. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

#define ADDRESS_ADVICE                                                                          \
    "give each node a --peer-address HOST[:PORT] that the others can reach, and open that TCP " \
    "port"

/* Resolves `given`, which is HOST, HOST:PORT or :PORT, or NULL. Without a host, it takes the first
 * of `interfaces`, in the syntax of NCCL_SOCKET_IFNAME, and if that is NULL, this host's name.
 * Without a port, the port is 0. */
int address_choose(const char *given, const char *interfaces, char **address, struct error *error);
/* Returns a listening socket, which the caller closes. `*bound` is the address with its port. */
int address_listen(const char *address, char **bound, struct error *error);
/* Whether it is numeric, and so safe in a URL. */
bool address_is_valid(const char *address);
