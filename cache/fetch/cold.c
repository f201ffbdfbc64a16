#include "cache/fetch/cold.h"

#include "backends/archive/object.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/path.h"
#include "cache/disk/held.h"
#include "cache/model/folder.h"

/* Lifecycle rules count in days, so none acts on a younger save. */
#define RULE_AGE DAY
#define PERIOD (6 * HOUR)
#define FRESH_PERIOD (10 * MINUTE)
#define FRESHEN_WAIT (2 * SECOND)
/* An object can move twice: to a spare key, and from there to its final key. */
#define MOVES 2
#define POLL (100 * MILLISECOND)
/* Lifecycle rules often leave smaller objects alone. */
#define RULE_SIZE (UINT64_C(128) << 10)

/* Of the saves that are due by their age alone, a listing examines this many at either end. */
#define SAMPLE 2

/* What is known of one manifest's objects. The table's key is the manifest's id. */
struct finding {
    char *directory;
    GHashTable *cold;       /* ids of entries */
    struct record *expired; /* the version of its record when it was found expired, or NULL */
    unsigned signs;         /* from the listing that it was last examined with */
    int64_t examined_at;    /* wall clock; 0 for never */
    bool wanted;
    enum object_query_depth depth; /* of the examination that is wanted */
};

static void finding_free(void *pointer)
{
    struct finding *finding = pointer;
    g_free(finding->directory);
    g_hash_table_unref(finding->cold);
    record_unref(finding->expired);
    g_free(finding);
}

struct cold_table {
    GHashTable *findings; /* guarded by the cache's lock */
};

struct cold_table *cold_table_new(void)
{
    struct cold_table *table = g_new(struct cold_table, 1);
    table->findings = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, finding_free);
    return table;
}

void cold_table_free(struct cold_table *table)
{
    g_hash_table_unref(table->findings);
    g_free(table);
}

static struct finding *find(struct cache *cache, const struct manifest *manifest)
{
    return g_hash_table_lookup(cache->cold->findings, manifest->id.text);
}

static struct finding *get(struct cache *cache, const char *directory,
                           const struct manifest *manifest)
{
    struct finding *finding = find(cache, manifest);
    if (finding)
        return finding;
    finding = g_new0(struct finding, 1);
    finding->directory = g_strdup(directory);
    finding->cold = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    FOR_EACH (struct entry, entry, manifest->entries)
        if (entry->cold)
            g_hash_table_add(finding->cold, g_strdup(entry->id.text));
    g_hash_table_insert(cache->cold->findings, g_strdup(manifest->id.text), finding);
    return finding;
}

bool cold_has_content(struct cache *cache, const struct token *content)
{
    const struct holder *source = contents_source(cache, content);
    const struct finding *finding = source ? find(cache, source->manifest) : NULL;
    return finding ? g_hash_table_contains(finding->cold, source->entry->id.text)
                   : source && source->entry->cold;
}

struct manifest *cold_expired(struct cache *cache, const struct unit *unit)
{
    FOR_EACH_VALUE (struct finding, finding, cache->cold->findings)
        if (finding->expired && unit_of_record(cache, finding->expired, false) == unit)
            return manifest_ref(record_find(finding->expired, MANIFEST_CURRENT));
    return NULL;
}

int cold_examine(struct cache *cache, const struct object_query *query, struct whereabouts **found,
                 struct error *error)
{
    int rc = object_status_find(cache->store, query, found, error);
    if (rc < 0)
        return rc;
    const GPtrArray *entries = query->manifest->entries;
    LOCK_SCOPE(&cache->lock);
    struct finding *finding = get(cache, query->directory, query->manifest);
    finding->examined_at = clock_wall();
    g_hash_table_remove_all(finding->cold);
    for (guint i = 0; i < entries->len; i++)
        if ((*found)[i].cold)
            g_hash_table_add(finding->cold, g_strdup(((struct entry *)entries->pdata[i])->id.text));
    return 0;
}

/* The size threshold for expiry: a save has expired once all its files of at least this size are
 * gone. */
static uint64_t telling_size(const struct manifest *manifest)
{
    uint64_t heaviest = 0;
    FOR_EACH (struct entry, entry, manifest->entries)
        heaviest = MAX(heaviest, entry->size);
    return heaviest >= RULE_SIZE ? RULE_SIZE : 0;
}

static bool looks_expired(const struct manifest *manifest, const struct whereabouts *found)
{
    uint64_t size = telling_size(manifest);
    bool any_gone = false;
    for (guint i = 0; i < manifest->entries->len; i++) {
        const struct entry *entry = manifest->entries->pdata[i];
        if (!entry->key || entry->size < size)
            continue;
        if (found[i].present)
            return false;
        any_gone = true;
    }
    return any_gone && manifest->kind != KIND_LOOSE;
}

