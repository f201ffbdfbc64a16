/* The commands that move checkpoints between tiers, or keep them from being dropped. */
#include "base/path.h"
#include "cache/commands/command.h"
#include "cache/disk/held.h"
#include "cache/model/persist.h"
#include "formats/classify.h"

/* Enough files at once to keep every connection busy when they are small. */
#define FETCH_BATCH 64

static bool is_named(const struct unit *unit, const char *path)
{
    return !path_within(unit->directory, path) ||
           (g_str_equal(unit->directory, path) && g_str_equal(unit->name, SAVE_IN_PLACE));
}

static int await_archived(struct command *command, const char *path, const GPtrArray *units,
                          json_t **left, struct error *error)
{
    int rc = command_await(command, path, GOAL_IDLE, left, error);
    LOCK_SCOPE(&command->cache->lock);
    FOR_EACH (struct unit, unit, units) {
        if (rc < 0 || !unit_in_conflict(unit))
            continue;
        g_autofree char *name = unit_path(command->cache, unit);
        rc = error_set(
            error, -EEXIST,
            "another node saved %s too; `ckptfs mirror` on that path puts this one in place", name);
    }
    return rc;
}

int cache_mirror(struct cache *cache, const char *path, const struct cache_watch *watch,
                 json_t **result, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "settling");
    g_autoptr(GPtrArray) units = NULL;
    int rc = command_need_writable(cache, error);
    if (rc == 0)
        rc = command_select(&command, path, false, ACCESS_MANAGE, &units, error);
    if (rc != 0)
        return rc;
    {
        LOCK_SCOPE(&cache->lock);
        FOR_EACH (struct unit, unit, units) {
            if (unit_is_forgotten(unit))
                continue;
            unit_make_due(cache, unit, REASON_REQUESTED);
            if (unit_in_conflict(unit) && is_named(unit, path)) {
                unit->plan.overrule = true;
                unit_set_due(cache, unit, true);
                unit_changed(cache, unit);
            }
        }
    }
    return await_archived(&command, path, units, result, error);
}

static uint64_t local_bytes(struct cache *cache, const GPtrArray *units)
{
    g_autoptr(GPtrArray) manifests = manifest_array_new();
    {
        LOCK_SCOPE(&cache->lock);
        FOR_EACH (struct unit, unit, units)
            if (unit->sealed)
                g_ptr_array_add(manifests, manifest_ref(unit->sealed));
    }
    uint64_t bytes = 0;
    FOR_EACH (struct manifest, manifest, manifests)
        FOR_EACH (struct entry, entry, manifest->entries)
            bytes += held_look(cache->disk, &entry->content).local_bytes;
    return bytes;
}

int cache_evict(struct cache *cache, const char *path, const struct cache_watch *watch,
                json_t **result, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "settling");
    g_autoptr(GPtrArray) units = NULL;
    command.frees_space = true;
    int rc = command_select(&command, path, false, ACCESS_MANAGE, &units, error);
    if (rc != 0)
        return rc;
    uint64_t before = local_bytes(cache, units);
    {
        LOCK_SCOPE(&cache->lock);
        FOR_EACH (struct unit, unit, units) {
            /* A small log or config is not worth a trip to the archive, unless it is asked for. */
            if (unit_is_forgotten(unit) || !unit->sealed ||
                (!unit_is_save(unit) && !is_named(unit, path) &&
                 manifest_bytes(unit->sealed) < SMALL_FILE))
                continue;
            unit_make_due(cache, unit, REASON_REQUESTED);
            unit->plan.evict_wanted = !unit_in_conflict(unit);
            g_hash_table_add(cache->units_to_schedule, unit);
        }
    }
    rc = await_archived(&command, path, units, result, error);
    if (rc < 0)
        return rc;
    uint64_t after = local_bytes(cache, units);
    *result = command_totals(units->len, before - MIN(before, after));
    return 0;
}

struct fetching {
    struct command *command;
    uint64_t received; /* by the store, when it began */
};

static int report_fetching(void *context)
{
    struct fetching *fetching = context;
    struct cache_progress *progress = &fetching->command->progress;
    progress->done =
        MIN(progress->total, fetching->command->cache->store->bytes_received - fetching->received);
    return command_report(fetching->command);
}

