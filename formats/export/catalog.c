#include "formats/export/catalog.h"

#include <string.h>

#include "base/scope.h"

static void side_file_free(void *pointer)
{
    struct side_file *file = pointer;
    g_free(file->name);
    g_free(file);
}

static void rival_free(void *pointer)
{
    struct rival *rival = pointer;
    g_free(rival->path);
    g_free(rival->chosen);
    g_free(rival);
}

struct catalog *catalog_new(void)
{
    struct catalog *catalog = g_new0(struct catalog, 1);
    catalog->tensors = g_ptr_array_new_with_free_func((GDestroyNotify)tensor_free);
    catalog->by_name = g_hash_table_new(g_str_hash, g_str_equal);
    catalog->sources =
        g_hash_table_new_full(g_str_hash, g_str_equal, NULL, (GDestroyNotify)source_free);
    catalog->side_files = g_ptr_array_new_with_free_func(side_file_free);
    catalog->settings = g_ptr_array_new_with_free_func(g_free);
    catalog->folders = g_ptr_array_new_with_free_func(g_free);
    catalog->rivals = g_ptr_array_new_with_free_func(rival_free);
    catalog->twins = g_ptr_array_new_with_free_func((GDestroyNotify)tensor_free);
    catalog->duplicates = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    catalog->stem = "model";
    return catalog;
}

void catalog_free(struct catalog *catalog)
{
    g_ptr_array_unref(catalog->tensors);
    g_hash_table_unref(catalog->by_name);
    g_hash_table_unref(catalog->sources);
    g_ptr_array_unref(catalog->side_files);
    g_ptr_array_unref(catalog->settings);
    g_ptr_array_unref(catalog->folders);
    g_ptr_array_unref(catalog->rivals);
    g_ptr_array_unref(catalog->twins);
    g_hash_table_unref(catalog->duplicates);
    g_free(catalog->directory);
    g_free(catalog);
}

struct source *catalog_source(struct catalog *catalog, const char *path)
{
    struct source *source = g_hash_table_lookup(catalog->sources, path);
    if (!source) {
        source = source_new(path);
        g_hash_table_insert(catalog->sources, source->path, source);
    }
    return source;
}

static void merge(struct tensor *known, struct tensor *more)
{
    if (known->dtype != more->dtype ||
        !shape_equal(&known->shape, more->shape.rank, more->shape.sizes))
        known->obstacle = "has different shapes or types on different ranks";
    else if (more->obstacle)
        known->obstacle = more->obstacle;
    else
        g_ptr_array_extend_and_steal(known->pieces, g_steal_pointer(&more->pieces));
    tensor_free(more);
}

int catalog_add(struct catalog *catalog, struct tensor *tensor, struct error *error)
{
    struct tensor *known = g_hash_table_lookup(catalog->by_name, tensor->name);
    if (known) {
        merge(known, tensor);
        return 0;
    }
    g_ptr_array_add(catalog->tensors, tensor);
    g_hash_table_insert(catalog->by_name, tensor->name, tensor);
    if (strlen(tensor->name) > TENSOR_MAX_NAME)
        return error_set(error, EXPORT_UNSUPPORTED, "the name %.60s... is over %d bytes long",
                         tensor->name, TENSOR_MAX_NAME);
    if (catalog->tensors->len > CATALOG_MAX_TENSORS)
        return error_set(error, EXPORT_UNSUPPORTED, "the checkpoint has over %d tensors",
                         CATALOG_MAX_TENSORS);
    return 0;
}

bool catalog_has_extra(const struct catalog *catalog)
{
    FOR_EACH (struct tensor, tensor, catalog->tensors)
        if (tensor->fate == FATE_COPIED)
            return true;
    return false;
}

struct tensor *tensor_new(void)
{
    struct tensor *tensor = g_new0(struct tensor, 1);
    tensor->pieces = g_ptr_array_new_with_free_func(g_free);
    tensor->role = TENSOR_OTHER;
    return tensor;
}

void tensor_free(struct tensor *tensor)
{
    if (!tensor)
        return;
    g_clear_pointer(&tensor->pieces, g_ptr_array_unref);
    g_free(tensor->name);
    g_free(tensor->exported_name);
    g_free(tensor->ragged);
    g_free(tensor);
}

bool tensor_describe(struct tensor *tensor, const struct dtype *dtype, const struct shape *shape)
{
    if (!dtype || !dtype->safetensors)
        tensor->obstacle = "has an element type that safetensors files can't take";
    if (!dtype)
        return false;
    if (!shape || count_elements(shape->rank, shape->sizes) > TENSOR_MAX_BYTES / dtype->size) {
        tensor->obstacle = "has a shape that is malformed, or past 16 dimensions or 1 PiB";
        return false;
    }
    tensor->dtype = dtype;
    tensor->shape = *shape;
    return true;
}

uint64_t tensor_bytes(const struct tensor *tensor)
{
    const struct shape *shape = &tensor->shape;
    return tensor->dtype ? count_elements(shape->rank, shape->sizes) * tensor->dtype->size : 0;
}

struct piece *tensor_add_piece(struct tensor *tensor, const uint64_t *offsets,
                               const uint64_t *sizes)
{
    unsigned rank = tensor->shape.rank;
    if (count_elements(rank, sizes) == 0)
        return NULL;
    struct piece *piece = g_malloc0(sizeof *piece + 3 * sizeof(uint64_t) * rank);
    piece->rank = rank;
    uint64_t stride = 1;
    for (unsigned i = rank; i-- > 0; stride *= sizes[i]) {
        PIECE_OFFSETS(piece)[i] = offsets ? offsets[i] : 0;
        PIECE_SIZES(piece)[i] = sizes[i];
        PIECE_STRIDES(piece)[i] = stride;
    }
    g_ptr_array_add(tensor->pieces, piece);
    return piece;
}

uint64_t count_elements(unsigned rank, const uint64_t *sizes)
{
    uint64_t count = 1;
    for (unsigned i = 0; i < rank; i++) {
        if (sizes[i] == 0)
            return 0;
        if (__builtin_mul_overflow(count, sizes[i], &count) || count > TENSOR_MAX_BYTES)
            count = UINT64_MAX;
    }
    return count;
}

bool shape_equal(const struct shape *shape, unsigned rank, const uint64_t *sizes)
{
    return shape->rank == rank && memcmp(shape->sizes, sizes, rank * sizeof *sizes) == 0;
}
