/* A torch.save file for each rank, of DTensors. Each gives its whole shape, its rank's place in a
 * mesh, and how each dimension of the mesh divides it. All parts but the last have the size of rank
 * 0's, so the mesh's shape is not needed, which PyTorch pickles differently in each version. */
#include <inttypes.h>

#include "base/path.h"
#include "base/scope.h"
#include "formats/export/readers.h"
#include "formats/export/torch_file.h"
#include "formats/match.h"

#define MODEL_PARALLEL ".*(tp|ep|pp|tensor|model|expert|pipe|mp).*"
#define PARALLEL_OBSTACLE \
    "is divided by tensor, pipeline or expert parallelism, which export does not undo"

struct joiner {
    struct catalog *catalog;
    unsigned rank;
    bool is_alone;    /* no other rank's file is there */
    GString *place;   /* this file's, in the mesh of its first DTensor */
    unsigned tensors; /* the DTensors in this file */
};

static const struct pickle_value *attribute(const struct pickle_value *object, const char *name)
{
    const struct pickle_value *state =
        object && object->kind == PICKLE_OBJECT ? object->object.state : NULL;
    /* An object with slots has a pair of dictionaries. */
    return pickle_lookup(state, name) ?: pickle_lookup(pickle_item(state, 1), name);
}

static bool is_dtensor(const struct pickle_value *value)
{
    const struct pickle_value *type = pickle_is_object(value, "_rebuild_from_type_v2")
                                          ? pickle_item(value->object.arguments, 1)
                                          : NULL;
    return type && type->kind == PICKLE_GLOBAL && pickle_is_string(type->global.name, "DTensor");
}

/* Sets the offsets of this rank's part, or returns an obstacle. */
static const char *locate_part(struct joiner *joiner, const struct pickle_value *spec,
                               const struct tensor *tensor, uint64_t *offsets)
{
    const struct pickle_value *mesh = attribute(spec, "mesh");
    const struct pickle_value *names =
        attribute(mesh, "_mesh_dim_names") ?: attribute(mesh, "mesh_dim_names");
    const struct tensor *known = g_hash_table_lookup(joiner->catalog->by_name, tensor->name);
    const struct piece *first = known && known->pieces->len ? known->pieces->pdata[0] : NULL;
    const struct pickle_value *placement;
    bool divided = false;
    for (size_t i = 0; (placement = pickle_item(attribute(spec, "placements"), i)); i++) {
        uint64_t coordinate;
        uint64_t dimension;
        if (!pickle_size(pickle_item(attribute(mesh, "_coordinate_on_dim"), i), &coordinate))
            return "is a DTensor whose mesh does not include its rank";
        if (joiner->tensors == 1)
            g_string_append_printf(joiner->place, "%" PRIu64 ",", coordinate);
        bool is_shard = pickle_is_object(placement, "Shard");
        if (pickle_is_object(placement, "Replicate"))
            continue;
        if (!is_shard && !pickle_is_object(placement, "_StridedShard"))
            return "is a DTensor that has yet to be reduced";
        g_autofree char *name = pickle_string(pickle_item(names, i));
        if (coordinate == 0)
            continue;
        if (!is_shard || divided || (name && match_whole(MODEL_PARALLEL, name)) ||
            !pickle_size(attribute(placement, "dim"), &dimension) ||
            dimension >= tensor->shape.rank)
            return PARALLEL_OBSTACLE;
        divided = true;
        uint64_t whole = tensor->shape.sizes[dimension];
        uint64_t step = first && first->rank > dimension ? PIECE_SIZES(first)[dimension] : whole;
        offsets[dimension] = coordinate > whole / MAX(step, 1) ? whole : coordinate * step;
    }
    return NULL;
}

static int describe_dtensor(void *context, const struct torch_file *file,
                            const struct pickle_value *value, struct tensor *tensor,
                            struct error *error)
{
    struct joiner *joiner = context;
    if (!is_dtensor(value))
        return joiner->rank > 0 ? torch_add_twin(joiner->catalog, file, value, tensor->name, error)
                                : 0;
    joiner->tensors++;
    const struct pickle_value *state = pickle_item(value->object.arguments, 3);
    const struct pickle_value *slots = pickle_item(state, 1) ?: state;
    struct shape whole;
    bool has_shape = torch_shape(pickle_item(pickle_item(value->object.arguments, 2), 2), &whole);
    int rc = torch_describe(file, pickle_lookup(slots, "_local_tensor"), tensor, error);
    if (rc <= 0 || tensor->obstacle)
        return rc;
    struct shape own = tensor->shape;
    bool is_empty = tensor->pieces->len == 0;
    has_shape &= is_empty || whole.rank == own.rank;
    if (!tensor_describe(tensor, tensor->dtype, has_shape ? &whole : NULL))
        return 1;
    uint64_t offsets[TENSOR_MAX_RANK] = {0};
    tensor->obstacle = locate_part(joiner, pickle_lookup(slots, "_spec"), tensor, offsets);
    if (joiner->is_alone && !shape_equal(&own, whole.rank, whole.sizes))
        tensor->obstacle =
            "is one rank's part of a DTensor, and the other ranks' files are missing";
    if (!is_empty)
        memcpy(PIECE_OFFSETS((struct piece *)tensor->pieces->pdata[0]), offsets,
               whole.rank * sizeof *offsets);
    return 1;
}

