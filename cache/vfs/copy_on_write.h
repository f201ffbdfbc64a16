/* A marked file never changes, so it is separated from its sealed generation before it is
 * written. */
#pragma once

#include "cache/vfs.h"

/* Called inside cache_enter(). On success the file at `path` has no mark, and may be a different
 * inode than before. O_TRUNC in `flags` means that its bytes are about to be discarded. May return
 * CACHE_RETRY. */
int writable_prepare(struct cache_call *call, const char *path, int flags);
