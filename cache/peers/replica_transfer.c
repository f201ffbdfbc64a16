/* A partner fetches a part's files in ranges, and takes their checksums as they arrive. TLS guards
 * them on the way, and the checksums from then on. */
#include <fcntl.h>

#include "backends/archive/blocks.h"
#include "base/crc32c.h"
#include "base/file.h"
#include "base/json.h"
#include "base/parallel.h"
#include "base/text.h"
#include "cache/disk/held.h"
#include "cache/disk/tree.h"
#include "cache/mirror/room.h"
#include "cache/model/replicas.h"
#include "cache/peers/held_stream.h"
#include "cache/peers/replication.h"

#define FILES_AT_ONCE 2
#define RANGES_AT_ONCE 3
#define RETRY_PAUSE (500 * MILLISECOND)
#define POLL (20 * MILLISECOND)
/* Each range waits up to this long at an end that is saving. */
#define YIELD_TIME SECOND

struct pull {
    struct shared_run *run;
    struct replica_set *set;
    unsigned owner;
    GPtrArray *missing; /* entries */
    uint64_t range_size;

    pthread_mutex_t lock;
    int64_t next_at; /* when the bandwidth allows another range */
};

struct file_pull {
    struct pull *pull;
    const struct entry *entry;
    int fd;
    uint32_t *crcs;
    pthread_mutex_t writing;
};

struct range_pull {
    struct file_pull *file;
    uint64_t offset;
};

/* Locked. */
static bool is_wanted(const struct pull *pull)
{
    const struct replication *replication = pull->run->replication;
    const struct planned_set *planned = plan_find(replication->plan, &pull->set->id);
    return !pull->run->stopping && planned && planned->state == SET_COPYING &&
           replicas_find(pull->run->cache, &pull->set->id, pull->owner);
}

static bool is_saving(struct cache *cache)
{
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct unit, unit, cache->dirty)
        if (unit_is_save(unit) &&
            (unit_has_writer(unit) || clock_steady() - unit->touched_at < cache->config->settle))
            return true;
    return false;
}

static void yield_to_saves(struct shared_run *run)
{
    for (int64_t until = clock_steady() + YIELD_TIME;
         !run->stopping && is_saving(run->cache) && clock_steady() < until;)
        clock_sleep(POLL);
}

/* Waits until the bandwidth allows `length` more bytes. */
static int await_turn(struct pull *pull, uint64_t length)
{
    uint64_t bandwidth = pull->run->replication->bandwidth;
    int64_t turn = clock_steady();
    if (bandwidth) {
        LOCK_SCOPE(&pull->lock);
        turn = pull->next_at =
            MAX(pull->next_at, turn) + (int64_t)((double)length * SECOND / (double)bandwidth);
    }
    for (;; clock_sleep(CLAMP(turn - clock_steady(), MILLISECOND, POLL))) {
        LOCK_SCOPE(&pull->run->cache->lock);
        if (!is_wanted(pull))
            return -ECANCELED;
        if (clock_steady() >= turn)
            return 0;
    }
}

static int write_piece(void *context, size_t offset, const char *data, size_t length)
{
    const struct range_pull *range = context;
    struct file_pull *file = range->file;
    uint64_t at = range->offset + offset;
    uint32_t *crc = &file->crcs[at / BLOCK_BYTES];
    *crc = crc32c_extend(*crc, data, length);
    file->pull->run->replication->received += length;
    LOCK_SCOPE(&file->writing);
    return file_write_exactly(file->fd, data, length, at);
}

static int request_range(struct file_pull *file, uint64_t offset, uint64_t length,
                         struct error *error)
{
    struct pull *pull = file->pull;
    json_auto_t *request = json_pack("{ss ss ss sI sI}", "verb", "replica", "set",
                                     pull->set->id.text, "content", file->entry->content.text,
                                     "offset", (json_int_t)offset, "length", (json_int_t)length);
    json_auto_t *refusal = NULL;
    struct range_pull range = {file, offset};
    struct peer_exchange exchange = {pull->owner, request, PEER_PATIENCE,
                                     write_piece, &range,  length};
    pull->run->requests_sent++;
    int rc = peer_client_send(pull->run->replication->client, &exchange, &refusal, error);
    return rc == 0 && refusal
               ? error_set(error, -EIO, "rank %u cannot read %s", pull->owner, file->entry->path)
               : rc;
}

static int pull_range(void *context, size_t index, struct error *error)
{
    struct file_pull *file = context;
    struct pull *pull = file->pull;
    uint64_t offset = index * pull->range_size;
    uint64_t length = MIN(pull->range_size, file->entry->size - offset);
    yield_to_saves(pull->run);
    int rc = await_turn(pull, length);
    if (rc == 0)
        rc = request_range(file, offset, length, error);
    if (rc < 0)
        return rc;
    /* Nobody will read it soon, so it must not take the memory that the next save will use. */
    if (sync_file_range(file->fd, (off_t)offset, (off_t)length,
                        SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER) < 0)
        return error_system(error, -errno, "cannot store %s", file->entry->path);
    (void)posix_fadvise(file->fd, (off_t)offset, (off_t)length, POSIX_FADV_DONTNEED);
    return 0;
}

