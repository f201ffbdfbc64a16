/* Reads one piece into a host buffer, with pread(). */
#pragma once

#include "plan.h"

/* `direct` says that `fd` has O_DIRECT. Adds the bytes that it was given to `*transferred`. Returns
 * a negative errno, which is -ENODATA if the file ends too soon. */
int read_piece(int fd, bool direct, const struct piece *piece, char *buffer, uint64_t *transferred);
