/* Fetches one block of an object and checks it. Blocks on the store, and is thread-safe. */
#pragma once

#include <pthread.h>

#include "backends/archive/manifest.h"
#include "backends/store.h"

#define DOWNLOAD_MAX_SLICES 8

struct download {
    const struct entry *entry;
    uint64_t block;
    int fd; /* gets the block at its own offset; negative to check it only */
    /* Locked around each write, or NULL. The kernel serializes writes to one file anyway, and
     * threads that wait there spin instead of sleeping. */
    pthread_mutex_t *writing;
    unsigned slices; /* up to this many connections share the block; 0 means 1 */
    uint32_t *crc;   /* gets the block's checksum; may be NULL */
};

/* After a failure, the block's range in the file has undefined contents. -EBADMSG if the block does
 * not match its checksum. */
int download_block(struct store *store, const struct download *download, struct error *error);