struct examination {
    struct record *record;
    struct object_query query;
    unsigned signs;
};

struct batch {
    struct cache *cache;
    GArray *examinations;
};

static int run_examination(void *context, size_t index, struct error *error)
{
    const struct batch *batch = context;
    struct cache *cache = batch->cache;
    const struct examination *examination =
        &g_array_index(batch->examinations, struct examination, index);
    struct record *record = examination->record;
    g_autofree struct whereabouts *found = NULL;
    int rc = cold_examine(cache, &examination->query, &found, error);
    /* The objects may only have moved. They have expired only if the record is unchanged. */
    auto_record struct record *latest = NULL;
    if (rc == 0 && looks_expired(examination->query.manifest, found))
        rc = record_load(cache->store, record->directory, record->name, &latest, error);
    if (rc < 0)
        return rc;

    bool expired = latest && g_strcmp0(latest->etag, record->etag) == 0;
    LOCK_SCOPE(&cache->lock);
    struct finding *finding = get(cache, record->directory, examination->query.manifest);
    if (expired && !finding->expired)
        log_warning("/%s: the objects of %s have expired or were deleted", record->directory,
                    record->name);
    record_unref(finding->expired);
    finding->expired = expired ? record_ref(record) : NULL;
    finding->signs = examination->signs;
    return 0;
}

enum need {
    NEED_NONE,
    NEED_BY_AGE,
    NEED_NOW
};

/* Locked. Sets the examination's depth. */
static enum need find_need(struct cache *cache, struct examination *examination)
{
    const struct manifest *manifest = examination->query.manifest;
    const struct finding *finding = find(cache, manifest);
    int64_t now = clock_wall();
    bool loose = manifest->kind == KIND_LOOSE;
    unsigned signs = finding                                   ? finding->signs
                     : loose && manifest_first(manifest)->cold ? SIGN_COLD
                                                               : 0;
    examination->query.depth = finding ? finding->depth : QUERY_QUICK;
    if (examination->signs != signs ||
        (finding &&
         (finding->wanted ||
          (finding->expired && g_strcmp0(finding->expired->etag, examination->record->etag) != 0))))
        return NEED_NOW;
    bool old = !loose && manifest->order < now - RULE_AGE;
    return old && (!finding || now - finding->examined_at >= PERIOD) ? NEED_BY_AGE : NEED_NONE;
}

static int compare_age(const void *left, const void *right)
{
    int64_t first = ((const struct examination *)left)->query.manifest->order;
    int64_t second = ((const struct examination *)right)->query.manifest->order;
    return (first > second) - (first < second);
}

/* Rules act by age, so the oldest and the newest saves show whether any have expired. The others
 * stay in `aged`. A pinned save shows nothing, since rules usually spare it. */
static void take_sample(GArray *aged, GArray *examinations)
{
    g_array_sort(aged, compare_age);
    for (guint at = 0, taken = 0; at < aged->len && taken < SAMPLE;) {
        const struct examination *oldest = &g_array_index(aged, struct examination, at);
        if (oldest->query.manifest->pinned) {
            at++;
            continue;
        }
        g_array_append_vals(examinations, oldest, 1);
        g_array_remove_index(aged, at);
        taken++;
    }
    guint rest = aged->len - MIN(aged->len, SAMPLE);
    for (guint at = rest; at < aged->len; at++)
        g_array_append_val(examinations, g_array_index(aged, struct examination, at));
    g_array_set_size(aged, rest);
}

/* Adds the ids of the current manifests to `listed`. */
static void plan_batch(struct cache *cache, const struct listing *listing, GHashTable *listed,
                       GArray *examinations, GArray *aged)
{
    FOR_EACH (struct record, record, listing->records) {
        struct manifest *current = record_find(record, MANIFEST_CURRENT);
        if (!current || current->kind == KIND_DIRECTORY || current->kind == KIND_SYMLINK)
            continue;
        g_hash_table_add(listed, current->id.text);
        struct examination examination = {
            record, {record->directory, current, listing, QUERY_QUICK}, 0};
        examination.signs = object_status_signs(&examination.query);
        LOCK_SCOPE(&cache->lock);
        enum need need = find_need(cache, &examination);
        if (need != NEED_NONE)
            g_array_append_val(need == NEED_NOW ? examinations : aged, examination);
    }
    take_sample(aged, examinations);
}

static bool any_has_expired(struct cache *cache, const GArray *examinations)
{
    LOCK_SCOPE(&cache->lock);
    for (guint i = 0; i < examinations->len; i++) {
        const struct finding *finding =
            find(cache, g_array_index(examinations, struct examination, i).query.manifest);
        if (finding && finding->expired)
            return true;
    }
    return false;
}

static int run_batch(struct cache *cache, GArray *examinations, struct error *error)
{
    return parallel_run(examinations->len, ARCHIVE_WIDTH, run_examination,
                        &(struct batch){cache, examinations}, error);
}

