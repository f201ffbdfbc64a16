/* The commands that describe: ls and status. */
#include <fcntl.h>

#include "base/path.h"
#include "base/text.h"
#include "cache/commands/command.h"
#include "cache/disk/tree.h"
#include "cache/fetch/tier.h"
#include "cache/job/wait.h"
#include "cache/mirror/mirror.h"
#include "cache/mirror/room.h"
#include "cache/mirror/scheduler.h"
#include "cache/mirror/task.h"
#include "cache/model/replicas.h"
#include "cache/model/series.h"
#include "cache/peers/service.h"
#include "cache/peers/swarm.h"
#include "cache/policy/rules.h"
#include "cache/seal/assign.h"
#include "cache/seal/suggest.h"

static bool is_torn(const struct unit *unit)
{
    return unit_is_torn(unit) || unit_is_orphan(unit) || unit->aside;
}

static bool is_listed(const struct unit *unit)
{
    return (unit_is_save(unit) || unit_is_torn(unit)) && (unit->members->len > 0 || unit->aside);
}

/* What a save would survive. */
enum safety {
    SAFETY_DISK,
    SAFETY_REPLICATED,
    SAFETY_ARCHIVED,
    SAFETY_COUNT,
};

static const char *const safety_names[SAFETY_COUNT] = {"disk", "replicated", "archived"};

static enum safety safety_of(struct cache *cache, const struct unit *unit)
{
    if (unit_is_whole(unit) && (unit_data_is_archived(unit) || unit_in_conflict(unit)))
        return SAFETY_ARCHIVED;
    return unit_is_whole(unit) && replicas_of_unit(cache, unit, KEPT_SAFE) ? SAFETY_REPLICATED
                                                                           : SAFETY_DISK;
}

static char *explain_place(const struct unit *unit)
{
    if (!unit_is_whole(unit))
        return g_strdup(unit->waiting_for ? unit->waiting_for
                        : is_torn(unit)   ? "incomplete"
                                          : "waiting for it to go quiet");
    if (manifest_doubt(unit->sealed))
        return g_strdup(manifest_doubt(unit->sealed));
    if (unit_in_conflict(unit))
        return g_strdup("another node saved the same name first");
    if (unit_is_part(unit))
        return g_strconcat("this node's part, ",
                           unit->awaited             ? unit->awaited
                           : unit_lacks_marker(unit) ? "with no marker yet"
                                                     : "not due",
                           NULL);
    enum reason protection = unit->sealed->pinned ? REASON_PINNED : unit->plan.protection;
    bool also = protection != REASON_NONE && protection != unit->reason;
    bool adopted = unit->sealed->adopted && unit->reason == REASON_RECOVERED;
    return g_strjoin(", ", adopted ? "adopted" : reason_text(unit->reason),
                     also ? reason_text(protection) : NULL, NULL);
}

/* How many more saves push it out of those kept. */
static unsigned saves_left(const struct cache *cache, const struct unit *unit)
{
    unsigned newer = 0;
    FOR_EACH (struct unit, other, unit->series->units)
        newer += unit_is_whole(other) && !unit_is_doubtful(other) &&
                 other->sealed->order > unit->sealed->order;
    unsigned keep = rules_of(cache->config, unit->directory).keep;
    return keep - MIN(newer, keep);
}