static int fetch_batch(struct fetching *fetching, const struct token *contents, size_t count,
                       struct error *error)
{
    struct cache *cache = fetching->command->cache;
    struct fetch_patience patience = {report_fetching, fetching};
    struct stub *stubs[FETCH_BATCH] = {NULL};
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < count; i++) {
        rc = fetch_open_content(cache, &contents[i], &stubs[i]);
        /* It was rewritten or removed meanwhile. */
        rc = rc == -ENOENT ? 0 : rc < 0 ? error_system(error, rc, "cannot open a stub") : 0;
        if (stubs[i])
            fetch_request_all(cache, stubs[i]);
    }
    for (size_t i = 0; rc == 0 && i < count; i++)
        rc = stubs[i] ? fetch_whole(cache, stubs[i], &patience, error) : 0;
    for (size_t i = 0; i < count; i++)
        fetch_close(cache, stubs[i]);
    return rc;
}

int cache_fetch(struct cache *cache, const char *path, const struct cache_watch *watch,
                json_t **result, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "listing");
    g_autoptr(GPtrArray) units = NULL;
    int rc = command_select(&command, path, false, ACCESS_READ, &units, error);
    if (rc != 0)
        return rc;

    g_autoptr(GArray) contents = g_array_new(false, false, sizeof(struct token));
    command.progress = (struct cache_progress){.activity = "fetching"};
    {
        LOCK_SCOPE(&cache->lock);
        FOR_EACH (struct unit, unit, units)
            for (guint i = 0; unit->sealed && i < unit->sealed->entries->len; i++) {
                const struct entry *entry = unit->sealed->entries->pdata[i];
                struct held held = held_look(cache->disk, &entry->content);
                if (held.stub)
                    g_array_append_val(contents, entry->content);
                command.progress.total += held.stub ? entry->size - held.local_bytes : 0;
            }
    }
    struct fetching fetching = {&command, cache->store->bytes_received};
    for (guint at = 0; rc == 0 && at < contents->len; at += FETCH_BATCH)
        rc = fetch_batch(&fetching, &g_array_index(contents, struct token, at),
                         MIN(FETCH_BATCH, contents->len - at), error);
    if (rc < 0)
        return rc;

    LOCK_SCOPE(&cache->lock);
    FOR_EACH (struct unit, unit, units)
        unit_note_fetched(cache, unit);
    *result = command_totals(units->len, command.progress.total);
    return 0;
}

static int set_pinned(struct cache *cache, const char *path, bool pinned,
                      const struct cache_watch *watch, json_t **result, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "settling");
    g_autoptr(GPtrArray) units = NULL;
    int rc = command_need_writable(cache, error);
    if (rc == 0)
        rc = command_select(&command, path, true, ACCESS_MANAGE, &units, error);
    if (rc != 0)
        return rc;
    size_t items = 0;
    uint64_t bytes = 0;
    {
        LOCK_SCOPE(&cache->lock);
        FOR_EACH (struct unit, unit, units) {
            if (!unit->sealed || unit_is_removed(unit))
                continue;
            items++;
            bytes += manifest_bytes(unit->sealed);
            if (unit->sealed->pinned == pinned && !(pinned && manifest_doubt(unit->sealed)))
                continue;
            auto_manifest struct manifest *revised = manifest_copy(unit->sealed);
            revised->pinned = pinned;
            revised->facts.vouched |= pinned && manifest_doubt(revised) && is_named(unit, path);
            unit_revise(cache, unit, revised);
        }
    }
    if (items == 0)
        return error_set(error, -ENOENT, "it was removed or dropped just now");
    rc = persist_flush(cache, error);
    if (rc < 0)
        return rc;
    *result = command_totals(items, bytes);
    return 0;
}

int cache_pin(struct cache *cache, const char *path, const struct cache_watch *watch,
              json_t **result, struct error *error)
{
    return set_pinned(cache, path, true, watch, result, error);
}

int cache_unpin(struct cache *cache, const char *path, const struct cache_watch *watch,
                json_t **result, struct error *error)
{
    return set_pinned(cache, path, false, watch, result, error);
}
