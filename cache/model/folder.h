/* How far each directory has been filled in from the archive. All of these are called locked.
 *
 * Among many new directories each is *deferred*: an unfilled folder that is not in the tree until
 * something asks for it, since its mode, owner and times take a request of their own. */
#pragma once

#include "cache/model/unit.h"

#define FOLDER_REFRESH_PERIOD (15 * SECOND)
/* On a read-only mount, which is there to watch what other nodes save. */
#define FOLDER_WATCH_PERIOD (10 * SECOND)

enum folder_state {
    FOLDER_UNFILLED,
    FOLDER_STALE, /* filled in by an earlier mount */
    FOLDER_FRESH,
};

struct folder {
    char *path;
    enum folder_state state;
    bool deferred;
    unsigned deferred_children;
    bool queued;
    bool running;
    uint64_t attempts;
    bool lags; /* the last listing had a change that could not be shown yet */
    int failure;
    char *failure_message;
    int64_t listed_at; /* when the last attempt began */
    int64_t fresh_until;
    uint64_t large_seals; /* these two are for seal/suggest.c */
    bool suggested;
    GHashTable *unbundled; /* a set of its saves whose records no bundle is known to have */
    bool bundling;         /* it is in the bundle queue, or a lister is at work on that */
    uint64_t forgot_at;    /* cache->syncs when a unit of it was last forgotten */
};

void folder_free(struct folder *folder);

/* Borrowed, or NULL. */
struct folder *folder_find(struct cache *cache, const char *path);
void folder_add(struct cache *cache, const char *path, enum folder_state state);
void folder_remove(struct cache *cache, const char *path);
bool folder_is_unfilled(struct cache *cache, const char *path);
/* The index knows of it after the next flush. */
void folder_defer(struct cache *cache, const char *path);
bool folder_is_deferred(struct cache *cache, const char *path);
/* Whether it is unfilled, or has deferred directories. */
bool folder_lacks_entries(struct cache *cache, const char *path);
/* The paths of the deferred directories in `path`. The caller unrefs the array. */
GPtrArray *folder_deferred_children(struct cache *cache, const char *path);
/* Any unfilled directory at or below `path`, or NULL. Borrowed. */
const char *folder_find_unfilled(struct cache *cache, const char *path);
/* Both queue the directory for a listing. The second does nothing while the last listing is
 * recent. */
void folder_request(struct cache *cache, const char *path);
void folder_want_fresh(struct cache *cache, const char *path);
/* Keeps a listing that is under way from bringing a forgotten unit back. */
void folder_note_forgotten(struct cache *cache, const char *path);
/* The unit's record has changed, or gone. Bundles are left to the nodes that write records. */
void folder_note_record(struct cache *cache, struct unit *unit);
/* Whether a listing would be too old to show a reader without first trying for a newer one. */
bool folder_is_stale(struct cache *cache, const char *path);

/* Whether the tree may lack a change that the archive had at `since`. */
bool folder_lags(const struct folder *folder, int64_t since);