static char *explain_future(struct cache *cache, const struct unit *unit)
{
    if (unit->aside)
        return g_strdup("set aside; `undelete` brings it back");
    if (unit_is_torn(unit))
        return g_strdup("set aside at the next mount or `latest`");
    if (!unit_is_whole(unit))
        return g_strdup("sealed once whole and quiet");
    if (unit_in_conflict(unit))
        return g_strdup("kept; `mirror` puts it in place");
    if (unit->task.failure_message)
        return g_strconcat("retrying: ", unit->task.failure_message, NULL);
    if (manifest_doubt(unit->sealed))
        return g_strdup("kept, but not resumed from; `pin` it if it is whole");
    if (unit_is_submitted(unit))
        return g_strdup("committed once every part is archived");
    if (unit_follows(unit) || unit_lacks_marker(unit))
        return g_strdup(unit_follows(unit) ? "kept until rank 0 decides"
                                           : "kept until it is finished or superseded");
    bool leaving = unit->plan.evict_wanted || (unit->series && saves_left(cache, unit) == 0);
    if (unit_is_due(unit))
        return g_strconcat(unit->task.busy ? "being mirrored" : "to be mirrored",
                           leaving && !unit_is_evicted(unit) ? ", then evicted" : "", NULL);
    if (unit_is_evicted(unit))
        return g_strdup(unit->state.bytes == BYTES_FETCHED ? "released when room is needed"
                                                           : "fetched when read");
    if (!unit->series)
        return g_strdup(leaving ? "to be evicted" : "kept while there is room");
    const char *fate = unit_current(unit)                     ? "evicted"
                       : unit->plan.protection != REASON_NONE ? "mirrored and evicted"
                                                              : "dropped";
    unsigned left = saves_left(cache, unit);
    return leaving ? g_strconcat("to be ", fate, NULL)
                   : g_strdup_printf("%s after %u more save%s", fate, left, left == 1 ? "" : "s");
}

/* Not locked, since it walks the save's files. */
static struct usage measure(struct cache *cache, const struct unit *unit)
{
    g_autofree char *aside = NULL;
    g_autoptr(GPtrArray) members = NULL;
    {
        LOCK_SCOPE(&cache->lock);
        aside = g_strdup(unit->aside);
        members = text_array_copy(unit->members);
    }
    struct usage usage = {0};
    if (aside)
        tree_measure(cache->disk, "held", aside, &usage);
    FOR_EACH (char, member, members)
        tree_measure(cache->disk, "tree", member, &usage);
    return usage;
}

static json_t *describe(struct cache *cache, const struct unit *unit, struct usage usage)
{
    bool whole = unit_is_whole(unit);
    g_autofree char *path = unit_path(cache, unit);
    g_autofree char *why = explain_place(unit);
    g_autofree char *next = explain_future(cache, unit);
    return json_pack(
        "{ss so ss ss ss sI sI sI ss? sI sb sb sb ss ss}", "path", path, "step",
        unit->step >= 0 ? json_integer(unit->step) : json_null(), "state",
        whole           ? (manifest_doubt(unit->sealed) ? "doubtful" : "sealed")
        : is_torn(unit) ? "torn"
                        : "writing",
        "tier", tier_name(tier_of_unit(cache, unit)), "safety",
        safety_names[safety_of(cache, unit)], "bytes", (json_int_t)usage.bytes, "local_bytes",
        (json_int_t)usage.local_bytes, "files", (json_int_t)usage.files, "layout",
        whole ? unit->sealed->layout : NULL, "saved_at",
        (json_int_t)((whole ? manifest_saved_at(unit->sealed) : unit_order(unit)) / SECOND),
        "pinned", unit->sealed && !unit_is_removed(unit) && unit->sealed->pinned, "due",
        (unit_is_due(unit) || unit_is_submitted(unit)) && !unit_is_removed(unit), "part",
        whole && unit_is_part(unit), "why", why, "next", next);
}

/* A unit that is sealed or evicted while it is measured is measured again, so that its row is
 * consistent. */
static void add_row(struct cache *cache, const struct unit *unit, json_t *rows)
{
    struct usage usage = {0};
    struct unit_state seen = {0};
    for (bool measured = false;; measured = true) {
        {
            LOCK_SCOPE(&cache->lock);
            if (!is_listed(unit) || unit_is_forgotten(unit))
                return;
            if (measured && seen.bytes == unit->state.bytes &&
                (seen.tree == TREE_SETTLED || !unit_is_whole(unit))) {
                json_array_append_new(rows, describe(cache, unit, usage));
                return;
            }
            seen = unit->state;
        }
        usage = measure(cache, unit);
    }
}