static int keep_file(struct cache *cache, struct file_pull *file, const char *name)
{
    const struct entry *entry = file->entry;
    int rc = mark_write_stamp(file->fd, MAX(entry->mtime, 1));
    if (rc == 0)
        rc = or_errno(fsync(file->fd));
    if (rc < 0)
        return rc;
    for (uint64_t block = 0; block < blocks_count(entry); block++)
        file->crcs[block] = GUINT32_TO_BE(file->crcs[block]);
    g_autoptr(GBytes) crcs = g_bytes_new(file->crcs, blocks_count(entry) * sizeof(uint32_t));
    LOCK_SCOPE(&cache->disk->mark_lock);
    LOCK_SCOPE(&cache->lock);
    /* The link must not take the place of a stub that the tree has. */
    if (held_look(cache->disk, &entry->content).names > 0)
        return -EEXIST;
    if ((rc = held_link(cache->disk, file->fd, &entry->content)) == 0)
        rc = or_errno(unlinkat(cache->disk->work_fd, name, 0));
    if (rc == 0)
        replicas_note_fetched(cache, &entry->content, crcs);
    held_note_candidate(cache->disk, &entry->content);
    return rc;
}

static int pull_file(void *context, size_t index, struct error *error)
{
    struct pull *pull = context;
    struct cache *cache = pull->run->cache;
    const struct entry *entry = pull->missing->pdata[index];
    struct token name = token_new();
    auto_close int fd = tree_make_file(cache->disk, name.text, entry);
    g_autofree uint32_t *crcs = g_new0(uint32_t, blocks_count(entry) + 1);
    struct file_pull file = {pull, entry, fd, crcs, PTHREAD_MUTEX_INITIALIZER};
    int rc = fd < 0 ? error_system(error, fd, "cannot make a file")
                    : parallel_run(divide_up(entry->size, pull->range_size), RANGES_AT_ONCE,
                                   pull_range, &file, error);
    if (rc == 0 && (rc = keep_file(cache, &file, name.text)) < 0)
        error_system(error, rc, "cannot store %s", entry->path);
    tree_delete_one(cache->disk, name.text);
    return rc;
}

static int ask_for_part(const struct pull *pull, struct kept_part *model, struct error *error)
{
    json_auto_t *request = json_pack("{ss ss}", "verb", "part", "set", pull->set->id.text);
    json_auto_t *reply = NULL;
    pull->run->requests_sent++;
    int rc = peer_client_send(
        pull->run->client, &(struct peer_exchange){pull->owner, request, .patience = PEER_PATIENCE},
        &reply, error);
    if (rc < 0)
        return rc;
    model->files = part_from_json(json_object_get(reply, "files"));
    model->outline = pull->owner == 0 ? part_from_json(json_object_get(reply, "outline")) : NULL;
    bool sound = (model->files || (pull->owner == 0 && !json_object_get(reply, "files"))) &&
                 (model->outline || pull->owner > 0);
    return sound ? 0 : error_set(error, -EIO, "rank %u no longer has its part", pull->owner);
}

/* Lists the files that held/ lacks, and returns their bytes. */
static uint64_t find_missing(struct pull *pull, const struct manifest *files)
{
    g_autoptr(GHashTable) seen = g_hash_table_new(g_str_hash, g_str_equal);
    uint64_t bytes = 0;
    if (files)
        FOR_EACH (struct entry, entry, files->entries) {
            LOCK_SCOPE(&pull->run->cache->lock);
            if (entry->type != ENTRY_FILE || replicas_have_bytes(pull->run->cache, entry) ||
                !g_hash_table_add(seen, entry->content.text))
                continue;
            g_ptr_array_add(pull->missing, entry);
            bytes += entry->size;
        }
    return bytes;
}

static int pull_part(struct pull *pull, struct error *error)
{
    struct cache *cache = pull->run->cache;
    struct kept_part model = {.run = pull->run->path, .set = pull->set, .part = pull->owner};
    int rc = ask_for_part(pull, &model, error);
    auto_manifest struct manifest *files = model.files;
    G_GNUC_UNUSED auto_manifest struct manifest *outline = model.outline;
    if (rc < 0)
        return rc;
    {
        LOCK_SCOPE(&cache->lock);
        if (pull->run->stopping)
            return -ECANCELED;
        if (!replicas_find(cache, &pull->set->id, pull->owner))
            (void)replicas_add(cache, &model);
    }
    uint64_t bytes = find_missing(pull, files);
    g_autofree char *size = text_size(bytes);
    if (bytes > 0 && !room_admit_replica(cache, bytes))
        return error_set(error, -ENOSPC, "its cache has no room for %s beside its own next save",
                         size);
    rc = parallel_run_gently(pull->missing->len, FILES_AT_ONCE, pull_file, pull, error);
    if (rc == 0 && fsync(cache->disk->held_fd) < 0)
        rc = error_system(error, -errno, "cannot sync its cache");
    LOCK_SCOPE(&cache->lock);
    struct kept_part *kept = replicas_find(cache, &pull->set->id, pull->owner);
    if (rc == 0 && kept)
        replicas_note_whole(cache, kept);
    return rc;
}

