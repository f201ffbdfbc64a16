#include "cache/model/replicas.h"

#include "backends/archive/blocks.h"
#include "base/json.h"
#include "base/log.h"
#include "cache/disk/held.h"
#include "cache/model/contents.h"
#include "cache/model/members.h"
#include "cache/model/membership.h"
#include "cache/model/series.h"

#define PREFIX "replica/"
#define VERSION 1
/* A part that no job has claimed is kept this long, in case one still comes. */
#define EXPIRY (7 * DAY)

struct kept_file {
    unsigned users;
    struct entry *entry; /* it has checksums once it has been fetched as a replica */
};

struct replicas {
    GPtrArray *parts;
    GHashTable *files; /* by content */
};

#define FOR_EACH_FILE(entry, kept)                             \
    if ((kept)->files)                                         \
        FOR_EACH (struct entry, entry, (kept)->files->entries) \
            if ((entry)->type == ENTRY_FILE)

static void kept_part_free(void *item)
{
    g_autofree struct kept_part *kept = item;
    g_free(kept->run);
    replica_set_unref(kept->set);
    manifest_unref(kept->files);
    manifest_unref(kept->outline);
}

static void kept_file_free(void *item)
{
    g_autofree struct kept_file *file = item;
    entry_free(file->entry);
}

struct replicas *replicas_new(void)
{
    struct replicas replicas = {
        g_ptr_array_new_with_free_func(kept_part_free),
        g_hash_table_new_full(g_str_hash, g_str_equal, NULL, kept_file_free)};
    return g_memdup2(&replicas, sizeof replicas);
}

void replicas_free(struct replicas *replicas)
{
    g_ptr_array_unref(replicas->parts);
    g_hash_table_unref(replicas->files);
    g_free(replicas);
}

static struct kept_file *find_file(const struct cache *cache, const struct token *content)
{
    CHECK_LOCKED(cache);
    return g_hash_table_lookup(cache->replicas->files, content->text);
}

static char *index_key(const struct kept_part *kept)
{
    return g_strdup_printf(PREFIX "%s/%u", kept->set->id.text, kept->part);
}

static void remember(struct cache *cache, const struct kept_part *kept)
{
    json_t *checksums = json_object();
    FOR_EACH_FILE (entry, kept)
        json_object_set_new(checksums, entry->content.text,
                            json_from_bytes(find_file(cache, &entry->content)->entry->crcs));
    json_auto_t *json = json_pack(
        "{si ss so si sb so* so* sI sb so}", "version", VERSION, "run", kept->run, "set",
        replica_set_to_json(kept->set), "part", (int)kept->part, "own", kept->own, "files",
        kept->files ? manifest_to_json(kept->files, FORM_LOCAL) : NULL, "outline",
        kept->outline ? manifest_to_json(kept->outline, FORM_LOCAL) : NULL, "kept_at",
        (json_int_t)kept->kept_at, "released", kept->released, "checksums", checksums);
    g_autofree char *key = index_key(kept);
    g_autofree char *text = json_dumps(json, JSON_COMPACT);
    index_put(cache->index, key, text);
}

static int load(void *context, const char *key, const char *value, struct error *error)
{
    struct cache *cache = context;
    json_auto_t *json = json_loads(value, 0, NULL);
    if (json_integer_value(json_object_get(json, "version")) > VERSION)
        return error_set(error, -EBADMSG, "its entry %s is of a newer ckptfs", key);
    auto_manifest struct manifest *files = part_from_json(json_object_get(json, "files"));
    auto_manifest struct manifest *outline = part_from_json(json_object_get(json, "outline"));
    struct kept_part model = {.files = files, .outline = outline};
    int own, released;
    json_int_t kept_at;
    json_t *checksums;
    bool sound =
        json_unpack(json, "{ss si sb sI sb so}", "run", &model.run, "part", &model.part, "own",
                    &own, "kept_at", &kept_at, "released", &released, "checksums", &checksums) == 0;
    g_autoptr(replica_set) set = model.set =
        sound ? replica_set_from_json(json_object_get(json, "set"), model.run) : NULL;
    if (!set || (!files && json_object_get(json, "files")))
        return error_set(error, -EBADMSG, "its entry %s is damaged", key);
    LOCK_SCOPE(&cache->lock);
    struct kept_part *kept = replicas_add(cache, &model);
    kept->own = own;
    kept->kept_at = kept_at;
    kept->released = released;
    kept->whole = true;
    FOR_EACH_FILE (entry, kept) {
        g_autoptr(GBytes) crcs = json_to_bytes(json_object_get(checksums, entry->content.text));
        if (crcs && g_bytes_get_size(crcs) == blocks_count(entry) * sizeof(uint32_t))
            replicas_note_fetched(cache, &entry->content, crcs);
    }
    return 0;
}

static bool is_intact(struct cache *cache, const struct kept_part *kept)
{
    FOR_EACH_FILE (entry, kept)
        if (!replicas_have_bytes(cache, entry))
            return false;
    return true;
}

