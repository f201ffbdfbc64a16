/* Each file is begun (or found in the journal), then all parts of all files share one set of
 * threads, then each file is finished. A part is read twice, for its checksums and to be sent, and
 * the store refuses it unless both reads agree.
 *
 * After a failure the multipart uploads stay open, and the next call sends only what the journal
 * lacks. If the store has lost an upload, its journal entries go and the next call starts over. */
#include "backends/archive/upload.h"

#include <errno.h>
#include <stdatomic.h>

#include "backends/archive/blocks.h"
#include "backends/archive/object.h"
#include "backends/archive/record.h"
#include "base/clock.h"
#include "base/parallel.h"
#include "base/scope.h"

/* Uploads larger than this run at low priority. Smaller ones end too soon to disturb other
 * programs, and should not be delayed on a busy machine. */
#define GENTLE_FROM (UINT64_C(16) << 20)
#define SLOW_CONNECTION (UINT64_C(5) << 20) /* bytes a second */
#define LATECOMERS 32
#define TURN_POLL (10 * MILLISECOND)

struct outgoing {
    struct entry *entry;
    const struct store_write *write;
    uint64_t part_size;
    unsigned part_count;
    bool stored;    /* before this call */
    char *upload;   /* NULL unless multipart */
    uint32_t *crcs; /* of each block; a part writes only its own */
    struct store_part *parts;
};

struct piece {
    struct outgoing *file;
    unsigned index;
};

struct batch {
    struct store *store;
    const struct upload_source *source;
    struct outgoing *files;
    GArray *pieces;
    uint64_t retries; /* the store's count of retries when the batch began */
    uint64_t sent;    /* the store's count of bytes sent when the batch began */
    unsigned connections;
    uint64_t wave; /* the bytes in flight when each connection sends one part */
    atomic_uint running;
    atomic_bool failed;
};

static char *journal_name(const struct entry *entry, const char *what)
{
    return g_strconcat(entry->id.text, "/", what, NULL);
}

static char *recall(const struct upload_source *source, const struct entry *entry, const char *what)
{
    g_autofree char *name = journal_name(entry, what);
    return source->recall(source->context, name);
}

static void remember(const struct upload_source *source, const struct entry *entry,
                     const char *what, const char *value)
{
    g_autofree char *name = journal_name(entry, what);
    source->remember(source->context, name, value);
}

int upload_abandon(struct store *store, const struct upload_source *source,
                   const struct entry *entry, struct error *error)
{
    g_autofree char *key = recall(source, entry, "key");
    if (!key)
        return 0;
    /* With no id, the reply to the request that began it was never recorded. */
    g_autofree char *upload = recall(source, entry, "upload");
    int rc = store->ops->upload_abort(store, key, upload, error);
    /* Some policies allow no abort. The bucket's lifecycle rules are then the only remedy. */
    if (rc < 0 && rc != -EACCES && rc != -ENOENT)
        return rc;
    source->forget(source->context, entry->id.text);
    return 0;
}

static int begin_file(void *context, size_t index, struct error *error)
{
    struct batch *batch = context;
    struct outgoing *file = &batch->files[index];
    const struct entry *entry = file->entry;
    if (file->stored || file->part_count == 1)
        return 0;

    g_autofree char *key = recall(batch->source, entry, "key");
    if (g_strcmp0(key, entry->key) == 0)
        file->upload = recall(batch->source, entry, "upload");
    if (file->upload)
        return 0;
    int rc = upload_abandon(batch->store, batch->source, entry, error);
    if (rc < 0)
        return rc;
    remember(batch->source, entry, "key", entry->key);
    rc = batch->store->ops->upload_begin(batch->store, entry->key, file->write, &file->upload,
                                         error);
    if (rc == 0)
        remember(batch->source, entry, "upload", file->upload);
    return rc;
}

static bool same_file(int left, int right)
{
    struct stat first;
    struct stat second;
    return fstat(left, &first) == 0 && fstat(right, &second) == 0 && first.st_ino == second.st_ino;
}

/* Checksums a part, and returns the descriptor that it read. It starts again if the entry's bytes
 * moved to another file meanwhile, since the first file may then have changed. */
