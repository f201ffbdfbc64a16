#include "formats/export/rivals.h"

#include <string.h>

#include "base/scope.h"
#include "formats/export/readers.h"
#include "formats/export/roles.h"
#include "formats/export/slab.h"
#include "formats/export/tiling.h"

struct comparison {
    const struct catalog *model;
    GHashTable *by_exported_name; /* the model's tensors */
    bool read_values;
    bool is_duplicate; /* the rival has nothing that the model lacks, precision included */
    struct slab_buffers buffers[2];
};

static void comparison_clear(struct comparison *comparison)
{
    g_hash_table_unref(comparison->by_exported_name);
    slab_buffers_clear(&comparison->buffers[0]);
    slab_buffers_clear(&comparison->buffers[1]);
}

static int find_pieces(struct tensor *tensor, struct error *error)
{
    int rc = tiling_check(tensor, error);
    for (unsigned i = 0; rc == 0 && i < tensor->pieces->len; i++) {
        struct piece *piece = tensor->pieces->pdata[i];
        rc = source_open(piece->source, error);
        if (rc == 0)
            rc = torch_find_piece(tensor, piece, error);
    }
    return rc;
}

/* The type in which both must be equal, since one may be a conversion of the other; or NULL. */
static const struct dtype *common_dtype(const struct dtype *left, const struct dtype *right)
{
    const struct dtype *narrow = left->size < right->size ? left : right;
    bool converts = left->converts && right->converts && left->size != right->size &&
                    (narrow == dtype_bf16 || narrow == dtype_fp16);
    return left == right || converts ? narrow : NULL;
}

/* 1 if they are equal, and 0 if not. */
static int are_equal(struct comparison *comparison, struct tensor *own, struct tensor *other,
                     struct error *error)
{
    if (own->obstacle || !shape_equal(&own->shape, other->shape.rank, other->shape.sizes))
        return 0;
    const struct dtype *dtype = common_dtype(own->dtype, other->dtype);
    if (!dtype || !comparison->read_values)
        return dtype != NULL;
    int rc = find_pieces(own, error);
    if (rc == 0)
        rc = find_pieces(other, error);
    return rc < 0 ? rc : slab_compare(own, other, dtype, comparison->buffers, error);
}

/* Results as for are_equal(). */
static int has_equal(struct comparison *comparison, struct tensor *other, struct error *error)
{
    struct tensor *own = g_hash_table_lookup(comparison->model->by_name, other->name);
    own = own ? own : g_hash_table_lookup(comparison->by_exported_name, other->exported_name);
    if (own) {
        comparison->is_duplicate &= own->dtype == other->dtype;
        return are_equal(comparison, own, other, error);
    }
    /* safetensors files have tied weights under only one of their names. */
    int rc = 0;
    for (unsigned i = 0; rc == 0 && i < comparison->model->tensors->len; i++) {
        own = comparison->model->tensors->pdata[i];
        rc = own->fate == FATE_EXPORTED ? are_equal(comparison, own, other, error) : 0;
    }
    return rc;
}

static int compare(struct catalog *model, const struct rival *rival, const struct catalog *other,
                   bool read_values, struct error *error)
{
    __attribute__((cleanup(comparison_clear))) struct comparison comparison = {
        .model = model,
        .by_exported_name = g_hash_table_new(g_str_hash, g_str_equal),
        .read_values = read_values,
        .is_duplicate = true,
    };
    FOR_EACH (struct tensor, tensor, model->tensors)
        if (tensor->exported_name)
            g_hash_table_insert(comparison.by_exported_name, tensor->exported_name, tensor);
    FOR_EACH (struct tensor, tensor, other->tensors) {
        bool can_compare = tensor->fate == FATE_EXPORTED && !tensor->obstacle;
        comparison.is_duplicate &= can_compare || tensor->fate == FATE_DISCARDED;
        int rc = can_compare ? has_equal(&comparison, tensor, error) : 1;
        if (rc < 0)
            return rc;
        if (rc == 0)
            return error_set(error, EXPORT_AMBIGUOUS,
                             "%s and %s disagree about %s; name the one to export, or move the "
                             "other away",
                             rival->chosen, rival->path, tensor->exported_name);
    }
    FOR_EACH_VALUE (struct source, source, other->sources)
        if (comparison.is_duplicate)
            g_hash_table_add(model->duplicates, g_strdup(source->path));
    return 0;
}

int rivals_compare(struct catalog *catalog, bool has_config, bool read_values, struct error *error)
{
    FOR_EACH (struct rival, rival, catalog->rivals) {
        g_autoptr(Catalog) other = catalog_new();
        g_autofree char *key = NULL;
        int rc = read_checkpoint(other, rival->path, error);
        if (rc == 0)
            rc = roles_assign(other, &(struct export_options){0}, has_config, &key, error);
        /* What is no readable model is copied like any other file. */
        if (rc == EXPORT_UNSUPPORTED || rc == EXPORT_AMBIGUOUS || rc == EXPORT_DAMAGED)
            continue;
        if (rc == 0)
            rc = compare(catalog, rival, other, read_values, error);
        if (rc < 0)
            return rc;
    }
    return 0;
}

int twins_compare(struct catalog *catalog, struct error *error)
{
    __attribute__((cleanup(comparison_clear))) struct comparison comparison = {
        .by_exported_name = g_hash_table_new(NULL, NULL), .read_values = true};
    FOR_EACH (struct tensor, twin, catalog->twins) {
        struct tensor *own = g_hash_table_lookup(catalog->by_name, twin->name);
        bool matters = own && fate_is_kept(own->fate) && !own->obstacle;
        int rc = matters ? are_equal(&comparison, own, twin, error) : 1;
        if (rc < 0)
            return rc;
        if (rc > 0)
            continue;
        if (!catalog->is_deepspeed && own->fate == FATE_EXPORTED && own->shape.rank > 1)
            return error_set(error, EXPORT_UNSUPPORTED,
                             "each rank has its own %s, as with expert parallelism, which export "
                             "does not undo",
                             own->name);
        struct side_file other = {g_strdup(own->name), own->role, FATE_LEFT_OVER,
                                  catalog->is_deepspeed
                                      ? "differs between the model and the optimizer's copy"
                                      : "differs between ranks, and only rank 0's is taken",
                                  tensor_bytes(twin)};
        g_ptr_array_add(catalog->side_files, g_memdup2(&other, sizeof other));
    }
    return 0;
}
