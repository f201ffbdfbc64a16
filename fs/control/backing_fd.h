/* Lends the descriptor of a backing file to a client that has the file open in the mount.
 *
 *   1. The client sends the request CONTROL_BORROW, and is sent {ticket}.
 *   2. It calls ioctl(its descriptor, LOAN_IOCTL, the ticket). The kernel gives the daemon the
 *      handle of that open file, which proves that the client has access. An ioctl on another
 *      filesystem's descriptor, or on an O_PATH one, never reaches the daemon.
 *   3. Unless the ioctl fails, a newline with the lent descriptor attached is waiting on the
 *      socket.
 *
 * A ticket works once, and only while its connection lasts.
 *
 * The client's descriptor is not sent over the socket, because the daemon would have to close it,
 * and that sends a request to the descriptor's filesystem. A killed daemon would wait for its own
 * reply, and a live one could be stalled by a FUSE server that a guest runs.
 *
 * The client, gpu/lib/borrow.c, is released separately from the daemon, so none of this may
 * change. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/ioctl.h>

#include "fs/libfuse.h"

/* Padded with zeros. */
struct loan_ticket {
    char text[64];
};

/* Fails with ENOKEY for an unknown ticket, and otherwise as cache_file_lend() does. */
#define LOAN_IOCTL _IOW(0xCF, 1, struct loan_ticket)

/* Serves CONTROL_BORROW on `socket`, until the client hangs up or `deadline` passes. */
void loans_offer(int socket, bool to_guest, int64_t deadline);

/* Adds the handler of the ioctl. */
void serve_loans(struct fuse_lowlevel_ops *handlers);