static int checksum_part(const struct upload_source *source, const struct entry *entry,
                         const struct store_body *body, uint32_t *crcs)
{
    auto_close int fd = source->open(source->context, entry);
    while (fd >= 0) {
        int rc = blocks_checksum(fd, body->offset, body->length, BLOCK_BYTES, crcs);
        auto_close int before = steal_fd(&fd);
        fd = source->open(source->context, entry);
        if (fd >= 0 && same_file(before, fd))
            return rc < 0 ? rc : steal_fd(&fd);
    }
    return fd;
}

static int send_part(struct batch *batch, struct outgoing *file, unsigned index,
                     const struct store_body *body, struct error *error)
{
    /* The journal name includes the part's number, size and CRC, so that a resumed upload never
     * reuses a part with other bytes. */
    g_autofree char *name =
        g_strdup_printf("%u-%" G_GUINT64_FORMAT "-%08x", index, file->part_size, body->crc32c);
    struct store_part *part = &file->parts[index];
    *part =
        (struct store_part){recall(batch->source, file->entry, name), body->length, body->crc32c};
    if (part->etag)
        return 0;
    int rc = batch->store->ops->upload_part(batch->store, file->entry->key, file->upload, index + 1,
                                            file->part_size, body, &part->etag, error);
    if (rc == 0)
        remember(batch->source, file->entry, name, part->etag);
    if (rc == -ENOENT)
        batch->source->forget(batch->source->context, file->entry->id.text);
    return rc;
}

/* If the entry already has checksums, as in a loose file's note, the bytes sent must match them. */
static int check_promise(const struct outgoing *file, struct error *error)
{
    const struct entry *entry = file->entry;
    for (uint64_t block = 0; entry->crcs && block < blocks_count(entry); block++) {
        const uint32_t *crcs = file->crcs + block * entry->block_size / BLOCK_BYTES;
        if (blocks_join(crcs, blocks_length(entry, block)) != blocks_crc(entry, block))
            return error_set(error, SOURCE_SPOILED, "%s changed while it was read", entry->path);
    }
    return 0;
}

static int send_whole(struct batch *batch, struct outgoing *file, const struct store_body *body,
                      struct error *error)
{
    struct entry *entry = file->entry;
    int rc = check_promise(file, error);
    if (rc == 0)
        rc = batch->store->ops->put(batch->store, entry->key, body, file->write, &entry->etag,
                                    error);
    return object_check_written(batch->store, rc, entry->key, &entry->id, &entry->etag);
}

static int send_piece(void *context, size_t index, struct error *error)
{
    struct batch *batch = context;
    struct piece piece = g_array_index(batch->pieces, struct piece, index);
    struct outgoing *file = piece.file;
    struct entry *entry = file->entry;

    struct store_body body = {.offset = piece.index * file->part_size,
                              .cancelled = batch->source->cancelled};
    body.length = MIN(file->part_size, entry->size - body.offset);
    uint32_t *crcs = file->crcs + body.offset / BLOCK_BYTES;
    auto_close int fd = checksum_part(batch->source, entry, &body, crcs);
    if (fd < 0)
        return error_set(error, SOURCE_SPOILED, "cannot read %s: %s", entry->path, g_strerror(-fd));
    body.fd = fd;
    body.crc32c = blocks_join(crcs, body.length);

    int rc = 0;
    if (file->upload)
        rc = send_part(batch, file, piece.index, &body, error);
    else if (!file->stored)
        rc = send_whole(batch, file, &body, error);
    if (rc == 0)
        batch->source->advance(batch->source->context, body.length);
    return rc;
}

/* Parts that start together end together, and the link then idles while the server stores them. To
 * fill that gap, LATECOMERS more connections start gradually while the first parts send their last
 * quarter. Returns whether another part may start now. */
static bool take_turn(struct batch *batch)
{
    uint64_t quarter = batch->wave / 4;
    uint64_t sent = CLAMP(batch->store->bytes_sent - batch->sent, 3 * quarter, 4 * quarter);
    uint64_t allowed = batch->connections + LATECOMERS * (sent - 3 * quarter) / quarter;
    for (unsigned running = batch->running; running < allowed;)
        if (atomic_compare_exchange_weak(&batch->running, &running, running + 1))
            return true;
    return false;
}

