/* How the preloaded library gets a descriptor of a backing file to put in the place of its own.
 *
 *   1. After each open, it calls SWAP_OFFER_IOCTL with the open's flags. That succeeds if the
 * daemon would lend the file, and otherwise fails with SWAP_DECLINED.
 *   2. It borrows the file as backing_fd.h describes, but with SWAP_IOCTL. The descriptor has the
 *      access mode of the library's own.
 *
 * The library and the daemon may be of different releases, so none of this may change. */
#pragma once

#include <errno.h>
#include <stdint.h>
#include <sys/ioctl.h>

#define CKPTFS_IOCTL_TYPE 0xCF
#define SWAP_OFFER_IOCTL _IOW(CKPTFS_IOCTL_TYPE, 2, int32_t)
#define SWAP_IOCTL _IOW(CKPTFS_IOCTL_TYPE, 3, char[64])
#define SWAP_DECLINED ENODATA
