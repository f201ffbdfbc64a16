/* DeepSpeed. Rank 0's model file names the parameters. With ZeRO, their full-precision values lie
 * end to end in flat tensors, of which each rank's optimizer file has a part:
 *   stages 1 and 2  each group of parameters is one run of elements, cut into a part for each rank
 *   stage 3         each parameter is cut into equal parts, and a rank's parts lie end to end */
#include <inttypes.h>

#include "base/number.h"
#include "base/parallel.h"
#include "base/scope.h"
#include "formats/export/box.h"
#include "formats/export/readers.h"
#include "formats/export/torch_file.h"
#include "formats/match.h"

#define RANK_FILE "(?:bf16_)?zero_pp_rank_(\\d{1,5})_mp_rank_00_"
#define MODEL_FILE "mp_rank_00_model_states.pt"
#define MODEL_KEY "module"
#define WIDTH 8

/* One-dimensional tensors that lie end to end, and how far they have been used. */
struct run {
    GPtrArray *parts;
    unsigned part;
    uint64_t used; /* of that one */
};

struct rank {
    struct source *optimizer;
    struct source *model; /* stage 3 only */
    GPtrArray *flats;     /* struct tensor */
    GHashTable *frozen;   /* stage 3: its part of each frozen parameter, by name */
};

struct zero {
    struct catalog *catalog;
    struct torch_file file; /* rank 0's model */
    const struct pickle_value *root;
    bool is_stage_3;
    unsigned count;
    struct rank *ranks;
    GPtrArray *gaps;       /* for each group, a GArray of the elements after each parameter */
    GPtrArray *parameters; /* struct tensor */
    GHashTable *by_name;   /* those */
    GHashTable *aliases;   /* name to name */
    uint64_t weight_bytes; /* in the optimizer's files */
    _Atomic uint64_t step;
};

static void zero_clear(struct zero *zero)
{
    torch_file_clear(&zero->file);
    for (unsigned i = 0; i < zero->count; i++) {
        g_ptr_array_unref(zero->ranks[i].flats);
        g_hash_table_unref(zero->ranks[i].frozen);
    }
    g_free(zero->ranks);
    g_ptr_array_unref(zero->gaps);
    g_ptr_array_unref(zero->parameters);
    g_hash_table_unref(zero->by_name);
    g_hash_table_unref(zero->aliases);
}

static int misfit(const struct zero *zero, struct error *error)
{
    return error_set(error, EXPORT_DAMAGED, "its ZeRO partitions do not fit the shapes in %s",
                     zero->file.source->path);
}

static int refuse_parallel(struct error *error)
{
    return error_set(error, EXPORT_UNSUPPORTED,
                     "it is a DeepSpeed checkpoint with tensor, pipeline or expert parallelism, "
                     "whose files do not say how they join");
}

