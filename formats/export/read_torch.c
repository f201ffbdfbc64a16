/* torch.save. The pickle describes a tensor as a call to one of torch's _rebuild functions, with a
 * storage, an offset, sizes and strides. Each storage is one entry of the zip, so views and tied
 * weights are tensors that name the same entry. */
#include <inttypes.h>
#include <string.h>

#include "base/scope.h"
#include "formats/export/readers.h"
#include "formats/export/torch_file.h"
#include "formats/export/zip_index.h"

#define MAX_NESTING 64
#define MAX_SETTINGS 1000
/* A pickle can share a value so that it is reached any number of ways. */
#define MAX_VISITS (2 * (uint64_t)PICKLE_LARGE_VALUES)

void torch_file_clear(struct torch_file *file)
{
    g_clear_pointer(&file->entries, g_hash_table_unref);
    g_clear_pointer(&file->pickle, pickle_free);
}

bool torch_shape(const struct pickle_value *value, struct shape *shape)
{
    if (pickle_is_object(value, "Size"))
        value = pickle_item(value->object.arguments, 0);
    if (!value || (value->kind != PICKLE_TUPLE && value->kind != PICKLE_LIST))
        return false;
    shape->rank = value->items ? value->items->len : 0;
    for (unsigned i = 0; i < shape->rank; i++)
        if (i == TENSOR_MAX_RANK || !pickle_size(pickle_item(value, i), &shape->sizes[i]) ||
            shape->sizes[i] > TENSOR_MAX_BYTES)
            return false;
    return true;
}

static char *global_name(const struct pickle_value *value)
{
    return value && value->kind == PICKLE_GLOBAL ? pickle_string(value->global.name) : NULL;
}

const struct dtype *torch_dtype(const struct pickle_value *value)
{
    g_autofree char *name = global_name(value);
    return dtype_named(name);
}

void torch_append_key(GString *name, const struct pickle_value *key)
{
    g_autofree char *text = pickle_string(key);
    if (key->kind == PICKLE_INTEGER)
        g_string_append_printf(name, "%" PRId64, key->integer);
    else
        g_string_append(name, text ? text : "?");
}

int torch_pickle_failure(int rc, const struct source *source, struct error *error)
{
    if (rc == -EBADMSG)
        return error_set(error, EXPORT_DAMAGED, "%s has a pickle that is cut short", source->path);
    return error_set(error, EXPORT_UNSUPPORTED,
                     "%s has a pickle that is corrupt, past the limits, or not of protocol 2 to 5",
                     source->path);
}

static int check_start(const struct source *source, uint64_t start, uint64_t length,
                       struct error *error)
{
    unsigned char first[9] = "";
    int rc = source_read(source, first, MAX(MIN(length, sizeof first), 4), start, error);
    if (rc < 0 || memcmp(first, "PK\3\4", 4) == 0)
        return rc;
    if (start > 0 && first[0] != 0x80 && first[8] != '{')
        return error_set(error, EXPORT_DAMAGED, "%s has no tensor at byte %" PRIu64, source->path,
                         start);
    return error_set(error, EXPORT_UNSUPPORTED, "%s is %s", source->path,
                     first[0] == 0x80 && first[8] != '{'
                         ? "a bare pickle, or in the format that torch.save had before PyTorch 1.6"
                         : "not in the format of torch.save");
}

static int check_byte_order(const struct torch_file *saved, struct error *error)
{
    const struct zip_entry *entry = g_hash_table_lookup(saved->entries, "byteorder");
    if (entry && entry->size != strlen("little"))
        return error_set(error, EXPORT_UNSUPPORTED, "%s was saved on a big-endian machine",
                         saved->source->path);
    return 0;
}

static int saved_open(struct torch_file *saved, uint64_t start, uint64_t length,
                      struct error *error)
{
    const struct source *source = saved->source;
    int rc = check_start(source, start, length, error);
    if (rc == 0)
        rc = zip_index_read(source, start, length, &saved->entries, error);
    if (rc == 0)
        rc = check_byte_order(saved, error);
    if (rc < 0)
        return rc;
    const struct zip_entry *entry = g_hash_table_lookup(saved->entries, "data.pkl");
    if (!entry)
        return error_set(error, EXPORT_UNSUPPORTED,
                         "%s has no data.pkl: torch.save failed, or did not write it",
                         source->path);
    g_autoptr(GBytes) bytes = NULL;
    rc = zip_index_read_entry(source, entry, PICKLE_LARGE_SIZE, &bytes, error);
    if (rc < 0)
        return rc;
    rc = pickle_read_large(bytes, NULL, &saved->pickle);
    return rc < 0 ? torch_pickle_failure(rc, source, error) : 0;
}

