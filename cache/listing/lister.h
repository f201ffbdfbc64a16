/* Directories are filled in from the archive when first entered, and refreshed in the background
 * while they are in use. None of these is called locked. `patience` and `error` may be NULL. */
#pragma once

#include "cache/fetch/fetch.h"
#include "cache/model/state.h"

struct listers {
    unsigned refreshing; /* how many are listing a directory again; guarded by the cache's lock */
};

int listers_start(struct cache *cache);
/* Does the next requested listing or bundling in this thread, or returns false if there is none. */
bool lister_step(struct cache *cache);

/* Lists and merges now, in this thread. */
int lister_fill(struct cache *cache, const char *path, struct error *error);
/* Blocks until the directory is filled in. */
int lister_await(struct cache *cache, const char *path, const struct fetch_patience *patience,
                 struct error *error);
/* Blocks until a deferred directory is in the tree, or is known to be gone. */
int lister_await_found(struct cache *cache, const char *path, const struct fetch_patience *patience,
                       struct error *error);
/* Blocks until the directory is filled in, and its deferred directories are in the tree. */
int lister_await_entries(struct cache *cache, const char *path,
                         const struct fetch_patience *patience, struct error *error);
/* Blocks until all directories above and below `path` are filled in. */
int lister_await_tree(struct cache *cache, const char *path, const struct fetch_patience *patience,
                      struct error *error);
/* Asks for new listings and waits briefly for them. If the archive is down, it returns without
 * them. */
enum freshness {
    FRESHEN_ONE,   /* this directory, unless its last listing is recent */
    FRESHEN_TREE,  /* the same for all above and below it */
    FRESHEN_FORCE, /* all of those, however recent, and wait longer */
};
void lister_freshen(struct cache *cache, const char *path, enum freshness freshness);
/* Fails if a listing at, above or below `path` found something that could not be written to the
 * local disk. */
int lister_check_shown(struct cache *cache, const char *path, struct error *error);
