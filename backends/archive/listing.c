/* Objects are listed before records. A record names each object before the object is written, so
 * any listed object of an unfinished save is named by a record that is read afterwards, and can be
 * hidden. */
#include <errno.h>

#include "backends/archive/archive.h"
#include "backends/archive/bundle.h"
#include "backends/archive/husk.h"
#include "backends/archive/object.h"
#include "base/parallel.h"
#include "base/path.h"
#include "base/scope.h"

/* With fewer new directories than this, their records are read at once. That takes only a few round
 * trips, and saves one for each directory later. */
#define DEFER_FROM 32

struct lister {
    struct store *store;
    const char *directory;
    const struct listing *listing;
    GHashTable *known;
    GHashTable *bundled; /* like `known`; NULL unless the directory has bundles */
    GHashTable *claimed; /* names in the directory that records account for */

    GPtrArray *objects;
    struct record **found; /* one slot for each of `objects` */
};

char *archive_source_key(const struct record *record)
{
    const struct manifest *current = record_find(record, MANIFEST_CURRENT);
    return current && current->kind == KIND_LOOSE ? path_join(record->directory, record->name)
                                                  : record_key(record->directory, record->name);
}

static bool is_usable_name(const char *name)
{
    return path_is_plain(name) && !strchr(name, '/') && g_utf8_validate(name, -1, NULL);
}

static struct record *find_unchanged(GHashTable *records, const struct store_object *object)
{
    struct record *record = records ? g_hash_table_lookup(records, object->key) : NULL;
    return record && g_strcmp0(record->etag, object->etag) == 0 ? record : NULL;
}

static bool reuse_known(struct lister *lister, size_t index)
{
    const struct store_object *object = lister->objects->pdata[index];
    struct record *known =
        find_unchanged(lister->known, object) ?: find_unchanged(lister->bundled, object);
    lister->found[index] = known ? record_ref(known) : NULL;
    return known != NULL;
}

static int read_bundles(struct lister *lister, const GPtrArray *records, struct error *error)
{
    g_autoptr(GHashTable) wanted = g_hash_table_new(g_str_hash, g_str_equal);
    FOR_EACH (struct store_object, object, records)
        if (!find_unchanged(lister->known, object))
            g_hash_table_insert(wanted, object->key, object);
    return lister->bundled && g_hash_table_size(wanted) >= BUNDLE_FROM
               ? bundle_read(lister->store, lister->directory, wanted, lister->bundled, error)
               : 0;
}

static int read_record(void *context, size_t index, struct error *error)
{
    struct lister *lister = context;
    const struct store_object *object = lister->objects->pdata[index];
    if (!g_str_has_suffix(object->key, ".json") || reuse_known(lister, index))
        return 0;
    int rc = record_read(lister->store, object->key, &lister->found[index], error);
    return rc == -ENOENT ? 0 : rc;
}

static int read_loose(void *context, size_t index, struct error *error)
{
    struct lister *lister = context;
    const struct store_object *listed = lister->objects->pdata[index];
    if (!path_is_plain(listed->key) || !g_utf8_validate(listed->key, -1, NULL) ||
        g_hash_table_contains(lister->claimed, path_name(listed->key)) ||
        reuse_known(lister, index))
        return 0;
    auto_object struct store_object object = {0};
    int rc = lister->store->ops->head(lister->store, listed->key, &object, error);
    if (rc < 0)
        return rc == -ENOENT ? 0 : rc;
    rc = archive_describe_loose(&object, &lister->found[index], error);
    if (rc == 0 && !object.note)
        listing_take_owner(lister->listing,
                           manifest_first(record_find(lister->found[index], MANIFEST_CURRENT)));
    return rc;
}

static int read_all(struct lister *lister, GPtrArray *objects, parallel_task *read,
                    GPtrArray *records, struct error *error)
{
    g_autofree struct record **found = g_new0(struct record *, objects->len);
    lister->objects = objects;
    lister->found = found;
    int rc = parallel_run(objects->len, ARCHIVE_WIDTH, read, lister, error);
    for (guint i = 0; i < objects->len; i++)
        if (found[i])
            g_ptr_array_add(records, found[i]);
    return rc;
}

static void claim_name(struct lister *lister, const char *path)
{
    g_hash_table_add(lister->claimed, g_strndup(path, strcspn(path, "/")));
}

static void claim_key(struct lister *lister, const char *key)
{
    size_t length = strlen(lister->directory);
    if (path_within(key, lister->directory) && key[length])
        claim_name(lister, key + length + (length > 0));
}