/* Whether a view stays within `room` elements. */
static bool fits(const struct shape *shape, const struct shape *strides, uint64_t offset,
                 uint64_t room)
{
    uint64_t last = offset;
    for (unsigned i = 0; i < shape->rank; i++) {
        uint64_t reach = 0;
        if (__builtin_mul_overflow(shape->sizes[i] - 1, strides->sizes[i], &reach) ||
            __builtin_add_overflow(last, reach, &last))
            return false;
    }
    return last < room;
}

/* The arguments are (storage, offset, sizes, strides, requires_grad, hooks, [dtype,] [flags]), and
 * the storage's id is ("storage", type, key, device, elements). */
static int describe_view(const struct torch_file *saved, const struct pickle_value *arguments,
                         bool has_dtype, struct tensor *tensor, struct error *error)
{
    const struct pickle_value *storage = pickle_item(arguments, 0);
    const struct pickle_value *id =
        storage && storage->kind == PICKLE_PERSISTENT ? storage->id : NULL;
    const struct dtype *dtype =
        torch_dtype(has_dtype ? pickle_item(arguments, 6) : pickle_item(id, 1));
    struct shape shape = {0};
    if (!tensor_describe(tensor, dtype,
                         torch_shape(pickle_item(arguments, 2), &shape) ? &shape : NULL))
        return 0;
    const struct pickle_value *flags = pickle_item(arguments, has_dtype ? 7 : 6);
    if (flags && flags->pairs)
        tensor->obstacle =
            "is a conjugate or negative view; save it after resolve_conj() and resolve_neg()";
    struct piece *piece = tensor_add_piece(tensor, NULL, shape.sizes);
    if (!piece)
        return 0;

    g_autofree char *key = pickle_string(pickle_item(id, 2));
    g_autofree char *name = g_strconcat("data/", key, NULL);
    const struct zip_entry *entry = g_hash_table_lookup(saved->entries, name);
    if (!entry)
        return error_set(error, EXPORT_DAMAGED, "%s lacks the data of %s: its save was interrupted",
                         saved->source->path, tensor->name);
    struct shape strides = {0};
    uint64_t offset = 0;
    if (!pickle_size(pickle_item(arguments, 1), &offset) ||
        !torch_shape(pickle_item(arguments, 3), &strides) || strides.rank != shape.rank ||
        !fits(&shape, &strides, offset, entry->size / dtype->size))
        return error_set(error, EXPORT_DAMAGED, "in %s, %s reaches outside its storage",
                         saved->source->path, tensor->name);
    memcpy(PIECE_STRIDES(piece), strides.sizes, shape.rank * sizeof *strides.sizes);
    piece->source = saved->source;
    piece->place = PIECE_IN_ENTRY;
    piece->start = entry->header;
    piece->span = offset * dtype->size;
    return 0;
}

/* For what holds weights in a form that only Python can resolve. NULL for anything else. */
static const char *obstacle_of(const char *function)
{
    static const struct {
        const char *prefix, *obstacle;
    } obstacles[] = {
        {"_rebuild_sparse", "is a sparse tensor"},
        {"_rebuild_qtensor", "is a quantized tensor"},
        {"_rebuild_meta", "is on the meta device, and has no data"},
        {"_rebuild_", "is a tensor subclass"},
        {"ShardedTensor", "is one rank's part of a ShardedTensor"},
        {"_reconstruct", "is a NumPy array"},
    };
    for (size_t i = 0; i < G_N_ELEMENTS(obstacles); i++)
        if (g_str_has_prefix(function, obstacles[i].prefix))
            return obstacles[i].obstacle;
    return NULL;
}

/* Returns 1 if the call makes a tensor, even one with an obstacle, and 0 if not. */
static int describe(const struct torch_file *saved, const struct pickle_value *callable,
                    const struct pickle_value *arguments, struct tensor *tensor,
                    struct error *error)
{
    /* A parameter wraps a tensor, and either is wrapped again if it has attributes. */
    for (int wrappers = 0; wrappers < 4; wrappers++) {
        g_autofree char *function = global_name(callable);
        g_autofree char *type = global_name(pickle_item(arguments, 1));
        const struct pickle_value *inner = pickle_item(arguments, 0);
        if (!function)
            return 0;
        if (g_str_has_prefix(function, "_rebuild_parameter") && inner &&
            inner->kind == PICKLE_OBJECT) {
            callable = inner->object.callable;
            arguments = inner->object.arguments;
        } else if (g_str_equal(function, "_rebuild_from_type_v2") &&
                   g_strcmp0(type, "Tensor") == 0) {
            callable = inner;
            arguments = pickle_item(arguments, 2);
        } else if (g_str_equal(function, "_rebuild_tensor_v2") ||
                   g_str_equal(function, "_rebuild_tensor_v3")) {
            int rc =
                describe_view(saved, arguments, g_str_has_suffix(function, "3"), tensor, error);
            return rc < 0 ? rc : 1;
        } else {
            tensor->obstacle = obstacle_of(function);
            return tensor->obstacle != NULL;
        }
    }
    return 0;
}