/* Locked. */
static void close_batch(struct cache *cache, const char *directory, GHashTable *listed,
                        const GArray *examinations)
{
    for (guint i = 0; i < examinations->len; i++) {
        struct finding *finding =
            find(cache, g_array_index(examinations, struct examination, i).query.manifest);
        if (finding) {
            finding->wanted = false;
            finding->depth = QUERY_QUICK;
        }
    }
    GHashTableIter at;
    void *id;
    void *finding;
    g_hash_table_iter_init(&at, cache->cold->findings);
    while (g_hash_table_iter_next(&at, &id, &finding))
        if (g_str_equal(((struct finding *)finding)->directory, directory) &&
            !g_hash_table_contains(listed, id))
            g_hash_table_iter_remove(&at);
}

/* Locked. An expired save is not hidden if this disk has any of its large files, since they may be
 * the last copies. */
static bool is_to_hide(struct cache *cache, const struct record *record)
{
    const struct manifest *current = record_find(record, MANIFEST_CURRENT);
    const struct finding *finding = current ? find(cache, current) : NULL;
    if (!finding || !finding->expired || g_strcmp0(finding->expired->etag, record->etag) != 0)
        return false;
    const struct unit *unit = unit_of_record(cache, record, false);
    if (!unit || (unit->members->len == 0 && !unit->sealed))
        return true;
    if (!unit_is_whole(unit) || !unit_is_archived(unit))
        return false;
    uint64_t size = MAX(1, telling_size(unit->sealed));
    FOR_EACH (struct entry, entry, unit->sealed->entries)
        if (entry->size >= size && contents_are_local(cache, &entry->content))
            return false;
    return true;
}

static void recall_expired(struct cache *cache, const char *directory, GHashTable *known)
{
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct finding, finding, cache->cold->findings)
        if (finding->expired && g_str_equal(finding->directory, directory))
            g_hash_table_insert(known, archive_source_key(finding->expired),
                                record_ref(finding->expired));
}

int cold_list(struct cache *cache, const char *directory, GHashTable *known,
              struct listing *listing, struct error *error)
{
    recall_expired(cache, directory, known);
    int rc = archive_list_sparingly(cache->store, directory, known, listing, error);
    if (rc < 0)
        return rc;

    g_autoptr(GHashTable) listed = g_hash_table_new(g_str_hash, g_str_equal);
    g_autoptr(GArray) examinations = g_array_new(false, false, sizeof(struct examination));
    g_autoptr(GArray) aged = g_array_new(false, false, sizeof(struct examination));
    plan_batch(cache, listing, listed, examinations, aged);
    struct error cause;
    rc = run_batch(cache, examinations, &cause);
    if (rc == 0 && any_has_expired(cache, examinations))
        rc = run_batch(cache, aged, &cause);
    /* The listing is still usable if the examinations fail, so only report that. */
    if (rc < 0 && !cache->cancelled)
        state_report(cache, "cannot tell what is cold in /%s: %s", directory, cause.message);

    LOCK_SCOPE(&cache->lock);
    close_batch(cache, directory, listed, examinations);
    for (guint i = listing->records->len; i-- > 0;)
        if (is_to_hide(cache, listing->records->pdata[i]))
            g_ptr_array_remove_index(listing->records, i);
    return 0;
}

static void supply_free(void *pointer)
{
    struct supply *supply = pointer;
    g_free(supply->directory);
    manifest_unref(supply->manifest);
    g_hash_table_unref(supply->entries);
    g_free(supply);
}

static struct supply *supply_of(GPtrArray *supplies, const struct holder *source)
{
    FOR_EACH (struct supply, supply, supplies)
        if (supply->manifest == source->manifest)
            return supply;
    struct supply supply = {g_strdup(source->unit->directory),
                            manifest_ref((struct manifest *)source->manifest),
                            g_hash_table_new(NULL, NULL)};
    g_ptr_array_add(supplies, g_memdup2(&supply, sizeof supply));
    return supplies->pdata[supplies->len - 1];
}

GPtrArray *cold_supplies(struct cache *cache, const struct unit *unit, const char *path)
{
    GPtrArray *supplies = g_ptr_array_new_with_free_func(supply_free);
    if (!unit->sealed)
        return supplies;
    FOR_EACH (struct entry, entry, unit->sealed->entries) {
        g_autofree char *own = path_join(unit->directory, entry->path);
        const struct holder *source = contents_source(cache, &entry->content);
        if (source && path_within(own, path) && held_look(cache->disk, &entry->content).stub)
            g_hash_table_add(supply_of(supplies, source)->entries, (void *)source->entry);
    }
    return supplies;
}