static void claim_all(struct lister *lister, const struct record *record)
{
    FOR_EACH (struct manifest, manifest, record->manifests)
        FOR_EACH (struct entry, entry, manifest->entries) {
            if (manifest->state == MANIFEST_CURRENT || manifest_is_round(manifest))
                claim_name(lister, entry->path);
            else if (entry->key && !entry->owner)
                claim_key(lister, entry->key);
        }
    FOR_EACH (struct garbage, garbage, record->garbage)
        if (!garbage->owner)
            claim_key(lister, garbage->key);
    FOR_EACH (struct reference, reference, record->references)
        claim_key(lister, reference->key);
}

static void view_loose_files(GPtrArray *records)
{
    for (guint i = records->len; i-- > 0;) {
        const struct record *stored = records->pdata[i];
        if (!g_str_has_suffix(stored->name, RECORD_LOOSE_SUFFIX))
            continue;
        struct record *viewed = archive_view_loose(stored);
        g_ptr_array_remove_index(records, i);
        if (viewed)
            g_ptr_array_add(records, viewed);
    }
}

static void free_object(void *object)
{
    store_object_clear(object);
    g_free(object);
}

GHashTable *listing_records_new(void)
{
    return g_hash_table_new_full(g_str_hash, g_str_equal, g_free, (GDestroyNotify)record_unref);
}

GHashTable *listing_objects_new(void)
{
    return g_hash_table_new_full(g_str_hash, g_str_equal, NULL, free_object);
}

void listing_take_objects(GHashTable *table, GPtrArray *objects)
{
    FOR_EACH (struct store_object, object, objects)
        g_hash_table_replace(table, object->key, object);
    g_free(g_ptr_array_free(objects, false));
}

/* If at least DEFER_FROM of `directories` have records that are not yet known, removes those from
 * `records`. Returns a table from each such directory's name to its record's object. */
static GHashTable *take_deferrable(const struct lister *lister, const GPtrArray *directories,
                                   GPtrArray *records)
{
    g_autoptr(GHashTable) names = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    FOR_EACH (char, name, directories) {
        g_autofree char *record_name = g_strconcat(name, "/", NULL);
        g_autofree char *key = record_key(lister->directory, record_name);
        if (is_usable_name(name) && !(lister->known && g_hash_table_contains(lister->known, key)))
            g_hash_table_insert(names, g_steal_pointer(&key), name);
    }
    guint count = 0;
    FOR_EACH (struct store_object, object, records)
        count += g_hash_table_contains(names, object->key);

    GHashTable *taken = listing_objects_new();
    for (guint i = records->len; count >= DEFER_FROM && i-- > 0;) {
        char *name = g_hash_table_lookup(names, ((struct store_object *)records->pdata[i])->key);
        if (name)
            g_hash_table_insert(taken, name, g_ptr_array_steal_index(records, i));
    }
    return taken;
}

static int read_records(struct lister *lister, const GPtrArray *directories, GPtrArray *records,
                        struct listing *listing, struct error *error)
{
    g_autoptr(GHashTable) taken = take_deferrable(lister, directories, records);
    int rc = read_bundles(lister, records, error)
                 ?: read_all(lister, records, read_record, listing->records, error);
    FOR_EACH (struct record, record, listing->records)
        claim_all(lister, record);

    /* If a save also uses the name, the directory may exist only inside that save, so its record is
     * read now rather than deferred. */
    g_autoptr(GPtrArray) contested = g_ptr_array_new();
    FOR_EACH (char, name, directories) {
        struct store_object *object = g_hash_table_lookup(taken, name);
        if (object && g_hash_table_add(lister->claimed, g_strdup(name)))
            g_ptr_array_add(listing->deferred, g_strdup(name));
        else if (object)
            g_ptr_array_add(contested, object);
    }
    return rc < 0 ? rc : read_all(lister, contested, read_record, listing->records, error);
}

/* 1 if the directory holds only objects that were left behind. `marks` is the listing of its
 * parent's records. */
static int is_husk(struct store *store, const char *directory, GHashTable *marks,
                   struct error *error)
{
    g_autofree char *key = husk_key(directory);
    if (!g_hash_table_contains(marks, key))
        return 0;
    __attribute__((cleanup(listing_clear))) struct listing inside = {0};
    int rc = archive_list_sparingly(store, directory, NULL, &inside, error);
    bool empty = inside.directories->len + inside.deferred->len == 0;
    FOR_EACH (struct record, record, inside.records)
        empty &= !record_find(record, MANIFEST_CURRENT);
    return rc ?: empty;
}

/* 1 if any object lies below `directory`. */
static int has_objects(struct store *store, const char *directory, struct error *error)
{
    g_autoptr(GPtrArray) objects = store_object_array_new();
    g_autoptr(GPtrArray) names = g_ptr_array_new_with_free_func(g_free);
    int rc = store->ops->list(store, directory, objects, names, error) ?: objects->len > 0;
    for (guint i = 0; rc == 0 && i < names->len; i++) {
        g_autofree char *inner = path_join(directory, names->pdata[i]);
        rc = has_objects(store, inner, error);
    }
    return rc;
}

