/* Opens, starts and closes the local tier of one mount. vfs.h has the calls behind the filesystem,
 * and commands.h those behind the command line. Paths are relative to the mount, and "" is its
 * root. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

#include "base/error.h"
#include "cache/policy/config.h"

/* How long the kernel may trust names and attributes, in seconds. */
#define KERNEL_CACHE_SECONDS 1

struct cache;

/* Locks the cache, checks the archive, and recovers from the last stop. `config` must outlive the
 * cache. The process must ignore SIGIO (leases raise it) and have a umask of 0. */
int cache_open(const struct cache_config *config, struct cache **cache, struct error *error);

/* Starts the background threads, once, before any call or command. cache_close() ends them, also
 * after a failure here. */
int cache_start(struct cache *cache, struct error *error);

/* Replaces the observer. Pass NULL once the cache is no longer mounted. The old observer is not
 * running when this returns. */
void cache_observe(struct cache *cache, cache_change_observer *observer, void *context);

/* Call after the last drain. Ends each training job whose newest checkpoints that drain saw
 * archived. */
void cache_leave_jobs(struct cache *cache);

/* Fails every call that waits for the archive, now and later, so that threads can be joined. */
void cache_cancel(struct cache *cache);

/* Abandons transfers, which resume at the next open. No other call may be in progress. Files that
 * are still open are closed. All local state is durable if it returns 0. The cache is freed either
 * way. */
int cache_close(struct cache *cache, struct error *error);

/* Frees the cache without writing its index, so the next open recovers as from a crash. */
void cache_abandon(struct cache *cache);
