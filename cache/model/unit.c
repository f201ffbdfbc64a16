#include "cache/model/unit.h"

#include "backends/archive/archive.h"
#include "base/path.h"
#include "cache/model/contents.h"
#include "cache/model/folder.h"
#include "cache/model/members.h"
#include "cache/model/membership.h"
#include "cache/model/persist.h"
#include "cache/model/series.h"
#include "formats/classify.h"
#include "formats/purpose.h"

/* A save with a score in a name has few files. */
#define CURATED_ENTRIES 16

/* No file name has a slash, so these keep the kinds that can share a path apart. */
static const char *name_suffix(enum manifest_kind kind)
{
    return kind == KIND_DIRECTORY ? "/" : kind == KIND_SYMLINK ? "/link" : "";
}

char *unit_key(const char *directory, const char *name, enum manifest_kind kind)
{
    return g_strconcat(directory, "//", name, kind == KIND_LOOSE ? "/loose" : name_suffix(kind),
                       NULL);
}

struct unit *unit_find(struct cache *cache, const char *directory, const char *name,
                       enum manifest_kind kind)
{
    CHECK_LOCKED(cache);
    g_autofree char *key = unit_key(directory, name, kind);
    return g_hash_table_lookup(cache->units, key);
}

struct unit *unit_new(const char *directory, const char *name, enum manifest_kind kind)
{
    struct unit *unit = g_atomic_rc_box_new0(struct unit);
    unit->key = unit_key(directory, name, kind);
    unit->directory = g_strdup(directory);
    unit->name = g_strconcat(name, name_suffix(kind), NULL);
    unit->kind = kind;
    unit->step = -1;
    unit->members = g_ptr_array_new_with_free_func(g_free);
    unit->indexed = manifest_array_new();
    return unit;
}

struct unit *unit_get(struct cache *cache, const char *directory, const char *name,
                      enum manifest_kind kind)
{
    CHECK_LOCKED(cache);
    struct unit *unit = unit_find(cache, directory, name, kind);
    if (unit)
        return unit;
    unit = unit_new(directory, name, kind);
    g_hash_table_insert(cache->units, unit->key, unit);
    g_hash_table_add(cache->units_to_schedule, unit);
    return unit;
}

struct unit *unit_of_record(struct cache *cache, const struct record *record, bool make)
{
    CHECK_LOCKED(cache);
    enum manifest_kind kind = KIND_UNNUMBERED;
    FOR_EACH (struct manifest, manifest, record->manifests)
        kind = manifest->kind;
    const char *suffix = strchr(record->name, '/');
    if (suffix)
        kind = suffix[1] ? KIND_SYMLINK : KIND_DIRECTORY;
    g_autofree char *name = g_strndup(record->name, strcspn(record->name, "/"));
    return (make ? unit_get : unit_find)(cache, record->directory, name, kind);
}

void unit_forget(struct cache *cache, struct unit *unit)
{
    CHECK_LOCKED(cache);
    members_clear(cache, unit);
    g_clear_pointer(&unit->sealed, manifest_unref);
    g_clear_pointer(&unit->sending, manifest_unref);
    g_clear_pointer(&unit->record, record_unref);
    folder_note_record(cache, unit);
    contents_update(cache, unit);
    series_update(cache, unit);
    persist_forget(cache, unit);
    if (unit->task.synced || unit->foreign)
        folder_note_forgotten(cache, unit->directory);
    unit_set_tree(cache, unit, TREE_SETTLED);
    unit_set_presence(cache, unit, FORGOTTEN);
    g_hash_table_remove(cache->units_to_schedule, unit);
    g_hash_table_remove(cache->units, unit->key);
    state_wake_scheduler(cache);
}

struct unit *unit_ref(struct unit *unit)
{
    return g_atomic_rc_box_acquire(unit);
}

static void clear_unit(void *box)
{
    struct unit *unit = box;
    g_free(unit->key);
    g_free(unit->directory);
    g_free(unit->name);
    manifest_unref(unit->sealed);
    manifest_unref(unit->sending);
    manifest_unref(unit->abandoned);
    record_unref(unit->record);
    g_free(unit->aside);
    g_free(unit->aside_path);
    g_ptr_array_unref(unit->members);
    g_free(unit->series_name);
    g_free(unit->waiting_for);
    g_free(unit->writers);
    g_free(unit->part_reason);
    g_free(unit->task.failure_message);
    g_free(unit->awaited);
    g_free(unit->former_series_key);
    g_ptr_array_unref(unit->indexed);
    g_clear_pointer(&unit->plan.named, g_hash_table_unref);
}

