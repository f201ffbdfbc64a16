#include "cache/listing/lister.h"

#include <fcntl.h>

#include "backends/archive/bundle.h"
#include "base/file.h"
#include "base/log.h"
#include "base/path.h"
#include "cache/disk/ballast.h"
#include "cache/disk/ctime.h"
#include "cache/listing/merge.h"
#include "cache/model/folder.h"
#include "cache/model/links.h"
#include "cache/model/persist.h"
#include "cache/model/space.h"
#include "cache/seal/assign.h"

#define LISTERS 8
/* At most this many listers refresh. The rest stay free for first listings, which callers wait
 * for. */
#define REFRESHERS 4

#define FRESHEN_WAIT (2 * SECOND)
#define FORCED_WAIT (30 * SECOND)
#define POLL (100 * MILLISECOND)

/* Removes the unfilled mark only once the index has every stub. Otherwise a restart would find
 * stubs whose objects it does not know. */
static int mark_filled(struct cache *cache, const char *path, struct error *error)
{
    assign_directory(cache, path, false);
    if (persist_flush(cache, NULL) < 0)
        return 0;
    auto_close int fd = open_as_owner(cache->disk->tree_fd, path, O_RDONLY | O_DIRECTORY);
    CTIME_SCOPE(cache->disk, fd, NULL);
    int rc = fd < 0 ? fd : mark_set_unfilled(fd, false);
    return rc < 0 ? error_system(error, rc, "cannot mark it as filled in") : 0;
}

static void note_attempt(struct folder *folder, int rc, const struct error *cause)
{
    folder->attempts++;
    folder->failure = rc;
    g_free(folder->failure_message);
    folder->failure_message = g_strdup(cause->message);
}

/* Returns whether a listing that gave `rc` is worth repeating. */
static bool make_room(struct cache *cache, int rc, unsigned *attempts)
{
    return ballast_release(cache->disk, rc) || (file_is_full(rc) && space_await(cache, attempts));
}

static int merge_making_room(struct cache *cache, const char *path, bool first, bool *lags,
                             struct error *error)
{
    int rc = merge_directory(cache, path, first, lags, error);
    unsigned attempts = 0;
    while (make_room(cache, rc, &attempts)) {
        struct error cause;
        int again = merge_directory(cache, path, first, lags, &cause);
        /* A retry that skipped some change does not prove that there is room, so keep the error. */
        if (again < 0 || !*lags)
            rc = again < 0 ? error_set(error, again, "%s", cause.message) : 0;
    }
    return rc;
}

/* Puts a deferred directory in the tree. It stays unfilled, since a listing of its parent needs
 * only its attributes. */
static int find_deferred(struct cache *cache, const char *path, struct error *error)
{
    int rc = state_check_archive(cache, error);
    unsigned attempts = 0;
    for (bool again = rc == 0; again; again = make_room(cache, rc, &attempts))
        rc = merge_deferred(cache, path, error);

    LOCK_SCOPE(&cache->lock);
    if (rc > 0)
        clock_wait(&cache->progress, &cache->lock, POLL);
    struct folder *folder = folder_find(cache, path);
    if (folder)
        folder->running = false;
    if (folder && rc < 0)
        note_attempt(folder, rc, error);
    else if (folder && folder->deferred && rc == 0)
        folder_remove(cache, path);
    pthread_cond_broadcast(&cache->progress);
    return MIN(rc, 0);
}

int lister_fill(struct cache *cache, const char *path, struct error *error)
{
    int64_t began = clock_steady();
    bool first;
    {
        LOCK_SCOPE(&cache->lock);
        first = folder_is_unfilled(cache, path);
    }
    struct error cause = {""};
    int rc = state_check_archive(cache, &cause);
    bool lags = false;
    if (rc == 0)
        rc = merge_making_room(cache, path, first, &lags, &cause);
    if (rc == 0)
        links_restore(cache, path);
    if (rc == 0 && first)
        rc = mark_filled(cache, path, &cause);

    LOCK_SCOPE(&cache->lock);
    struct folder *folder = folder_find(cache, path);
    if (folder) {
        int64_t now = clock_steady();
        folder->state = rc == 0 || !first ? FOLDER_FRESH : FOLDER_UNFILLED;
        int64_t period = cache->config->read_only ? FOLDER_WATCH_PERIOD : FOLDER_REFRESH_PERIOD;
        folder->fresh_until = now + MAX(lags ? SECOND : period, rc == 0 ? 20 * (now - began) : 0);
        folder->listed_at = began;
        folder->running = false;
        folder->lags = lags;
        note_attempt(folder, rc, &cause);
    }
    pthread_cond_broadcast(&cache->progress);
    return rc < 0 ? error_set(error, rc, "%s", cause.message) : 0;
}