int torch_describe(const struct torch_file *file, const struct pickle_value *value,
                   struct tensor *tensor, struct error *error)
{
    return value && value->kind == PICKLE_OBJECT
               ? describe(file, value->object.callable, value->object.arguments, tensor, error)
               : 0;
}

struct walk {
    const struct torch_hook *hook;
    struct catalog *catalog;
    const struct torch_file *saved;
    GString *name;
    const struct pickle_value *ancestors[MAX_NESTING];
    unsigned depth;
    uint64_t visits;
};

static bool is_module(const struct pickle_value *object)
{
    /* Its first attributes are "training" and "_parameters". */
    const struct pickle_value *state = object->object.state;
    for (unsigned i = 0; state && state->pairs && i < MIN(state->pairs->len, 16); i += 2)
        if (pickle_is_string(state->pairs->pdata[i], "_parameters"))
            return true;
    return false;
}

static bool is_data(const struct pickle_value *value)
{
    if (value->kind == PICKLE_BYTES)
        return value->text.length > SMALL_BYTES;
    /* Protocol 2 has no bytes, and calls codecs.encode() on a string. */
    const struct pickle_value *encoded =
        pickle_is_object(value, "encode") ? pickle_item(value->object.arguments, 0) : NULL;
    return value->kind == PICKLE_PERSISTENT || pickle_is_object(value, "_reconstruct") ||
           (encoded && encoded->kind == PICKLE_STRING && encoded->text.length > SMALL_BYTES);
}

/* Whether an object's arguments or attributes lead to an array. Its items are visited anyway. */
static bool hides_data(struct walk *walk, const struct pickle_value *root)
{
    g_autoptr(GHashTable) seen = g_hash_table_new(NULL, NULL);
    g_autoptr(GPtrArray) pending = g_ptr_array_new();
    g_ptr_array_add(pending, (void *)root);
    while (pending->len > 0 && ++walk->visits <= MAX_VISITS) {
        const struct pickle_value *value = g_ptr_array_steal_index_fast(pending, pending->len - 1);
        if (!value || !g_hash_table_add(seen, (void *)value))
            continue;
        if (is_data(value))
            return true;
        if (value->kind == PICKLE_OBJECT) {
            g_ptr_array_add(pending, (void *)value->object.arguments);
            g_ptr_array_add(pending, (void *)value->object.state);
        }
        if (value != root && value->items)
            g_ptr_array_extend(pending, value->items, NULL, NULL);
        if (value != root && value->pairs)
            g_ptr_array_extend(pending, value->pairs, NULL, NULL);
    }
    walk->visits += pending->len;
    return pending->len > 0;
}

/* Returns 1 if that is all there is to the value, and 0 if its items have yet to be visited. */
static int add_object(struct walk *walk, const struct pickle_value *object, size_t nesting,
                      struct error *error)
{
    struct tensor *tensor = tensor_new();
    tensor->name = g_strdup(walk->depth ? walk->name->str : "tensor");
    tensor->nesting = nesting;
    bool is_call = object->kind == PICKLE_OBJECT;
    const struct torch_hook *hook = walk->hook;
    int rc = (hook ? hook->visit(hook->context, walk->saved, object, tensor, error) : 0)
                 ?: torch_describe(walk->saved, object, tensor, error);
    if (rc == 0 && is_call && is_module(object)) {
        g_free(tensor->name);
        tensor->name = g_strconcat(walk->name->str, walk->depth ? ".*" : "*", NULL);
        tensor->nesting = walk->name->len;
        tensor->obstacle = "is a whole pickled nn.Module; save its state_dict()";
        rc = 1;
    }
    tensor->is_opaque = rc == 0 && hides_data(walk, object);
    if (tensor->is_opaque)
        tensor->obstacle = OPAQUE_OBSTACLE;
    else if (rc <= 0 || rc == TORCH_SKIP) {
        tensor_free(tensor);
        return rc;
    }
    if (!(hook && hook->adds_pieces) && g_hash_table_contains(walk->catalog->by_name, tensor->name))
        tensor->obstacle = "is the name of two tensors";
    int added = catalog_add(walk->catalog, tensor, error);
    return added < 0 ? added : rc;
}

