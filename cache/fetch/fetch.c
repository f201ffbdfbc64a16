/* A reader marks the blocks that it needs as urgent, queues some read-ahead, and waits. Workers
 * write each block straight into the stub. A block counts as present only once its checksum
 * matches, and only present blocks are ever read.
 *
 * When the last block arrives, the stub becomes an ordinary file. If the stub is closed before
 * that, it is synced and its list of present blocks goes into the index. A crash loses only that
 * list. */
#include "cache/fetch/fetch.h"

#include <fcntl.h>

#include "backends/archive/blocks.h"
#include "base/file.h"
#include "base/parallel.h"
#include "cache/fetch/stub.h"
#include "cache/model/space.h"

/* If the archive delivers a block this fast, splitting blocks over connections does not help. */
#define NEARBY (20 * MILLISECOND)
#define POLL (100 * MILLISECOND)
/* How long a failure is remembered. The kernel repeats a failed read at once, and the repeat must
 * not wait for the whole timeout again. */
#define FAILURE_MEMORY SECOND

/* How many times one read fetches its blocks again after the disk has lost them. */
#define REFETCHES 2

struct request {
    struct stub *stub; /* holds a reference */
    uint64_t block;
};

struct fetcher {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    GHashTable *stubs; /* by content */
    GQueue urgent;     /* struct request */
    GQueue ahead;
    GQueue small_files; /* struct token */
    unsigned workers;   /* fixed */
    unsigned running;   /* how many blocks are being downloaded */
    bool nearby;
    struct ahead_credit credit;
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

/* Called with the fetcher's lock, which it drops for a while if the disk has failed. `rc` is the
 * result of a sync, or 0. */
static void check_disk(struct cache *cache, struct stub *stub, int rc)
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
    check_disk(cache, stub, rc);
    return stub->losses == losses;
}

/* Called with the fetcher's lock. If this is the last reference, it unlocks while it syncs the
 * blocks. The stub stays in the table meanwhile, so that a new reader does not download again into
 * a block that is being recorded as durable. */
static void release(struct cache *cache, struct stub *stub)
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

static void enqueue(struct fetcher *fetcher, struct stub *stub, uint64_t block, bool urgent)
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

/* Called with the fetcher's lock, which it drops for a while. */
static void finish_if_whole(struct cache *cache, struct stub *stub)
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

/* How many connections should share a block. One connection is slow, so blocks are split while
 * there are too few of them to keep all connections busy, as when a read begins. */
static unsigned count_slices(const struct fetcher *fetcher, const struct stub *stub)
{
    if (fetcher->nearby)
        return 1;
    uint64_t wanted = MAX(fetcher->running + fetcher->ahead.length, stub->ahead.window + 1);
    return (unsigned)divide_up(fetcher->workers, wanted);
}

/* Called with the fetcher's lock, which it drops for a while. */
static int download(struct cache *cache, struct stub *stub, uint64_t block, struct error *error)
{
    struct fetcher *fetcher = cache->fetcher;
    fetcher->running++;
    struct block_request request = {block, stub->fd, &stub->writing, count_slices(fetcher, stub)};
    pthread_mutex_unlock(&fetcher->lock);

    int64_t began = clock_steady();
    int rc = stub->source->ops->read_block(stub->source, &request, error);
    bool soon = clock_steady() - began < NEARBY;
    g_autoptr(GArray) ends = rc == 0 && block == 0 ? stub_tensor_ends(stub) : NULL;
    /* A full disk is reported only if no room can be made. */
    if (rc < 0 && !file_is_full(rc))
        state_report(cache, "cannot fetch %s: %s", stub->source->name, error->message);
    else
        stub_note_fetched(cache, stub);

    pthread_mutex_lock(&fetcher->lock);
    fetcher->running--;
    fetcher->nearby |= rc == 0 && soon && blocks_length(stub->source->entry, block) >= BLOCK_BYTES;
    if (ends)
        stub_note_ends(stub, ends);
    return rc;
}