/* Locked. */
static bool has_request(const struct cache *cache)
{
    return cache->fill_queue.length > 0 ||
           (cache->refresh_queue.length > 0 && cache->listers->refreshing < REFRESHERS);
}

static char *take_request(struct cache *cache, bool *refresh, bool *deferred)
{
    LOCK_SCOPE(&cache->lock);
    while (!cache->cancelled && has_request(cache)) {
        *refresh = g_queue_is_empty(&cache->fill_queue);
        g_autofree char *path =
            g_queue_pop_head(*refresh ? &cache->refresh_queue : &cache->fill_queue);
        struct folder *folder = folder_find(cache, path);
        if (folder && folder->queued) {
            folder->queued = false;
            folder->running = true;
            cache->listers->refreshing += *refresh;
            *deferred = folder->deferred;
            return g_steal_pointer(&path);
        }
    }
    return NULL;
}

/* A failure costs a new node only some requests, and that node then bundles the records. */
static bool bundle_next(struct cache *cache)
{
    g_autofree char *path = NULL;
    g_autoptr(GPtrArray) records = g_ptr_array_new_with_free_func((GDestroyNotify)record_unref);
    {
        LOCK_SCOPE(&cache->lock);
        if (!(path = g_queue_pop_head(&cache->bundle_queue)))
            return false;
        struct folder *folder = folder_find(cache, path);
        g_autoptr(GHashTable) units = folder ? g_steal_pointer(&folder->unbundled) : NULL;
        if (units)
            FOR_EACH_VALUE (struct unit, unit, units)
                if (unit->record->etag)
                    g_ptr_array_add(records, record_ref(unit->record));
    }
    struct error error;
    if (bundle_add(cache->store, path, records, &error) < 0 && !cache->cancelled)
        log_info("cannot bundle the records of /%s: %s", path, error.message);
    LOCK_SCOPE(&cache->lock);
    struct folder *folder = folder_find(cache, path);
    if (folder)
        folder->bundling = false;
    return true;
}

bool lister_step(struct cache *cache)
{
    bool refresh = false;
    bool deferred = false;
    g_autofree char *path = take_request(cache, &refresh, &deferred);
    if (!path)
        return bundle_next(cache);
    struct error error;
    if ((deferred ? find_deferred : lister_fill)(cache, path, &error) < 0)
        state_report(cache, "cannot list /%s in the archive: %s", path, error.message);
    LOCK_SCOPE(&cache->lock);
    cache->listers->refreshing -= refresh;
    return true;
}

static void *run_lister(void *context)
{
    struct cache *cache = context;
    while (!cache->cancelled) {
        if (lister_step(cache))
            continue;
        LOCK_SCOPE(&cache->lock);
        if (!has_request(cache) && cache->bundle_queue.length == 0 && !cache->cancelled)
            pthread_cond_wait(&cache->lister_wake, &cache->lock);
    }
    return NULL;
}

int listers_start(struct cache *cache)
{
    int rc = 0;
    for (int i = 0; rc == 0 && i < LISTERS; i++)
        rc = state_start_thread(cache, "ckptfs-list", run_lister);
    return rc;
}

/* Waits briefly. Returns 1 if the caller should keep waiting. */
static int check_on(struct cache *cache, const char *path, bool to_fill, uint64_t *attempts,
                    int64_t deadline, struct error *error)
{
    LOCK_SCOPE(&cache->lock);
    const struct folder *folder = folder_find(cache, path);
    if (!folder || !(to_fill ? folder->state == FOLDER_UNFILLED : folder->deferred))
        return 0;
    *attempts = MIN(*attempts, folder->attempts);
    if (folder->attempts > *attempts)
        return error_set(error, folder->failure, "cannot list /%s in the archive: %s", path,
                         folder->failure_message);
    if (cache->cancelled)
        return error_set(error, -ECANCELED, "the mount is stopping");
    if (!folder->running && clock_steady() > deadline)
        return error_set(error, -ETIMEDOUT, "cannot list /%s: the archive does not answer", path);
    folder_request(cache, path);
    clock_wait(&cache->progress, &cache->lock, POLL);
    return 1;
}

