#include "backends/archive/download.h"

#include <errno.h>
#include <fcntl.h>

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

/* One request. */
struct slice {
    struct attempt *attempt;
    uint64_t offset;
    uint64_t length;
    uint64_t checked; /* bytes of blocks that have arrived, which a retry must not write again */
    uint32_t crc;     /* of the bytes after those */
    char *buffer;     /* the bytes since the last multiple of WRITE_SIZE */
    int64_t began;    /* when its first byte came */
    int64_t duration;
};

struct attempt {
    struct store *store;
    const struct entry *entry;
    struct download *download;
    struct slice slices[DOWNLOAD_MAX_SLICES];
};

static bool is_sound(const struct entry *entry, uint64_t block, uint32_t crc)
{
    return !entry->crcs || crc == blocks_crc(entry, block);
}

static int write_piece(const struct slice *slice, const char *data, size_t length, uint64_t start)
{
    const struct download *download = slice->attempt->download;
    if (download->writing)
        pthread_mutex_lock(download->writing);
    /* Otherwise ext4 accounts for each page separately, which costs more than copying it. */
    if (start == 0 && slice->length > WRITE_SIZE)
        (void)fallocate(download->fd, FALLOC_FL_KEEP_SIZE, (off_t)slice->offset,
                        (off_t)slice->length);
    int rc = file_write_exactly(download->fd, data, length, slice->offset + start);
    if (download->writing)
        pthread_mutex_unlock(download->writing);
    return rc;
}

/* `end` counts from the slice's start. */
static int deliver(struct slice *slice, const char *data, size_t length, uint64_t end)
{
    struct download *download = slice->attempt->download;
    if (end <= slice->checked)
        return 0;
    slice->crc = crc32c_extend(end - length == slice->checked ? 0 : slice->crc, data, length);
    int rc = download->fd < 0 ? 0 : write_piece(slice, data, length, end - length);
    if (rc < 0 || download->more == 0 || end % BLOCK_BYTES != 0)
        return rc;
    if (!is_sound(slice->attempt->entry, download->block, slice->crc))
        return -EBADMSG;
    download->arrived(download);
    download->block++;
    download->more--;
    slice->checked = end;
    return 0;
}

static int receive(void *context, uint64_t position, const void *data, size_t length)
{
    struct slice *slice = context;
    slice->began = position == 0 ? clock_steady() : slice->began;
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
    const struct entry *entry = attempt->entry;
    /* Require the ETag only if there are no checksums. In a copy of the archive the ETags differ,
     * but the checksums still match. */
    const char *etag = entry->crcs ? NULL : entry->etag;
    g_autofree char *buffer = g_malloc(MIN(WRITE_SIZE, slice->length));
    slice->buffer = buffer;
    int rc = attempt->store->ops->read(attempt->store, entry->key, etag, slice->offset,
                                       slice->length, receive, slice, error);
    slice->duration = clock_steady() - slice->began;
    return rc;
}

static int read_once(struct store *store, const struct entry *entry, struct download *download,
                     struct error *error)
{
    uint64_t offset = download->block * entry->block_size;
    uint64_t length =
        download->more * BLOCK_BYTES + blocks_length(entry, download->block + download->more);
    bool whole = download->more > 0 || store_is_throttling(store);
    unsigned wanted = whole ? 1 : CLAMP(download->slices, 1, DOWNLOAD_MAX_SLICES);
    uint64_t size = divide_up(divide_up(length, wanted), WRITE_SIZE) * WRITE_SIZE;
    struct attempt attempt = {.store = store, .entry = entry, .download = download};
    unsigned count = 0;
    for (uint64_t at = 0; at < length; at += size)
        attempt.slices[count++] =
            (struct slice){.attempt = &attempt, .offset = offset + at, MIN(size, length - at)};

    int rc = parallel_run(count, count, read_slice, &attempt, error);
    if (rc < 0)
        return rc;
    int64_t duration = 1;
    download->crc = 0;
    for (const struct slice *slice = attempt.slices; slice < attempt.slices + count; slice++) {
        download->crc = crc32c_join(download->crc, slice->crc, slice->length - slice->checked);
        duration += slice->duration;
    }
    if (length >= BLOCK_BYTES)
        download->block_time = (int64_t)divide_up((uint64_t)duration, length / BLOCK_BYTES);
    return is_sound(entry, download->block, download->crc) ? 0 : -EBADMSG;
}

int download_blocks(struct store *store, const struct entry *entry, struct download *download,
                    struct error *error)
{
    for (int mismatches = 0; mismatches < ATTEMPTS;) {
        uint64_t first = download->block;
        int rc = read_once(store, entry, download, error);
        if (rc != -EBADMSG)
            return rc;
        mismatches = download->block == first ? mismatches + 1 : 1;
    }
    return error_set(error, -EBADMSG,
                     "%s/%s does not match its checksum at byte %" G_GUINT64_FORMAT,
                     store->location, entry->key, download->block * entry->block_size);
}
