/* Tells a checkpoint's format from the names of its files. */
#include <inttypes.h>
#include <string.h>

#include "base/path.h"
#include "base/scope.h"
#include "formats/document.h"
#include "formats/export/readers.h"
#include "formats/export/roles.h"
#include "formats/export/state.h"
#include "formats/layouts.h"
#include "formats/match.h"
#include "formats/names.h"

#define PRETRAINED "(model|pytorch_model|adapter_model|diffusion_pytorch_model)"
#define PRETRAINED_SHARD PRETRAINED "(\\.\\w+)?-\\d+-of-\\d+\\.(safetensors|bin)"
#define INDEX PRETRAINED "\\.(safetensors|bin)\\.index\\.json"
#define FURTHER_MODEL "(pytorch_)?model(_fsdp)?_[1-9]\\d*(\\.safetensors|\\.bin)?"
#define MAX_DEPTH 3

/* Each is the whole model where it is present. In order of preference. */
static const char *const usual_entries[] = {
    "model\\.safetensors",
    "model\\.safetensors\\.index\\.json",
    PRETRAINED "\\.safetensors(\\.index\\.json)?",
    PRETRAINED "\\.bin(\\.index\\.json)?",
    "pytorch_model_fsdp(\\.bin|_0)",
    "(model|weights)(\\.pt|\\.pth|\\.ckpt)?|sharded",
};

static const struct {
    const char *entry, *reason;
} refusals[] = {
    {LAYOUT_ORBAX_MARKER "|_METADATA|manifest\\.ocdbt",
     "it is an Orbax checkpoint, whose arrays only TensorStore can read"},
    {"mp_rank_[\\d_]+", "it is a Megatron checkpoint with a file for each model-parallel rank, "
                        "which does not say how they join"},
    {"pytorch_model_fsdp(_\\d+)?_rank\\d+\\.bin",
     "it holds FSDP's LOCAL_STATE_DICT, which has flat parameters and no shapes"},
    {".*\\.(data-\\d+-of-\\d+|h5|keras|msgpack)", "it holds TensorFlow, Keras or Flax weights"},
};

static const char *find(const GPtrArray *names, const char *pattern)
{
    FOR_EACH (char, name, names)
        if (match_whole(pattern, name))
            return name;
    return NULL;
}

static int refuse_known(const GPtrArray *names, struct error *error)
{
    for (size_t i = 0; i < G_N_ELEMENTS(refusals); i++)
        if (find(names, refusals[i].entry))
            return error_set(error, EXPORT_UNSUPPORTED, "%s", refusals[i].reason);
    return 0;
}

int read_weights_file(struct catalog *catalog, const char *path, struct error *error)
{
    return match_whole(".*\\.safetensors", path) ? read_safetensors_file(catalog, path, error)
                                                 : read_torch_file(catalog, path, error);
}

static int check_index(const struct catalog *catalog, const char *path, const json_t *index,
                       struct error *error)
{
    const char *name = NULL;
    json_t *file = NULL;
    json_object_foreach (json_object_get(index, "weight_map"), name, file)
        if (!g_hash_table_contains(catalog->by_name, name))
            return error_set(error, EXPORT_DAMAGED, "%s lacks %s, which %s puts there",
                             json_string_value(file), name, path);
    /* DCP's ranks overwrite one another's file unless they are told save_distributed. */
    uint64_t bytes = 0;
    FOR_EACH (struct tensor, tensor, catalog->tensors)
        bytes += tensor_bytes(tensor);
    json_int_t total =
        json_integer_value(json_object_get(json_object_get(index, "metadata"), "total_size"));
    if (catalog->is_dcp && total > 0 && bytes < (uint64_t)total)
        return error_set(error, EXPORT_DAMAGED,
                         "a shard is missing: the files hold %" PRIu64
                         " of the %lld bytes that %s names",
                         bytes, total, path);
    return 0;
}

