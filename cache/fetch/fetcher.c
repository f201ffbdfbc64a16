/* Workers write each block straight into the stub. A block counts as present only once its checksum
 * matches, and only present blocks are ever read.
 *
 * Requests are sized by how long one connection takes for a block. Where that is short, adjacent
 * blocks share a request, as a *span*. Where it is long, a block is cut into *slices*.
 *
 * A stub that has all its blocks is synced and becomes an ordinary file. One that is closed before
 * that is synced too, and its list of present blocks goes into the index. Both wait for a pause in
 * the downloads, because a restart needs the machine, and a crash loses only what can be fetched
 * again. */
#include "cache/fetch/fetcher.h"

#include "backends/archive/blocks.h"
#include "base/file.h"
#include "base/parallel.h"

/* A slice's bytes should take longer than the wait for its first. A span should not take much
 * longer, since a reader may be waiting for its last. */
#define SLICE_TIME (40 * MILLISECOND)
#define SPAN_TIME (250 * MILLISECOND)
#define FEW_REQUESTS 2

#define PAUSE (100 * MILLISECOND)
/* Past either limit, a stub is synced although downloads go on. */
#define UNSYNCED_TIME (5 * SECOND)
#define UNSYNCED_STUBS 64

struct request {
    struct stub *stub; /* holds a reference */
    uint64_t block;
};

struct head_start {
    struct token content;
    uint64_t blocks;
    bool leaves_last;
};

struct fetcher *fetcher_new(void)
{
    struct fetcher *fetcher = g_new0(struct fetcher, 1);
    pthread_mutex_init(&fetcher->lock, NULL);
    clock_condition_init(&fetcher->wake);
    fetcher->stubs = g_hash_table_new(g_str_hash, g_str_equal);
    fetcher->workers = parallel_connections();
    return fetcher;
}

static void note_failure(struct stub *stub, int rc, const char *message)
{
    stub->failure = rc;
    stub->failed_at = clock_steady();
    g_free(stub->failure_message);
    stub->failure_message = g_strdup(message);
}

void fetcher_check_disk(struct cache *cache, struct stub *stub, int rc)
{
    int failure = stub->complete ? 0 : file_check_writeback(stub->watch_fd);
    failure = rc < 0 ? rc : failure;
    if (failure == 0)
        return;
    /* Clear the error on this descriptor too, or its next sync would report it again. */
    if (!stub->finishing)
        (void)file_check_writeback(stub->fd);
    stub_forget_unsynced(cache, stub);
    g_autofree char *message =
        g_strdup_printf("the disk failed to store what was fetched of %s: %s", stub->source->name,
                        g_strerror(-failure));
    note_failure(stub, file_is_full(failure) ? failure : -EIO, message);
    pthread_cond_broadcast(&stub->changed);
    pthread_mutex_unlock(&cache->fetcher->lock);
    state_report_disk(cache, "%s", message);
    pthread_mutex_lock(&cache->fetcher->lock);
}

/* Called with the fetcher's lock, which it drops for a while. Returns whether the blocks that were
 * present are now durable. */
static bool sync_blocks(struct cache *cache, struct stub *stub)
{
    unsigned losses = stub->losses;
    pthread_mutex_unlock(&cache->fetcher->lock);
    int rc = or_errno(fdatasync(stub->fd));
    pthread_mutex_lock(&cache->fetcher->lock);
    fetcher_check_disk(cache, stub, rc);
    return stub->losses == losses;
}

/* If this is the last reference, it unlocks while it syncs the
 * blocks. The stub stays in the table meanwhile, so that a new reader does not download again into
 * a block that is being recorded as durable. */
