#include "cache/peers/remote.h"

#include <inttypes.h>

#include "backends/archive/blocks.h"
#include "base/file.h"
#include "base/json.h"
#include "base/path.h"
#include "cache/disk/tree.h"
#include "cache/fetch/fetch.h"
#include "cache/peers/contact.h"
#include "cache/vfs/local.h"

/* Reference counted. */
struct remote {
    struct token content;
    int fd;
    /* Under the run's lock. */
    struct peer_file *file; /* where it was last found */
    int64_t opened_at;
};

struct remote_source {
    struct source source;
    struct shared_run *run;
    struct remote *remote;
};

static void remote_clear(void *item)
{
    struct remote *remote = item;
    close(remote->fd);
    peer_file_unref(remote->file);
}

static struct token content_of(const struct shared_run *run, const struct peer_file *file)
{
    g_autofree char *version =
        g_strdup_printf("%s %u %" PRIu64 " %" PRId64 " %" PRIu64 " %" PRId64, run->job.text,
                        file->owner, file->inode, file->stamp, file->size, file->mtime);
    g_autofree char *digest = g_compute_checksum_for_string(G_CHECKSUM_SHA256, version, -1);
    struct token content;
    g_strlcpy(content.text, digest, sizeof content.text);
    return content;
}

/* Its mtime is new, so that the kernel takes no cached pages for it. */
static int make_file(struct disk *disk, const struct peer_file *file, const struct token *content)
{
    struct entry entry = {.mode = file->mode & ALLPERMS,
                          .uid = file->uid,
                          .gid = file->gid,
                          .mtime = clock_wall(),
                          .text = file->text,
                          .size = file->size,
                          .content = *content};
    struct token name = token_new();
    auto_close int fd = tree_make_file(disk, name.text, &entry);
    tree_delete_one(disk, name.text);
    return fd < 0 ? fd : reopen_as_owner(fd, O_RDONLY);
}

int remote_open(struct shared_run *run, struct peer_file *file)
{
    struct token content = content_of(run, file);
    if (file->text)
        return make_file(run->cache->disk, file, &content);
    LOCK_SCOPE(&run->lock);
    struct remote *remote = g_hash_table_lookup(run->remotes, content.text);
    if (!remote) {
        int fd = run->stopping ? -EIO : make_file(run->cache->disk, file, &content);
        if (fd < 0)
            return fd;
        remote = g_atomic_rc_box_new(struct remote);
        *remote = (struct remote){content, fd, NULL, 0};
        g_hash_table_insert(run->remotes, remote->content.text, remote);
    }
    peer_file_unref(remote->file);
    remote->file = peer_file_ref(file);
    remote->opened_at = clock_steady();
    return reopen_as_owner(remote->fd, O_RDONLY);
}

void remote_note_renamed(struct shared_run *run, const char *from, const char *to)
{
    LOCK_SCOPE(&run->lock);
    FOR_EACH_VALUE (struct remote, remote, run->remotes) {
        if (!path_within(remote->file->path, from))
            continue;
        g_autoptr(peer_file) before = remote->file;
        g_autofree char *path = g_strconcat(to, before->path + strlen(from), NULL);
        remote->file = peer_file_copy(before, path);
    }
}

void remote_expire(struct shared_run *run, int64_t idle)
{
    g_autoptr(GPtrArray) expired = g_ptr_array_new();
    {
        LOCK_SCOPE(&run->lock);
        FOR_EACH_VALUE (struct remote, remote, run->remotes)
            if (run->stopping || (clock_steady() - remote->opened_at > idle &&
                                  !fetch_is_open(run->cache, &remote->content)))
                g_ptr_array_add(expired, remote);
        FOR_EACH (struct remote, remote, expired)
            g_hash_table_remove(run->remotes, remote->content.text);
    }
    FOR_EACH (struct remote, remote, expired) {
        fetch_forget(run->cache, remote->content.text);
        box_release(remote, remote_clear);
    }
}

static struct source *find(struct cache *cache, const struct token *content)
{
    g_autoptr(GPtrArray) runs = run_select(cache, "");
    FOR_EACH (struct shared_run, run, runs) {
        LOCK_SCOPE(&run->lock);
        struct remote *remote = g_hash_table_lookup(run->remotes, content->text);
        if (!remote)
            continue;
        const struct peer_file *file = remote->file;
        struct entry entry = {.path = file->path, .size = file->size, .block_size = BLOCK_BYTES};
        struct remote_source source = {
            {&peer_source, entry_copy(&entry), g_strdup(file->path), false},
            run_ref(run),
            g_atomic_rc_box_acquire(remote)};
        return g_memdup2(&source, sizeof source);
    }
    return NULL;
}

static void free_source(struct source *source)
{
    g_autofree struct remote_source *reader = (struct remote_source *)source;
    entry_free(source->entry);
    g_free(source->name);
    box_release(reader->remote, remote_clear);
    run_unref(reader->run);
}

static struct peer_file *last_found(const struct remote_source *reader)
{
    LOCK_SCOPE(&reader->run->lock);
    return peer_file_ref(reader->remote->file);
}

/* Whether the same bytes may now be found elsewhere: under a new name, or once they are committed,
 * through rank 0. */