void unit_unref(struct unit *unit)
{
    if (unit)
        g_atomic_rc_box_release_full(unit, clear_unit);
}

GPtrArray *unit_array_new(void)
{
    return g_ptr_array_new_with_free_func((GDestroyNotify)unit_unref);
}

void unit_changed(struct cache *cache, struct unit *unit)
{
    CHECK_LOCKED(cache);
    g_assert(!unit_is_forgotten(unit));
    if (unit_is_archived(unit)) {
        /* Share the archived manifest instead of keeping two equal ones. It also has the
         * checksums. */
        struct manifest *shared = manifest_ref(unit_current(unit));
        manifest_unref(unit->sealed);
        unit->sealed = shared;
        unit_set_due(cache, unit, false);
    }
    contents_update(cache, unit);
    series_update(cache, unit);
    cache->last_order = MAX(cache->last_order, unit_order(unit));
    membership_note_change(cache, unit, false);
    unit_check(cache, unit);
    g_hash_table_add(cache->unsaved, unit);
    g_hash_table_add(cache->units_to_schedule, unit);
    state_wake_scheduler(cache);
}

static bool is_curated(const struct manifest *manifest)
{
    if (!manifest || manifest->kind != KIND_CHECKPOINT)
        return false;
    for (guint i = 0; i < MIN(manifest->entries->len, CURATED_ENTRIES); i++)
        if (name_is_curated(((struct entry *)manifest->entries->pdata[i])->path))
            return true;
    return false;
}

void unit_set_sealed(struct cache *cache, struct unit *unit, struct manifest *manifest)
{
    CHECK_LOCKED(cache);
    G_GNUC_UNUSED auto_manifest struct manifest *previous = unit->sealed;
    unit->sealed = manifest ? manifest_ref(manifest) : NULL;
    unit->curated = is_curated(manifest);
    unit_set_due(cache, unit, unit_is_due(unit) && manifest != NULL);
    unit_changed(cache, unit);
}

static void learn_contents(GHashTable *contents, const struct manifest *manifest)
{
    if (manifest)
        FOR_EACH (struct entry, entry, manifest->entries)
            if (entry->content.text[0])
                g_hash_table_insert(contents, entry->id.text, &entry->content);
}

/* Ids to contents. */
static GHashTable *known_contents(const struct unit *unit)
{
    GHashTable *contents = g_hash_table_new(g_str_hash, g_str_equal);
    if (unit->record)
        FOR_EACH (struct manifest, manifest, unit->record->manifests)
            learn_contents(contents, manifest);
    learn_contents(contents, unit->sending == unit->sealed ? NULL : unit->sending);
    learn_contents(contents, unit->sealed);
    return contents;
}

/* A manifest that has the right contents already is shared, since copying a large one is slow. */
static struct record *copy_with_contents(const struct unit *unit, const struct record *record)
{
    g_autoptr(GHashTable) contents = NULL;
    struct record *copy = record_copy_bare(record);
    FOR_EACH (struct manifest, manifest, record->manifests) {
        const struct manifest *known = unit->sealed ?: unit->sending ?: record_find_id(unit->record, &manifest->id);
        if (manifest_matches(manifest, known, MATCH_ID) &&
            manifest_matches(manifest, known, MATCH_FILE)) {
            g_ptr_array_add(copy->manifests, manifest_ref(manifest));
            continue;
        }
        contents = contents ?: known_contents(unit);
        struct manifest *named = manifest_copy(manifest);
        FOR_EACH (struct entry, entry, named->entries) {
            const struct token *content = g_hash_table_lookup(contents, entry->id.text);
            if (content)
                entry->content = *content;
        }
        g_ptr_array_add(copy->manifests, named);
    }
    return copy;
}

bool unit_is_supplanted(struct cache *cache, const struct unit *unit)
{
    g_autofree char *path = path_join(unit->directory, unit->name);
    const struct unit *other = g_hash_table_lookup(cache->members, path);
    return other && other != unit && other->sealed;
}

void unit_note_supplanted(struct cache *cache, const struct unit *newcomer)
{
    struct unit *unit = unit_find(cache, newcomer->directory,
                                  manifest_first(newcomer->sealed)->path, KIND_CHECKPOINT);
    if (unit && unit != newcomer && unit->record && !unit->task.busy)
        unit_set_record(cache, unit, unit->record);
}

