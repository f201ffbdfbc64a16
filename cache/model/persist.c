#include "cache/model/persist.h"

#include <fcntl.h>

#include "base/json.h"
#include "base/path.h"
#include "cache/disk/ballast.h"
#include "cache/model/folder.h"
#include "cache/model/members.h"

#define UNIT_PREFIX "unit/"
#define SERIES_PREFIX "series/"
#define DEFERRED_PREFIX "deferred/"
#define STARTED_KEY "started"

/* How many units are looked at before others get the lock. */
#define BATCH 256

static char *index_key(const char *prefix, const char *key)
{
    g_autofree char *digest = g_compute_checksum_for_string(G_CHECKSUM_SHA256, key, -1);
    return g_strconcat(prefix, digest, NULL);
}

/* Takes `json`. NULL deletes. */
static void put(struct cache *cache, const char *prefix, const char *key, json_t *json)
{
    g_autofree char *name = index_key(prefix, key);
    g_autofree char *text = json ? json_dumps(json, JSON_COMPACT) : NULL;
    json_decref(json);
    index_put(cache->index, name, text);
}

/* A unit's entry in the index. Manifests can be large, so they become JSON only after the cache
 * has been unlocked. */
struct snapshot {
    struct unit *unit;
    json_t *json; /* NULL if it needs no entry */
    struct manifest *manifests[3];
    struct record *record;
    char *text;
};

static const char *const manifest_fields[] = {"sealed", "sending", "abandoned"};

static void take_snapshot(struct unit *unit, struct snapshot *snapshot)
{
    *snapshot = (struct snapshot){.unit = unit_ref(unit)};
    if (!unit->sealed && !unit->record && !unit->sending && !unit->abandoned && !unit->aside)
        return;
    bool archived = unit_is_archived(unit);
    struct manifest *manifests[] = {archived ? NULL : unit->sealed, unit->sending, unit->abandoned};
    for (size_t i = 0; i < G_N_ELEMENTS(manifests); i++)
        snapshot->manifests[i] = manifests[i] ? manifest_ref(manifests[i]) : NULL;
    snapshot->record = unit->record ? record_ref(unit->record) : NULL;
    snapshot->json =
        json_pack("{ss ss# si sb ss si si sb sb sb sb sb sb sb ss* ss* ss* si sI sI}", "directory",
                  unit->directory, "name", unit->name, (int)strcspn(unit->name, "/"), "kind",
                  (int)unit->kind, "archived", archived, "base", unit->base.text, "reason",
                  (int)(unit->reason > REASON_JOB ? REASON_ALWAYS : unit->reason), "exact_reason",
                  (int)unit->reason, "due", unit_is_due(unit), "removed", unit_is_removed(unit),
                  "forced", unit_is_removed_by_name(unit), "trash_base", unit->trash_base,
                  "evicted", unit_is_evicted(unit), "fetched", unit->state.bytes == BYTES_FETCHED,
                  "foreign", unit->foreign, "aside", unit->aside, "aside_path", unit->aside_path,
                  "aside_why", unit->aside ? unit->waiting_for : NULL, "disk_failure",
                  unit->aside ? -unit->disk_failure : 0, "step", (json_int_t)unit->step, "order",
                  (json_int_t)unit->saved_order);
}

/* Leaves only `unit` and `text`. */
static void write_snapshot(struct snapshot *snapshot)
{
    json_auto_t *json = snapshot->json;
    auto_record struct record *record = snapshot->record;
    for (size_t i = 0; i < G_N_ELEMENTS(manifest_fields); i++) {
        auto_manifest struct manifest *manifest = snapshot->manifests[i];
        if (manifest)
            json_object_set_new(json, manifest_fields[i], manifest_to_json(manifest, FORM_LOCAL));
    }
    if (record)
        json_object_set_new(json, "record", record_to_json(record, FORM_LOCAL));
    snapshot->text = json ? json_dumps(json, JSON_COMPACT) : NULL;
}

static bool flag(const json_t *json, const char *name)
{
    return json_is_true(json_object_get(json, name));
}

static json_int_t number(const json_t *json, const char *name)
{
    return json_integer_value(json_object_get(json, name));
}