static int send_in_turn(void *context, size_t index, struct error *error)
{
    struct batch *batch = context;
    while (!take_turn(batch))
        clock_sleep(TURN_POLL);
    int rc = batch->failed ? 0 : send_piece(batch, index, error);
    if (rc < 0)
        batch->failed = true;
    batch->running--;
    return rc;
}

static int finish_file(void *context, size_t index, struct error *error)
{
    struct batch *batch = context;
    struct outgoing *file = &batch->files[index];
    struct entry *entry = file->entry;
    int rc = check_promise(file, error);
    if (!entry->crcs) {
        entry->block_size = BLOCK_BYTES;
        entry->crcs = g_bytes_new(file->crcs, blocks_count(entry) * sizeof *file->crcs);
    }
    if (file->part_count == 1)
        return rc;

    /* An earlier call stored the object, but may have been stopped before it cleared the
     * journal. */
    if (file->stored)
        return rc < 0 ? rc : upload_abandon(batch->store, batch->source, entry, error);

    if (rc == 0) {
        rc = batch->store->ops->upload_finish(batch->store, entry->key, file->upload, file->parts,
                                              file->part_count, file->write, &entry->etag, error);
        rc = object_check_written(batch->store, rc, entry->key, &entry->id, &entry->etag);
    }
    /* If the request to begin the upload was retried, it may have left a second, empty upload
     * open. */
    if (rc == 0 && batch->store->retries != batch->retries)
        (void)batch->store->ops->upload_abort(batch->store, entry->key, NULL, &(struct error){""});
    if (rc == 0)
        batch->source->forget(batch->source->context, entry->id.text);
    else if (rc != -ETIMEDOUT && rc != -ECANCELED)
        (void)upload_abandon(batch->store, batch->source, entry, &(struct error){""});
    return rc;
}

static void plan_file(struct batch *batch, struct outgoing *file, const struct upload *upload)
{
    file->entry = upload->entry;
    file->write = &upload->write;
    file->stored = upload->entry->etag != NULL;
    file->part_size = blocks_part_size(upload->entry->size);
    file->part_count = (unsigned)MAX(1, divide_up(upload->entry->size, file->part_size));
    file->crcs = g_new0(uint32_t, divide_up(upload->entry->size, BLOCK_BYTES) + 1);
    file->parts = g_new0(struct store_part, file->part_count);
    for (struct piece piece = {file, 0}; piece.index < file->part_count; piece.index++)
        g_array_append_val(batch->pieces, piece);
}

static void clear_file(struct outgoing *file)
{
    for (unsigned i = 0; i < file->part_count; i++)
        g_free(file->parts[i].etag);
    g_free(file->parts);
    g_free(file->crcs);
    g_free(file->upload);
}

/* Under a bandwidth limit, use no more connections than the rate needs, because every part in
 * flight is lost at a restart. */
static unsigned count_connections(const struct store *store)
{
    uint64_t needed = store->max_bandwidth ? store->max_bandwidth / SLOW_CONNECTION : UINT64_MAX;
    return (unsigned)MIN(MAX(needed, ARCHIVE_WIDTH), parallel_connections());
}

int upload_files(struct store *store, const struct upload_source *source,
                 const struct upload *uploads, size_t count, struct error *error)
{
    g_autofree struct outgoing *files = g_new0(struct outgoing, count);
    g_autoptr(GArray) pieces = g_array_new(false, false, sizeof(struct piece));
    struct batch batch = {.store = store,
                          .source = source,
                          .files = files,
                          .pieces = pieces,
                          .retries = store->retries,
                          .sent = store->bytes_sent,
                          .connections = count_connections(store)};
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        plan_file(&batch, &files[i], &uploads[i]);
        bytes += uploads[i].entry->size;
        batch.wave = MAX(batch.wave, batch.connections * files[i].part_size);
    }
    unsigned width =
        batch.connections + (store->max_bandwidth || bytes <= batch.wave ? 0 : LATECOMERS);

    int rc = parallel_run(count, ARCHIVE_WIDTH, begin_file, &batch, error);
    if (rc == 0)
        rc = (bytes > GENTLE_FROM ? parallel_run_gently
                                  : parallel_run)(pieces->len, width, send_in_turn, &batch, error);
    if (rc == 0)
        rc = parallel_run(count, ARCHIVE_WIDTH, finish_file, &batch, error);
    for (size_t i = 0; i < count; i++)
        clear_file(&files[i]);
    return rc;
}