int replicas_load(struct cache *cache, struct error *error)
{
    int rc = index_visit(cache->index, PREFIX, load, cache, error);
    LOCK_SCOPE(&cache->lock);
    FOR_EACH (struct kept_part, kept, cache->replicas->parts)
        if (!is_intact(cache, kept))
            replicas_release(cache, kept);
    return rc;
}

const GPtrArray *replicas_all(const struct cache *cache)
{
    CHECK_LOCKED(cache);
    return cache->replicas->parts;
}

struct kept_part *replicas_find(const struct cache *cache, const struct token *set, unsigned part)
{
    CHECK_LOCKED(cache);
    FOR_EACH (struct kept_part, kept, cache->replicas->parts)
        if (kept->part == part && !kept->released && token_equal(&kept->set->id, set))
            return kept;
    return NULL;
}

struct manifest *replicas_own_files(struct cache *cache, const struct unit *unit)
{
    struct manifest *own = manifest_copy(unit->sealed);
    g_ptr_array_set_size(own->entries, 0);
    FOR_EACH (struct entry, entry, unit->sealed->entries)
        if (entry->type != ENTRY_FILE || !contents_source(cache, &entry->content) ||
            (entry->part == own->part.rank && replicas_have_bytes(cache, entry)))
            g_ptr_array_add(own->entries, entry_copy(entry));
    return own;
}

const struct kept_part *replicas_of_unit(struct cache *cache, const struct unit *unit,
                                         enum kept_as as)
{
    auto_manifest struct manifest *own = NULL;
    const struct kept_part *found = NULL;
    FOR_EACH (struct kept_part, kept, replicas_all(cache)) {
        if (!kept->own || kept->released || !unit_is_part(unit) ||
            (as == KEPT_SAFE && !kept->safe) || (as == KEPT_CARRIED && !kept->carried) ||
            !notice_is_of(kept->set->save, unit->directory, unit->name))
            continue;
        own = own ? own : replicas_own_files(cache, unit);
        if (manifest_matches(kept->files, own, MATCH_FILE) &&
            (!found || kept->set->made_at > found->set->made_at))
            found = kept;
    }
    return found;
}

struct kept_part *replicas_add(struct cache *cache, const struct kept_part *model)
{
    CHECK_LOCKED(cache);
    /* The two would share an entry of the index. */
    FOR_EACH (struct kept_part, earlier, cache->replicas->parts)
        if (earlier->part == model->part && token_equal(&earlier->set->id, &model->set->id)) {
            g_autofree char *key = index_key(earlier);
            index_put(cache->index, key, NULL);
            earlier->whole = false;
        }
    struct kept_part *kept = g_new(struct kept_part, 1);
    *kept = (struct kept_part){g_strdup(model->run),
                               replica_set_ref(model->set),
                               model->part,
                               model->own,
                               model->files ? manifest_ref(model->files) : NULL,
                               model->outline ? manifest_ref(model->outline) : NULL,
                               .kept_at = clock_wall()};
    g_ptr_array_add(cache->replicas->parts, kept);
    FOR_EACH_FILE (entry, kept) {
        struct kept_file *file = find_file(cache, &entry->content);
        if (!file) {
            file = g_memdup2(&(struct kept_file){0, entry_copy(entry)}, sizeof *file);
            entry_set_object(file->entry, &(struct entry){.block_size = BLOCK_BYTES});
            g_hash_table_insert(cache->replicas->files, file->entry->content.text, file);
        }
        file->users++;
    }
    return kept;
}

void replicas_note_whole(struct cache *cache, struct kept_part *kept)
{
    kept->whole = true;
    remember(cache, kept);
}

void replicas_release(struct cache *cache, struct kept_part *kept)
{
    CHECK_LOCKED(cache);
    if (kept->released)
        return;
    kept->released = true;
    if (kept->whole)
        remember(cache, kept);
    state_wake_scheduler(cache);
}

void replicas_release_run(struct cache *cache, const char *run, bool spare_carried)
{
    FOR_EACH (struct kept_part, kept, replicas_all(cache))
        if (g_str_equal(kept->run, run) && !(spare_carried && kept->carried))
            replicas_release(cache, kept);
}

/* Whether a save needs its checksums to read one of its files. */
static bool has_unchecked_stubs(struct cache *cache, const struct kept_part *kept)
{
    FOR_EACH_FILE (entry, kept) {
        if (!replicas_checksums(cache, &entry->content) || contents_source(cache, &entry->content))
            continue;
        struct held held = held_look(cache->disk, &entry->content);
        if (held.stub && (held.names > 0 || contents_holders(cache, &entry->content)->len > 0))
            return true;
    }
    return false;
}

static void forget(struct cache *cache, guint at)
{
    const struct kept_part *kept = cache->replicas->parts->pdata[at];
    FOR_EACH_FILE (entry, kept) {
        if (--find_file(cache, &entry->content)->users > 0)
            continue;
        g_hash_table_remove(cache->replicas->files, entry->content.text);
        held_note_candidate(cache->disk, &entry->content);
    }
    g_autofree char *key = index_key(kept);
    if (kept->whole)
        index_put(cache->index, key, NULL);
    g_ptr_array_remove_index(cache->replicas->parts, at);
    cache->releases++;
}

