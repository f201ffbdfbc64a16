/* The daemon's half of `ckptfs finish`. The command line looks at the run, exports the weights
 * through the mount, and comes back with a fingerprint of what it saw. Nothing is trashed unless
 * the run still has that fingerprint after the weights have been read back from the archive. */
#include "backends/archive/object.h"
#include "base/json.h"
#include "base/parallel.h"
#include "base/path.h"
#include "cache/commands/command.h"
#include "cache/commands/trash.h"
#include "cache/disk/tree.h"
#include "cache/fetch/cold.h"
#include "cache/fetch/tier.h"
#include "cache/listing/lister.h"
#include "cache/model/links.h"
#include "cache/model/members.h"
#include "cache/model/membership.h"
#include "cache/policy/rules.h"
#include "cache/vfs/local.h"
#include "formats/match.h"

#define auto_listing __attribute__((cleanup(listing_clear)))

/* The kernel reports a close a moment after its process has ended. */
#define CLOSE_GRACE SECOND
#define POLL (100 * MILLISECOND)
/* An intent that is older than this is assumed to belong to a node that is gone. */
#define INTENT_LIFE DAY
#define FINISH_TRASH (7 * DAY)

static int64_t trash_time(const struct cache *cache, const char *run)
{
    return MAX(FINISH_TRASH, rules_of(cache->config, run).trash);
}

static bool is_listed_in(const json_t *options, const char *key, const char *path)
{
    const json_t *paths = json_object_get(options, key);
    for (size_t i = 0; i < json_array_size(paths); i++)
        if (g_strcmp0(json_string_value(json_array_get(paths, i)), path) == 0)
            return true;
    return false;
}

/* Locked. The run's own checkpoints, and Lightning's copy of the newest. One that was removed here
 * counts while other nodes still see it. */
static bool is_checkpoint_of(const struct unit *unit, const char *run)
{
    return g_str_equal(unit->directory, run) && !unit_is_doubtful(unit) &&
           (unit_is_whole(unit) || (unit_is_removed(unit) && unit_current(unit))) &&
           (unit->kind == KIND_CHECKPOINT ||
            (unit->kind == KIND_UNNUMBERED && match_whole("last(-v\\d+)?\\.ckpt", unit->name)));
}

/* Locked. A save such as best.pt, which the command line may take for a checkpoint. */
static bool has_fixed_name_in(const struct unit *unit, const char *run)
{
    return g_str_equal(unit->directory, run) && unit_is_whole(unit) && !unit_is_doubtful(unit) &&
           unit->kind == KIND_UNNUMBERED;
}

/* An id for a save that is equal on every node, and does not change when the save is pinned or
 * trashed. */
static char *identify(const struct manifest *manifest)
{
    g_autoptr(GString) text = g_string_new(NULL);
    FOR_EACH (struct entry, entry, manifest->entries)
        if (entry->type == ENTRY_FILE)
            g_string_append_printf(text, "%s//%" G_GUINT64_FORMAT "/%" G_GINT64_FORMAT "/",
                                   entry->path, entry->size, entry->mtime);
    return g_compute_checksum_for_string(G_CHECKSUM_SHA256, text->str, -1);
}

/* Locked. */
static char *fingerprint(const GPtrArray *units, const char *run)
{
    g_autoptr(GString) text = g_string_new(NULL);
    FOR_EACH (struct unit, unit, units)
        if ((is_checkpoint_of(unit, run) || has_fixed_name_in(unit, run)) &&
            !unit_is_removed(unit)) {
            g_autofree char *id = identify(unit->sealed);
            g_string_append_printf(text, "%s%d", id, unit->sealed->pinned);
        }
    return g_compute_checksum_for_string(G_CHECKSUM_SHA256, text->str, -1);
}