void fetcher_release(struct cache *cache, struct stub *stub)
{
    struct fetcher *fetcher = cache->fetcher;
    while (stub->references == 1 && stub->unsaved && !stub->finishing) {
        stub->unsaved = false;
        g_autofree uint8_t *blocks = g_memdup2(stub->blocks, stub->block_count);
        stub->saving = true;
        if (sync_blocks(cache, stub))
            stub_save(cache, stub, blocks);
        stub->saving = false;
        pthread_cond_broadcast(&stub->changed);
    }
    if (--stub->references > 0)
        return;
    if (g_hash_table_lookup(fetcher->stubs, stub->mark.content.text) == stub)
        g_hash_table_remove(fetcher->stubs, stub->mark.content.text);
    stub_free(stub);
}

void fetcher_enqueue(struct fetcher *fetcher, struct stub *stub, uint64_t block, bool urgent)
{
    uint8_t state = stub->blocks[block];
    if (state != BLOCK_ABSENT && !(urgent && (state == BLOCK_QUEUED || state == BLOCK_FAILED)))
        return;
    stub->blocks[block] = urgent ? BLOCK_URGENT : BLOCK_QUEUED;
    stub->references++;
    struct request request = {stub, block};
    g_queue_push_tail(urgent ? &fetcher->urgent : &fetcher->ahead,
                      g_memdup2(&request, sizeof request));
    pthread_cond_signal(&fetcher->wake);
}

void fetcher_finish_if_whole(struct cache *cache, struct stub *stub)
{
    while (stub->saving)
        pthread_cond_wait(&stub->changed, &cache->fetcher->lock);
    if (stub->present < stub->block_count || stub->finishing)
        return;
    stub->finishing = true;
    if (sync_blocks(cache, stub)) {
        pthread_mutex_unlock(&cache->fetcher->lock);
        int rc = stub_finish(cache, stub);
        pthread_mutex_lock(&cache->fetcher->lock);
        if (rc < 0)
            note_failure(stub, rc, g_strerror(-rc));
    }
    stub->finishing = stub->complete;
    pthread_cond_broadcast(&stub->changed);
}

unsigned fetcher_longest_span(const struct fetcher *fetcher, const struct stub *stub)
{
    return stub->source->takes_spans && fetcher->block_time
               ? (unsigned)CLAMP(SPAN_TIME / fetcher->block_time, 1, MAX_SPAN)
               : 1;
}

/* Claims the queued blocks that follow `block`, while enough are left for other connections. */
static unsigned claim_span(const struct fetcher *fetcher, struct stub *stub, uint64_t block)
{
    uint64_t plenty =
        MAX(stub->ahead.window + MAX_SPAN - 1, fetcher->ahead.length + fetcher->running);
    uint64_t span = ahead_span(fetcher_longest_span(fetcher, stub), plenty);
    unsigned more = 0;
    while (more + 1 < span && block + more + 1 < stub->block_count &&
           stub->blocks[block + more + 1] == BLOCK_QUEUED)
        stub->blocks[block + ++more] = BLOCK_RUNNING;
    return more;
}

/* Blocks are sliced while there are too few of them to keep all connections busy, as when a read
 * begins. */
static unsigned count_slices(const struct fetcher *fetcher, const struct stub *stub)
{
    uint64_t wanted = MAX(fetcher->running + fetcher->ahead.length, stub->ahead.window + 1);
    uint64_t useful =
        fetcher->block_time ? (uint64_t)(fetcher->block_time / SLICE_TIME) : UINT64_MAX;
    return (unsigned)MIN(divide_up(fetcher->workers, wanted), useful);
}

/* Requests that share a full link all take longer, so only a few at a time can raise it. */
static void note_block_time(struct fetcher *fetcher, int64_t latest, unsigned company)
{
    int64_t usual = fetcher->block_time ?: latest;
    if (latest && (latest <= usual || company < FEW_REQUESTS))
        fetcher->block_time = (usual + latest) / 2;
}

/* A request under way. */
struct transfer {
    struct download download;
    struct cache *cache;
    struct stub *stub;
    unsigned losses; /* the stub's, when it began */
};