static int64_t next_tidying(struct cache *cache, const struct unit *unit)
{
    const struct record *record = unit->record;
    struct tidying tidying = {cache->disk->id, .vacates = unit_is_supplanted(cache, unit)};
    if (archive_is_untidy(cache->store, record, &tidying))
        return TIDY_NOW;
    int64_t at = 0;
    FOR_EACH (struct manifest, manifest, record->manifests)
        if ((manifest->state == MANIFEST_TRASH ||
             (manifest_is_round(manifest) && manifest->expires)) &&
            (!at || manifest->expires < at))
            at = manifest->expires;
    return at;
}

void unit_set_record(struct cache *cache, struct unit *unit, const struct record *record)
{
    CHECK_LOCKED(cache);
    auto_record struct record *previous = unit->record;
    bool empty = !record || (record->manifests->len == 0 && record->garbage->len == 0);
    unit->record = empty ? NULL : copy_with_contents(unit, record);
    if (!previous || !unit->record || g_strcmp0(previous->etag, record->etag) != 0)
        folder_note_record(cache, unit);
    /* If every node of a job tidied, requests would grow with the square of their number. */
    bool left_to_rank_0 =
        unit_is_save(unit) && !unit->owns_tidying && membership_follows(cache, unit->directory);
    unit->tidy_at =
        empty || unit->kind == KIND_LOOSE || left_to_rank_0 ? 0 : next_tidying(cache, unit);
    unit_changed(cache, unit);
}

void unit_abandon_upload(struct cache *cache, struct unit *unit)
{
    CHECK_LOCKED(cache);
    if (!unit->sending)
        return;
    g_assert(!unit->abandoned);
    unit->abandoned = g_steal_pointer(&unit->sending);
    unit_changed(cache, unit);
}

void unit_revise(struct cache *cache, struct unit *unit, struct manifest *revised)
{
    CHECK_LOCKED(cache);
    revised->id = token_new();
    revised->writer = cache->disk->id;
    g_free(revised->node);
    revised->node = g_strdup(cache->config->node);
    unit_set_due(cache, unit, unit_is_due(unit) || unit->base.text[0] || unit_in_conflict(unit));
    unit_set_sealed(cache, unit, revised);
}

void unit_renew(struct cache *cache, struct unit *unit)
{
    CHECK_LOCKED(cache);
    auto_manifest struct manifest *renewed = manifest_copy(unit->sealed);
    FOR_EACH (struct entry, entry, renewed->entries)
        if (entry->type == ENTRY_FILE && contents_are_local(cache, &entry->content))
            entry->id = token_new();
    unit_revise(cache, unit, renewed);
}

void unit_make_due(struct cache *cache, struct unit *unit, enum reason reason)
{
    CHECK_LOCKED(cache);
    if (!unit->sealed || unit_is_due(unit) || unit_is_archived(unit) || unit_in_conflict(unit))
        return;
    unit_set_due(cache, unit, true);
    unit->reason = reason;
    unit_changed(cache, unit);
    if (unit->series)
        series_note_due(cache, unit);
}

void unit_hurry(struct unit *unit, bool hurry)
{
    unit->sealing.hurry |= hurry;
    if (unit->sealing.hurry && !unit_has_writer(unit) && !unit_is_blocked(unit))
        unit->sealing.look_after = 0;
}

struct manifest *unit_current(const struct unit *unit)
{
    struct manifest *current = record_find(unit->record, MANIFEST_CURRENT);
    return current && token_equal(&current->id, &unit->base) ? current : NULL;
}

struct manifest *unit_manifest(const struct unit *unit)
{
    if (unit->sealed)
        return unit->sealed;
    return unit->record && unit->record->manifests->len > 0
               ? unit->record->manifests->pdata[unit->record->manifests->len - 1]
               : NULL;
}

bool unit_is_archived(const struct unit *unit)
{
    const struct manifest *current = unit_current(unit);
    return unit->sealed && current && token_equal(&current->id, &unit->sealed->id);
}

bool unit_data_is_archived(const struct unit *unit)
{
    return manifest_matches(unit->sealed, unit_current(unit), MATCH_ID);
}

bool unit_in_conflict(const struct unit *unit)
{
    const struct manifest *stored =
        unit->sealed ? record_find_id(unit->record, &unit->sealed->id) : NULL;
    return stored && stored->state == MANIFEST_CONFLICT;
}

bool unit_has_diverged(const struct unit *unit)
{
    return unit->sealed && token_equal(&unit->sealed->id, &unit->base) && !unit_current(unit);
}