static void warn_of_unrecognised(struct command *command, const char *path)
{
    g_autoptr(GHashTable) suggestions = NULL;
    {
        LOCK_SCOPE(&command->cache->lock);
        suggestions = suggest_all(command->cache, path);
    }
    GHashTableIter at;
    void *directory;
    void *text;
    for (g_hash_table_iter_init(&at, suggestions); g_hash_table_iter_next(&at, &directory, &text);)
        command_warn(command, directory, "/%s: %s", (char *)directory, (char *)text);
}

int cache_list(struct cache *cache, const char *path, const struct cache_watch *watch,
               json_t **result, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "listing");
    int rc = command_look(&command, path, error);
    if (rc < 0)
        return rc;
    g_autoptr(GPtrArray) units = NULL;
    {
        LOCK_SCOPE(&cache->lock);
        scheduler_plan(cache);
        scheduler_protect(cache, true);
        units = unit_select(cache, path);
    }
    json_auto_t *rows = json_array();
    FOR_EACH (struct unit, unit, units)
        add_row(cache, unit, rows);
    if (json_array_size(rows) == 0 &&
        faccessat(cache->disk->tree_fd, path_or_dot(path), F_OK, AT_SYMLINK_NOFOLLOW) < 0)
        return error_system(error, -errno, "%s/%s", cache->config->mountpoint, path);
    warn_of_unrecognised(&command, path);
    command_warn_of_foreign(&command, path);
    *result = json_incref(rows);
    return 0;
}

struct risk {
    json_int_t checkpoints;
    uint64_t bytes;
    int64_t since;
};

struct tally {
    json_int_t tiers[TIER_COUNT];
    uint64_t tier_bytes[TIER_COUNT];
    json_int_t safety[SAFETY_COUNT];
    json_int_t writing;
    json_int_t torn;
    json_int_t doubtful;
    json_int_t backlog;
    uint64_t backlog_bytes;
    char *uploading;
    struct risk at_risk;
    struct risk unreplicated;
    json_t *conflicts;
    json_t *lost;
    json_t *runs; /* by path */
};

/* Work is at risk until it is archived, or a newer checkpoint of its series is. */
static bool is_at_risk(const struct unit *unit)
{
    if (!unit_is_save(unit) || !unit->sealed || unit_is_removed(unit) ||
        unit_data_is_archived(unit))
        return false;
    if (unit->series)
        FOR_EACH (struct unit, other, unit->series->units)
            if (unit_current(other) && !manifest_doubt(unit_current(other)) &&
                unit_current(other)->order > unit->sealed->order)
                return false;
    return true;
}

/* Whether losing this node would lose work that is at risk. */
static bool is_unreplicated(struct cache *cache, const struct unit *unit)
{
    FOR_EACH (struct kept_part, kept, replicas_all(cache)) {
        const struct notice *save = kept->set->save;
        if (kept->safe && !kept->released && unit->series &&
            g_strcmp0(save->series, unit->sealed->series) == 0 &&
            g_str_equal(save->directory, unit->directory) && save->step > unit->sealed->step &&
            kept->set->saved_at > part_written_at(unit->sealed))
            return false;
    }
    return !replicas_of_unit(cache, unit, KEPT_SAFE);
}

static void count_risk(const struct unit *unit, struct risk *risk)
{
    int64_t saved = unit->sealed->order;
    risk->since = risk->checkpoints++ ? MIN(risk->since, saved) : saved;
    risk->bytes += manifest_bytes(unit->sealed);
}

static json_t *describe_risk(const struct risk *risk)
{
    return json_pack("{sI sI so}", "checkpoints", risk->checkpoints, "bytes",
                     (json_int_t)risk->bytes, "since",
                     risk->checkpoints ? json_integer(risk->since / SECOND) : json_null());
}

