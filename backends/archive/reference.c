#include "backends/archive/reference.h"

#include "backends/archive/husk.h"
#include "backends/archive/sweep.h"
#include "base/path.h"
#include "base/scope.h"

char *reference_loose_name(const char *name)
{
    return g_strconcat(name, RECORD_LOOSE_SUFFIX, NULL);
}

static int add_first(struct record *record, void *manifest, struct error *error G_GNUC_UNUSED)
{
    if (record->etag)
        return 0;
    g_ptr_array_add(record->manifests, manifest_copy(manifest));
    return 1;
}

int reference_record_loose(struct store *store, const struct record *seen, struct error *error)
{
    struct manifest *current = record_find(seen, MANIFEST_CURRENT);
    /* One that refers to an object has had a record all along. */
    if (!current || current->kind != KIND_LOOSE || manifest_first(current)->owner)
        return 0;
    g_autofree char *name = reference_loose_name(seen->name);
    auto_record struct record *record = NULL;
    return record_load(store, seen->directory, name, &record, error)
               ?: record_update(store, &record, add_first, current, error);
}

int reference_is_needed(struct store *store, const struct origin *origin, struct error *error)
{
    auto_object struct store_object object = {0};
    int rc = origin ? store->ops->head(store, origin->entry->key, &object, error) : -ENOENT;
    if (rc < 0)
        return rc == -ENOENT ? 0 : rc;
    /* The copy of a loose file that lost a conflict belongs to no record. */
    return object.storage != STORE_STANDARD && object.size == origin->entry->size &&
           !path_within(object.key, CONFLICT_FOLDER);
}

void reference_assign(struct entry *entry, const struct origin *origin)
{
    const struct record *record = origin->record;
    const struct manifest *any = record->manifests->pdata[0];
    g_autofree char *name =
        any->kind == KIND_LOOSE ? reference_loose_name(record->name) : g_strdup(record->name);
    entry_set_object(entry, origin->entry);
    entry->owner = entry->owner ?: record_key(record->directory, name);
    entry->stays = true;
}

/* The objects that a record owns, by key, each as a reference that has no referrer. */
static GHashTable *index_objects(const struct record *record)
{
    GHashTable *objects = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, g_free);
    g_autoptr(GHashTable) files = record_files(record);
    FOR_EACH_VALUE (struct entry, entry, files)
        if (!entry->owner)
            g_hash_table_insert(objects, entry->key,
                                g_memdup2(&(struct reference){.key = entry->key,
                                                              .id = *entry_note_id(entry),
                                                              .etag = entry->etag},
                                          sizeof(struct reference)));
    FOR_EACH (struct reference, reference, record->references)
        g_hash_table_insert(objects, reference->key, g_memdup2(reference, sizeof *reference));
    return objects;
}

static int add_references(struct record *record, void *entries, struct error *error)
{
    g_autoptr(GHashTable) objects = index_objects(record);
    g_autoptr(GHashTable) known = g_hash_table_new(g_str_hash, g_str_equal);
    FOR_EACH (struct reference, reference, record->references)
        g_hash_table_add(known, reference->referrer.text);
    guint before = record->references->len;
    FOR_EACH (struct entry, entry, (GPtrArray *)entries) {
        struct reference *object = g_hash_table_lookup(objects, entry->key);
        if (!object)
            return error_set(error, OBJECT_GONE, "%s has been removed", entry->key);
        object->referrer = entry->id;
        if (!g_hash_table_contains(known, entry->id.text))
            record_add_reference(record, object);
    }
    return record->references->len > before;
}

static GHashTable *groups_new(void)
{
    return g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)g_ptr_array_unref);
}

static void group_add(GHashTable *groups, char *owner, void *item)
{
    if (owner && !g_hash_table_contains(groups, owner))
        g_hash_table_insert(groups, owner, g_ptr_array_new());
    if (owner)
        g_ptr_array_add(g_hash_table_lookup(groups, owner), item);
}

int reference_make(struct store *store, struct record **record, const GPtrArray *entries,
                   GHashTable *origins, struct error *error)
{
    g_autoptr(GHashTable) groups = groups_new();
    FOR_EACH (struct entry, entry, entries)
        group_add(groups, entry->owner, entry);
    g_autofree char *own_key = record_key((*record)->directory, (*record)->name);
    FOR_EACH_VALUE (GPtrArray, group, groups) {
        const struct entry *first = group->pdata[0];
        const struct origin *origin = g_hash_table_lookup(origins, first->id.text);
        auto_record struct record *other = NULL;
        struct record **owner = g_str_equal(first->owner, own_key) ? record : &other;
        int rc = reference_record_loose(store, origin->record, error);
        if (rc == 0 && owner == &other)
            rc = record_read(store, first->owner, &other, error);
        rc = rc ?: husk_mark(store, (*owner)->directory, (*record)->directory, error)
                    ?: record_update(store, owner, add_references, group, error);
        if (rc < 0)
            return rc == -ENOENT ? OBJECT_GONE : rc;
    }
    return 0;
}

static int remove_references(struct record *record, void *garbage,
                             struct error *error G_GNUC_UNUSED)
{
    g_autoptr(GHashTable) referrers = g_hash_table_new(g_str_hash, g_str_equal);
    FOR_EACH (struct garbage, item, (GPtrArray *)garbage)
        g_hash_table_add(referrers, item->id.text);
    g_autoptr(GPtrArray) dropped = g_ptr_array_new_with_free_func(reference_free);
    for (guint i = record->references->len; i-- > 0;) {
        const struct reference *reference = record->references->pdata[i];
        if (g_hash_table_contains(referrers, reference->referrer.text))
            g_ptr_array_add(dropped, g_ptr_array_steal_index(record->references, i));
    }
    g_autoptr(GHashTable) kept = index_objects(record);
    FOR_EACH (struct reference, reference, dropped)
        if (!g_hash_table_contains(kept, reference->key))
            record_add_garbage(record, reference->key, &reference->id, reference->etag);
    return dropped->len > 0;
}

int reference_drop(struct store *store, const GPtrArray *garbage, struct error *error)
{
    g_autoptr(GHashTable) groups = groups_new();
    FOR_EACH (struct garbage, item, garbage)
        group_add(groups, item->owner, item);
    FOR_EACH_VALUE (GPtrArray, group, groups) {
        auto_record struct record *owner = NULL;
        int rc = record_read(store, ((struct garbage *)group->pdata[0])->owner, &owner, error);
        if (rc == -ENOENT)
            continue;
        guint before = rc == 0 ? owner->references->len : 0;
        rc = rc ?: record_update(store, &owner, remove_references, group, error);
        /* Only after a change, since records can refer to one another. */
        if (rc == 0 && owner->references->len != before)
            rc = archive_sweep(store, &owner, NULL, false, error);
        if (rc == 0 && owner->references->len == 0)
            rc = husk_unmark(store, owner->directory, error);
        if (rc < 0)
            return rc;
    }
    return 0;
}
