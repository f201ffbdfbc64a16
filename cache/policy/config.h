/* The settings of one mount. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "backends/store.h"

/* Extended attributes under this prefix are ckptfs's own. Users can neither list nor set them. */
#define CACHE_XATTR_PREFIX "user.ckptfs."

enum when_full {
    WHEN_FULL_FAIL = 1,
    WHEN_FULL_SKIP
};

/* The settings of the policy. */
struct rules {
    unsigned keep;
    unsigned mirror_every;
    enum when_full when_full;
    int64_t trash;
};

struct run_rules {
    char *path;
    struct rules rules; /* 0, or -1 for `trash`, means that the setting is inherited */
};

struct cache_config {
    const char *directory;  /* absolute; created, private to its owner, if missing */
    const char *mountpoint; /* absolute; used to resolve absolute symlinks */
    const char *node;
    struct store_config store;
    char **patterns;  /* NULL-terminated, or NULL */
    char **on_commit; /* a command line, or NULL */
    struct rules rules;
    GPtrArray *runs;     /* struct run_rules, sorted by path; or NULL */
    uint64_t size_limit; /* 0 for none */
    bool read_only;      /* nothing is ever written to the archive */
    int64_t settle;
};

/* Called after the cache itself has removed or replaced the entry at `path`, with all below it. The
 * tree is locked exclusively, so it must neither block nor call the cache. Eviction passes
 * `same_contents`, since it changes only what stat reports. For a peer's rename, `moved_to` is
 * the new path, and otherwise it is NULL. */
typedef void cache_change_observer(void *context, const char *path, bool same_contents,
                                   const char *moved_to);
