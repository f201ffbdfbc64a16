#include "backends/archive/download.h"

#include <errno.h>

#include "backends/archive/blocks.h"
#include "base/clock.h"
#include "base/crc32c.h"
#include "base/file.h"
#include "base/parallel.h"

/* A mismatch is usually damage in transit, which another try does not repeat. */
#define ATTEMPTS 3
/* libcurl delivers 16 KiB at a time. Large, aligned writes cost the filesystem far less, and this
 * much still stays in the processor's cache. */
#define WRITE_SIZE ((size_t)512 << 10)

/* Slices multiply the requests, so a store that throttles is given none for this long. */
#define SPARING_TIME (10 * MINUTE)

struct slice {
    const struct download *download;
    uint64_t offset;
    uint64_t length;
    uint32_t crc;
    char *buffer; /* the bytes since the last multiple of WRITE_SIZE */
};

struct attempt {
    struct store *store;
    struct slice slices[DOWNLOAD_MAX_SLICES];
};

/* `end` counts from the slice's start. */
static int deliver(struct slice *slice, const char *data, size_t length, uint64_t end)
{
    const struct download *download = slice->download;
    slice->crc = crc32c_extend(end == length ? 0 : slice->crc, data, length);
    if (download->fd < 0)
        return 0;
    if (download->writing)
        pthread_mutex_lock(download->writing);
    int rc = file_write_exactly(download->fd, data, length, slice->offset + end - length);
    if (download->writing)
        pthread_mutex_unlock(download->writing);
    return rc;
}

static int receive(void *context, uint64_t position, const void *data, size_t length)
{
    struct slice *slice = context;
    int rc = 0;
    for (size_t done = 0, count; rc == 0 && done < length; done += count) {
        size_t held = (position + done) % WRITE_SIZE;
        const char *piece = (const char *)data + done;
        count = MIN(length - done, WRITE_SIZE - held);
        uint64_t end = position + done + count;
        bool full = held + count == WRITE_SIZE || end == slice->length;
        if (held > 0 || !full)
            memcpy(slice->buffer + held, piece, count);
        if (full)
            rc = deliver(slice, held > 0 ? slice->buffer : piece, held + count, end);
    }
    return rc;
}

static int read_slice(void *context, size_t index, struct error *error)
{
    struct attempt *attempt = context;
    struct slice *slice = &attempt->slices[index];
    const struct entry *entry = slice->download->entry;
    /* Require the ETag only if there are no checksums. In a copy of the archive the ETags differ,
     * but the checksums still match. */
    const char *etag = entry->crcs ? NULL : entry->etag;
    g_autofree char *buffer = g_malloc(MIN(WRITE_SIZE, slice->length));
    slice->buffer = buffer;
    return attempt->store->ops->read(attempt->store, entry->key, etag, slice->offset, slice->length,
                                     receive, slice, error);
}

static int read_once(struct store *store, const struct download *download, uint32_t *crc,
                     struct error *error)
{
    uint64_t offset = download->block * download->entry->block_size;
    uint64_t length = blocks_length(download->entry, download->block);
    int64_t throttled_at = store->throttled_at;
    bool sparing = throttled_at && clock_steady() - throttled_at < SPARING_TIME;
    unsigned wanted = sparing ? 1 : CLAMP(download->slices, 1, DOWNLOAD_MAX_SLICES);
    uint64_t size = divide_up(divide_up(length, wanted), WRITE_SIZE) * WRITE_SIZE;
    struct attempt attempt = {.store = store};
    unsigned count = 0;
    for (uint64_t at = 0; at < length; at += size)
        attempt.slices[count++] =
            (struct slice){.download = download, .offset = offset + at, MIN(size, length - at)};

    int rc = parallel_run(count, count, read_slice, &attempt, error);
    *crc = 0;
    for (unsigned i = 0; i < count; i++)
        *crc = crc32c_join(*crc, attempt.slices[i].crc, attempt.slices[i].length);
    return rc;
}

int download_block(struct store *store, const struct download *download, struct error *error)
{
    const struct entry *entry = download->entry;
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        uint32_t crc;
        int rc = read_once(store, download, &crc, error);
        if (download->crc)
            *download->crc = crc;
        if (rc < 0 || !entry->crcs || crc == blocks_crc(entry, download->block))
            return rc;
    }
    return error_set(error, -EBADMSG,
                     "%s/%s does not match its checksum at byte %" G_GUINT64_FORMAT,
                     store->location, entry->key, download->block * entry->block_size);
}
