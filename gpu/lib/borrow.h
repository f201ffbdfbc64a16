/* Asks a ckptfs daemon for the file that backs one in its mount. fs/control/backing_fd.h has the
 * protocol. The preloaded library uses this too, so it needs nothing else of the loader. */
#pragma once

#include <sys/ioctl.h>

#define TICKET_SIZE 64
#define LOAN_IOCTL _IOW(0xCF, 1, char[TICKET_SIZE])

/* A descriptor, the caller's, of a file with the same bytes as `fd`, which is on FUSE. With
 * LOAN_IOCTL as `request` it is read-only, and outlasts eviction and the daemon. A failure gives a
 * negative errno and sets `why`, and `fd` can still be used in the usual way. */
int borrow_backing_file(int fd, unsigned long request, const char **why);