static void add_setting(const struct walk *walk)
{
    if (walk->catalog->settings->len < MAX_SETTINGS)
        g_ptr_array_add(walk->catalog->settings, g_strndup(walk->name->str, TENSOR_MAX_NAME));
}

static int visit(struct walk *walk, const struct pickle_value *value, size_t nesting,
                 struct error *error);

static int visit_children(struct walk *walk, const struct pickle_value *parent, struct error *error)
{
    const GPtrArray *children = parent->pairs ? parent->pairs : parent->items;
    unsigned step = parent->pairs ? 2 : 1;
    size_t nesting = walk->name->len;
    int rc = 0;
    walk->ancestors[walk->depth++] = parent;
    for (unsigned i = 0; rc == 0 && i < children->len; i += step) {
        struct pickle_value index = {.kind = PICKLE_INTEGER, .integer = i};
        g_string_append(walk->name, nesting ? "." : "");
        torch_append_key(walk->name, parent->pairs ? children->pdata[i] : &index);
        unsigned known = walk->catalog->tensors->len;
        rc = visit(walk, children->pdata[i + step - 1], nesting, error);
        if (walk->depth == 1 && parent->pairs && !(walk->hook && walk->hook->adds_pieces) &&
            walk->catalog->tensors->len == known)
            add_setting(walk);
        g_string_truncate(walk->name, nesting);
    }
    walk->depth--;
    return rc;
}

static int visit(struct walk *walk, const struct pickle_value *value, size_t nesting,
                 struct error *error)
{
    if (++walk->visits > MAX_VISITS || walk->depth == MAX_NESTING)
        return error_set(error, EXPORT_UNSUPPORTED,
                         "%s is nested over %d deep, or has over %" PRIu64 " values",
                         walk->saved->source->path, MAX_NESTING, MAX_VISITS);
    bool may_be_data = value->kind == PICKLE_OBJECT || value->kind == PICKLE_BYTES;
    int rc = may_be_data ? add_object(walk, value, nesting, error) : 0;
    if (rc != 0 || (!value->pairs && !value->items))
        return MIN(rc, 0);
    for (unsigned i = 0; i < walk->depth; i++)
        if (walk->ancestors[i] == value)
            return 0;
    return visit_children(walk, value, error);
}

int torch_file_open(struct torch_file *file, struct error *error)
{
    return source_open(file->source, error) ?: saved_open(file, 0, file->source->size, error);
}

int torch_walk(struct catalog *catalog, const struct torch_file *file,
               const struct torch_hook *hook, struct error *error)
{
    g_autoptr(GString) name = g_string_new(NULL);
    struct walk walk = {.hook = hook, .catalog = catalog, .saved = file, .name = name};
    return visit(&walk, pickle_root(file->pickle), 0, error);
}

/* Leaves it PIECE_IN_ENTRY. */
static int look_into_zip(const struct tensor *tensor, struct piece *piece, struct error *error)
{
    auto_torch_file struct torch_file saved = {.source = piece->source};
    int rc = saved_open(&saved, piece->start, piece->span, error);
    if (rc < 0)
        return rc;
    g_autoptr(Tensor) stored = tensor_new();
    stored->name = g_strdup(tensor->name);
    rc = torch_describe(&saved, pickle_root(saved.pickle), stored, error);
    if (rc < 0)
        return rc;
    if (stored->obstacle)
        return error_set(error, EXPORT_UNSUPPORTED, "%s %s", tensor->name, stored->obstacle);
    if (stored->dtype != tensor->dtype ||
        !shape_equal(&stored->shape, piece->rank, PIECE_SIZES(piece)))
        return error_set(error, EXPORT_DAMAGED,
                         "the shard of %s in %s is not what the metadata describes", tensor->name,
                         piece->source->path);
    const struct piece *whole = stored->pieces->pdata[0];
    memcpy(PIECE_STRIDES(piece), PIECE_STRIDES(whole), piece->rank * sizeof(uint64_t));
    piece->place = whole->place;
    piece->start = whole->start;
    piece->span = whole->span;
    return 0;
}

int torch_find_piece(const struct tensor *tensor, struct piece *piece, struct error *error)
{
    int rc = piece->place == PIECE_IN_ZIP ? look_into_zip(tensor, piece, error) : 0;
    if (rc < 0 || piece->place == PIECE_FOUND)
        return rc;
    uint64_t data = 0;
    if ((rc = zip_index_find_data(piece->source, piece->start, &data, error)) < 0)
        return rc;
    piece->start = data + piece->span;
    piece->place = PIECE_FOUND;
    return 0;
}