/* Not locked. */
static void note_arrived(struct download *download)
{
    const struct transfer *transfer = (struct transfer *)download;
    struct fetcher *fetcher = transfer->cache->fetcher;
    struct stub *stub = transfer->stub;
    g_autoptr(GArray) ends = download->block == 0 ? stub_tensor_ends(stub) : NULL;
    stub_note_fetched(transfer->cache, stub);

    LOCK_SCOPE(&fetcher->lock);
    if (ends)
        stub_note_ends(stub, ends);
    pthread_cond_broadcast(&stub->changed);
    /* If a write-back failed during the download, this block may be among the lost data. */
    stub->blocks[download->block] = stub->losses == transfer->losses ? BLOCK_PRESENT : BLOCK_ABSENT;
    if (stub->losses != transfer->losses)
        return;
    stub->present++;
    stub->unsaved = true;
    if (stub->block_count > 1 && !stub->unsynced_since) {
        stub->unsynced_since = clock_steady() ?: 1;
        stub->references++;
        g_queue_push_tail(&fetcher->unsynced, stub);
    }
}

/* Not locked. */
static int run_transfer(struct transfer *transfer, struct error *error)
{
    struct source *source = transfer->stub->source;
    int rc = source->ops->read_block(source, &transfer->download, error);
    if (rc == 0)
        note_arrived(&transfer->download);
    /* A full disk is reported only if no room can be made. */
    else if (file_is_full(rc))
        stub_note_fetched(transfer->cache, transfer->stub);
    else
        state_report(transfer->cache, "cannot fetch %s: %s", source->name, error->message);
    return rc;
}

/* Called with the fetcher's lock, which it drops for a while. */
static void serve(struct cache *cache, struct stub *stub, uint64_t block)
{
    struct fetcher *fetcher = cache->fetcher;
    uint8_t state = stub->blocks[block];
    if (state != BLOCK_QUEUED && state != BLOCK_URGENT)
        return;
    bool pointless = stub->failure && clock_steady() - stub->failed_at < FAILURE_MEMORY &&
                     stub->failure != -EBADMSG;
    if ((stub->users == 0 && !stub->unattended) || (state == BLOCK_QUEUED && pointless)) {
        stub->blocks[block] = BLOCK_ABSENT;
        return;
    }
    stub->blocks[block] = BLOCK_RUNNING;
    unsigned company = fetcher->running++;
    struct transfer transfer = {{.block = block,
                                 .fd = stub->fd,
                                 .writing = &stub->writing,
                                 .slices = count_slices(fetcher, stub),
                                 .more = claim_span(fetcher, stub, block),
                                 .arrived = note_arrived},
                                cache,
                                stub,
                                stub->losses};
    struct error error = {""};
    pthread_mutex_unlock(&fetcher->lock);
    int rc = run_transfer(&transfer, &error);
    pthread_mutex_lock(&fetcher->lock);
    fetcher->running--;
    fetcher->served_at = clock_steady();

    const struct download *rest = &transfer.download;
    note_block_time(fetcher, rest->block_time, MAX(company, fetcher->running));
    if (rc < 0) {
        stub->blocks[rest->block] = BLOCK_FAILED;
        memset(stub->blocks + rest->block + 1, BLOCK_ABSENT, rest->more);
        note_failure(stub, rc, error.message);
        pthread_cond_broadcast(&stub->changed);
    } else if (!stub->unsynced_since) {
        fetcher_finish_if_whole(cache, stub);
    }
}

void fetcher_give_head_start(struct fetcher *fetcher, const struct token *content, uint64_t blocks,
                             bool leaves_last)
{
    struct head_start start = {*content, blocks, leaves_last};
    g_queue_push_tail(&fetcher->unopened, g_memdup2(&start, sizeof start));
    pthread_cond_signal(&fetcher->wake);
}

