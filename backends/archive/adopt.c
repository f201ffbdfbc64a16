#include "backends/archive/adopt.h"

#include "backends/archive/object.h"
#include "backends/archive/tags.h"
#include "base/json.h"
#include "base/parallel.h"
#include "base/scope.h"

struct adopter {
    struct store *store;
    struct manifest *manifest;
    char **tags;
};

static int check_keys_are_free(const struct record *record, const struct manifest *manifest,
                               struct error *error)
{
    g_autoptr(GHashTable) taken = record_referred_keys(record);
    FOR_EACH (struct manifest, other, record->manifests)
        FOR_EACH (struct entry, entry, other->entries)
            if (entry->key)
                g_hash_table_add(taken, entry->key);
    FOR_EACH (struct garbage, garbage, record->garbage)
        g_hash_table_add(taken, garbage->key);
    FOR_EACH (struct entry, entry, manifest->entries)
        if (entry->key && g_hash_table_contains(taken, entry->key))
            return error_set(error, -EEXIST, "%s belongs to another save, or to the trash",
                             entry->key);
    return 0;
}

static int prepare_object(void *context, size_t index, struct error *error)
{
    const struct adopter *adopter = context;
    struct store *store = adopter->store;
    struct entry *entry = adopter->manifest->entries->pdata[index];
    if (entry->type != ENTRY_FILE)
        return 0;
    auto_object struct store_object object = {0};
    int rc = store->ops->head(store, entry->key, &object, error);
    if (rc == -ENOENT || (rc == 0 && g_strcmp0(object.etag, entry->etag) != 0))
        return error_set(error, OBJECT_GONE, "%s has just changed", entry->key);
    json_auto_t *note = object_parse_note(&object);
    token_parse(json_get_text(note, "id"), &entry->note_id);
    return rc ?: tags_add(store, entry->key, adopter->tags, error);
}

static int publish(struct record *record, void *context, struct error *error)
{
    if (record_find(record, MANIFEST_CURRENT))
        return 0;
    int rc = check_keys_are_free(record, context, error);
    if (rc < 0)
        return rc;
    struct manifest *current = manifest_copy(context);
    current->state = MANIFEST_CURRENT;
    g_ptr_array_add(record->manifests, current);
    return 1;
}

/* The tags come first, since a second try would skip a save that has its record. */
int archive_adopt(struct store *store, const char *directory, const char *name,
                  struct manifest *manifest, char **tags, struct record **record,
                  struct error *error)
{
    int rc = record_load(store, directory, name, record, error);
    if (rc < 0 || record_find(*record, MANIFEST_CURRENT))
        return rc;
    return check_keys_are_free(*record, manifest, error)
               ?: parallel_run(manifest->entries->len, ARCHIVE_WIDTH, prepare_object,
                               &(struct adopter){store, manifest, tags}, error)
               ?: record_update(store, record, publish, manifest, error);
}

static int add_checksums(struct record *record, void *context, struct error *error G_GNUC_UNUSED)
{
    g_autoptr(GHashTable) read = manifest_paths(context);
    bool added = false;
    FOR_EACH (struct manifest, manifest, record->manifests)
        FOR_EACH (struct entry, entry, manifest->entries) {
            const struct entry *known = g_hash_table_lookup(read, entry->path);
            if (entry->crcs || !known || !known->crcs || !token_equal(&known->id, &entry->id))
                continue;
            entry->crcs = g_bytes_ref(known->crcs);
            added = true;
        }
    return added;
}

int archive_add_checksums(struct store *store, struct record **record, const struct manifest *read,
                          struct error *error)
{
    return record_update(store, record, add_checksums, (void *)read, error);
}
