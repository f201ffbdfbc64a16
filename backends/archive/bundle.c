#include "backends/archive/bundle.h"

#include "base/clock.h"
#include "base/crc32c.h"
#include "base/parallel.h"
#include "base/path.h"
#include "base/scope.h"

/* The format's version. Bundles with any other ending are left alone. */
#define ENDING ".v1"
#define MAX_SIZE ((size_t)16 << 20)
#define MAX_LINE (MAX_SIZE / 8)
#define READ_WIDTH 2
/* A new bundle takes in the one before it unless that is over this many times as large. So each
 * record is written a few times, and a directory has a few bundles. */
#define GROWTH 3
/* Bundles are read only up to this many times the size of the records that are wanted. */
#define WASTE 8
/* A merge of this many records is worth a listing, to leave out those that have gone. */
#define PRUNE_FROM 256

/* The fields of a line, which tabs separate. The checksum is of the rest. */
enum {
    FIELD_CRC,
    FIELD_KEY,
    FIELD_ETAG,
    FIELD_JSON,
    FIELD_COUNT
};

typedef void line_visitor(void *context, const char *line, char *const *fields);

static char *bundle_folder(const char *directory)
{
    g_autofree char *records = record_folder(directory);
    return path_join(records, BUNDLE_FOLDER);
}

/* Oldest first. */
static int list_bundles(struct store *store, const char *directory, GPtrArray *bundles,
                        struct error *error)
{
    g_autofree char *folder = bundle_folder(directory);
    int rc = store_list_objects(store, folder, bundles, error);
    for (guint i = bundles->len; i-- > 0;)
        if (!g_str_has_suffix(((struct store_object *)bundles->pdata[i])->key, ENDING))
            g_ptr_array_remove_index(bundles, i);
    return rc;
}

static char *make_line(const char *rest)
{
    return g_strdup_printf("%08x\t%s", crc32c_extend(0, rest, strlen(rest)), rest);
}

/* Skips damaged lines. A bundle that cannot be read has none, unless the store is down. */
static int visit_lines(struct store *store, const char *key, line_visitor *visit, void *context,
                       struct error *error)
{
    g_autoptr(GBytes) data = NULL;
    int rc = store->ops->get(store, key, MAX_SIZE, &data, NULL, error);
    if (rc < 0)
        return rc == -ETIMEDOUT || rc == -ECANCELED ? rc : 0;
    size_t size;
    const char *text = g_bytes_get_data(data, &size);
    for (const char *at = text, *end;
         size > 0 && (end = memchr(at, '\n', size - (size_t)(at - text))); at = end + 1) {
        g_autofree char *line = g_strndup(at, (size_t)(end - at));
        g_auto(GStrv) fields = g_strsplit(line, "\t", FIELD_COUNT);
        g_autofree char *expected = g_strv_length(fields) == FIELD_COUNT
                                        ? make_line(line + strlen(fields[FIELD_CRC]) + 1)
                                        : NULL;
        if (g_strcmp0(line, expected) == 0)
            visit(context, line, fields);
    }
    return 0;
}

/* The size shows a copy that lacks fields, which a newer ckptfs wrote and the bundler did not
 * know. */
static bool is_current(GHashTable *listed, char *const *fields)
{
    const struct store_object *object = g_hash_table_lookup(listed, fields[FIELD_KEY]);
    return object && g_strcmp0(object->etag, fields[FIELD_ETAG]) == 0 &&
           object->size == strlen(fields[FIELD_JSON]);
}

struct reading {
    struct store *store;
    struct store_object **bundles;
    GHashTable *wanted;
    pthread_mutex_t lock; /* for `found` */
    GHashTable *found;
};

static void take_record(void *context, const char *line G_GNUC_UNUSED, char *const *fields)
{
    struct reading *reading = context;
    struct record *record;
    if (!is_current(reading->wanted, fields) ||
        record_parse(fields[FIELD_KEY], fields[FIELD_JSON], strlen(fields[FIELD_JSON]), &record,
                     &(struct error){""}) < 0)
        return;
    record->etag = g_strdup(fields[FIELD_ETAG]);
    record->bundled = true;
    LOCK_SCOPE(&reading->lock);
    g_hash_table_insert(reading->found, g_strdup(fields[FIELD_KEY]), record);
}

static int read_bundle(void *context, size_t index, struct error *error)
{
    struct reading *reading = context;
    return visit_lines(reading->store, reading->bundles[index]->key, take_record, reading, error);
}

static uint64_t size_at(const GPtrArray *objects, guint index)
{
    return ((const struct store_object *)objects->pdata[index])->size;
}