/* Called with the fetcher's lock, which it drops for a while. */
static void serve(struct cache *cache, struct stub *stub, uint64_t block)
{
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
    struct error error = {""};
    unsigned losses = stub->losses;
    int rc = download(cache, stub, block, &error);
    /* If a write-back failed during the download, this block may be among the lost data. */
    stub->blocks[block] = rc < 0                   ? BLOCK_FAILED
                          : stub->losses != losses ? BLOCK_ABSENT
                                                   : BLOCK_PRESENT;
    pthread_cond_broadcast(&stub->changed);
    if (rc < 0)
        note_failure(stub, rc, error.message);
    if (stub->blocks[block] != BLOCK_PRESENT)
        return;
    stub->present++;
    stub->unsaved = true;
    finish_if_whole(cache, stub);
}

static void request_unattended(struct cache *cache, const struct token *content)
{
    struct stub *stub = NULL;
    if (fetch_open_content(cache, content, &stub) < 0 || !stub)
        return;
    {
        LOCK_SCOPE(&cache->fetcher->lock);
        stub->unattended = true;
    }
    fetch_request_all(cache, stub);
    fetch_close(cache, stub);
}

/* Called with the fetcher's lock, which it drops for a while unless it returns false. */
static bool serve_next(struct cache *cache)
{
    struct fetcher *fetcher = cache->fetcher;
    g_autofree struct request *request = g_queue_pop_head(&fetcher->urgent);
    request = request ? request : g_queue_pop_head(&fetcher->ahead);
    g_autofree struct token *content = request ? NULL : g_queue_pop_head(&fetcher->small_files);
    if (request) {
        serve(cache, request->stub, request->block);
        release(cache, request->stub);
    } else if (content) {
        pthread_mutex_unlock(&fetcher->lock);
        request_unattended(cache, content);
        pthread_mutex_lock(&fetcher->lock);
    }
    return request || content;
}

bool fetcher_step(struct cache *cache)
{
    LOCK_SCOPE(&cache->fetcher->lock);
    return serve_next(cache);
}

static void *work(void *context)
{
    struct cache *cache = context;
    LOCK_SCOPE(&cache->fetcher->lock);
    while (!cache->cancelled)
        if (!serve_next(cache))
            pthread_cond_wait(&cache->fetcher->wake, &cache->fetcher->lock);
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
            release(cache, request->stub);
            g_free(request);
        }
    }
    g_queue_clear_full(&fetcher->small_files, g_free);
    g_hash_table_unref(fetcher->stubs);
    g_free(fetcher);
}

static struct stub *use_known(struct fetcher *fetcher, const struct mark *mark)
{
    struct stub *stub = g_hash_table_lookup(fetcher->stubs, mark->content.text);
    if (!stub || stub->mark.nonce != mark->nonce)
        return NULL;
    stub->users++;
    stub->references++;
    return stub;
}

int fetch_open(struct cache *cache, int fd, struct stub **stub)
{
    struct fetcher *fetcher = cache->fetcher;
    struct mark mark;
    *stub = NULL;
    int rc = mark_read(fd, &mark);
    if (rc < 0 || !mark.stub)
        return rc;

    /* While this lock is held, no thread can complete the stub or make a second struct stub for the
     * file. */
    LOCK_SCOPE(&cache->disk->mark_lock);
    rc = mark_read(fd, &mark);
    if (rc < 0 || !mark.stub)
        return rc;
    {
        LOCK_SCOPE(&fetcher->lock);
        if ((*stub = use_known(fetcher, &mark)))
            return 0;
    }
    rc = stub_new(cache, fd, &mark, stub);
    if (rc < 0)
        return rc;
    LOCK_SCOPE(&fetcher->lock);
    (*stub)->users = (*stub)->references = 1;
    g_hash_table_replace(fetcher->stubs, (*stub)->mark.content.text, *stub);
    return 0;
}

int fetch_open_content(struct cache *cache, const struct token *content, struct stub **stub)
{
    auto_close int fd = open_as_owner(cache->disk->held_fd, content->text, O_RDONLY);
    return fd < 0 ? fd : fetch_open(cache, fd, stub);
}

void fetch_close(struct cache *cache, struct stub *stub)
{
    if (!stub)
        return;
    LOCK_SCOPE(&cache->fetcher->lock);
    stub->users--;
    release(cache, stub);
}

