#include "tests/unit/support/memory_store.h"

#include "base/crc32c.h"
#include "base/file.h"
#include "base/scope.h"

#define PAGE 1000
#define MEMORY (((struct memory_view *)store)->memory)

struct object {
    GBytes *data;
    char *note;
    char *etag;
};

static void object_free(void *pointer)
{
    struct object *object = pointer;
    g_bytes_unref(object->data);
    g_free(object->note);
    g_free(object->etag);
    g_free(object);
}

enum fate {
    SUCCEEDS,
    IS_LOST,
    LOSES_REPLY,
    IS_RESENT, /* after it took effect */
};

/* Locked. By a hash, so that the order in which threads arrive makes no difference. Random ids are
 * left out of it for the same reason. */
static enum fate attempt_once(struct store *store, const char *key)
{
    const struct memory_view *view = (struct memory_view *)store;
    struct memory *memory = view->memory;
    memory->requests++;
    if (store->requests++ >= view->cut_off_after)
        return IS_LOST;
    const char *slash = strrchr(key, '/');
    const char *name = slash ? slash + 1 : key;
    char *request = g_strdup_printf("%u %s", view->node, strlen(name) >= 32 ? "" : name);
    unsigned attempt = GPOINTER_TO_UINT(g_hash_table_lookup(memory->attempts, request));
    uint32_t hash = crc32c_extend(memory->seed + attempt * 2654435761U, request, strlen(request));
    g_hash_table_replace(memory->attempts, request, GUINT_TO_POINTER(attempt + 1));
    unsigned roll = ((hash * 2654435761U) >> 16) % 200;
    return view->reliable || roll >= 2 * memory->failure_percent ? SUCCEEDS
           : roll % 2                                            ? IS_LOST
                                                                 : LOSES_REPLY;
}

/* Like the real stores, it tries again before it gives up, though only once. */
static enum fate draw(struct store *store, const char *key)
{
    enum fate first = attempt_once(store, key);
    enum fate second = first == SUCCEEDS ? SUCCEEDS : attempt_once(store, key);
    if (first != LOSES_REPLY)
        return second;
    return second == SUCCEEDS ? IS_RESENT : LOSES_REPLY;
}

static bool is_answered(enum fate fate)
{
    return fate == SUCCEEDS || fate == IS_RESENT;
}

static int time_out(struct error *error)
{
    return error_set(error, -ETIMEDOUT, "injected");
}

static int find(struct store *store, const char *key, const struct object **object,
                struct error *error)
{
    if (!is_answered(draw(store, key)))
        return time_out(error);
    *object = g_tree_lookup(MEMORY->objects, key);
    return *object ? 0 : error_set(error, -ENOENT, "%s is missing", key);
}

static struct store_object describe(const char *key, const struct object *object)
{
    return (struct store_object){.key = g_strdup(key),
                                 .etag = g_strdup(object->etag),
                                 .size = g_bytes_get_size(object->data),
                                 .note = g_strdup(object->note)};
}

static int memory_check(struct store *store, struct error *error)
{
    LOCK_SCOPE(&MEMORY->lock);
    return is_answered(draw(store, "")) ? 0 : time_out(error);
}

static int memory_head(struct store *store, const char *key, struct store_object *described,
                       struct error *error)
{
    LOCK_SCOPE(&MEMORY->lock);
    const struct object *object = NULL;
    int rc = find(store, key, &object, error);
    if (object)
        *described = describe(key, object);
    return rc;
}

static int memory_get(struct store *store, const char *key, size_t limit G_GNUC_UNUSED,
                      GBytes **data, char **etag, struct error *error)
{
    LOCK_SCOPE(&MEMORY->lock);
    const struct object *object = NULL;
    int rc = find(store, key, &object, error);
    if (object) {
        *data = g_bytes_ref(object->data);
        *etag = g_strdup(object->etag);
    }
    return rc;
}

static int memory_read(struct store *store, const char *key, const char *if_match, uint64_t offset,
                       uint64_t length, store_sink *sink, void *context, struct error *error)
{
    g_autoptr(GBytes) data = NULL;
    g_autofree char *etag = NULL;
    int rc = memory_get(store, key, SIZE_MAX, &data, &etag, error);
    if (rc < 0)
        return rc;
    if (offset + length > g_bytes_get_size(data) || (if_match && !g_str_equal(etag, if_match)))
        return error_set(error, -ESTALE, "%s has changed", key);
    store->bytes_received += length;
    return sink(context, 0, (const char *)g_bytes_get_data(data, NULL) + offset, length);
}

static int memory_list(struct store *store, const char *directory, GPtrArray *objects,
                       GPtrArray *directories, struct error *error)
{
    LOCK_SCOPE(&MEMORY->lock);
    g_autofree char *prefix = g_strconcat(directory, *directory ? "/" : "", NULL);
    if (!is_answered(draw(store, prefix)))
        return time_out(error);
    for (GTreeNode *node = g_tree_lower_bound(MEMORY->objects, prefix);
         node && g_str_has_prefix(g_tree_node_key(node), prefix); node = g_tree_node_next(node)) {
        const char *name = (char *)g_tree_node_key(node) + strlen(prefix);
        g_autofree char *first = g_strndup(name, strcspn(name, "/"));
        if (!strchr(name, '/')) {
            struct store_object object = describe(g_tree_node_key(node), g_tree_node_value(node));
            g_clear_pointer(&object.note, g_free);
            g_ptr_array_add(objects, g_memdup2(&object, sizeof object));
        } else if (directories->len == 0 ||
                   !g_str_equal(directories->pdata[directories->len - 1], first)) {
            g_ptr_array_add(directories, g_steal_pointer(&first));
        }
    }
    MEMORY->requests += objects->len / PAGE;
    return 0;
}