#define FOR_EACH_PAIR(name, value, mapping)                                            \
    for (unsigned name##_at = 0;                                                       \
         (mapping) && (mapping)->pairs && name##_at < (mapping)->pairs->len &&         \
         (g_free(name), (name) = pickle_string((mapping)->pairs->pdata[name##_at])) && \
         ((value) = (mapping)->pairs->pdata[name##_at + 1]);                           \
         name##_at += 2)

/* A tensor whose elements are contiguous, as a one-dimensional one. The caller frees `*flat`. */
static int read_flat(const struct torch_file *file, const struct pickle_value *value,
                     struct tensor **flat, struct error *error)
{
    *flat = tensor_new();
    (*flat)->name = g_strdup("a partition");
    int rc = torch_describe(file, value, *flat, error);
    if (rc < 0)
        return rc;
    const struct piece *piece = (*flat)->pieces->len ? (*flat)->pieces->pdata[0] : NULL;
    if (rc == 0 || (*flat)->obstacle || (*flat)->shape.rank != 1 ||
        (piece && PIECE_SIZES(piece)[0] > 1 && PIECE_STRIDES(piece)[0] != 1))
        return error_set(
            error, EXPORT_UNSUPPORTED,
            "%s lacks its ZeRO partition; weights that were offloaded to NVMe can't be "
            "exported",
            file->source->path);
    return 0;
}

static void read_gaps(struct zero *zero, const struct pickle_value *groups)
{
    const struct pickle_value *group;
    for (size_t i = 0; (group = pickle_item(groups, i)); i++) {
        GArray *gaps = g_array_new(false, false, sizeof(uint64_t));
        uint64_t gap;
        while (pickle_size(pickle_item(group, gaps->len), &gap) && gap < TENSOR_MAX_BYTES)
            g_array_append_val(gaps, gap);
        g_ptr_array_add(zero->gaps, gaps);
    }
}

static int read_frozen(const struct rank *rank, struct error *error)
{
    auto_torch_file struct torch_file file = {.source = rank->model};
    int rc = torch_file_open(&file, error);
    const struct pickle_value *fragments =
        rc < 0 ? NULL : pickle_lookup(pickle_root(file.pickle), "frozen_param_fragments");
    g_autofree char *name = NULL;
    const struct pickle_value *value;
    FOR_EACH_PAIR(name, value, fragments)
    {
        struct tensor *flat;
        rc = read_flat(&file, value, &flat, error);
        g_hash_table_insert(rank->frozen, g_strdup(name), flat);
        if (rc < 0)
            break;
    }
    return rc;
}

static int read_rank(void *context, size_t index, struct error *error)
{
    struct zero *zero = context;
    const struct rank *rank = &zero->ranks[index];
    auto_torch_file struct torch_file file = {.source = rank->optimizer};
    int rc = torch_file_open(&file, error) ?: torch_check_step(&file, &zero->step, error);
    if (rc < 0)
        return rc;
    const struct pickle_value *state =
        pickle_lookup(pickle_root(file.pickle), "optimizer_state_dict");
    const struct pickle_value *flats = pickle_lookup(
        state, zero->is_stage_3 ? "fp32_flat_groups" : "single_partition_of_fp32_groups");
    const struct pickle_value *counts = pickle_lookup(state, "partition_count");
    uint64_t count = 0;
    uint64_t each;
    pickle_size(counts, &count);
    for (size_t i = 0; pickle_size(pickle_item(counts, i), &each); i++)
        count = MAX(count, each);
    if (!flats)
        return error_set(error, EXPORT_UNSUPPORTED, "%s holds no ZeRO partition",
                         file.source->path);
    if (count != zero->count)
        return error_set(error, EXPORT_DAMAGED,
                         "it has the ZeRO partitions of %u ranks, and %s is one of %" PRIu64,
                         zero->count, file.source->path, count);
    if (index == 0)
        read_gaps(zero, pickle_lookup(state, "param_alignment_paddings"));
    for (size_t i = 0; rc == 0 && flats->items && i < flats->items->len; i++) {
        struct tensor *flat;
        rc = read_flat(&file, flats->items->pdata[i], &flat, error);
        g_ptr_array_add(rank->flats, flat);
    }
    const struct pickle_value *frozen = pickle_lookup(zero->root, "frozen_param_shapes");
    return rc == 0 && zero->is_stage_3 && frozen && frozen->pairs ? read_frozen(rank, error) : rc;
}

/* Gives `count` elements of `tensor`, from `first` on, those of `flat` from `from` on. */
static bool add_range(struct tensor *tensor, uint64_t first, uint64_t count,
                      const struct tensor *flat, uint64_t from)
{
    if (tensor->pieces->len > 0 && tensor->dtype != flat->dtype)
        return false;
    tensor->dtype = flat->dtype;
    const struct piece *whole = flat->pieces->pdata[0];
    for (uint64_t done = 0, taken; done < count; done += taken) {
        struct box box;
        taken = box_of_range(&tensor->shape, first + done, count - done, &box);
        struct piece *piece = tensor_add_piece(tensor, box.offsets, box.sizes);
        piece->source = whole->source;
        piece->place = whole->place;
        piece->start = whole->start;
        piece->span = whole->span + (from + done) * flat->dtype->size;
    }
    return true;
}

/* Takes the next `count` elements of the run for `tensor`, or skips them if that is NULL. Returns
 * how many there were. */
static uint64_t take(struct run *run, uint64_t count, struct tensor *tensor, uint64_t first)
{
    uint64_t done = 0;
    while (done < count && run->part < run->parts->len) {
        const struct tensor *flat = run->parts->pdata[run->part];
        uint64_t length = MIN(count - done, flat->shape.sizes[0] - run->used);
        if (tensor && length > 0 && !add_range(tensor, first + done, length, flat, run->used))
            break;
        done += length;
        run->used += length;
        if (run->used == flat->shape.sizes[0])
            *run = (struct run){run->parts, run->part + 1, 0};
    }
    return done;
}

/* NULL if its shape makes no sense. */
static struct tensor *add_parameter(struct zero *zero, const char *name,
                                    const struct pickle_value *size)
{
    struct tensor *tensor = tensor_new();
    struct shape shape;
    tensor->name = g_strdup(name);
    g_ptr_array_add(zero->parameters, tensor);
    g_hash_table_insert(zero->by_name, tensor->name, tensor);
    return tensor_describe(tensor, dtype_named("float32"),
                           torch_shape(size, &shape) ? &shape : NULL)
               ? tensor
               : NULL;
}

static uint64_t elements_of(const struct tensor *tensor)
{
    return count_elements(tensor->shape.rank, tensor->shape.sizes);
}

static bool join_group(struct zero *zero, unsigned group, const struct pickle_value *shapes)
{
    g_autoptr(GPtrArray) parts = g_ptr_array_new();
    for (const struct rank *rank = zero->ranks; rank < zero->ranks + zero->count; rank++) {
        if (group >= rank->flats->len)
            return false;
        g_ptr_array_add(parts, rank->flats->pdata[group]);
    }
    const GArray *gaps = group < zero->gaps->len ? zero->gaps->pdata[group] : NULL;
    struct run run = {.parts = parts};
    g_autofree char *name = NULL;
    const struct pickle_value *size;
    unsigned index = 0;
    FOR_EACH_PAIR(name, size, shapes)
    {
        struct tensor *tensor = add_parameter(zero, name, size);
        if (!tensor || take(&run, elements_of(tensor), tensor, 0) < elements_of(tensor) ||
            (gaps && index >= gaps->len))
            return false;
        take(&run, gaps ? g_array_index(gaps, uint64_t, index++) : 0, NULL, 0);
    }
    /* A group is padded to a multiple of twice the number of ranks. */
    return take(&run, UINT64_MAX, NULL, 0) < 2 * (uint64_t)zero->count;
}

/* `runs` has one for each rank. */
static bool join_shares(const struct zero *zero, struct run *runs, struct tensor *tensor)
{
    uint64_t elements = tensor ? elements_of(tensor) : 0;
    uint64_t share = divide_up(elements, zero->count);
    for (unsigned rank = 0; tensor && rank < zero->count; rank++) {
        uint64_t first = MIN(rank * share, elements);
        uint64_t own = MIN(share, elements - first);
        if (take(&runs[rank], own, tensor, first) + take(&runs[rank], share - own, NULL, 0) < share)
            return false;
    }
    return tensor != NULL;
}

static bool join_frozen(struct zero *zero, struct run *runs)
{
    g_autofree char *name = NULL;
    const struct pickle_value *size;
    FOR_EACH_PAIR(name, size, pickle_lookup(zero->root, "frozen_param_shapes"))
    {
        g_autoptr(GPtrArray) lists =
            g_ptr_array_new_with_free_func((GDestroyNotify)g_ptr_array_unref);
        for (unsigned rank = 0; rank < zero->count; rank++) {
            struct tensor *fragment = g_hash_table_lookup(zero->ranks[rank].frozen, name);
            runs[rank] = (struct run){.parts = g_ptr_array_new()};
            g_ptr_array_add(lists, runs[rank].parts);
            if (fragment)
                g_ptr_array_add(runs[rank].parts, fragment);
        }
        if (!join_shares(zero, runs, add_parameter(zero, name, size)))
            return false;
    }
    return true;
}

static bool join_parameters(struct zero *zero)
{
    const struct pickle_value *groups = pickle_lookup(zero->root, "param_shapes");
    g_autofree struct run *runs = g_new0(struct run, zero->count);
    for (unsigned rank = 0; rank < zero->count; rank++)
        runs[rank].parts = zero->ranks[rank].flats;
    const struct pickle_value *shapes;
    unsigned group = 0;
    for (; (shapes = pickle_item(groups, group)); group++) {
        g_autofree char *name = NULL;
        const struct pickle_value *size;
        if (!zero->is_stage_3 && !join_group(zero, group, shapes))
            return false;
        FOR_EACH_PAIR(name, size, zero->is_stage_3 ? shapes : NULL)
        if (!join_shares(zero, runs, add_parameter(zero, name, size)))
            return false;
    }
    FOR_EACH (struct tensor, tensor, zero->parameters)
        zero->weight_bytes += tensor_bytes(tensor);
    if (!zero->is_stage_3)
        return group == zero->ranks[0].flats->len;
    for (unsigned rank = 0; rank < zero->count; rank++)
        if (take(&runs[rank], 1, NULL, 0) > 0)
            return false;
    return join_frozen(zero, runs);
}

static void copy_parameter(const struct tensor *from, struct tensor *to)
{
    tensor_describe(to, from->dtype, &from->shape);
    FOR_EACH (struct piece, piece, from->pieces)
        g_ptr_array_add(to->pieces,
                        g_memdup2(piece, sizeof *piece + 3 * sizeof(uint64_t) * piece->rank));
}

/* The model's own entries are 16-bit copies, or in stage 3 empty. */
static int replace_parameter(void *context, const struct torch_file *file,
                             const struct pickle_value *value, struct tensor *tensor,
                             struct error *error)
{
    const struct zero *zero = context;
    if (g_str_has_prefix(tensor->name, "frozen_param_fragments."))
        return TORCH_SKIP;
    if (!g_str_has_prefix(tensor->name, MODEL_KEY "."))
        return 0;
    const char *name = tensor->name + strlen(MODEL_KEY ".");
    const struct tensor *parameter =
        g_hash_table_lookup(zero->by_name, g_hash_table_lookup(zero->aliases, name) ?: name);
    if (!parameter)
        return 0;
    copy_parameter(parameter, tensor);
    return zero->is_stage_3 ? 1 : torch_add_twin(zero->catalog, file, value, tensor->name, error) ?: 1;
}

static int add_tensors(struct zero *zero, struct error *error)
{
    g_autofree char *name = NULL;
    const struct pickle_value *target;
    FOR_EACH_PAIR(name, target, pickle_lookup(zero->root, "shared_params"))
    g_hash_table_insert(zero->aliases, g_strdup(name), pickle_string(target));
    int rc = torch_walk(zero->catalog, &zero->file,
                        &(struct torch_hook){replace_parameter, zero, false}, error);
    /* A state_dict() of the user's may leave some out. */
    FOR_EACH (struct tensor, parameter, zero->parameters) {
        g_autoptr(Tensor) tensor = tensor_new();
        tensor->name = g_strconcat(MODEL_KEY ".", parameter->name, NULL);
        tensor->nesting = strlen(MODEL_KEY);
        if (rc < 0 || g_hash_table_contains(zero->catalog->by_name, tensor->name))
            continue;
        copy_parameter(parameter, tensor);
        rc = catalog_add(zero->catalog, g_steal_pointer(&tensor), error);
    }
    return rc;
}

static int find_ranks(struct zero *zero, const char *directory, const GPtrArray *names,
                      struct error *error)
{
    unsigned count = 0;
    FOR_EACH (char, name, names) {
        g_autofree char *rank = match_group(RANK_FILE "(?:optim|model)_states\\.pt", name);
        if (!rank && !g_str_equal(name, MODEL_FILE) && match_whole(DEEPSPEED_FILE, name))
            return refuse_parallel(error);
        count = rank ? MAX(count, (unsigned)g_ascii_strtoull(rank, NULL, 10) + 1) : count;
    }
    zero->ranks = g_new0(struct rank, count);
    for (; zero->count < count; zero->count++)
        zero->ranks[zero->count] =
            (struct rank){.flats = g_ptr_array_new_with_free_func((GDestroyNotify)tensor_free),
                          .frozen = g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                                          (GDestroyNotify)tensor_free)};
    FOR_EACH (char, name, names) {
        g_autofree char *number = match_group(RANK_FILE "(?:optim|model)_states\\.pt", name);
        g_autofree char *path = g_build_filename(directory, name, NULL);
        if (!number)
            continue;
        struct rank *rank = &zero->ranks[g_ascii_strtoull(number, NULL, 10)];
        bool is_model = g_str_has_suffix(name, "model_states.pt");
        zero->is_stage_3 |= is_model;
        *(is_model ? &rank->model : &rank->optimizer) = catalog_source(zero->catalog, path);
    }
    for (unsigned i = 0; i < count; i++)
        if (!zero->ranks[i].optimizer || (zero->is_stage_3 && !zero->ranks[i].model))
            return error_set(error, EXPORT_DAMAGED, "%s lacks the ZeRO partitions of rank %u",
                             directory, i);
    return 0;
}

static bool is_parallel(const struct pickle_value *root)
{
    uint64_t size = 1;
    pickle_size(pickle_lookup(root, "mp_world_size"), &size);
    return size > 1 || pickle_item(pickle_lookup(root, "ds_autoep_layers"), 0) ||
           pickle_item(pickle_lookup(root, "autoep_layers"), 0);
}

/* From stage 2 on, a save lists its frozen parameters unless it was told to leave them out. */
static bool lacks_frozen(const struct pickle_value *root)
{
    const struct pickle_value *options =
        pickle_lookup(pickle_lookup(root, "ds_config"), "zero_optimization");
    const struct pickle_value *frozen = pickle_lookup(root, "frozen_param_shapes");
    uint64_t stage = 0;
    return pickle_size(pickle_lookup(options, "stage"), &stage) && stage >= 2 && frozen &&
           frozen->kind == PICKLE_NONE;
}

static void account_for_optimizer(const struct zero *zero)
{
    struct side_file file = {g_strdup("*_optim_states.pt"), TENSOR_OPTIMIZER, FATE_DISCARDED, NULL,
                             0};
    for (unsigned i = 0; i < zero->count; i++)
        file.bytes += zero->ranks[i].optimizer->size;
    file.bytes -= MIN(file.bytes, zero->weight_bytes);
    g_ptr_array_add(zero->catalog->side_files, g_memdup2(&file, sizeof file));
}

int read_deepspeed(struct catalog *catalog, const char *directory, const GPtrArray *names,
                   struct error *error)
{
    __attribute__((cleanup(zero_clear))) struct zero zero = {
        .catalog = catalog,
        .gaps = g_ptr_array_new_with_free_func((GDestroyNotify)g_array_unref),
        .parameters = g_ptr_array_new_with_free_func((GDestroyNotify)tensor_free),
        .by_name = g_hash_table_new(g_str_hash, g_str_equal),
        .aliases = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free),
    };
    catalog->is_deepspeed = true;
    int rc = find_ranks(&zero, directory, names, error);
    if (rc < 0)
        return rc;
    g_autofree char *path = g_build_filename(directory, MODEL_FILE, NULL);
    zero.file.source = zero.is_stage_3 ? zero.ranks[0].model : catalog_source(catalog, path);
    if ((rc = torch_file_open(&zero.file, error)) < 0)
        return rc;
    zero.root = pickle_root(zero.file.pickle);
    if (is_parallel(zero.root))
        return refuse_parallel(error);
    catalog->lacks_frozen = lacks_frozen(zero.root);
    if (zero.count > 0) {
        catalog->ranks = zero.count;
        rc = parallel_run(zero.count, WIDTH, read_rank, &zero, error);
        rc = rc ?: join_parameters(&zero) ? 0 : misfit(&zero, error);
        account_for_optimizer(&zero);
    }
    return rc ?: add_tensors(&zero, error);
}
