#include "admin/cost/inventory.h"

#include "backends/archive/record_scan.h"
#include "base/clock.h"
#include "base/path.h"
#include "base/scope.h"

struct taking {
    struct store *store;
    struct inventory *inventory;
    GPtrArray *record_scan;
    GHashTable *seen; /* keys of objects, or ids of uploads */
};

void inventory_add_gap(struct inventory *inventory, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    g_autofree char *text = g_strdup_vprintf(format, args);
    va_end(args);
    g_ptr_array_add(inventory->gaps, g_utf8_make_valid(text, -1));
}

static char *add_stored_data(struct inventory *inventory, const struct store_item *item,
                             enum content content)
{
    struct stored_data stored_data = {
        .item = *item, .present = content == CONTENT_FILES, .content = content};
    char *key = g_string_chunk_insert(inventory->strings, item->key);
    stored_data.item.key = key;
    g_ptr_array_add(inventory->stored_data, g_memdup2(&stored_data, sizeof stored_data));
    return key;
}

static void add_object(void *context, const struct store_item *item)
{
    struct taking *taking = context;
    if (g_hash_table_contains(taking->seen, item->key))
        return;
    g_hash_table_add(taking->seen, add_stored_data(taking->inventory, item, CONTENT_FILES));
    record_scan_visit(taking->record_scan, item);
}

static void add_old_version(void *context, const struct store_item *item)
{
    add_stored_data(context, item, CONTENT_OLD_VERSIONS);
}

static int list_objects(struct taking *taking, const char *scope, struct error *error)
{
    struct store *store = taking->store;
    int rc = store->ops->scan(store, scope, add_object, taking, error);
    if (rc < 0 || !*scope)
        return rc;
    /* If nothing lies below `scope`, it may be a file, so scan its parent. */
    g_autofree char *parent = path_parent(scope);
    if (taking->inventory->stored_data->len == 0)
        rc = store->ops->scan(store, parent, add_object, taking, error);
    return rc < 0 ? rc : store->ops->scan(store, ARCHIVE_OWN, add_object, taking, error);
}

/* `key` is as for list_uploads. */
static int add_uploads(struct taking *taking, const char *key, struct error *error)
{
    g_autoptr(GPtrArray) uploads = store_upload_array_new();
    int rc = taking->store->ops->list_uploads(taking->store, key, uploads, error);
    FOR_EACH (struct store_upload, upload, uploads) {
        struct store_item item = {.key = upload->key,
                                  .size = upload->bytes,
                                  .modified = upload->active,
                                  .storage = upload->storage,
                                  .uid = -1};
        if (rc == 0 && g_hash_table_add(taking->seen, g_string_chunk_insert(
                                                          taking->inventory->strings, upload->id)))
            add_stored_data(taking->inventory, &item, CONTENT_UNFINISHED);
    }
    return rc;
}

/* Lists all uploads, then asks by key for those that intents name, because some servers leave
 * uploads out of the full listing. */
static int list_uploads(struct taking *taking, struct error *error)
{
    g_autoptr(GPtrArray) awaited = g_ptr_array_new_with_free_func(g_free);
    FOR_EACH (struct scanned_record, found, taking->record_scan) {
        const struct manifest *intent = record_find(found->record, MANIFEST_INTENT);
        if (!intent)
            continue;
        FOR_EACH (struct entry, entry, intent->entries) {
            g_autofree char *key = entry->key ? path_join(found->root, entry->key) : NULL;
            if (key && !g_hash_table_contains(taking->seen, key))
                g_ptr_array_add(awaited, g_steal_pointer(&key));
        }
    }
    g_hash_table_remove_all(taking->seen);
    int rc = add_uploads(taking, NULL, error);
    FOR_EACH (char, key, awaited)
        rc = rc ?: add_uploads(taking, key, error);
    return rc;
}

/* Turns a denied or unsupported listing into a note in the report, rather than a failure. */
static int forgive(struct inventory *inventory, int rc, const char *what, const struct error *error)
{
    if (rc != -EACCES && rc != -EOPNOTSUPP)
        return rc;
    inventory_add_gap(inventory, "%s are not counted: %s", what, error->message);
    return 0;
}

static int read_records(struct taking *taking, struct error *error)
{
    int rc = record_scan_read(taking->store, taking->record_scan, error);
    const char *problem = NULL;
    unsigned count = 0;
    FOR_EACH (struct scanned_record, entry, taking->record_scan) {
        count += entry->problem != NULL;
        problem = problem ?: entry->problem;
    }
    if (problem)
        inventory_add_gap(taking->inventory,
                          "Unreadable records: %u. Their objects are sorted by name. The first: %s",
                          count, problem);
    return rc;
}

static void free_group(void *item)
{
    struct group *group = item;
    g_free(group->path);
    g_free(group->run);
    g_free(group->owner);
    g_free(group);
}

int inventory_take(struct store *store, const char *scope, struct inventory *inventory,
                   struct error *error)
{
    *inventory = (struct inventory){
        .now = clock_wall(),
        .has_lifecycle = store->ops->set_lifecycle != NULL,
        .stored_data = g_ptr_array_new_with_free_func(g_free),
        .groups = g_ptr_array_new_with_free_func(free_group),
        .gaps = g_ptr_array_new_with_free_func(g_free),
        .strings = g_string_chunk_new(1 << 16),
    };
    g_autoptr(GPtrArray) record_scan = record_scan_new();
    g_autoptr(GHashTable) seen = g_hash_table_new(g_str_hash, g_str_equal);
    struct taking taking = {store, inventory, record_scan, seen};
    int rc = store->ops->check(store, error)
                 ?: list_objects(&taking, scope, error) ?: read_records(&taking, error);
    if (rc == 0)
        rc = forgive(inventory, list_uploads(&taking, error), "Unfinished uploads", error);
    if (rc == 0 && store->ops->scan_old_versions)
        rc = forgive(inventory,
                     store->ops->scan_old_versions(store, add_old_version, inventory, error),
                     "Old versions", error);
    if (rc < 0)
        return rc;
    inventory_sort(inventory, record_scan, scope);
    return inventory_find_owners(inventory, store, error);
}

void inventory_clear(struct inventory *inventory)
{
    g_clear_pointer(&inventory->stored_data, g_ptr_array_unref);
    g_clear_pointer(&inventory->groups, g_ptr_array_unref);
    g_clear_pointer(&inventory->gaps, g_ptr_array_unref);
    g_clear_pointer(&inventory->strings, g_string_chunk_free);
}