/* Locked. */
static int write_object(struct store *store, const char *key, GBytes *data,
                        const struct store_write *write, char **etag, struct error *error)
{
    enum fate fate = draw(store, key);
    const struct object *old = g_tree_lookup(MEMORY->objects, key);
    if (fate == IS_LOST)
        return time_out(error);
    if ((write->if_absent && old) ||
        (write->if_match && !(old && g_str_equal(old->etag, write->if_match))))
        return error_set(error, -ESTALE, "%s has changed", key);
    struct object object = {g_bytes_ref(data), g_strdup(write->note),
                            g_compute_checksum_for_bytes(G_CHECKSUM_MD5, data)};
    g_tree_replace(MEMORY->objects, g_strdup(key), g_memdup2(&object, sizeof object));
    if (fate == LOSES_REPLY)
        return time_out(error);
    if (fate == IS_RESENT && (write->if_absent || write->if_match))
        return error_set(error, -ESTALE, "%s has changed", key);
    *etag = g_strdup(object.etag);
    return 0;
}

static int memory_put(struct store *store, const char *key, const struct store_body *body,
                      const struct store_write *write, char **etag, struct error *error)
{
    char *bytes = body->data ? g_memdup2(body->data, body->length) : g_malloc(body->length);
    g_autoptr(GBytes) data = g_bytes_new_take(bytes, body->length);
    int rc = body->data ? 0 : file_read_exactly(body->fd, bytes, body->length, body->offset);
    store->bytes_sent += body->length;
    LOCK_SCOPE(&MEMORY->lock);
    return rc < 0 ? rc : write_object(store, key, data, write, etag, error);
}

static int memory_copy(struct store *store, const char *from, uint64_t size, const char *to,
                       const struct store_write *write, char **etag, struct error *error)
{
    LOCK_SCOPE(&MEMORY->lock);
    const struct object *source = g_tree_lookup(MEMORY->objects, from);
    if (source && g_bytes_get_size(source->data) == size)
        return write_object(store, to, source->data, write, etag, error);
    if (!is_answered(draw(store, to)))
        return time_out(error);
    return error_set(error, source ? -ESTALE : -ENOENT, "%s is missing or has changed", from);
}

static int memory_remove(struct store *store, const char *key, const char *if_match,
                         struct error *error)
{
    LOCK_SCOPE(&MEMORY->lock);
    enum fate fate = draw(store, key);
    const struct object *old = g_tree_lookup(MEMORY->objects, key);
    if (fate != IS_LOST && old && if_match && !g_str_equal(old->etag, if_match))
        return error_set(error, -ESTALE, "%s has changed", key);
    if (fate != IS_LOST)
        g_tree_remove(MEMORY->objects, key);
    return is_answered(fate) ? 0 : time_out(error);
}

/* Every file here fits one request, so no upload is ever left unfinished. */
static int memory_abort(struct store *store, const char *key, const char *upload G_GNUC_UNUSED,
                        struct error *error)
{
    LOCK_SCOPE(&MEMORY->lock);
    return is_answered(draw(store, key)) ? 0 : time_out(error);
}

/* No request ever waits, and a view owns nothing. */
static void do_nothing(struct store *store G_GNUC_UNUSED)
{
}

static int compare_keys(const void *left, const void *right, void *unused G_GNUC_UNUSED)
{
    return strcmp(left, right);
}

void memory_init(struct memory *memory, uint32_t seed)
{
    *memory =
        (struct memory){.objects = g_tree_new_full(compare_keys, NULL, g_free, object_free),
                        .attempts = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL),
                        .seed = seed};
    pthread_mutex_init(&memory->lock, NULL);
}

void memory_clear(struct memory *memory)
{
    g_tree_unref(memory->objects);
    g_hash_table_unref(memory->attempts);
}

void memory_view_init(struct memory_view *view, struct memory *memory, unsigned node)
{
    static const struct store_ops ops = {.check = memory_check,
                                         .head = memory_head,
                                         .read = memory_read,
                                         .copy = memory_copy,
                                         .get = memory_get,
                                         .list = memory_list,
                                         .put = memory_put,
                                         .remove = memory_remove,
                                         .upload_abort = memory_abort,
                                         .cancel = do_nothing,
                                         .close = do_nothing};
    *view = (struct memory_view){.store = {.ops = &ops, .location = "memory"},
                                 .memory = memory,
                                 .node = node,
                                 .cut_off_after = UINT64_MAX};
}

unsigned memory_count(struct memory *memory, const char *prefix)
{
    unsigned count = 0;
    for (GTreeNode *node = g_tree_lower_bound(memory->objects, prefix);
         node && g_str_has_prefix(g_tree_node_key(node), prefix); node = g_tree_node_next(node))
        count++;
    return count;
}