static int read_index(struct catalog *catalog, const char *path, struct error *error)
{
    g_autoptr(GBytes) text = NULL;
    int rc = source_read_whole(catalog_source(catalog, path), DOCUMENT_MAX_JSON_SIZE, &text, error);
    if (rc < 0)
        return rc;
    json_auto_t *index = NULL;
    rc = document_parse_json(g_bytes_get_data(text, NULL), g_bytes_get_size(text), &index);
    json_t *files = json_object_get(index, "weight_map");
    if (rc < 0 || !json_is_object(files))
        return error_set(error, EXPORT_DAMAGED, "%s is not JSON with a weight_map", path);
    const char *name = NULL;
    json_t *file = NULL;
    json_object_foreach (files, name, file) {
        if (!json_is_string(file) || !path_is_plain(json_string_value(file)))
            return error_set(error, EXPORT_DAMAGED, "%s names no file in its directory for %s",
                             path, name);
        g_autofree char *shard =
            g_build_filename(catalog->directory, json_string_value(file), NULL);
        rc = g_hash_table_contains(catalog->sources, shard)
                 ? 0
                 : read_weights_file(catalog, shard, error);
        if (rc < 0)
            return rc;
    }
    return check_index(catalog, path, index, error);
}

/* One of DeepSpeed's files is the whole model only without ZeRO-3 and model parallelism. */
static int check_deepspeed_file(const char *directory, const char *name, struct error *error)
{
    g_autoptr(GPtrArray) names = NULL;
    int rc = list_directory(directory, &names, error);
    if (rc < 0)
        return rc;
    bool is_whole = g_str_equal(name, "mp_rank_00_model_states.pt");
    FOR_EACH (char, other, names)
        is_whole &= g_str_equal(other, name) || !g_str_has_suffix(other, "model_states.pt");
    return is_whole ? 0
                    : error_set(error, EXPORT_UNSUPPORTED,
                                "it is only a part of a ZeRO checkpoint; name the directory %s",
                                directory);
}

static int read_file(struct catalog *catalog, const char *path, struct error *error)
{
    const char *name = path_name(path);
    catalog->directory = g_path_get_dirname(path);
    if (match_whole(PRETRAINED_SHARD "|" RANK_SAFETENSORS_NAME "|" DCP_SHARD_NAME
                                     "|" DCP_METADATA_NAME,
                    name))
        return error_set(error, EXPORT_UNSUPPORTED,
                         "it is only a part of a checkpoint; name the directory %s",
                         catalog->directory);
    int rc = match_whole(DEEPSPEED_FILE, name)
                 ? check_deepspeed_file(catalog->directory, name, error)
                 : 0;
    if (rc < 0)
        return rc;
    catalog->is_pretrained = match_whole(PRETRAINED "\\.(safetensors|bin)|" INDEX, name);
    if (g_str_has_prefix(name, "adapter_model."))
        catalog->stem = "adapter_model";
    if (g_str_has_prefix(name, "diffusion_pytorch_model."))
        catalog->stem = "diffusion_pytorch_model";
    return match_whole(INDEX, name) ? read_index(catalog, path, error)
                                    : read_weights_file(catalog, path, error);
}

static bool may_hold_weights(const char *directory, const char *name)
{
    if (*name == '.' || state_role_of_name(name) != TENSOR_WEIGHTS)
        return false;
    g_autofree char *path = g_build_filename(directory, name, NULL);
    if (!g_file_test(path, G_FILE_TEST_IS_DIR))
        return name_is_tensor_file(name);
    g_autoptr(GPtrArray) inside = NULL;
    if (list_directory(path, &inside, NULL) < 0)
        return false;
    FOR_EACH (char, entry, inside)
        if (name_is_tensor_file(entry) ||
            match_whole("pytorch_model_fsdp_0|" LAYOUT_ORBAX_MARKER, entry))
            return true;
    return false;
}

/* Whether the candidates are the files in which each rank has its part of one model. */
static bool are_ranks(const char *directory, const GPtrArray *candidates, const char **first)
{
    const char *found = NULL;
    FOR_EACH (char, name, candidates) {
        if (g_str_equal(name, VERL_FOLDER) || names_average(name))
            continue;
        found = found ?: name;
        if (!torch_names_differ_in_rank(name, found))
            return false;
    }
    g_autofree char *path = g_build_filename(directory, found, NULL);
    *first = found;
    return found && torch_has_dtensors(path);
}

