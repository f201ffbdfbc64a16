#include "backends/archive/record_scan.h"

#include "backends/archive/object.h"
#include "base/parallel.h"
#include "base/path.h"
#include "base/scope.h"

static void free_entry(void *item)
{
    struct scanned_record *entry = item;
    g_free(entry->key);
    g_free(entry->root);
    record_unref(entry->record);
    g_free(entry->problem);
    g_free(entry);
}

GPtrArray *record_scan_new(void)
{
    return g_ptr_array_new_with_free_func(free_entry);
}

const char *record_scan_own_part(const char *key)
{
    if (g_str_has_prefix(key, ARCHIVE_OWN "/"))
        return key;
    const char *found = strstr(key, "/" ARCHIVE_OWN "/");
    return found ? found + 1 : NULL;
}

void record_scan_visit(void *context, const struct store_item *item)
{
    const char *own = record_scan_own_part(item->key);
    if (!own || !path_within(own, RECORD_FOLDER) || !g_str_has_suffix(own, ".json"))
        return;
    struct scanned_record entry = {
        .key = g_strdup(item->key),
        .root = g_strndup(item->key, own == item->key ? 0 : (size_t)(own - item->key) - 1),
    };
    g_ptr_array_add(context, g_memdup2(&entry, sizeof entry));
}

/* Presents an archive under a prefix of `outer` as a store. It implements only what record_read()
 * needs. */
struct inner_store {
    struct store store;
    struct store *outer;
    const char *root;
};

static int get_inner(struct store *store, const char *key, size_t limit, GBytes **data, char **etag,
                     struct error *error)
{
    const struct inner_store *inner = (struct inner_store *)store;
    g_autofree char *outer_key = path_join(inner->root, key);
    return inner->outer->ops->get(inner->outer, outer_key, limit, data, etag, error);
}

struct reading {
    struct store *store;
    GPtrArray *record_scan;
};

static int read_entry(void *context, size_t index, struct error *error)
{
    static const struct store_ops ops = {.get = get_inner};
    const struct reading *reading = context;
    struct scanned_record *entry = reading->record_scan->pdata[index];
    g_autofree char *location = path_join(reading->store->location, entry->root);
    struct inner_store inner = {{.ops = &ops, .location = location}, reading->store, entry->root};
    int rc = record_read(&inner.store, record_scan_own_part(entry->key), &entry->record, error);
    if (rc == -ETIMEDOUT || rc == -ECANCELED || rc == -ENXIO)
        return rc;
    if (rc < 0 && rc != -ENOENT)
        entry->problem = g_utf8_make_valid(error->message, -1);
    return 0;
}

static int compare_entries(const void *left, const void *right)
{
    return strcmp((*(struct scanned_record *const *)left)->key,
                  (*(struct scanned_record *const *)right)->key);
}

int record_scan_read(struct store *store, GPtrArray *record_scan, struct error *error)
{
    /* A scan may visit a key twice. */
    g_ptr_array_sort(record_scan, compare_entries);
    for (guint i = record_scan->len; i-- > 1;)
        if (compare_entries(&record_scan->pdata[i], &record_scan->pdata[i - 1]) == 0)
            g_ptr_array_remove_index(record_scan, i);
    return parallel_run(record_scan->len, ARCHIVE_WIDTH, read_entry,
                        &(struct reading){store, record_scan}, error);
}

char *record_scan_path(const struct record *record)
{
    g_autofree char *name = g_strndup(record->name, strcspn(record->name, "/"));
    return g_str_equal(name, ".") ? g_strdup(record->directory)
                                  : path_join(record->directory, name);
}