int cold_needs_restore(struct cache *cache, const struct unit *unit, struct error *error)
{
    g_autoptr(GPtrArray) supplies = NULL;
    {
        LOCK_SCOPE(&cache->lock);
        supplies = cold_supplies(cache, unit, "");
    }
    FOR_EACH (struct supply, supply, supplies) {
        struct object_query query = {supply->directory, supply->manifest, NULL, QUERY_QUICK};
        g_autofree struct whereabouts *found = NULL;
        int rc = cold_examine(cache, &query, &found, error);
        if (rc < 0)
            return rc;
        for (guint i = 0; i < supply->manifest->entries->len; i++)
            if (found[i].cold &&
                g_hash_table_contains(supply->entries, supply->manifest->entries->pdata[i]))
                return 1;
    }
    return 0;
}

/* Points the entry at the key that its record now gives. Returns 1 if that changed it. `*record`
 * caches the last record that was read. */
static int follow_move(struct cache *cache, struct entry *entry, struct record **record,
                       struct error *error)
{
    auto_unit struct unit *unit = NULL;
    struct token id;
    {
        LOCK_SCOPE(&cache->lock);
        const struct holder *source = contents_source(cache, &entry->content);
        if (!source || source->unit->kind == KIND_LOOSE)
            return 0;
        unit = unit_ref(source->unit);
        id = source->entry->id;
    }
    if (!*record || !g_str_equal((*record)->directory, unit->directory) ||
        !g_str_equal((*record)->name, unit->name)) {
        g_clear_pointer(record, record_unref);
        int rc = record_load(cache->store, unit->directory, unit->name, record, error);
        if (rc < 0)
            return rc;
    }
    FOR_EACH (struct manifest, manifest, (*record)->manifests)
        FOR_EACH (struct entry, stored, manifest->entries)
            if (stored->etag && token_equal(&stored->id, &id) &&
                !g_str_equal(stored->key, entry->key)) {
                entry_set_object(entry, stored);
                return 1;
            }
    return 0;
}

int cold_confirm(struct cache *cache, struct manifest *sources, struct error *error)
{
    int rc = object_confirm_all(cache->store, sources, error);
    for (int moves = 0; rc == OBJECT_GONE && moves < MOVES; moves++) {
        auto_record struct record *record = NULL;
        bool moved = false;
        FOR_EACH (struct entry, entry, sources->entries) {
            struct error cause;
            int followed = follow_move(cache, entry, &record, &cause);
            if (followed < 0)
                return error_set(error, followed, "%s", cause.message);
            moved |= followed;
        }
        if (!moved)
            break;
        rc = object_confirm_all(cache->store, sources, error);
    }
    return rc;
}

void cold_note_failure(struct cache *cache, const struct token *content, int rc)
{
    if (rc != STORE_COLD && rc != -ENOENT)
        return;
    LOCK_SCOPE(&cache->lock);
    const struct holder *source = contents_source(cache, content);
    if (!source)
        return;
    struct finding *finding = get(cache, source->unit->directory, source->manifest);
    if (rc == STORE_COLD) {
        if (!g_hash_table_add(finding->cold, g_strdup(source->entry->id.text)))
            return;
        finding->depth = QUERY_THOROUGH;
    }
    finding->wanted = true;
    folder_request(cache, finding->directory);
}

/* Locked. Skips a loose file that is not cold, because a listing shows when it turns cold. Also
 * skips a recent save, because eviction has just confirmed its objects. */
static bool is_worth_examining(struct cache *cache, const struct unit *unit)
{
    if (!unit_is_whole(unit) || !unit_is_archived(unit) || !unit_is_evicted(unit) ||
        (unit->sealed_at && clock_steady() - unit->sealed_at < FRESH_PERIOD))
        return false;
    const struct finding *finding = find(cache, unit->sealed);
    if (finding && clock_wall() - finding->examined_at < FRESH_PERIOD)
        return false;
    return unit_is_save(unit) || cold_has_content(cache, &manifest_first(unit->sealed)->content);
}

void cold_freshen(struct cache *cache, const char *path)
{
    int64_t deadline = clock_steady() + FRESHEN_WAIT;
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct unit, unit, cache->units)
        if (unit_matches(unit, path) && is_worth_examining(cache, unit))
            get(cache, unit->directory, unit->sealed)->wanted = true;

    for (bool waiting = true; waiting && !cache->cancelled && clock_steady() < deadline;) {
        waiting = false;
        FOR_EACH_VALUE (struct finding, finding, cache->cold->findings) {
            const char *directory = finding->directory;
            if (!finding->wanted || !(path_within(directory, path) || path_within(path, directory)))
                continue;
            const struct folder *folder = folder_find(cache, directory);
            if (folder && !folder->failure) {
                folder_request(cache, directory);
                waiting = true;
            }
        }
        if (waiting)
            clock_wait(&cache->progress, &cache->lock, POLL);
    }
}