void replicas_sweep(struct cache *cache)
{
    for (guint i = replicas_all(cache)->len; i-- > 0;) {
        struct kept_part *kept = cache->replicas->parts->pdata[i];
        if (!membership_sharing(cache, kept->run) && !kept->carried &&
            (clock_wall() - kept->kept_at > EXPIRY ||
             replicas_are_covered(cache, kept->set->save, kept->set->saved_at, true)))
            replicas_release(cache, kept);
        if (kept->released && !has_unchecked_stubs(cache, kept))
            forget(cache, i);
    }
}

static uint64_t sole_bytes(struct cache *cache, const struct entry *entry)
{
    if (contents_holders(cache, &entry->content)->len > 0)
        return 0;
    struct held held = held_look(cache->disk, &entry->content);
    return held.names == 0 ? held.allocated_bytes : 0;
}

uint64_t replicas_give_way(struct cache *cache, uint64_t wanted)
{
    uint64_t freed = 0;
    for (int turn = 0; turn < 3; turn++)
        FOR_EACH (struct kept_part, kept, replicas_all(cache)) {
            if (freed >= wanted || kept->released || turn != (kept->own ? 2 : kept->whole))
                continue;
            uint64_t bytes = 0;
            FOR_EACH_FILE (entry, kept)
                bytes += sole_bytes(cache, entry);
            if (bytes == 0 && kept->whole)
                continue;
            g_autofree char *path = replica_set_path(kept->set);
            log_warning("gave up rank %u's part of %s, which was kept in case a node is lost: "
                        "space is short",
                        kept->part, path);
            replicas_release(cache, kept);
            freed += bytes;
        }
    return freed;
}

uint64_t replicas_bytes(struct cache *cache)
{
    uint64_t bytes = 0;
    FOR_EACH_VALUE (struct kept_file, file, cache->replicas->files)
        bytes += sole_bytes(cache, file->entry);
    return bytes;
}

bool replicas_keep(const struct cache *cache, const struct token *content)
{
    return find_file(cache, content) != NULL;
}

const struct entry *replicas_checksums(const struct cache *cache, const struct token *content)
{
    const struct kept_file *file = find_file(cache, content);
    return file && file->entry->crcs ? file->entry : NULL;
}

void replicas_note_fetched(struct cache *cache, const struct token *content, GBytes *crcs)
{
    struct kept_file *file = find_file(cache, content);
    if (file)
        entry_set_object(file->entry, &(struct entry){.block_size = BLOCK_BYTES, .crcs = crcs});
}

bool replicas_have_bytes(struct cache *cache, const struct entry *entry)
{
    struct held held = held_look(cache->disk, &entry->content);
    /* A file that has been archived may have been evicted since it was fetched. */
    return held.exists && held.failure == 0 &&
           (held.stub ? replicas_checksums(cache, &entry->content) &&
                            !contents_source(cache, &entry->content)
                      : held.local_bytes == entry->size);
}

void replicas_note_damage(struct cache *cache, const struct token *content)
{
    FOR_EACH (struct kept_part, kept, replicas_all(cache))
        FOR_EACH_FILE (entry, kept)
            if (token_equal(&entry->content, content))
                replicas_release(cache, kept);
    replicas_note_fetched(cache, content, NULL);
    g_autoptr(GPtrArray) units = g_ptr_array_new();
    const GPtrArray *holders = contents_holders(cache, content);
    FOR_EACH (struct holder, holder, holders)
        if (holder->manifest == holder->unit->sealed)
            g_ptr_array_add(units, holder->unit);
    FOR_EACH (struct unit, unit, units) {
        membership_note_lost_part(cache, unit);
        unit_set_sealed(cache, unit, NULL);
        if (unit->members->len > 0)
            members_touch(cache, unit, 0);
    }
}

void replicas_state(struct cache *cache, const char *run, bool enrolling,
                    struct statement *statement)
{
    FOR_EACH (struct kept_part, kept, replicas_all(cache))
        if (kept->whole && !kept->released && g_str_equal(kept->run, run) &&
            (!enrolling || is_intact(cache, kept)))
            statement_add_holding(statement, &(struct holding){kept->set, kept->part, kept->own,
                                                               enrolling ? kept->outline : NULL,
                                                               enrolling && kept->due});
}

bool replicas_are_covered(struct cache *cache, const struct notice *save, int64_t saved_at,
                          bool due)
{
    const struct unit *unit = unit_find(cache, save->directory, save->name, notice_kind(save));
    const struct manifest *current = unit ? record_find(unit->record, MANIFEST_CURRENT) : NULL;
    if (current && part_written_at(current) >= saved_at)
        return true;
    const struct series *series =
        save->series && !due ? series_find(cache, save->directory, save->series) : NULL;
    if (series)
        FOR_EACH (struct unit, other, series->units)
            if (unit_current(other) && !manifest_doubt(unit_current(other)) &&
                unit_current(other)->order > save->order)
                return true;
    return false;
}