static int await(struct cache *cache, const char *path, bool to_fill,
                 const struct fetch_patience *patience, struct error *error)
{
    uint64_t attempts = UINT64_MAX;
    int64_t deadline = clock_steady() + cache->config->store.timeout;
    int rc;
    while ((rc = check_on(cache, path, to_fill, &attempts, deadline, error)) > 0)
        if (patience && (rc = patience->check(patience->context)) < 0)
            return error_system(error, rc, "stopped waiting for a listing of /%s", path);
    return rc;
}

int lister_await(struct cache *cache, const char *path, const struct fetch_patience *patience,
                 struct error *error)
{
    return await(cache, path, true, patience, error);
}

int lister_await_found(struct cache *cache, const char *path, const struct fetch_patience *patience,
                       struct error *error)
{
    return await(cache, path, false, patience, error);
}

int lister_await_entries(struct cache *cache, const char *path,
                         const struct fetch_patience *patience, struct error *error)
{
    int rc = lister_await(cache, path, patience, error);
    if (rc < 0)
        return rc;
    g_autoptr(GPtrArray) children = NULL;
    {
        LOCK_SCOPE(&cache->lock);
        children = folder_deferred_children(cache, path);
        FOR_EACH (char, child, children)
            folder_request(cache, child);
    }
    FOR_EACH (char, child, children)
        if (rc == 0)
            rc = lister_await_found(cache, child, patience, error);
    return rc;
}

/* Requests all the unfilled directories at once, so that they are listed in parallel. */
static GPtrArray *request_unfilled(struct cache *cache, const char *path)
{
    GPtrArray *paths = g_ptr_array_new_with_free_func(g_free);
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct folder, folder, cache->folders)
        if (folder->state == FOLDER_UNFILLED &&
            (path_within(folder->path, path) || path_within(path, folder->path))) {
            folder_request(cache, folder->path);
            g_ptr_array_add(paths, g_strdup(folder->path));
        }
    return paths;
}

int lister_await_tree(struct cache *cache, const char *path, const struct fetch_patience *patience,
                      struct error *error)
{
    for (;;) {
        g_autoptr(GPtrArray) paths = request_unfilled(cache, path);
        if (paths->len == 0)
            return 0;
        FOR_EACH (char, unfilled, paths) {
            int rc = lister_await(cache, unfilled, patience, error);
            if (rc < 0)
                return rc;
        }
    }
}

/* Returns whether a listing is on its way. */
static bool ask_afresh(struct cache *cache, struct folder *folder, bool force, int64_t since)
{
    if (folder->state == FOLDER_UNFILLED || folder->listed_at >= since)
        return false;
    if (force)
        folder_request(cache, folder->path);
    else
        folder_want_fresh(cache, folder->path);
    return (folder->queued || folder->running) && (force || !folder->failure);
}

void lister_freshen(struct cache *cache, const char *path, enum freshness freshness)
{
    bool force = freshness == FRESHEN_FORCE;
    int64_t began = clock_steady();
    uint64_t retries = cache->store->retries;
    LOCK_SCOPE(&cache->lock);
    for (bool waiting = true; waiting;) {
        bool patient = force && cache->store->retries == retries;
        bool late =
            cache->cancelled || clock_steady() - began >= (patient ? FORCED_WAIT : FRESHEN_WAIT);
        waiting = false;
        FOR_EACH_VALUE (struct folder, folder, cache->folders) {
            bool related = path_within(folder->path, path) || path_within(path, folder->path);
            if (freshness == FRESHEN_ONE ? !g_str_equal(folder->path, path) : !related)
                continue;
            bool coming = ask_afresh(cache, folder, force, began) && !late;
            /* Count it as fresh for now, so that callers wait only once if the archive is down. */
            if (!coming && folder_is_stale(cache, folder->path)) {
                folder->state = FOLDER_FRESH;
                folder->fresh_until = MAX(folder->fresh_until, clock_steady() + FRESHEN_WAIT);
            }
            waiting |= coming;
        }
        if (waiting)
            clock_wait(&cache->progress, &cache->lock, POLL);
    }
}

int lister_check_shown(struct cache *cache, const char *path, struct error *error)
{
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct folder, folder, cache->folders)
        if (folder->lags && folder->failure &&
            (path_within(folder->path, path) || path_within(path, folder->path)))
            return error_set(error, folder->failure, "cannot show what the archive has in /%s: %s",
                             folder->path, folder->failure_message);
    return 0;
}
