#include "cache/model/folder.h"

#include "backends/archive/bundle.h"
#include "base/path.h"
#include "cache/model/persist.h"

void folder_free(struct folder *folder)
{
    g_free(folder->path);
    g_free(folder->failure_message);
    g_clear_pointer(&folder->unbundled, g_hash_table_unref);
    g_free(folder);
}

struct folder *folder_find(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    return g_hash_table_lookup(cache->folders, path);
}

static void set_deferred(struct cache *cache, struct folder *folder, bool deferred)
{
    if (folder->deferred == deferred)
        return;
    folder->deferred = deferred;
    g_autofree char *above = path_parent(folder->path);
    folder_find(cache, above)->deferred_children += deferred ? 1 : -1;
    persist_deferred(cache, folder->path, deferred);
}

void folder_add(struct cache *cache, const char *path, enum folder_state state)
{
    CHECK_LOCKED(cache);
    struct folder *folder = folder_find(cache, path);
    if (!folder) {
        folder = g_new0(struct folder, 1);
        folder->path = g_strdup(path);
        g_hash_table_insert(cache->folders, folder->path, folder);
    }
    set_deferred(cache, folder, false);
    folder->state = state;
    folder->fresh_until = state == FOLDER_FRESH ? clock_steady() + FOLDER_REFRESH_PERIOD : 0;
}

void folder_remove(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    g_autoptr(GPtrArray) children = folder_deferred_children(cache, path);
    FOR_EACH (char, child, children)
        folder_remove(cache, child);
    struct folder *folder = folder_find(cache, path);
    if (folder)
        set_deferred(cache, folder, false);
    g_hash_table_remove(cache->folders, path);
}

void folder_defer(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    g_autofree char *above = path_parent(path);
    if (folder_find(cache, path) || !folder_find(cache, above))
        return;
    folder_add(cache, path, FOLDER_UNFILLED);
    set_deferred(cache, folder_find(cache, path), true);
}

bool folder_is_deferred(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    const struct folder *folder = folder_find(cache, path);
    return folder && folder->deferred;
}

bool folder_lacks_entries(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    const struct folder *folder = folder_find(cache, path);
    return folder && (folder->state == FOLDER_UNFILLED || folder->deferred_children > 0);
}

GPtrArray *folder_deferred_children(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    GPtrArray *paths = g_ptr_array_new_with_free_func(g_free);
    const struct folder *parent = folder_find(cache, path);
    if (!parent || parent->deferred_children == 0)
        return paths;
    FOR_EACH_VALUE (struct folder, folder, cache->folders) {
        g_autofree char *above = folder->deferred ? path_parent(folder->path) : NULL;
        if (g_strcmp0(above, path) == 0)
            g_ptr_array_add(paths, g_strdup(folder->path));
    }
    return paths;
}

bool folder_is_unfilled(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    const struct folder *folder = folder_find(cache, path);
    return folder && folder->state == FOLDER_UNFILLED;
}

bool folder_is_stale(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    const struct folder *folder = folder_find(cache, path);
    return folder && (folder->state == FOLDER_STALE ||
                      (cache->config->read_only && folder->state == FOLDER_FRESH &&
                       clock_steady() >= folder->fresh_until));
}

bool folder_lags(const struct folder *folder, int64_t since)
{
    return folder->listed_at < since || folder->failure || folder->lags;
}

const char *folder_find_unfilled(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    FOR_EACH_VALUE (struct folder, folder, cache->folders)
        if (folder->state == FOLDER_UNFILLED && path_within(folder->path, path))
            return folder->path;
    return NULL;
}

void folder_request(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    struct folder *folder = folder_find(cache, path);
    if (!folder || folder->queued || folder->running)
        return;
    folder->queued = true;
    g_queue_push_tail(folder->state == FOLDER_UNFILLED ? &cache->fill_queue : &cache->refresh_queue,
                      g_strdup(path));
    pthread_cond_signal(&cache->lister_wake);
}

void folder_want_fresh(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    const struct folder *folder = folder_find(cache, path);
    if (folder && clock_steady() >= folder->fresh_until)
        folder_request(cache, path);
}

void folder_note_forgotten(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    struct folder *folder = folder_find(cache, path);
    if (folder)
        folder->forgot_at = ++cache->syncs;
}

void folder_note_record(struct cache *cache, struct unit *unit)
{
    struct folder *folder = folder_find(cache, unit->directory);
    if (!folder)
        return;
    if (!unit->record || unit->record->bundled || !unit_is_save(unit)) {
        if (folder->unbundled)
            g_hash_table_remove(folder->unbundled, unit);
        return;
    }
    folder->unbundled = folder->unbundled ?: g_hash_table_new(NULL, NULL);
    g_hash_table_add(folder->unbundled, unit);
    if (!unit->owns_tidying || folder->bundling ||
        g_hash_table_size(folder->unbundled) < BUNDLE_FROM)
        return;
    folder->bundling = true;
    g_queue_push_tail(&cache->bundle_queue, g_strdup(folder->path));
    pthread_cond_signal(&cache->lister_wake);
}