/* The entry of a directory that is the model. */
static int choose_entry(const char *directory, const GPtrArray *names, const char **chosen,
                        struct error *error)
{
    for (size_t i = 0; !*chosen && i < G_N_ELEMENTS(usual_entries); i++)
        *chosen = find(names, usual_entries[i]);
    if (*chosen && !find(names, FURTHER_MODEL))
        return 0;
    int rc = *chosen ? 0 : refuse_known(names, error);
    if (rc < 0)
        return rc;
    if (!*chosen && find(names, PRETRAINED_SHARD))
        return error_set(error, EXPORT_DAMAGED,
                         "%s has shards but not their index, which is written last", directory);

    g_autoptr(GPtrArray) candidates = g_ptr_array_new();
    FOR_EACH (char, name, names)
        if (may_hold_weights(directory, name))
            g_ptr_array_add(candidates, name);
    if (candidates->len == 0)
        return error_set(error, EXPORT_UNSUPPORTED, "%s holds no file of model weights", directory);
    unsigned plain = 0;
    *chosen = candidates->pdata[0];
    FOR_EACH (char, name, candidates)
        if (!names_average(name) && plain++ == 0)
            *chosen = name;
    if (candidates->len == 1 || plain == 1 || are_ranks(directory, candidates, chosen))
        return 0;
    g_autofree char *text = list_candidates(candidates);
    return error_set(error, EXPORT_AMBIGUOUS,
                     "it holds several models or checkpoints; name one of: %s", text);
}

/* An adapter and its base model are two sets of weights, and not two versions of one. `chosen` is
 * NULL where the model is DCP's files in the directory itself. */
static void add_rivals(struct catalog *catalog, const char *directory, const GPtrArray *names,
                       const char *chosen)
{
    bool is_adapter = chosen && g_str_has_prefix(chosen, "adapter_");
    FOR_EACH (char, name, names) {
        bool is_usual = g_str_equal(name, VERL_FOLDER);
        for (size_t i = 0; i < G_N_ELEMENTS(usual_entries); i++)
            is_usual |= match_whole(usual_entries[i], name);
        if (!is_usual || name == chosen || g_str_has_prefix(name, "adapter_") != is_adapter)
            continue;
        struct rival rival = {g_build_filename(directory, name, NULL),
                              g_build_filename(directory, chosen ? chosen : "*", NULL)};
        g_ptr_array_add(catalog->rivals, g_memdup2(&rival, sizeof rival));
    }
}

static int read_path(struct catalog *catalog, const char *path, unsigned depth, struct error *error)
{
    struct stat status;
    if (stat(path, &status) < 0)
        return depth ? error_system(error, -errno, "%s", path)
                     : error_set(error, -errno, "%s", g_strerror(errno));
    if (!S_ISDIR(status.st_mode))
        return read_file(catalog, path, error);
    if (depth > MAX_DEPTH)
        return error_set(error, EXPORT_UNSUPPORTED, "it has no weights within %d levels",
                         MAX_DEPTH);
    g_autoptr(GPtrArray) names = NULL;
    int rc = list_directory(path, &names, error);
    if (rc < 0)
        return rc;
    g_ptr_array_add(catalog->folders, g_strdup(path));
    catalog->is_deepspeed |= find(names, "global_step\\d+") != NULL;

    bool is_dcp = find(names, DCP_SHARD_NAME "|" DCP_METADATA_NAME);
    if (is_dcp || (find(names, RANK_SAFETENSORS_NAME) && !find(names, INDEX))) {
        catalog->directory = g_strdup(path);
        add_rivals(catalog, path, names, NULL);
        return (is_dcp ? read_dcp : read_safetensors_ranks)(catalog, path, names, error);
    }
    if (find(names, DEEPSPEED_FILE) && !find(names, usual_entries[0])) {
        catalog->directory = g_strdup(path);
        return read_deepspeed(catalog, path, names, error);
    }
    const char *name = NULL;
    rc = choose_entry(path, names, &name, error);
    if (rc < 0)
        return rc;
    add_rivals(catalog, path, names, name);
    g_autofree char *entry = g_build_filename(path, name, NULL);
    return read_path(catalog, entry, depth + 1, error);
}

int read_checkpoint(struct catalog *catalog, const char *path, struct error *error)
{
    /* Paths are compared as text later. */
    g_autofree char *bare = match_group("(.+?)/*", path);
    return read_path(catalog, bare ? bare : path, 0, error);
}