static int check_is_run(struct cache *cache, const char *run, struct error *error)
{
    LOCK_SCOPE(&cache->lock);
    /* On a rank other than 0, the exported weights would be sealed as a part, which would never be
     * committed. */
    if (membership_follows(cache, run))
        return error_set(error, -EPERM,
                         "this node has joined a job; finish the run on its rank 0, or end the job "
                         "with `ckptfs join --nodes 1`");
    const struct unit *unit = members_owner(cache, run);
    if (!*run || (unit && unit->kind == KIND_DIRECTORY))
        return 0;
    return error_set(error, unit ? -ENOTDIR : -ENOENT, "%s/%s %s", cache->config->mountpoint, run,
                     unit ? "is not a run; name the directory that holds the checkpoints"
                          : "does not exist");
}

/* UNIT_CHANGED for a file that is open. `since` is a value of `order`. */
static int check_writers(const struct command *command, const char *run, int64_t since,
                         struct error *error)
{
    struct cache *cache = command->cache;
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct unit, unit, cache->members) {
        if (!path_within(unit->directory, run))
            continue;
        g_autofree char *path = unit_path(cache, unit);
        bool harmless =
            !unit_is_save(unit) && (command_has_flag(command, "force") ||
                                    is_listed_in(command->watch->options, "own_output", path));
        if (unit_has_writer(unit) && !harmless)
            return error_set(error, UNIT_CHANGED, "the run is being written: %s is open", path);
        if (unit_is_save(unit) && (unit_is_dirty(unit) || unit->saved_order > since))
            return error_set(error, -EBUSY, "the run is being written: %s has just changed", path);
        if (unit_in_conflict(unit))
            return error_set(error, -EEXIST,
                             "another node saved %s too; keep this one with `ckptfs mirror`, or "
                             "remove it",
                             path);
    }
    return 0;
}

static int check_local(struct command *command, const char *run, int64_t since, struct error *error)
{
    int rc = command_await(command, run, GOAL_SETTLED, NULL, error);
    if (rc < 0 || (rc = check_writers(command, run, since, error)) != UNIT_CHANGED)
        return rc;
    int64_t deadline = clock_steady() + CLOSE_GRACE;
    while (clock_steady() < deadline && check_writers(command, run, since, error) == UNIT_CHANGED)
        clock_sleep(POLL);
    rc = command_await(command, run, GOAL_SETTLED, NULL, error);
    return rc < 0 ? rc : check_writers(command, run, since, error);
}

static int check_no_part(struct cache *cache, const char *run, struct error *error)
{
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct unit, unit, cache->members)
        if (path_within(unit->directory, run) && unit_is_whole(unit) && unit_is_part(unit))
            return error_set(error, -EBUSY,
                             "this node has only its part of %s; `ckptfs mirror` on the run, while "
                             "the job's nodes are mounted, makes it whole",
                             unit->name);
    return 0;
}

static int check_intents(const struct cache *cache, const struct listing *listing,
                         struct error *error)
{
    FOR_EACH (struct record, record, listing->records)
        FOR_EACH (struct manifest, manifest, record->manifests)
            if (manifest->state == MANIFEST_INTENT && !manifest->expires &&
                !token_equal(&manifest->writer, &cache->disk->id) &&
                manifest->order > clock_wall() - INTENT_LIFE)
                return error_set(error, -EBUSY,
                                 "the run is being written: %s is uploading %s; if it is gone, add "
                                 "--force",
                                 manifest->node ? manifest->node : "a job", record->name);
    return 0;
}

/* A run is finished whole or not at all. */
static int check_access(const struct command *command, const char *run, struct error *error)
{
    g_autoptr(GPtrArray) units = NULL;
    g_autoptr(GPtrArray) saves = g_ptr_array_new();
    {
        LOCK_SCOPE(&command->cache->lock);
        units = unit_select(command->cache, run);
        FOR_EACH (struct unit, unit, units)
            if (is_checkpoint_of(unit, run) || has_fixed_name_in(unit, run))
                g_ptr_array_add(saves, unit);
    }
    bool allowed = access_allows_all(command, run, ACCESS_MANAGE);
    FOR_EACH (struct unit, unit, saves)
        allowed = allowed && access_allows(command, unit, ACCESS_REMOVE);
    return allowed ? 0
                   : error_set(error, -EACCES, "Permission denied: some of the run is not yours");
}