static void read_ahead(struct fetcher *fetcher, struct stub *stub, uint64_t block)
{
    uint64_t first;
    uint64_t end;
    ahead_note_read(&stub->ahead, &fetcher->credit, block, &first, &end);
    for (uint64_t at = first; at < end; at++)
        if (ahead_wants(&stub->ahead, at))
            enqueue(fetcher, stub, at, false);
}

struct wait {
    const struct fetch_patience *patience;
    uint64_t received; /* the source's progress count, and when it last changed */
    int64_t received_at;
    unsigned losses;   /* of the stub, when the wait began */
    unsigned attempts; /* to make room */
};

/* Called with the fetcher's lock. */
static int pause_once(struct cache *cache, struct stub *stub, struct wait *wait,
                      struct error *error)
{
    clock_wait(&stub->changed, &cache->fetcher->lock, POLL);
    if (wait->received != stub->source->ops->progress(stub->source) || stub->finishing) {
        wait->received = stub->source->ops->progress(stub->source);
        wait->received_at = clock_steady();
    }
    if (cache->cancelled)
        return error_set(error, -ECANCELED, "the mount is stopping");
    /* Workers have their own timeout, but this block may be queued behind other failing ones. */
    if (clock_steady() - wait->received_at > cache->config->store.timeout + 2 * SECOND)
        return error_set(error, -ETIMEDOUT, "the archive does not answer");
    if (!wait->patience)
        return 0;
    pthread_mutex_unlock(&cache->fetcher->lock);
    int rc = wait->patience->check(wait->patience->context);
    pthread_mutex_lock(&cache->fetcher->lock);
    return rc < 0 ? error_system(error, rc, "stopped waiting for the archive") : 0;
}

/* Called with the fetcher's lock, which it drops for a while. */
static bool make_room(struct cache *cache, struct stub *stub, struct wait *wait)
{
    pthread_mutex_unlock(&cache->fetcher->lock);
    bool made = space_await(cache, &wait->attempts);
    if (!made)
        state_report(cache, "cannot fetch %s: the cache's disk is full", stub->source->name);
    pthread_mutex_lock(&cache->fetcher->lock);
    wait->received_at = clock_steady();
    if (!made)
        return false;
    /* Forget the failure, so that read-ahead starts again. */
    stub->failed_at = 0;
    for (uint64_t block = 0; block < stub->block_count; block++)
        if (stub->blocks[block] == BLOCK_FAILED)
            stub->blocks[block] = BLOCK_ABSENT;
    return true;
}

static int await_block(struct cache *cache, struct stub *stub, uint64_t block, struct wait *wait,
                       struct error *error)
{
    bool timed_out =
        stub->failure == -ETIMEDOUT && clock_steady() - stub->failed_at < FAILURE_MEMORY;
    if (stub->blocks[block] != BLOCK_FAILED || !timed_out)
        enqueue(cache->fetcher, stub, block, true);
    while (stub->blocks[block] != BLOCK_PRESENT) {
        bool failed = stub->blocks[block] == BLOCK_FAILED;
        if (failed && file_is_full(stub->failure)) {
            int rc = stub->failure;
            if (!make_room(cache, stub, wait))
                return error_set(error, rc,
                                 "no space left in the cache %s, and nothing in it can be given "
                                 "up; free some space on that disk",
                                 cache->config->directory);
        } else if (failed || stub->losses - wait->losses > REFETCHES) {
            return error_set(error, stub->failure, "%s", stub->failure_message);
        }
        enqueue(cache->fetcher, stub, block, true);
        int rc = stub->blocks[block] == BLOCK_PRESENT ? 0 : pause_once(cache, stub, wait, error);
        if (rc < 0)
            return rc;
    }
    return 0;
}