int bundle_read(struct store *store, const char *directory, GHashTable *wanted, GHashTable *found,
                struct error *error)
{
    g_autoptr(GPtrArray) bundles = store_object_array_new();
    int rc = list_bundles(store, directory, bundles, error);
    uint64_t budget = 0;
    FOR_EACH_VALUE (struct store_object, object, wanted)
        budget += WASTE * MIN(object->size, MAX_LINE);
    guint first = bundles->len;
    while (first > 0 && size_at(bundles, first - 1) <= budget)
        budget -= size_at(bundles, --first);
    if (rc < 0 || first == bundles->len)
        return rc;
    struct reading reading = {store, (struct store_object **)bundles->pdata + first, wanted,
                              PTHREAD_MUTEX_INITIALIZER, found};
    return parallel_run(bundles->len - first, READ_WIDTH, read_bundle, &reading, error);
}

struct merging {
    GString *text;
    GHashTable *keys;   /* of its lines; the first line to come for a key is the newest */
    GHashTable *listed; /* the directory's records, or NULL to keep every line */
};

static void keep_line(struct merging *merging, const char *key, const char *line)
{
    if (strlen(line) < MAX_LINE && g_hash_table_add(merging->keys, g_strdup(key)))
        g_string_append_c(g_string_append(merging->text, line), '\n');
}

static void take_line(void *context, const char *line, char *const *fields)
{
    struct merging *merging = context;
    if (!merging->listed || is_current(merging->listed, fields))
        keep_line(merging, fields[FIELD_KEY], line);
}

static void add_record(struct merging *merging, const struct record *record)
{
    json_auto_t *json = record_to_json(record, FORM_ARCHIVE);
    g_autofree char *text = json_dumps(json, JSON_COMPACT);
    g_autofree char *key = record_key(record->directory, record->name);
    g_autofree char *rest = g_strjoin("\t", key, record->etag, text, NULL);
    g_autofree char *line = make_line(rest);
    keep_line(merging, key, line);
}

static int write_bundle(struct store *store, const char *directory, const GString *text,
                        struct error *error)
{
    g_autofree char *folder = bundle_folder(directory);
    g_autofree char *key = g_strdup_printf("%s/%016" G_GINT64_MODIFIER "x-%.8s" ENDING, folder,
                                           (guint64)clock_wall(), token_new().text);
    struct store_body body = {text->str, .length = text->len,
                              .crc32c = crc32c_extend(0, text->str, text->len)};
    g_autofree char *etag = NULL;
    return store->ops->put(store, key, &body, &(struct store_write){0}, &etag, error);
}

static int remove_from(struct store *store, const GPtrArray *bundles, guint first,
                       struct error *error)
{
    int rc = 0;
    for (guint i = first; rc == 0 && i < bundles->len; i++)
        rc =
            store->ops->remove(store, ((struct store_object *)bundles->pdata[i])->key, NULL, error);
    return rc;
}

/* Writes the new lines together with those of the bundles that are small enough. */
static int merge(struct store *store, const char *directory, struct merging *merging,
                 struct error *error)
{
    g_autoptr(GPtrArray) bundles = store_object_array_new();
    int rc = list_bundles(store, directory, bundles, error);
    guint first = bundles->len;
    uint64_t size = merging->text->len;
    while (first > 0 && size_at(bundles, first - 1) <= MIN(GROWTH * size, MAX_SIZE - size))
        size += size_at(bundles, --first);

    g_autoptr(GPtrArray) records = store_object_array_new();
    g_autoptr(GHashTable) listed = g_hash_table_new(g_str_hash, g_str_equal);
    uint64_t count = g_hash_table_size(merging->keys) * size / merging->text->len;
    if (rc == 0 && first < bundles->len && (first == 0 || count >= PRUNE_FROM)) {
        g_autofree char *folder = record_folder(directory);
        rc = store_list_objects(store, folder, records, error);
        FOR_EACH (struct store_object, object, records)
            g_hash_table_insert(listed, object->key, object);
        merging->listed = listed;
    }
    for (guint i = bundles->len; rc == 0 && i-- > first;)
        rc = visit_lines(store, ((struct store_object *)bundles->pdata[i])->key, take_line, merging,
                         error);
    return rc ?: write_bundle(store, directory, merging->text, error)
              ?: remove_from(store, bundles, first, error);
}

int bundle_add(struct store *store, const char *directory, const GPtrArray *records,
               struct error *error)
{
    int rc = 0;
    for (guint at = 0; rc == 0 && at < records->len;) {
        g_autoptr(GString) text = g_string_new("");
        g_autoptr(GHashTable) keys = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
        struct merging merging = {text, keys, NULL};
        while (at < records->len && text->len <= MAX_SIZE - MAX_LINE)
            add_record(&merging, records->pdata[at++]);
        rc = text->len > 0 ? merge(store, directory, &merging, error) : 0;
    }
    return rc;
}

int bundle_remove_all(struct store *store, const char *directory, struct error *error)
{
    g_autoptr(GPtrArray) bundles = store_object_array_new();
    return list_bundles(store, directory, bundles, error) ?: remove_from(store, bundles, 0, error);
}