/* The subdirectories that no record accounts for. */
struct unclaimed {
    const struct lister *lister;
    GHashTable *marks;
    GPtrArray *names; /* one that does not really exist becomes NULL */
};

static int check_exists(void *context, size_t index, struct error *error)
{
    const struct unclaimed *unclaimed = context;
    struct store *store = unclaimed->lister->store;
    g_autofree char *path = path_join(unclaimed->lister->directory, unclaimed->names->pdata[index]);
    int rc = store_has(store, QUIRK_LISTS_EMPTIED) ? has_objects(store, path, error) : 1;
    int husk = rc > 0 ? is_husk(store, path, unclaimed->marks, error) : rc ?: 1;
    if (husk > 0)
        unclaimed->names->pdata[index] = NULL;
    return MIN(husk, 0);
}

static int list(struct store *store, const char *directory, GHashTable *known, bool sparingly,
                struct listing *listing, struct error *error)
{
    listing->nodes = NULL;
    listing->deferred = g_ptr_array_new_with_free_func(g_free);
    listing->records = g_ptr_array_new_with_free_func((GDestroyNotify)record_unref);
    listing->directories = g_ptr_array_new_with_free_func(g_free);
    listing->objects = listing_objects_new();
    listing->prefixes = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    g_autoptr(GHashTable) claimed = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    struct lister lister = {.store = store,
                            .directory = directory,
                            .listing = listing,
                            .known = known,
                            .claimed = claimed};
    if (!*directory)
        claim_name(&lister, ARCHIVE_OWN);

    g_autoptr(GPtrArray) objects = store_object_array_new();
    g_autoptr(GPtrArray) records = store_object_array_new();
    g_autoptr(GPtrArray) directories = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GPtrArray) subfolders = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GPtrArray) none = g_ptr_array_new();
    g_autofree char *folder = record_folder(directory);
    int rc = store->ops->list(store, directory, objects, directories, error);
    if (rc == 0)
        rc = store_list_nodes(store, directory, &listing->nodes, error);
    if (rc == 0)
        rc = store->ops->list(store, folder, records, subfolders, error);
    g_autoptr(GHashTable) bundled = listing_records_new();
    if (g_ptr_array_find_with_equal_func(subfolders, BUNDLE_FOLDER, g_str_equal, NULL))
        lister.bundled = bundled;
    if (rc == 0)
        rc = read_records(&lister, sparingly ? directories : none, records, listing, error);
    if (rc < 0)
        return rc;
    view_loose_files(listing->records);
    g_autoptr(GHashTable) marks = g_hash_table_new(g_str_hash, g_str_equal);
    FOR_EACH (struct store_object, object, records)
        g_hash_table_add(marks, object->key);
    g_autoptr(GPtrArray) names = g_ptr_array_new();
    FOR_EACH (char, name, directories) {
        g_hash_table_add(listing->prefixes, g_strdup(name));
        if (is_usable_name(name) && !g_hash_table_contains(claimed, name))
            g_ptr_array_add(names, name);
    }
    rc = parallel_run(names->len, ARCHIVE_WIDTH, check_exists,
                      &(struct unclaimed){&lister, marks, names}, error);
    for (guint i = 0; i < names->len; i++)
        if (names->pdata[i]) {
            g_ptr_array_add(listing->directories, g_strdup(names->pdata[i]));
            claim_name(&lister, names->pdata[i]);
        }
    rc = rc ?: read_all(&lister, objects, read_loose, listing->records, error);
    listing_take_objects(listing->objects, g_steal_pointer(&objects));
    return rc;
}

int archive_list(struct store *store, const char *directory, GHashTable *known,
                 struct listing *listing, struct error *error)
{
    return list(store, directory, known, false, listing, error);
}

int archive_list_sparingly(struct store *store, const char *directory, GHashTable *known,
                           struct listing *listing, struct error *error)
{
    return list(store, directory, known, true, listing, error);
}

void listing_clear(struct listing *listing)
{
    g_clear_pointer(&listing->deferred, g_ptr_array_unref);
    g_clear_pointer(&listing->records, g_ptr_array_unref);
    g_clear_pointer(&listing->directories, g_ptr_array_unref);
    g_clear_pointer(&listing->objects, g_hash_table_unref);
    g_clear_pointer(&listing->prefixes, g_hash_table_unref);
    g_clear_pointer(&listing->nodes, g_hash_table_unref);
}

void listing_take_owner(const struct listing *listing, struct entry *entry)
{
    const struct store_node *node = g_hash_table_lookup(listing->nodes, entry->path);
    if (!node)
        return;
    entry->mode = node->mode & (S_ISDIR(node->mode) ? 03777 : 0777);
    entry->uid = node->uid;
    entry->gid = node->gid;
}