/* Called with the fetcher's lock, which it drops for a while. */
static void start_unopened(struct cache *cache, const struct head_start *start)
{
    struct stub *stub = NULL;
    pthread_mutex_unlock(&cache->fetcher->lock);
    (void)fetch_open_content(cache, &start->content, &stub);
    pthread_mutex_lock(&cache->fetcher->lock);
    if (!stub)
        return;
    stub->unattended = true;
    stub->users--;
    for (uint64_t block = 0;
         block < start->blocks && block + start->leaves_last < stub->block_count; block++)
        fetcher_enqueue(cache->fetcher, stub, block, false);
    fetcher_release(cache, stub);
}

static void sync_oldest(struct cache *cache)
{
    struct stub *stub = g_queue_pop_head(&cache->fetcher->unsynced);
    stub->unsynced_since = 0;
    fetcher_finish_if_whole(cache, stub);
    fetcher_release(cache, stub);
}

void fetcher_sync_all(struct cache *cache)
{
    for (guint left = cache->fetcher->unsynced.length;
         left > 0 && cache->fetcher->unsynced.length > 0; left--)
        sync_oldest(cache);
}

static bool is_busy(const struct fetcher *fetcher)
{
    return fetcher->running + fetcher->urgent.length + fetcher->ahead.length +
               fetcher->unopened.length >
           0;
}

static bool is_time_to_sync(struct fetcher *fetcher, int64_t pause)
{
    const struct stub *oldest = g_queue_peek_head(&fetcher->unsynced);
    int64_t now = clock_steady();
    return oldest && fetcher->urgent.length == 0 &&
           ((!is_busy(fetcher) && now - fetcher->served_at >= pause) ||
            fetcher->unsynced.length > UNSYNCED_STUBS ||
            now - oldest->unsynced_since >= UNSYNCED_TIME);
}

/* Called with the fetcher's lock, which it drops for a while unless it returns false. */
static bool serve_next(struct cache *cache, int64_t pause)
{
    struct fetcher *fetcher = cache->fetcher;
    if (is_time_to_sync(fetcher, pause)) {
        sync_oldest(cache);
        return true;
    }
    g_autofree struct request *request =
        g_queue_pop_head(&fetcher->urgent) ?: g_queue_pop_head(&fetcher->ahead);
    g_autofree struct head_start *start = request ? NULL : g_queue_pop_head(&fetcher->unopened);
    if (request) {
        serve(cache, request->stub, request->block);
        fetcher_release(cache, request->stub);
    } else if (start) {
        start_unopened(cache, start);
    }
    return request || start;
}

bool fetcher_step(struct cache *cache)
{
    LOCK_SCOPE(&cache->fetcher->lock);
    return serve_next(cache, 0);
}

static void *work(void *context)
{
    struct cache *cache = context;
    struct fetcher *fetcher = cache->fetcher;
    LOCK_SCOPE(&fetcher->lock);
    while (!cache->cancelled) {
        if (serve_next(cache, PAUSE))
            continue;
        if (fetcher->unsynced.length > 0 && !is_busy(fetcher))
            clock_wait(&fetcher->wake, &fetcher->lock, PAUSE);
        else
            pthread_cond_wait(&fetcher->wake, &fetcher->lock);
    }
    return NULL;
}

int fetcher_start(struct cache *cache)
{
    int rc = 0;
    for (unsigned i = 0; rc == 0 && i < cache->fetcher->workers; i++)
        rc = state_start_thread(cache, "ckptfs-fetch", work);
    return rc;
}

void fetcher_wake(struct fetcher *fetcher)
{
    LOCK_SCOPE(&fetcher->lock);
    pthread_cond_broadcast(&fetcher->wake);
}

void fetcher_free(struct cache *cache)
{
    struct fetcher *fetcher = cache->fetcher;
    {
        LOCK_SCOPE(&fetcher->lock);
        struct request *request;
        while ((request = g_queue_pop_head(&fetcher->urgent)) ||
               (request = g_queue_pop_head(&fetcher->ahead))) {
            fetcher_release(cache, request->stub);
            g_free(request);
        }
        fetcher_sync_all(cache);
    }
    g_queue_clear_full(&fetcher->unopened, g_free);
    g_hash_table_unref(fetcher->stubs);
    g_free(fetcher);
}