static int await_range(struct cache *cache, struct stub *stub, uint64_t offset, uint64_t length,
                       bool ahead, const struct fetch_patience *patience, struct error *error)
{
    if (stub->complete || offset >= stub->source->entry->size || length == 0)
        return 0;
    uint64_t first = offset / stub->source->entry->block_size;
    uint64_t last = (offset + MIN(length, stub->source->entry->size - offset) - 1) /
                    stub->source->entry->block_size;
    struct wait wait = {.patience = patience,
                        .received = stub->source->ops->progress(stub->source),
                        .received_at = clock_steady()};
    LOCK_SCOPE(&cache->fetcher->lock);
    check_disk(cache, stub, 0);
    wait.losses = stub->losses;
    for (uint64_t block = first; block <= last; block++) {
        enqueue(cache->fetcher, stub, block, false);
        if (ahead)
            read_ahead(cache->fetcher, stub, block);
    }
    int rc = 0;
    for (uint64_t block = first; rc == 0 && block <= last;) {
        unsigned losses = stub->losses;
        rc = await_block(cache, stub, block, &wait, error);
        block = stub->losses == losses ? block + 1 : first;
    }
    return rc;
}

int fetch_range(struct cache *cache, struct stub *stub, uint64_t offset, uint64_t length,
                const struct fetch_patience *patience, struct error *error)
{
    return await_range(cache, stub, offset, length, true, patience, error);
}

int fetch_exactly(struct cache *cache, struct stub *stub, uint64_t offset, uint64_t length,
                  const struct fetch_patience *patience, struct error *error)
{
    return await_range(cache, stub, offset, length, false, patience, error);
}

int fetch_await_running(struct cache *cache, struct stub *stub, uint64_t block, int64_t patience)
{
    int64_t until = clock_steady() + patience;
    LOCK_SCOPE(&cache->fetcher->lock);
    if (block >= stub->block_count)
        return -ENOENT;
    for (int64_t left; stub->blocks[block] == BLOCK_RUNNING && (left = until - clock_steady()) > 0;)
        clock_wait(&stub->changed, &cache->fetcher->lock, left);
    return stub->blocks[block] == BLOCK_PRESENT   ? 0
           : stub->blocks[block] == BLOCK_RUNNING ? -EAGAIN
                                                  : -ENOENT;
}

void fetch_request_all(struct cache *cache, struct stub *stub)
{
    LOCK_SCOPE(&cache->fetcher->lock);
    for (uint64_t block = 0; block < stub->block_count; block++)
        enqueue(cache->fetcher, stub, block, false);
}

int fetch_whole(struct cache *cache, struct stub *stub, const struct fetch_patience *patience,
                struct error *error)
{
    int rc = fetch_exactly(cache, stub, 0, UINT64_MAX, patience, error);
    struct wait wait = {.patience = patience,
                        .received = stub->source->ops->progress(stub->source),
                        .received_at = clock_steady()};
    LOCK_SCOPE(&cache->fetcher->lock);
    if (rc == 0)
        finish_if_whole(cache, stub);
    while (rc == 0 && !stub->complete)
        rc = stub->finishing ? pause_once(cache, stub, &wait, error)
                             : error_set(error, stub->failure, "%s", stub->failure_message);
    return rc;
}

int fetch_content(struct cache *cache, const struct token *content, struct error *error)
{
    struct stub *stub = NULL;
    int rc = fetch_open_content(cache, content, &stub);
    if (rc < 0)
        return error_system(error, rc, "cannot open a stub");
    rc = stub ? fetch_whole(cache, stub, NULL, error) : 0;
    fetch_close(cache, stub);
    return rc;
}

void fetch_ahead(struct cache *cache, const struct token *content)
{
    LOCK_SCOPE(&cache->fetcher->lock);
    g_queue_push_tail(&cache->fetcher->small_files, g_memdup2(content, sizeof *content));
    pthread_cond_signal(&cache->fetcher->wake);
}

const struct entry *fetch_entry(const struct stub *stub)
{
    return stub->source->entry;
}

bool fetch_is_complete(const struct stub *stub)
{
    return stub->complete;
}

bool fetch_is_open(struct cache *cache, const struct token *content)
{
    LOCK_SCOPE(&cache->fetcher->lock);
    const struct stub *stub = g_hash_table_lookup(cache->fetcher->stubs, content->text);
    return stub && !stub->complete && (stub->users > 0 || stub->unattended);
}
