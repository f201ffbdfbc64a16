/* Fetches blocks of an object and checks them. Blocks on the store, and is thread-safe. */
#pragma once

#include <pthread.h>

#include "backends/archive/manifest.h"
#include "backends/store.h"

#define DOWNLOAD_MAX_SLICES 8

/* One block, or a span of adjacent ones. */
struct download {
    uint64_t block;
    int fd; /* gets each block at its own offset; negative to check it only */
    /* Locked around each write, or NULL. The kernel serializes writes to one file anyway, and
     * threads that wait there spin instead of sleeping. */
    pthread_mutex_t *writing;
    unsigned slices; /* up to this many connections may share a lone block; 0 means 1 */

    /* The blocks after `block` that the same request fetches. They must be of BLOCK_BYTES. As each
     * block but the last passes its check, `arrived` is called, and the span then begins at the
     * next. */
    unsigned more;
    void (*arrived)(struct download *download);

    /* Results. */
    uint32_t crc;       /* of `block` */
    int64_t block_time; /* what one connection needs for BLOCK_BYTES after the first, or 0 */
};

/* After a failure, the range of what remains of the span has undefined contents in the file.
 * -EBADMSG if its first block does not match its checksum. */
int download_blocks(struct store *store, const struct entry *entry, struct download *download,
                    struct error *error);