static int load_manifests(json_t *json, struct unit *unit, struct record **record,
                          struct error *error)
{
    json_t *part;
    int rc = 0;
    if ((part = json_object_get(json, "sealed")))
        rc = manifest_from_json(part, FORM_LOCAL, &unit->sealed, error);
    if (rc == 0 && (part = json_object_get(json, "sending")))
        rc = manifest_from_json(part, FORM_LOCAL, &unit->sending, error);
    if (rc == 0 && (part = json_object_get(json, "abandoned")))
        rc = manifest_from_json(part, FORM_LOCAL, &unit->abandoned, error);
    if (rc == 0 && (part = json_object_get(json, "record")))
        rc = record_from_json(part, FORM_LOCAL, record, error);
    struct manifest *current = rc == 0 ? record_find(*record, MANIFEST_CURRENT) : NULL;
    if (current && !unit->sealed && flag(json, "archived"))
        unit->sealed = manifest_ref(current);
    return rc;
}

static int load_unit(void *context, const char *key, const char *value, struct error *error)
{
    struct cache *cache = context;
    json_auto_t *json = json_loads(value, 0, NULL);
    const char *directory = json_get_text(json, "directory");
    const char *name = json_get_text(json, "name");
    json_int_t kind = number(json, "kind");
    json_int_t reason = number(json, "reason");
    if (!directory || !name || kind < 0 || kind > KIND_SYMLINK || reason < 0 ||
        reason >= REASON_COUNT)
        return error_set(error, -EBADMSG, "its entry %s is damaged", key);

    LOCK_SCOPE(&cache->lock);
    struct unit *unit = unit_get(cache, directory, name, (enum manifest_kind)kind);
    auto_record struct record *record = NULL;
    int rc = load_manifests(json, unit, &record, error);
    if (rc < 0)
        return rc;
    token_parse(json_get_text(json, "base"), &unit->base);
    json_int_t exact = number(json, "exact_reason");
    unit->reason = (enum reason)(exact > REASON_JOB && exact < REASON_COUNT ? exact : reason);
    unit_set_due(cache, unit, flag(json, "due") && unit->sealed);
    if (flag(json, "removed"))
        unit_set_presence(cache, unit, REMOVED);
    if (flag(json, "removed") && flag(json, "forced"))
        unit_set_presence(cache, unit, REMOVED_BY_NAME);
    unit->trash_base = flag(json, "trash_base");
    if (flag(json, "evicted"))
        unit_set_bytes(cache, unit, flag(json, "fetched") ? BYTES_FETCHED : BYTES_EVICTED);
    unit->foreign = flag(json, "foreign");
    unit->aside = g_strdup(json_get_text(json, "aside"));
    unit->aside_path = g_strdup(json_get_text(json, "aside_path"));
    unit->waiting_for = g_strdup(json_get_text(json, "aside_why"));
    unit->disk_failure = -(int)number(json, "disk_failure");
    unit->step = number(json, "step");
    unit->saved_order = number(json, "order");
    unit_set_record(cache, unit, record);
    unit_set_sealed(cache, unit, unit->sealed);
    if (unit->sealed && !unit_is_removed(unit))
        members_from_sealed(cache, unit);
    g_hash_table_remove(cache->unsaved, unit);
    unit->stored = true;
    return 0;
}

static json_t *series_to_json(const struct series *series)
{
    return json_pack("{ss ss si sI sI sI}", "directory", series->directory, "name",
                     series->key + strlen(series->directory) + 2, "since_due",
                     (int)series->since_due, "sealed_at", (json_int_t)series->sealed_at, "interval",
                     (json_int_t)series->interval, "largest", (json_int_t)series->largest);
}

static int load_series(void *context, const char *key, const char *value, struct error *error)
{
    struct cache *cache = context;
    json_auto_t *json = json_loads(value, 0, NULL);
    const char *directory = json_get_text(json, "directory");
    const char *name = json_get_text(json, "name");
    if (!directory || !name)
        return error_set(error, -EBADMSG, "its entry %s is damaged", key);
    LOCK_SCOPE(&cache->lock);
    struct series *series = series_get(cache, directory, name);
    series->since_due = (unsigned)number(json, "since_due");
    series->sealed_at = number(json, "sealed_at");
    series->interval = number(json, "interval");
    series->largest = (uint64_t)number(json, "largest");
    return 0;
}

static gboolean drop_if_gone(void *key, void *value, void *context)
{
    struct cache *cache = context;
    const struct series *series = value;
    if (series->units->len > 0 ||
        faccessat(cache->disk->tree_fd, path_or_dot(series->directory), F_OK, 0) == 0)
        return false;
    put(cache, SERIES_PREFIX, key, NULL);
    return true;
}