/* Brings the run up to date, and fails if it is being written. The caller clears `listing`. */
static int check_at_rest(struct command *command, const char *run, struct listing *listing,
                         struct error *error)
{
    struct cache *cache = command->cache;
    int64_t since;
    {
        LOCK_SCOPE(&cache->lock);
        since = state_next_order(cache);
    }
    json_auto_t *left = NULL;
    int rc = command_look(command, run, error);
    if (rc == 0)
        rc = check_is_run(cache, run, error);
    if (rc == 0)
        rc = check_local(command, run, since, error) ?: check_access(command, run, error);
    /* A save of many nodes can be read whole only once it is archived. */
    if (rc == 0 && !command_has_flag(command, "dry_run") && check_no_part(cache, run, NULL) < 0)
        rc = cache_mirror(cache, run, command->watch, &left, error);

    /* Check the intents before listing the run. A save that commits in between is then in the
     * listing. */
    if (rc == 0)
        rc = archive_list(cache->store, run, NULL, listing, error);
    if (rc == 0 && !command_has_flag(command, "force"))
        rc = check_intents(cache, listing, error);
    if (rc < 0)
        return rc;
    lister_freshen(cache, run, FRESHEN_FORCE);
    rc = check_local(command, run, since, error);
    return rc < 0 ? rc : check_no_part(cache, run, error);
}

struct item {
    const struct unit *unit;
    struct manifest *manifest;
    bool archived;
    json_t *row;
};

struct surveyor {
    struct cache *cache;
    const char *run;
    const struct listing *listing;
    GArray *items;
};

static void item_clear(void *item)
{
    manifest_unref(((struct item *)item)->manifest);
}

/* Locked. */
static json_t *describe_save(struct cache *cache, const struct unit *unit,
                             const struct manifest *manifest, const char *run)
{
    g_autofree char *path = unit_path(cache, unit);
    g_autofree char *id = identify(manifest);
    return json_pack("{ss ss sb sb sb si ss? sI sI sI ss? so}", "path", path, "id", id,
                     "checkpoint", is_checkpoint_of(unit, run), "removed", unit_is_removed(unit),
                     "pinned", manifest->pinned, "members", (int)unit->members->len, "series",
                     manifest->series, "step", (json_int_t)manifest->step, "saved",
                     (json_int_t)manifest_saved_at(manifest), "uid",
                     (json_int_t)manifest_first(manifest)->uid, "node", manifest->node, "best",
                     json_from_strings(manifest->best));
}

static int add_storage(void *context, size_t index, struct error *error)
{
    const struct surveyor *surveyor = context;
    const struct item *item = &g_array_index(surveyor->items, struct item, index);
    const GPtrArray *entries = item->manifest->entries;
    bool beside = g_str_equal(item->unit->directory, surveyor->run);
    struct object_query query = {item->unit->directory, item->manifest,
                                 beside ? surveyor->listing : NULL, QUERY_QUICK};
    g_autofree struct whereabouts *found = NULL;
    int rc = item->archived ? cold_examine(surveyor->cache, &query, &found, error) : 0;
    if (rc < 0)
        return rc;

    json_t *storage = json_object();
    bool cold = false;
    for (guint i = 0; i < entries->len; i++) {
        const struct entry *entry = entries->pdata[i];
        const char *name = store_class_name(found ? found[i].storage : STORE_STANDARD);
        json_int_t before = json_integer_value(json_object_get(storage, name));
        if (entry->size > 0 && (!found || found[i].present))
            json_object_set_new(storage, name, json_integer(before + (json_int_t)entry->size));
        cold |= found && found[i].cold;
    }
    json_object_update_new(item->row, json_pack("{so sb sb}", "storage", storage, "archived",
                                                item->archived, "cold", cold));
    return 0;
}