/* The number after "rank" or before "-of-", or else the last. The caller frees the result, which is
 * the name without it, or NULL if there is none. */
static char *split_name(const char *name, unsigned *rank)
{
    g_autofree char *before = match_group("(.*rank[-_=]?)\\d{1,7}(?:\\D.*)?", name)
                                  ?: match_group("(.*\\D|)\\d{1,7}-of-\\d+\\D*", name) ?: match_group("(.*\\D|)\\d{1,7}\\D*", name);
    if (!before)
        return NULL;
    char *after;
    *rank = (unsigned)g_ascii_strtoull(name + strlen(before), &after, 10);
    return g_strconcat(before, "/", after, NULL);
}

bool torch_names_differ_in_rank(const char *left, const char *right)
{
    unsigned rank;
    g_autofree char *first = split_name(left, &rank);
    g_autofree char *second = split_name(right, &rank);
    return first && g_strcmp0(first, second) == 0;
}

static bool has_dtensors(const struct torch_file *file)
{
    FOR_EACH (struct pickle_value, value, pickle_values(file->pickle))
        if (is_dtensor(value))
            return true;
    return false;
}

bool torch_has_dtensors(const char *path)
{
    g_autoptr(Source) source = source_new(path);
    auto_torch_file struct torch_file file = {.source = source};
    struct error ignored;
    return torch_file_open(&file, &ignored) == 0 && has_dtensors(&file);
}

/* The paths of all ranks' files, in their order. */
static int find_ranks(const char *path, GPtrArray *paths, struct error *error)
{
    g_autofree char *directory = g_path_get_dirname(path);
    g_autoptr(GPtrArray) names = NULL;
    int rc = list_directory(directory, &names, error);
    if (rc < 0)
        return rc;
    g_autoptr(GHashTable) by_rank = g_hash_table_new(NULL, NULL);
    FOR_EACH (char, name, names) {
        unsigned rank = 0;
        g_free(split_name(name, &rank));
        if (torch_names_differ_in_rank(name, path_name(path)))
            g_hash_table_insert(by_rank, GUINT_TO_POINTER(rank), name);
    }
    g_autofree char *stated = match_group(".*(?:world_size_|-of-)(\\d{1,7})\\D.*", path_name(path));
    unsigned count = stated ? (unsigned)g_ascii_strtoull(stated, NULL, 10) : 0;
    bool is_ranked =
        stated || (g_hash_table_size(by_rank) > 1 &&
                   (strstr(path_name(path), "rank") || g_hash_table_contains(by_rank, 0)));
    for (unsigned rank = 0; is_ranked && rank < MAX(count, g_hash_table_size(by_rank)); rank++) {
        const char *name = g_hash_table_lookup(by_rank, GUINT_TO_POINTER(rank));
        if (!name)
            return error_set(error, EXPORT_DAMAGED, "%s lacks the file of rank %u", directory,
                             rank);
        g_ptr_array_add(paths, g_build_filename(directory, name, NULL));
    }
    return 0;
}

static int join_ranks(struct catalog *catalog, const GPtrArray *paths, struct error *error)
{
    g_autoptr(GHashTable) places = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    unsigned tensors = 0;
    _Atomic uint64_t step = 0;
    for (unsigned rank = 0; rank < paths->len; rank++) {
        auto_torch_file struct torch_file file = {.source =
                                                      catalog_source(catalog, paths->pdata[rank])};
        g_autoptr(GString) place = g_string_new("");
        struct joiner joiner = {catalog, rank, paths->len == 1, place, 0};
        int rc =
            torch_file_open(&file, error) ?: torch_check_step(&file, &step, error) ?: torch_walk(catalog, &file,
                              &(struct torch_hook){describe_dtensor, &joiner, rank > 0}, error);
        if (rc < 0)
            return rc;
        /* Each stage of a pipeline has a mesh of its own. */
        if (!g_hash_table_add(places, g_strdup(place->str)) ||
            (rank > 0 && joiner.tensors != tensors))
            return error_set(error, EXPORT_UNSUPPORTED,
                             "%s has another mesh than the files before it, as with tensor or "
                             "pipeline parallelism, which export does not undo",
                             file.source->path);
        tensors = joiner.tensors;
    }
    catalog->ranks = paths->len;
    return 0;
}

int read_torch_file(struct catalog *catalog, const char *path, struct error *error)
{
    auto_torch_file struct torch_file file = {.source = catalog_source(catalog, path)};
    int rc = torch_file_open(&file, error);
    if (rc < 0)
        return rc;
    catalog->is_deepspeed |= pickle_lookup(pickle_root(file.pickle), "ds_version") != NULL;
    if (!has_dtensors(&file))
        return torch_walk(catalog, &file, NULL, error);
    g_autoptr(GPtrArray) paths = g_ptr_array_new_with_free_func(g_free);
    if ((rc = find_ranks(path, paths, error)) < 0)
        return rc;
    if (paths->len == 0)
        g_ptr_array_add(paths, g_strdup(path));
    return join_ranks(catalog, paths, error);
}