int persist_load(struct cache *cache, bool *fresh, struct error *error)
{
    g_autofree char *started = index_get(cache->index, STARTED_KEY);
    *fresh = !started;
    index_put(cache->index, STARTED_KEY, "true");
    int rc = index_visit(cache->index, SERIES_PREFIX, load_series, cache, error);
    if (rc == 0)
        rc = index_visit(cache->index, UNIT_PREFIX, load_unit, cache, error);
    LOCK_SCOPE(&cache->lock);
    g_hash_table_foreach_remove(cache->series, drop_if_gone, cache);
    return rc;
}

void persist_deferred(struct cache *cache, const char *path, bool deferred)
{
    g_autofree char *key = index_key(DEFERRED_PREFIX, path);
    index_put(cache->index, key, deferred ? path : NULL);
}

static int collect(void *paths, const char *key G_GNUC_UNUSED, const char *value,
                   struct error *error G_GNUC_UNUSED)
{
    g_ptr_array_add(paths, g_strdup(value));
    return 0;
}

int persist_load_deferred(struct cache *cache, struct error *error)
{
    g_autoptr(GPtrArray) paths = g_ptr_array_new_with_free_func(g_free);
    int rc = index_visit(cache->index, DEFERRED_PREFIX, collect, paths, error);
    LOCK_SCOPE(&cache->lock);
    FOR_EACH (char, path, paths) {
        persist_deferred(cache, path, false);
        if (faccessat(cache->disk->tree_fd, path, F_OK, AT_SYMLINK_NOFOLLOW) < 0)
            folder_defer(cache, path);
    }
    return rc;
}

void persist_forget(struct cache *cache, struct unit *unit)
{
    g_hash_table_remove(cache->unsaved, unit);
    /* Most files that come and go never reach the index, and must not cause a commit. */
    if (unit->stored)
        put(cache, UNIT_PREFIX, unit->key, NULL);
}

static guint take_snapshots(struct cache *cache, struct snapshot *snapshots)
{
    LOCK_SCOPE(&cache->lock);
    GHashTableIter at;
    void *unit;
    guint count = 0;
    g_hash_table_iter_init(&at, cache->unsaved);
    while (count < BATCH && g_hash_table_iter_next(&at, &unit, NULL)) {
        take_snapshot(unit, &snapshots[count++]);
        g_hash_table_iter_remove(&at);
    }
    /* The series are written in the last batch of units, so that a seal and its count reach the
     * disk together. */
    FOR_EACH_VALUE (struct series, series, cache->series)
        if (count < BATCH && series->unsaved) {
            put(cache, SERIES_PREFIX, series->key, series_to_json(series));
            series->unsaved = false;
        }
    return count;
}

static guint queue_batch(struct cache *cache)
{
    struct snapshot snapshots[BATCH];
    guint count = take_snapshots(cache, snapshots);
    for (struct snapshot *snapshot = snapshots; snapshot < snapshots + count; snapshot++) {
        write_snapshot(snapshot);
        auto_unit struct unit *unit = snapshot->unit;
        g_autofree char *text = snapshot->text;
        g_autofree char *key = index_key(UNIT_PREFIX, unit->key);
        LOCK_SCOPE(&cache->lock);
        if (!unit_is_forgotten(unit) && (text || unit->stored))
            index_put(cache->index, key, text);
        unit->stored = text != NULL;
    }
    return count;
}

static int flush(struct cache *cache, struct error *error)
{
    LOCK_SCOPE(&cache->flush_lock);
    while (queue_batch(cache) == BATCH)
        continue;
    struct error cause;
    int rc = index_flush(cache->index, &cause);
    /* LMDB reports a write that a full disk cut short as EIO. */
    if (rc == -EIO && disk_measure_space(cache->disk).free_bytes < SMALL_FILE)
        rc = error_system(&cause, -ENOSPC, "cannot write the index");
    if (ballast_release(cache->disk, rc))
        rc = index_flush(cache->index, &cause);

    bool news;
    {
        LOCK_SCOPE(&cache->lock);
        news = rc < 0 && g_strcmp0(cache->index_failure, cause.message) != 0;
        if (!cache->index_failure)
            cache->index_failing_since = clock_steady();
        g_free(cache->index_failure);
        cache->index_failure = rc < 0 ? g_strdup(cause.message) : NULL;
    }
    if (news)
        state_report_disk(cache, "%s", cause.message);
    return rc < 0 ? error_set(error, rc, "%s", cause.message) : 0;
}

int persist_flush(struct cache *cache, struct error *error)
{
    CHECK_UNLOCKED(cache);
    return flush(cache, error);
}

void persist_try_flush(struct cache *cache)
{
    CHECK_UNLOCKED(cache);
    (void)flush(cache, NULL);
}