static bool relocate(const struct remote_source *reader, const struct peer_file *tried)
{
    struct shared_run *run = reader->run;
    json_auto_t *reply = NULL;
    (void)contact_ask(run, json_pack("{ss ss}", "verb", "look", "path", tried->path), &reply, NULL);
    g_autoptr(peer_file) found =
        peer_file_from_json(json_object_get(reply, "file"), run->path, run->roster->nodes);
    LOCK_SCOPE(&run->lock);
    struct remote *remote = reader->remote;
    if (remote->file == tried && found && found->archived && found->owner != tried->owner &&
        found->size == tried->size && found->mtime == tried->mtime) {
        peer_file_unref(remote->file);
        remote->file = g_steal_pointer(&found);
    }
    return remote->file != tried;
}

static int write_piece(void *context, size_t offset, const char *data, size_t length)
{
    const struct download *block = context;
    LOCK_SCOPE(block->writing);
    return file_write_exactly(block->fd, data, length, block->block * BLOCK_BYTES + offset);
}

static int request_block(struct shared_run *run, const struct peer_file *file,
                         const struct download *block, struct error *error)
{
    uint64_t offset = block->block * BLOCK_BYTES;
    size_t length = MIN(BLOCK_BYTES, file->size - offset);
    json_auto_t *request =
        json_pack("{ss so sI sI sI}", "verb", "read", "file", peer_file_to_json(file), "offset",
                  (json_int_t)offset, "length", (json_int_t)length, "position",
                  (json_int_t)run_position(run));
    json_auto_t *refusal = NULL;
    run->requests_sent++;
    struct peer_exchange exchange = {file->owner, request,       PEER_PATIENCE,
                                     write_piece, (void *)block, length};
    int rc = peer_client_send(run->client, &exchange, &refusal, error);
    if (rc < 0 || !refusal)
        return rc;
    g_autofree char *name = roster_describe(run->roster, file->owner);
    bool gone = json_get_count(refusal, "error") == ESTALE;
    return error_set(error, -EIO, "%s %s", name,
                     gone ? "has replaced or removed it" : "cannot read it");
}

static int read_block(struct source *source, struct download *request, struct error *error)
{
    const struct remote_source *reader = (struct remote_source *)source;
    int64_t until = clock_steady() + PEER_PATIENCE;
    for (;;) {
        g_autoptr(peer_file) file = last_found(reader);
        int rc = request_block(reader->run, file, request, error);
        if (rc == 0 || file_is_full(rc))
            return rc;
        if (reader->run->stopping)
            return error_set(error, -EIO, "its job has ended");
        if (relocate(reader, file))
            continue;
        /* The fetcher does not try again at once after a timeout. */
        if (rc != PEER_UNREACHABLE || clock_steady() > until)
            return rc == PEER_UNREACHABLE ? -ETIMEDOUT : rc;
        clock_sleep(LISTEN_TIME / 4);
    }
}

static uint64_t progress(const struct source *source)
{
    return peer_client_received(((const struct remote_source *)source)->run->client);
}

const struct source_ops peer_source = {find, read_block, progress, free_source};

struct served {
    struct cache *cache;
    struct cache_file *file;
    struct peer_file *wanted;
    uint64_t offset;
};

/* A file keeps its stamp while it is appended to, and loses it when it is evicted. */
static int check_version(const struct served *served)
{
    const struct peer_file *wanted = served->wanted;
    int64_t stamp = mark_read_stamp(cache_file_fd(served->file));
    if (stamp)
        return stamp == wanted->stamp ? 0 : -ESTALE;
    struct stat attributes;
    int rc = cache_file_stat(served->file, &attributes);
    return rc < 0 || ((uint64_t)attributes.st_size == wanted->size &&
                      clock_from_timespec(attributes.st_mtim) == wanted->mtime)
               ? rc
               : -ESTALE;
}

/* A writer changes the stamp before any byte, so checking it after the read rules out a mix. */
static int read_served(void *context, uint64_t offset, char *buffer, size_t length)
{
    const struct served *served = context;
    struct cache_call call = {.cache = served->cache};
    offset += served->offset;
    int rc = cache_file_await(&call, served->file, offset, length);
    if (rc == 0)
        rc = file_read_exactly(cache_file_fd(served->file), buffer, length, offset);
    return rc < 0 ? rc : check_version(served);
}

static void close_served(void *context)
{
    g_autofree struct served *served = context;
    g_clear_pointer(&served->file, local_file_close);
    peer_file_unref(served->wanted);
}

int remote_serve(struct shared_run *run, json_t *request, struct peer_stream *stream)
{
    struct peer_file *wanted =
        peer_file_from_json(json_object_get(request, "file"), run->path, run->roster->nodes);
    uint64_t offset = (uint64_t)json_get_count(request, "offset");
    uint64_t length = (uint64_t)json_get_count(request, "length");
    struct served *served =
        g_memdup2(&(struct served){run->cache, NULL, wanted, offset}, sizeof *served);
    int rc = wanted && !cache_is_view(wanted->path) && length <= PEER_MAX_READ &&
                     offset + length <= wanted->size
                 ? 0
                 : -EPROTO;
    json_auto_t *reply = NULL;
    if (rc == 0 && json_get_count(request, "position") > run_position(run))
        (void)contact_ask(run, json_pack("{ss}", "verb", "sync"), &reply, NULL);
    if (rc == 0) {
        SHARED_SCOPE(run->cache->disk);
        rc = local_file_open(&(struct cache_call){.cache = run->cache}, wanted->path, O_RDONLY, 0,
                             &served->file);
    }
    if (rc == 0 && (rc = check_version(served)) == 0) {
        *stream = (struct peer_stream){length, served, read_served, close_served};
        return 0;
    }
    close_served(served);
    return file_is_missing(rc) || rc == -ELOOP ? -ESTALE : rc;
}