/* A save that has no name of its own is shown under the name of its largest file. */
static const char *leading_entry(const struct manifest *manifest, bool heaviest)
{
    const struct entry *leader = manifest_first(manifest);
    FOR_EACH (struct entry, entry, manifest->entries)
        if (heaviest && entry->size > leader->size && !strchr(entry->path, '/'))
            leader = entry;
    return leader->path;
}

char *unit_path(const struct cache *cache, const struct unit *unit)
{
    CHECK_LOCKED(cache);
    if (unit->aside)
        return g_strdup(unit->aside_path);
    bool in_place = unit_is_save(unit) && g_str_equal(unit->name, SAVE_IN_PLACE);
    if (in_place && *unit->directory && !series_any_in(cache, unit->directory))
        return g_strdup(unit->directory);
    const struct manifest *manifest = unit_manifest(unit);
    const char *first = NULL;
    FOR_EACH (char, member, unit->members)
        first = first && strcmp(first, member) < 0 ? first : member;
    if (first && !unit_is_whole(unit))
        return g_strdup(first);
    return path_join(unit->directory, manifest ? leading_entry(manifest, in_place) : unit->name);
}

bool unit_matches(const struct unit *unit, const char *path)
{
    if (path_within(unit->directory, path))
        return true;
    if (!path_within(path, unit->directory))
        return false;
    if (unit->aside)
        return g_str_equal(path, unit->aside_path);

    bool inside_counts = unit_is_save(unit);
    FOR_EACH (char, member, unit->members)
        if (inside_counts ? path_within(path, member) : g_str_equal(path, member))
            return true;
    const struct manifest *manifest = unit->members->len == 0 ? unit_manifest(unit) : NULL;
    const char *relative = path_below(path, unit->directory);
    if (manifest)
        FOR_EACH (struct entry, entry, manifest->entries)
            if (g_str_equal(entry->path, relative))
                return true;
    return false;
}

int64_t unit_order(const struct unit *unit)
{
    const struct manifest *manifest = unit_manifest(unit);
    bool saved_anew = unit->members->len > 0 && (unit_is_removed(unit) || !unit->sealed);
    return manifest && !saved_anew ? manifest->order : unit->saved_order;
}

int unit_compare_order(const void *left, const void *right)
{
    const struct unit *first = *(struct unit *const *)left;
    const struct unit *second = *(struct unit *const *)right;
    int64_t first_order = unit_order(first);
    int64_t second_order = unit_order(second);
    if (first_order != second_order)
        return first_order < second_order ? -1 : 1;
    return strcmp(first->key, second->key);
}

GPtrArray *unit_select(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    GPtrArray *selected = unit_array_new();
    FOR_EACH_VALUE (struct unit, unit, cache->units)
        if (unit_matches(unit, path))
            g_ptr_array_add(selected, unit_ref(unit));
    g_ptr_array_sort(selected, unit_compare_order);
    return selected;
}

const char *reason_text(enum reason reason)
{
    static const char *const texts[REASON_COUNT] = {
        [REASON_NONE] = "not an Nth",
        [REASON_ALWAYS] = "always mirrored",
        [REASON_NTH] = "an Nth",
        [REASON_SIBLING] = "same step as a mirrored one",
        [REASON_NEWEST] = "the newest when the run stopped",
        [REASON_REQUESTED] = "mirrored on request",
        [REASON_PINNED] = "pinned",
        [REASON_BEST] = "best",
        [REASON_LINKED] = "target of a link or pointer",
        [REASON_ROOM] = "mirrored to make room",
        [REASON_RECOVERED] = "found in the archive",
        [REASON_REPLACES] = "replaces an archived one",
        [REASON_DOUBTFUL] = "mirrored while it was doubtful",
        [REASON_BROUGHT_IN] = "brought in with old times",
        [REASON_CURATED] = "has a score in its name",
        [REASON_RESUMABLE] = "the last with optimizer state",
        [REASON_JOB] = "committed with its job",
    };
    return texts[reason];
}

bool unit_claim(struct cache *cache, struct unit *unit)
{
    CHECK_LOCKED(cache);
    while (unit->task.busy)
        pthread_cond_wait(&cache->progress, &cache->lock);
    unit->task.busy = !unit_is_forgotten(unit);
    return unit->task.busy;
}

void unit_unclaim(struct cache *cache, struct unit *unit)
{
    CHECK_LOCKED(cache);
    unit->task.busy = false;
    unit->task.synced = ++cache->syncs;
    unit->task.sent = 0;
    unit->task.upload_cancelled = false;
    g_hash_table_add(cache->units_to_schedule, unit);
    state_wake_scheduler(cache);
    pthread_cond_broadcast(&cache->progress);
}