/* Locked. Chooses the newest of the parts that this node should have and has not. */
static bool choose(struct pull *pull)
{
    const struct shared_run *run = pull->run;
    const struct replication *replication = run->replication;
    struct replica_set *chosen = NULL;
    FOR_EACH (struct planned_set, planned, replication->plan->sets)
        for (unsigned nth = 1;
             planned->state == SET_COPYING && nth <= replication->placement.replicas; nth++) {
            unsigned owner = placement_owner(replication->placement, run->rank, nth);
            const struct kept_part *kept = replicas_find(run->cache, &planned->set->id, owner);
            if (planned->owners & 1U << nth && !(kept && kept->whole) &&
                (!chosen || planned->set->saved_at > chosen->saved_at)) {
                chosen = planned->set;
                pull->owner = owner;
            }
        }
    pull->set = chosen && !replication->frozen ? replica_set_ref(chosen) : NULL;
    return pull->set != NULL;
}

/* Locked. Returns whether it is news. */
static bool note_trouble(struct replication *replication, const char *trouble)
{
    bool news = trouble && g_strcmp0(trouble, replication->trouble) != 0;
    g_free(replication->trouble);
    replication->trouble = g_strdup(trouble);
    return news;
}

void *replication_fetch(void *context)
{
    struct shared_run *run = context;
    struct cache *cache = run->cache;
    struct replication *replication = run->replication;
    while (!run->stopping) {
        g_autoptr(GPtrArray) missing = g_ptr_array_new();
        struct pull pull = {run, .missing = missing,
                            .range_size = replication->bandwidth ? BLOCK_BYTES : PEER_MAX_READ,
                            .lock = PTHREAD_MUTEX_INITIALIZER};
        {
            LOCK_SCOPE(&cache->lock);
            if (!choose(&pull)) {
                (void)note_trouble(replication, NULL);
                cache->replica_room = 0;
                peer_client_tidy(replication->client);
                clock_wait(&replication->wake, &cache->lock, 5 * POLL);
                continue;
            }
        }
        g_autoptr(replica_set) set = pull.set;
        struct error error = {""};
        int rc = pull_part(&pull, &error);
        bool news;
        {
            LOCK_SCOPE(&cache->lock);
            news = note_trouble(
                replication, rc < 0 && rc != -ECANCELED && is_wanted(&pull) ? error.message : NULL);
            pthread_cond_broadcast(&replication->wake);
        }
        g_autofree char *path = replica_set_path(set);
        /* A node that is out of touch is reported already. */
        if (news && rc != PEER_UNREACHABLE)
            state_report(cache, "cannot replicate rank %u's part of %s: %s", pull.owner, path,
                         error.message);
        for (int64_t until = clock_steady() + RETRY_PAUSE;
             rc < 0 && rc != -ECANCELED && !run->stopping && clock_steady() < until;)
            clock_sleep(POLL);
    }
    LOCK_SCOPE(&cache->lock);
    cache->replica_room = 0;
    return NULL;
}

/* Locked. */
static const struct kept_part *find_own(struct shared_run *run, const json_t *request)
{
    struct token id;
    token_parse(json_string_value(json_object_get(request, "set")), &id);
    const struct kept_part *kept = replicas_find(run->cache, &id, run->rank);
    return kept && kept->own && token_equal(&kept->set->job, &run->job) ? kept : NULL;
}

json_t *replication_serve_part(struct shared_run *run, json_t *request)
{
    LOCK_SCOPE(&run->cache->lock);
    const struct kept_part *kept = find_own(run, request);
    if (!kept)
        return json_pack("{si}", "error", ESTALE);
    return json_pack("{so* so*}", "files",
                     kept->files ? manifest_to_json(kept->files, FORM_LOCAL) : NULL, "outline",
                     kept->outline ? manifest_to_json(kept->outline, FORM_LOCAL) : NULL);
}

int replication_serve(struct shared_run *run, json_t *request, struct peer_stream *stream)
{
    struct token content;
    token_parse(json_string_value(json_object_get(request, "content")), &content);
    const struct entry *found = NULL;
    uint64_t offset = (uint64_t)json_get_count(request, "offset");
    uint64_t length = (uint64_t)json_get_count(request, "length");
    {
        LOCK_SCOPE(&run->cache->lock);
        const struct kept_part *kept = find_own(run, request);
        if (kept && kept->files)
            FOR_EACH (struct entry, entry, kept->files->entries)
                found = entry->type == ENTRY_FILE && token_equal(&entry->content, &content) ? entry
                                                                                            : found;
        if (!found || length > PEER_MAX_READ || offset + length > found->size)
            return -ESTALE;
    }
    parallel_become_gentle();
    yield_to_saves(run);
    return held_stream_open(run->cache, &content, offset, length, stream);
}
