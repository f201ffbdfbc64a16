#include "backends/archive/object_status.h"

#include "backends/archive/object.h"
#include "base/parallel.h"
#include "base/path.h"
#include "base/scope.h"

struct counter {
    struct store *store;
    const struct object_query *query;
    struct whereabouts *found;
    GArray *asked; /* indices of the entries that get a request of their own */
};

static const struct entry *entry_at(const struct counter *counter, guint index)
{
    return counter->query->manifest->entries->pdata[index];
}

static struct whereabouts whereabouts_of(const struct store_object *object)
{
    return object ? (struct whereabouts){true, object->cold, object->storage, object->restore}
                  : (struct whereabouts){0};
}

/* The entry's key relative to the record's directory, or NULL if it is a spare key. */
static const char *own_part(const struct object_query *query, const struct entry *entry)
{
    size_t length = strlen(query->directory);
    if (!entry->key || path_within(entry->key, ARCHIVE_OWN) ||
        !path_within(entry->key, query->directory) || !entry->key[length])
        return NULL;
    return entry->key + length + (length > 0);
}

unsigned object_status_signs(const struct object_query *query)
{
    unsigned signs = 0;
    FOR_EACH (struct entry, entry, query->manifest->entries) {
        const char *rest = own_part(query, entry);
        if (rest && strchr(rest, '/')) {
            g_autofree char *top = g_strndup(rest, strcspn(rest, "/"));
            signs |= g_hash_table_contains(query->listing->prefixes, top) ? 0 : SIGN_GONE;
        } else if (rest) {
            const struct store_object *object =
                g_hash_table_lookup(query->listing->objects, entry->key);
            signs |= !object ? SIGN_GONE : object->cold ? SIGN_COLD : 0;
        }
    }
    return signs;
}

static int ask(void *context, size_t index, struct error *error)
{
    const struct counter *counter = context;
    guint at = g_array_index(counter->asked, guint, index);
    auto_object struct store_object object = {0};
    int rc = counter->store->ops->head(counter->store, entry_at(counter, at)->key, &object, error);
    counter->found[at] = whereabouts_of(rc == 0 ? &object : NULL);
    return rc == -ENOENT ? 0 : rc;
}

static int ask_all(struct counter *counter, GArray *indices, struct error *error)
{
    counter->asked = indices;
    return parallel_run(indices->len, ARCHIVE_WIDTH, ask, counter, error);
}

struct folder_listing {
    struct store *store;
    GPtrArray *paths;
    GPtrArray **objects; /* for each path */
};

static int list_folder(void *context, size_t index, struct error *error)
{
    const struct folder_listing *folders = context;
    folders->objects[index] = store_object_array_new();
    return store_list_objects(folders->store, folders->paths->pdata[index], folders->objects[index],
                              error);
}

static GPtrArray *find_folders(const struct object_query *query)
{
    g_autoptr(GHashTable) seen = g_hash_table_new(g_str_hash, g_str_equal);
    GPtrArray *paths = g_ptr_array_new_with_free_func(g_free);
    FOR_EACH (struct entry, entry, query->manifest->entries) {
        const char *rest = own_part(query, entry);
        g_autofree char *folder = rest && strchr(rest, '/') ? path_parent(entry->key) : NULL;
        if (folder && !g_hash_table_contains(seen, folder)) {
            g_hash_table_add(seen, folder);
            g_ptr_array_add(paths, g_steal_pointer(&folder));
        }
    }
    return paths;
}

/* `listed` gains the objects of the save's own directories. */
static int list_folders(const struct counter *counter, GHashTable *listed, struct error *error)
{
    g_autoptr(GPtrArray) paths = find_folders(counter->query);
    g_autofree GPtrArray **objects = g_new0(GPtrArray *, paths->len);
    struct folder_listing folders = {counter->store, paths, objects};
    int rc = parallel_run(paths->len, ARCHIVE_WIDTH, list_folder, &folders, error);
    for (guint i = 0; i < paths->len; i++)
        if (objects[i])
            listing_take_objects(listed, objects[i]);
    return rc;
}

/* Most listings do not show whether an object has been restored, and none shows whether
 * Intelligent-Tiering has moved it to an archive tier. */
static bool leaves_doubt(const struct whereabouts *listed)
{
    return !listed->present || listed->cold || listed->storage == STORE_INTELLIGENT_TIERING;
}

static int settle_doubts(struct counter *counter, GArray *doubtful, struct error *error)
{
    if (doubtful->len == 0)
        return 0;
    guint heaviest = g_array_index(doubtful, guint, 0);
    for (guint i = 1; i < doubtful->len; i++) {
        guint at = g_array_index(doubtful, guint, i);
        heaviest = entry_at(counter, at)->size > entry_at(counter, heaviest)->size ? at : heaviest;
    }
    struct whereabouts listed = counter->found[heaviest];
    g_autoptr(GArray) witness = g_array_new(false, false, sizeof(guint));
    g_array_append_val(witness, heaviest);
    int rc = ask_all(counter, witness, error);
    const struct whereabouts *answer = &counter->found[heaviest];
    bool agrees = answer->present == listed.present && answer->cold == listed.cold;
    return rc < 0 || agrees || doubtful->len == 1 ? rc : ask_all(counter, doubtful, error);
}

int object_status_find(struct store *store, const struct object_query *query,
                       struct whereabouts **found, struct error *error)
{
    const GPtrArray *entries = query->manifest->entries;
    g_autofree struct whereabouts *all = g_new0(struct whereabouts, entries->len);
    struct counter counter = {.store = store, .query = query, .found = all};
    g_autoptr(GHashTable) listed = listing_objects_new();
    bool quick = query->depth == QUERY_QUICK;
    int rc = quick ? list_folders(&counter, listed, error) : 0;

    g_autoptr(GArray) unlisted = g_array_new(false, false, sizeof(guint));
    g_autoptr(GArray) doubtful = g_array_new(false, false, sizeof(guint));
    for (guint i = 0; rc == 0 && i < entries->len; i++) {
        const struct entry *entry = entries->pdata[i];
        if (!entry->key)
            continue;
        const char *rest = quick ? own_part(query, entry) : NULL;
        GHashTable *table = !rest               ? NULL
                            : strchr(rest, '/') ? listed
                            : query->listing    ? query->listing->objects
                                                : NULL;
        all[i] = whereabouts_of(table ? g_hash_table_lookup(table, entry->key) : NULL);
        if (leaves_doubt(&all[i]))
            g_array_append_val(table ? doubtful : unlisted, i);
    }
    if (rc == 0)
        rc = ask_all(&counter, unlisted, error);
    if (rc == 0)
        rc = settle_doubts(&counter, doubtful, error);
    if (rc == 0)
        *found = g_steal_pointer(&all);
    return rc;
}