/* Locked. */
static json_t *describe_links(struct cache *cache, const char *run)
{
    json_t *links = json_object();
    FOR_EACH_VALUE (struct link, link, cache->links) {
        g_autofree char *directory = path_parent(link->path);
        if (!link->gone_at && g_str_equal(directory, run))
            json_object_set_new(links, path_name(link->path), json_string(link->target));
    }
    return links;
}

static json_t *describe_run(struct surveyor *surveyor, const GPtrArray *units)
{
    struct cache *cache = surveyor->cache;
    json_t *saves = json_array();
    uint64_t loose_bytes = 0;
    FOR_EACH (struct unit, unit, units) {
        if (unit->kind == KIND_LOOSE && unit->sealed && !unit_is_removed(unit))
            loose_bytes += manifest_bytes(unit->sealed);
        if (!unit_is_save(unit) || unit_is_doubtful(unit) ||
            !(unit_is_whole(unit) || is_checkpoint_of(unit, surveyor->run)))
            continue;
        bool archived = unit_is_removed(unit) || unit_data_is_archived(unit);
        struct item item = {unit, manifest_ref(archived ? unit_current(unit) : unit->sealed),
                            archived, NULL};
        item.row = describe_save(cache, unit, unit_is_removed(unit) ? item.manifest : unit->sealed,
                                 surveyor->run);
        json_array_append_new(saves, item.row);
        g_array_append_val(surveyor->items, item);
    }
    g_autofree char *seen = fingerprint(units, surveyor->run);
    return json_pack("{ss so sI so sI}", "fingerprint", seen, "saves", saves, "loose_bytes",
                     (json_int_t)loose_bytes, "links", describe_links(cache, surveyor->run),
                     "trash_seconds", (json_int_t)(trash_time(cache, surveyor->run) / SECOND));
}

int cache_finish_survey(struct cache *cache, const char *path, const struct cache_watch *watch,
                        json_t **result, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "settling");
    bool dry_run = command_has_flag(&command, "dry_run");
    auto_listing struct listing listing = {0};
    int rc = dry_run ? 0 : command_need_writable(cache, error);
    if (rc == 0)
        rc = check_at_rest(&command, path, &listing, error);
    /* A framework would resume from a torn save that stayed in the run. */
    if (rc == 0 && !dry_run)
        rc = command_set_aside(&command, path, error);
    if (rc < 0)
        return rc;

    g_autoptr(GPtrArray) units = NULL;
    g_autoptr(GArray) items = g_array_new(false, false, sizeof(struct item));
    g_array_set_clear_func(items, item_clear);
    int64_t newest = 0;
    struct surveyor surveyor = {cache, path, &listing, items};
    {
        LOCK_SCOPE(&cache->lock);
        units = unit_select(cache, path);
        *result = describe_run(&surveyor, units);
        FOR_EACH (struct unit, unit, units)
            newest = is_checkpoint_of(unit, path) ? unit_order(unit) : newest;
    }
    command_warn_of_flaws(&command, path, newest);
    command_warn_of_foreign(&command, path);
    return parallel_run(items->len, ARCHIVE_WIDTH, add_storage, &surveyor, error);
}

static int verify_kept(struct command *command, const char *run, const char *path,
                       struct error *error)
{
    json_auto_t *report = NULL;
    if (!path || !path_is_plain(path) || !path_within(path, run))
        return error_set(error, -EINVAL, "a path to verify is not in the run");
    int rc = cache_verify(command->cache, path, command->watch, &report, error);
    const json_t *problem = json_array_get(json_object_get(report, "problems"), 0);
    if (problem)
        return error_set(error, rc, "%s: %s", json_string_value(json_object_get(problem, "path")),
                         json_string_value(json_object_get(problem, "why")));
    if (rc == 0 && (json_integer_value(json_object_get(report, "unarchived")) > 0 ||
                    tier_of_path(command->cache, path) == TIER_LOCAL))
        return error_set(error, -EIO, "%s is not all in the archive; `ckptfs ls` says why", path);
    return rc;
}

