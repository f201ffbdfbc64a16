/* A reader marks the blocks that it needs as urgent, queues some read-ahead, and waits for the
 * workers of fetcher.c. */
#include "cache/fetch/fetch.h"

#include <fcntl.h>

#include "base/file.h"
#include "cache/fetch/fetcher.h"
#include "cache/model/space.h"

#define POLL (100 * MILLISECOND)

/* How many times one read fetches its blocks again after the disk has lost them. */
#define REFETCHES 2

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
    fetcher_release(cache, stub);
}

/* Read-ahead runs on into the next shard only for a reader that takes the shards in turn from the
 * first. A rank that reads its own shard does not. */
static void follow_shards(struct fetcher *fetcher, struct stub *stub, uint64_t block)
{
    const struct ahead *ahead = &stub->ahead;
    bool first = !stub->previous_shard.text[0];
    if (block == 1 && !first)
        stub->in_turn |= token_equal(&fetcher->last_shard, &stub->previous_shard);
    if (ahead->read == ahead->count && stub->next_shard.text[0] && (first || stub->in_turn))
        fetcher->last_shard = stub->mark.content;
    if (!stub->in_turn || stub->ran_on || ahead->read + ahead->guessed < ahead->count ||
        !stub->next_shard.text[0])
        return;
    stub->ran_on = true;
    /* Without its last block it stays a stub, so that its reader is seen here too. */
    fetcher_give_head_start(fetcher, &stub->next_shard, ahead_bequest(ahead), true);
}

static void read_ahead(struct fetcher *fetcher, struct stub *stub, uint64_t block)
{
    uint64_t first;
    uint64_t end;
    stub->ahead.span = fetcher_longest_span(fetcher, stub);
    ahead_note_read(&stub->ahead, &fetcher->credit, block, &first, &end);
    for (uint64_t at = first; at < end; at++)
        if (ahead_wants(&stub->ahead, at))
            fetcher_enqueue(fetcher, stub, at, false);
    follow_shards(fetcher, stub, block);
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
    /* An evicted stub keeps its blocks for as long as it is open. */
    fetcher_sync_all(cache);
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
        fetcher_enqueue(cache->fetcher, stub, block, true);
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
        fetcher_enqueue(cache->fetcher, stub, block, true);
        int rc = stub->blocks[block] == BLOCK_PRESENT ? 0 : pause_once(cache, stub, wait, error);
        if (rc < 0)
            return rc;
    }
    return 0;
}

static int await_range(struct cache *cache, struct stub *stub, uint64_t offset, uint64_t length,
                       bool ahead, const struct fetch_patience *patience, struct error *error)
{
    /* Reads of a complete file still count towards the next file's read-ahead. */
    if (offset >= stub->source->entry->size || length == 0)
        return 0;
    uint64_t first = offset / stub->source->entry->block_size;
    uint64_t last = (offset + MIN(length, stub->source->entry->size - offset) - 1) /
                    stub->source->entry->block_size;
    struct wait wait = {.patience = patience,
                        .received = stub->source->ops->progress(stub->source),
                        .received_at = clock_steady()};
    LOCK_SCOPE(&cache->fetcher->lock);
    fetcher_check_disk(cache, stub, 0);
    wait.losses = stub->losses;
    for (uint64_t block = first; block <= last; block++) {
        fetcher_enqueue(cache->fetcher, stub, block, false);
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
        fetcher_enqueue(cache->fetcher, stub, block, false);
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
        fetcher_finish_if_whole(cache, stub);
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
    fetcher_give_head_start(cache->fetcher, content, UINT64_MAX, false);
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