static void count_backlog(struct cache *cache, const struct unit *unit, struct tally *tally)
{
    if (!unit_is_due(unit) && !unit->sending)
        return;
    uint64_t bytes = task_bytes_to_send(cache, unit);
    tally->backlog++;
    tally->backlog_bytes += bytes - MIN(bytes, unit->task.sent);
    if (unit->task.busy && unit->sending && bytes > 0 &&
        (!tally->uploading || unit_is_save(unit))) {
        g_free(tally->uploading);
        tally->uploading = unit_path(cache, unit);
    }
}

static void raise_time(json_t *run, const char *field, const struct manifest *manifest)
{
    json_int_t time = manifest ? manifest->order / SECOND : 0;
    if (time > json_integer_value(json_object_get(run, field)))
        json_object_set_new(run, field, json_integer(time));
}

static void count_for_run(const struct cache *cache, const struct unit *unit, json_t *runs)
{
    struct rules rules = rules_of(cache->config, unit->directory);
    if (!json_object_get(runs, unit->directory))
        json_object_set_new(runs, unit->directory,
                            json_pack("{ss si si sn sn}", "run", unit->directory, "keep",
                                      (int)rules.keep, "mirror_every", (int)rules.mirror_every,
                                      "newest_saved", "newest_archived"));
    json_t *run = json_object_get(runs, unit->directory);
    if (unit->sealed && manifest_doubt(unit->sealed))
        return;
    raise_time(run, "newest_saved", unit->sealed ? unit->sealed : unit_current(unit));
    raise_time(run, "newest_archived", unit_current(unit));
}

static json_t *sorted_values(json_t *object)
{
    g_autoptr(GList) keys = NULL;
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value)
        keys = g_list_prepend(keys, (char *)key);
    keys = g_list_sort(keys, (GCompareFunc)strcmp);
    json_t *values = json_array();
    for (const GList *at = keys; at; at = at->next)
        json_array_append(values, json_object_get(object, at->data));
    return values;
}

static void count(struct cache *cache, const struct unit *unit, struct tally *tally)
{
    count_backlog(cache, unit, tally);
    if (record_find(unit->record, MANIFEST_CONFLICT)) {
        g_autofree char *path = unit_path(cache, unit);
        json_array_append_new(tally->conflicts, json_string(path));
    }
    if (is_torn(unit) && unit->disk_failure) {
        g_autofree char *path = unit_path(cache, unit);
        json_array_append_new(tally->lost,
                              json_pack("{ss ss?}", "path", path, "why", unit->waiting_for));
    }
    if (is_at_risk(unit))
        count_risk(unit, &tally->at_risk);
    if (is_at_risk(unit) && is_unreplicated(cache, unit))
        count_risk(unit, &tally->unreplicated);
    if (unit->series)
        count_for_run(cache, unit, tally->runs);
    if (is_listed(unit) && unit_is_whole(unit)) {
        enum tier tier = tier_of_unit(cache, unit);
        tally->tiers[tier]++;
        tally->safety[safety_of(cache, unit)]++;
        tally->doubtful += manifest_doubt(unit->sealed) != NULL;
        tally->tier_bytes[tier] += manifest_bytes(unit->sealed);
    } else if (is_listed(unit)) {
        ++*(is_torn(unit) ? &tally->torn : &tally->writing);
    }
}

static json_t *describe_transfers(const struct cache *cache)
{
    const struct store *store = cache->store;
    return json_pack("{sI sI sI sI sI sI sI}", "uploaded_bytes", (json_int_t)store->bytes_sent,
                     "downloaded_bytes", (json_int_t)store->bytes_received, "upload_rate",
                     (json_int_t)cache->mirror->upload_rate.bytes_per_second, "download_rate",
                     (json_int_t)cache->mirror->download_rate.bytes_per_second, "requests",
                     (json_int_t)store->requests, "retries", (json_int_t)store->retries,
                     "shared_bytes", (json_int_t)cache->swarm_bytes);
}

static json_t *lossy_string(const char *text)
{
    g_autofree char *valid = g_utf8_make_valid(text, -1);
    return json_string(valid);
}