/* Oldest first, so that an interruption leaves the newest. */
static int choose_doomed(struct command *command, const char *run, GPtrArray *doomed,
                         struct error *error)
{
    struct cache *cache = command->cache;
    const json_t *options = command->watch->options;
    LOCK_SCOPE(&cache->lock);
    g_autoptr(GPtrArray) units = unit_select(cache, run);
    g_autofree char *now = fingerprint(units, run);
    if (g_strcmp0(now, json_string_value(json_object_get(options, "fingerprint"))) != 0)
        return error_set(error, -EBUSY, "the run is being written: its checkpoints have changed");
    for (enum manifest_kind kind = KIND_CHECKPOINT; kind <= KIND_UNNUMBERED; kind++)
        FOR_EACH (struct unit, unit, units) {
            if (unit->kind != kind)
                continue;
            g_autofree char *path = unit_path(cache, unit);
            if (!is_checkpoint_of(unit, run) &&
                !(has_fixed_name_in(unit, run) && is_listed_in(options, "also_trash", path)))
                continue;
            if (unit_is_removed(unit) ||
                !(unit->sealed->pinned || is_listed_in(options, "keep", path)))
                g_ptr_array_add(doomed, unit_ref(unit));
        }
    return 0;
}

static int prepare(struct command *command, const char *run, GPtrArray *doomed, struct error *error)
{
    /* Only an archived checkpoint can go to the trash, so archive them all first. */
    json_auto_t *left = NULL;
    int rc = cache_mirror(command->cache, run, command->watch, &left, error);
    const json_t *kept = json_object_get(command->watch->options, "verify");
    for (size_t i = 0; rc == 0 && i < json_array_size(kept); i++)
        rc = verify_kept(command, run, json_string_value(json_array_get(kept, i)), error);
    auto_listing struct listing listing = {0};
    if (rc == 0)
        rc = check_at_rest(command, run, &listing, error);
    return rc < 0 ? rc : choose_doomed(command, run, doomed, error);
}

/* Locked. */
static bool names_trash(struct cache *cache, const struct link *link)
{
    if (!link->entry || link->gone_at || members_owner(cache, link->target))
        return false;
    g_autoptr(GPtrArray) units = unit_select(cache, link->target);
    FOR_EACH (struct unit, unit, units)
        if (record_find(unit->record, MANIFEST_TRASH))
            return true;
    return false;
}

/* Removes the pointers to trashed checkpoints. They are stored in those manifests, so `undelete`
 * brings them back. */
static void remove_pointers(struct cache *cache, const char *run)
{
    g_autoptr(GPtrArray) paths = g_ptr_array_new_with_free_func(g_free);
    EXCLUSIVE_SCOPE(cache->disk);
    {
        LOCK_SCOPE(&cache->lock);
        FOR_EACH_VALUE (struct link, link, cache->links)
            if (path_within(link->path, run) && names_trash(cache, link))
                g_ptr_array_add(paths, g_strdup(link->path));
    }
    FOR_EACH (char, path, paths) {
        if (local_unlink(&(struct cache_call){.cache = cache}, path) < 0)
            continue;
        tree_tell_observer(cache->disk, path, false);
        /* Do not treat this as a user's removal, which would also detach the pointer from the
         * checkpoints that stay. */
        LOCK_SCOPE(&cache->lock);
        g_hash_table_remove(cache->links, path);
    }
}

int cache_finish(struct cache *cache, const char *path, const struct cache_watch *watch,
                 json_t **result G_GNUC_UNUSED, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "finishing");
    g_autoptr(GPtrArray) doomed = unit_array_new();
    int rc = prepare(&command, path, doomed, error);
    if (rc < 0)
        return error_prefix(error, rc, "nothing was trashed");

    int64_t expires = clock_wall() + trash_time(cache, path);
    for (guint i = 0; rc == 0 && i < doomed->len; i++) {
        rc = command_report(&command);
        rc = rc < 0 ? error_system(error, rc, "stopped")
                    : trash_save(cache, doomed->pdata[i], expires, error);
    }
    remove_pointers(cache, path);
    links_restore(cache, path);
    return rc < 0 ? rc : command_await(&command, path, GOAL_IDLE, NULL, error);
}
