#include "cache/model/foreign.h"

#include "base/path.h"
#include "cache/disk/tree.h"
#include "cache/model/contents.h"
#include "cache/model/folder.h"
#include "cache/model/members.h"
#include "cache/model/series.h"
#include "formats/names.h"

bool unit_is_foreign(const struct unit *unit)
{
    return unit->foreign || (foreign_object(unit) && !unit->sealed->writer.text[0]);
}

const struct entry *foreign_object(const struct unit *unit)
{
    if (!unit || unit->kind != KIND_LOOSE || !unit_is_whole(unit) || !unit_is_archived(unit))
        return NULL;
    const struct entry *entry = manifest_first(unit->sealed);
    return entry->owner || entry->stays || path_within(entry->key, ARCHIVE_OWN) ? NULL : entry;
}

bool foreign_may_be_grouped(const struct unit *unit, const struct entry *entry)
{
    if (!unit || unit->kind != KIND_DIRECTORY)
        return foreign_object(unit) != NULL;
    /* Nothing lists the records inside a save, but one beside it would be its rival. */
    return unit_is_whole(unit) &&
           (unit->foreign || (unit_is_archived(unit) && strchr(entry->path, '/')));
}

bool foreign_has_successor(struct cache *cache, const struct unit *unit)
{
    CHECK_LOCKED(cache);
    FOR_EACH_VALUE (struct unit, other, cache->members) {
        auto_numbering struct numbering numbering = {0};
        if (g_str_equal(other->directory, unit->directory) && unit_is_foreign(other) &&
            name_number(path_name(other->members->pdata[0]), other->foreign, &numbering) &&
            numbering.step > unit->step && g_strcmp0(numbering.series, unit->series_name) == 0)
            return true;
    }
    return false;
}

static struct unit *owner_of(struct cache *cache, const struct unit *unit,
                             const struct entry *entry)
{
    g_autofree char *path = path_join(unit->directory, entry->path);
    struct unit *owner = g_hash_table_lookup(cache->members, path);
    return owner == unit ? NULL : owner;
}

bool foreign_holds(struct cache *cache, const struct unit *unit, const struct manifest *manifest)
{
    CHECK_LOCKED(cache);
    FOR_EACH (struct entry, entry, manifest->entries)
        if (manifest->adopted && !strchr(entry->path, '/') && owner_of(cache, unit, entry))
            return true;
    return false;
}

void foreign_share_contents(struct cache *cache, const struct unit *unit, struct manifest *manifest)
{
    CHECK_LOCKED(cache);
    FOR_EACH (struct entry, entry, manifest->entries) {
        const struct entry *object = foreign_object(owner_of(cache, unit, entry));
        if (object && g_strcmp0(object->key, entry->key) == 0 &&
            g_strcmp0(object->etag, entry->etag) == 0)
            entry->content = object->content;
    }
}

static int check_former(struct cache *cache, const struct unit *former, const struct entry *wanted)
{
    if (!former)
        return UNIT_CHANGED;
    if (former->task.busy || (former->foreign && unit_is_dirty(former)))
        return UNIT_CHANGED;
    if (wanted && foreign_may_be_grouped(former, wanted))
        return 0;
    /* A new listing may find that it has gone. */
    folder_want_fresh(cache, former->directory);
    return -EEXIST;
}

int foreign_hand_over(struct cache *cache, struct unit *unit, const struct manifest *manifest)
{
    CHECK_LOCKED(cache);
    auto_manifest struct manifest *present = manifest_new(manifest->kind);
    int rc = 0;
    FOR_EACH (struct entry, entry, manifest->entries)
        if (rc == 0 && !strchr(entry->path, '/') && owner_of(cache, unit, entry))
            rc = tree_describe(cache->disk, unit->directory, entry->path, true, present->entries,
                               NULL);
    g_autoptr(GHashTable) wanted = manifest_paths(manifest);
    FOR_EACH (struct entry, entry, present->entries)
        rc = rc
                 ?: check_former(cache, owner_of(cache, unit, entry),
                                 g_hash_table_lookup(wanted, entry->path));
    if (rc < 0)
        return rc;

    FOR_EACH (struct entry, entry, present->entries) {
        g_autofree char *path = path_join(unit->directory, entry->path);
        unit_forget(cache, owner_of(cache, unit, entry));
        folder_remove(cache, path);
        if (!strchr(entry->path, '/'))
            members_add(cache, unit, path);
    }
    folder_note_forgotten(cache, unit->directory);
    return manifest_matches(present, manifest, MATCH_ALL);
}

static int compare_steps(const void *left, const void *right)
{
    int64_t first = (*(struct manifest *const *)left)->step;
    int64_t second = (*(struct manifest *const *)right)->step;
    return (first > second) - (first < second);
}

void foreign_add_neighbours(struct cache *cache, const char *directory, const char *series_name,
                            GPtrArray *neighbours)
{
    const struct series *series = series_find(cache, directory, series_name);
    if (series)
        FOR_EACH (struct unit, unit, series->units)
            if (unit_manifest(unit))
                g_ptr_array_add(neighbours, manifest_ref(unit_manifest(unit)));
    g_ptr_array_sort(neighbours, compare_steps);
}

int64_t foreign_order(const struct manifest *manifest, const GPtrArray *neighbours)
{
    const struct entry *largest = NULL;
    FOR_EACH (struct entry, entry, manifest->entries)
        if (entry->type == ENTRY_FILE && (!largest || entry->size > largest->size))
            largest = entry;
    int64_t order = MIN(largest ? largest->mtime : 0, clock_wall());
    FOR_EACH (struct manifest, other, neighbours) {
        int64_t gap = CLAMP(manifest->step - other->step, -MINUTE, MINUTE);
        if (gap > 0 && other->adopted)
            order = MAX(order, other->order + gap);
        else if (gap < 0)
            order = MIN(order, other->order + gap);
    }
    return MAX(order, 1);
}

bool foreign_wrote_most(struct cache *cache, const struct manifest *manifest)
{
    uint64_t bytes = 0;
    FOR_EACH (struct entry, entry, manifest->entries) {
        const struct holder *source = contents_source(cache, &entry->content);
        if (source && source->manifest->kind == KIND_LOOSE && !source->manifest->writer.text[0])
            bytes += entry->size;
    }
    return bytes > manifest_bytes(manifest) / 2;
}