int cache_status(struct cache *cache, const char *path,
                 const struct cache_watch *watch G_GNUC_UNUSED, json_t **result,
                 struct error *error G_GNUC_UNUSED)
{
    const struct cache_config *config = cache->config;
    struct rules rules = rules_of(config, path);
    struct space space;
    assign_changes(cache);
    room_measure(cache, true, &space);

    LOCK_SCOPE(&cache->lock);
    json_auto_t *runs = json_object();
    struct tally tally = {.conflicts = json_array(), .lost = json_array(), .runs = runs};
    FOR_EACH_VALUE (struct unit, unit, cache->units)
        if (unit_matches(unit, path))
            count(cache, unit, &tally);
    g_autofree char *uploading = tally.uploading;

    *result = json_pack("{so so so sb si si}", "archive", lossy_string(cache->store->location),
                        "cache", lossy_string(config->directory), "node",
                        lossy_string(config->node), "read_only", config->read_only, "keep",
                        (int)rules.keep, "mirror_every", (int)rules.mirror_every);
    json_object_update_new(
        *result, json_pack("{ss? ss? ss? ss?}", "addressing_style", config->store.addressing,
                           "endpoint", cache->store->endpoint, "region", config->store.region,
                           "profile", config->store.profile));
    json_object_set_new(
        *result, "space",
        json_pack("{sI sI sI so sI so}", "used_bytes", (json_int_t)space.used, "replica_bytes",
                  (json_int_t)replicas_bytes(cache), "free_bytes", (json_int_t)space.free,
                  "limit_bytes",
                  config->size_limit ? json_integer((json_int_t)config->size_limit) : json_null(),
                  "reserve_bytes", (json_int_t)space.reserve, "free_inodes",
                  space.free_inodes < INT64_MAX ? json_integer((json_int_t)space.free_inodes)
                                                : json_null()));
    json_object_set_new(*result, "disk",
                        json_pack("{sI ss? ss? so}", "errors", (json_int_t)cache->disk_errors,
                                  "last_error", cache->last_disk_error, "index_error",
                                  cache->index_failure, "lost", tally.lost));
    json_t *checkpoints = json_object();
    json_t *bytes = json_object();
    for (enum tier tier = TIER_LOCAL; tier < TIER_COUNT; tier++) {
        json_object_set_new(checkpoints, tier_name(tier), json_integer(tally.tiers[tier]));
        json_object_set_new(bytes, tier_name(tier),
                            json_integer((json_int_t)tally.tier_bytes[tier]));
    }
    json_object_update_new(checkpoints,
                           json_pack("{sI sI}", "writing", tally.writing, "torn", tally.torn));
    json_object_update_new(*result, json_pack("{so so so sI so}", "checkpoints", checkpoints,
                                              "tier_bytes", bytes, "runs", sorted_values(runs),
                                              "errors", (json_int_t)cache->errors, "mountpoint",
                                              lossy_string(config->mountpoint)));
    json_object_set_new(*result, "backlog",
                        json_pack("{sI sI ss?}", "items", tally.backlog, "bytes",
                                  (json_int_t)tally.backlog_bytes, "uploading", uploading));
    json_object_set_new(*result, "transfer", describe_transfers(cache));
    json_t *safety = json_object();
    for (int level = 0; level < SAFETY_COUNT; level++)
        json_object_set_new(safety, safety_names[level], json_integer(tally.safety[level]));
    json_t *jobs = jobs_describe(cache, path, service_describe);
    swarm_describe_readers(cache, path, jobs);
    json_object_update_new(*result, json_pack("{so so so so}", "safety", safety, "at_risk",
                                              describe_risk(&tally.at_risk), "unreplicated",
                                              describe_risk(&tally.unreplicated), "jobs", jobs));
    json_object_set_new(*result, "doubtful", json_integer(tally.doubtful));
    json_object_set_new(*result, "conflicts", tally.conflicts);
    json_object_set_new(*result, "last_error",
                        cache->last_error ? json_pack("{ss sI}", "message", cache->last_error, "at",
                                                      (json_int_t)(cache->last_error_at / SECOND))
                                          : json_null());
    return 0;
}
