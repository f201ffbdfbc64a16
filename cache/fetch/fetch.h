/* Fills stubs from the archive, a verified block at a time. All are thread-safe. Only
 * fetch_is_open() and fetch_ahead() may be called locked. */
#pragma once

#include "cache/disk/mark.h"
#include "cache/model/state.h"

struct fetcher *fetcher_new(void);
int fetcher_start(struct cache *cache);
/* Serves the next request in this thread, or returns false if there is none. */
bool fetcher_step(struct cache *cache);
/* After `cancelled` is set. */
void fetcher_wake(struct fetcher *fetcher);
/* After its threads have ended. Records what has been fetched. */
void fetcher_free(struct cache *cache);

/* A stub in use. All who open one file share it, and so share each block's download. */
struct stub;

/* `*stub` is NULL if the file behind `fd` has all its bytes. Returns -EIO if the archive's copy is
 * unknown. */
int fetch_open(struct cache *cache, int fd, struct stub **stub);
/* The same for what held/ has for a content. */
int fetch_open_content(struct cache *cache, const struct token *content, struct stub **stub);
/* Accepts NULL. When the last user closes a stub, its queued read-ahead is cancelled. */
void fetch_close(struct cache *cache, struct stub *stub);

/* Polled during a wait. A negative errno ends the wait with that result. */
struct fetch_patience {
    int (*check)(void *context);
    void *context;
};

/* Blocks until a range, clipped to the file, can be read, and reads ahead. `patience` and `error`
 * may be NULL. */
int fetch_range(struct cache *cache, struct stub *stub, uint64_t offset, uint64_t length,
                const struct fetch_patience *patience, struct error *error);
/* The same, but reads nothing ahead: for a reader that knows its ranges. */
int fetch_exactly(struct cache *cache, struct stub *stub, uint64_t offset, uint64_t length,
                  const struct fetch_patience *patience, struct error *error);
/* Starts no download. Returns 0 once the block is present, -EAGAIN if it is still being fetched
 * after `patience`, and otherwise -ENOENT. */
int fetch_await_running(struct cache *cache, struct stub *stub, uint64_t block, int64_t patience);
/* Queues every block, at a lower priority than blocks that readers are waiting for. */
void fetch_request_all(struct cache *cache, struct stub *stub);
/* Blocks until the file is durable and no longer a stub. */
int fetch_whole(struct cache *cache, struct stub *stub, const struct fetch_patience *patience,
                struct error *error);
int fetch_content(struct cache *cache, const struct token *content, struct error *error);
/* Fetches a small file in the background, whether or not anyone opens it. */
void fetch_ahead(struct cache *cache, const struct token *content);

/* Borrowed. Its key may be out of date. */
const struct entry *fetch_entry(const struct stub *stub);
bool fetch_is_complete(const struct stub *stub);
bool fetch_is_open(struct cache *cache, const struct token *content);
/* Deletes the index's list of fetched blocks for this content. */
void fetch_forget(struct cache *cache, const char *content);
