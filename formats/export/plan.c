#include "formats/export/plan.h"

#include <string.h>

#include "base/scope.h"
#include "formats/export/account.h"
#include "formats/export/fit.h"
#include "formats/export/readers.h"
#include "formats/export/rivals.h"
#include "formats/export/roles.h"
#include "formats/export/side_files.h"
#include "formats/export/tiling.h"
#include "formats/match.h"

/* The safetensors library reads no longer one. */
#define MAX_HEADER 100000000
#define ADAPTER_STEM "adapter_model"

static void output_file_free(void *pointer)
{
    struct output_file *file = pointer;
    g_free(file->name);
    g_ptr_array_unref(file->tensors);
    g_string_free(file->head, true);
    tensor_free(file->copy);
    g_free(file);
}

static struct output_file *add_output_file(struct plan *plan)
{
    struct output_file *file = g_new(struct output_file, 1);
    *file = (struct output_file){.tensors = g_ptr_array_new(), .head = g_string_new(NULL)};
    g_ptr_array_add(plan->files, file);
    return file;
}

void plan_clear(struct plan *plan)
{
    g_clear_pointer(&plan->files, g_ptr_array_unref);
    g_clear_pointer(&plan->companions, g_ptr_array_unref);
    g_clear_pointer(&plan->catalog, catalog_free);
    g_clear_pointer(&plan->key, g_free);
    export_result_clear(&plan->result);
}

const struct dtype *plan_dtype(const struct plan *plan, const struct tensor *tensor)
{
    bool converts = tensor->fate == FATE_EXPORTED && tensor->dtype->converts;
    return plan->dtype && converts ? plan->dtype : tensor->dtype;
}

uint64_t plan_bytes(const struct plan *plan, const struct tensor *tensor)
{
    return tensor_bytes(tensor) / tensor->dtype->size * plan_dtype(plan, tensor)->size;
}

static const char *name_in_output(const struct tensor *tensor)
{
    return tensor->exported_name ? tensor->exported_name : tensor->name;
}

static const char *obstacle_of_name(const char *name)
{
    return !g_utf8_validate(name, -1, NULL) || g_str_equal(name, "__metadata__")
               ? "has a name that safetensors files can't take"
               : NULL;
}

static void find_left_over(struct catalog *catalog)
{
    FOR_EACH (struct tensor, tensor, catalog->tensors) {
        if (tensor->fate != FATE_COPIED)
            continue;
        if (!tensor->obstacle)
            tensor->obstacle = obstacle_of_name(tensor->name);
        if (tensor->obstacle)
            tensor->fate = FATE_LEFT_OVER;
    }
}

static int survey(struct plan *plan, const char *checkpoint, const struct export_options *options,
                  bool read_values, struct error *error)
{
    if (options->dtype != EXPORT_KEEP)
        plan->dtype = options->dtype == EXPORT_BF16 ? dtype_bf16 : dtype_fp16;
    plan->files = g_ptr_array_new_with_free_func(output_file_free);
    plan->companions = g_ptr_array_new_with_free_func(companion_free);
    g_autoptr(Catalog) catalog = catalog_new();
    int rc = read_checkpoint(catalog, checkpoint, error);
    if (rc == 0)
        rc = companions_find(catalog, checkpoint, options, plan->dtype, plan->companions, error);
    if (rc < 0)
        return rc;
    plan->catalog = g_steal_pointer(&catalog);
    bool has_config = companions_are_for_transformers(plan->companions);
    if (!has_config && companions_named(plan->companions, "adapter_config.json"))
        plan->catalog->stem = ADAPTER_STEM;
    rc = roles_assign(plan->catalog, options, has_config, &plan->key, error);
    if (rc == 0)
        rc = rivals_compare(plan->catalog, has_config, read_values, error);
    find_left_over(plan->catalog);
    if (rc < 0 && rc != EXPORT_AMBIGUOUS)
        return rc;
    int found = side_files_find(plan->catalog, options->config != NULL, plan->companions, error);
    return found < 0 ? found : rc;
}

int plan_survey(struct plan *plan, const char *checkpoint, const struct export_options *options,
                struct error *error)
{
    return survey(plan, checkpoint, options, false, error);
}

static const char *obstacle_of(const struct catalog *catalog, const struct tensor *tensor,
                               GHashTable *names)
{
    const char *name = tensor->exported_name;
    if (tensor->obstacle)
        return tensor->obstacle;
    if (obstacle_of_name(name))
        return obstacle_of_name(name);
    if (!g_hash_table_add(names, (char *)name))
        return "would be exported under the same name as another tensor";
    if (match_whole("(.*\\.)?_?flat_param(_\\d+)?", name))
        return "is one of FSDP's flat parameters, which have no shapes; save a full or sharded "
               "state dict";
    if (catalog->is_deepspeed && tensor->shape.rank == 1 && tensor->shape.sizes[0] == 0)
        return "is only a placeholder, and no ZeRO partition that was given has its values";
    return NULL;
}

static int open_pieces(const struct tensor *tensor, struct error *error)
{
    FOR_EACH (struct piece, piece, tensor->pieces) {
        struct source *source = piece->source;
        int rc = source_open(source, error);
        if (rc < 0)
            return rc;
        if (piece->place == PIECE_IN_ZIP && piece->start + piece->span > source->size)
            return error_set(error, EXPORT_DAMAGED, "%s is cut short, and lacks a shard of %s",
                             source->path, tensor->name);
    }
    return 0;
}

static int check_tensor(const struct catalog *catalog, struct tensor *tensor, GHashTable *names,
                        struct error *error)
{
    const char *obstacle =
        tensor->fate == FATE_EXPORTED ? obstacle_of(catalog, tensor, names) : NULL;
    if (obstacle)
        return error_set(error, EXPORT_UNSUPPORTED, "%s %s", tensor->name, obstacle);
    int rc = tiling_check(tensor, error);
    if (rc == 0)
        rc = open_pieces(tensor, error);
    if (tensor->fate == FATE_EXPORTED || (rc != EXPORT_DAMAGED && rc != EXPORT_UNSUPPORTED))
        return rc;
    tensor->fate = FATE_LEFT_OVER;
    tensor->obstacle = "has a shard that is missing or damaged";
    return 0;
}

static int check_tensors(struct plan *plan, struct error *error)
{
    g_autoptr(GHashTable) names = g_hash_table_new(g_str_hash, g_str_equal);
    uint64_t total = 0;
    FOR_EACH (struct tensor, tensor, plan->catalog->tensors) {
        int rc = fate_is_kept(tensor->fate) ? check_tensor(plan->catalog, tensor, names, error) : 0;
        if (rc < 0)
            return rc;
        if (!fate_is_kept(tensor->fate)) {
            plan->result.left_out_bytes += tensor_bytes(tensor);
            continue;
        }
        total += plan_bytes(plan, tensor);
        if (total > TENSOR_MAX_BYTES)
            return error_set(error, EXPORT_UNSUPPORTED, "its weights are over 1 PiB");
        if (tensor->fate == FATE_EXPORTED) {
            plan->result.tensors++;
            plan->result.weight_bytes += plan_bytes(plan, tensor);
        }
    }
    FOR_EACH (struct side_file, file, plan->catalog->side_files)
        plan->result.left_out_bytes += fate_is_kept(file->fate) ? 0 : file->bytes;
    return 0;
}

static int check_complete(const struct plan *plan, struct error *error)
{
    if (plan->catalog->ranks_unproven)
        return error_set(error, EXPORT_UNSUPPORTED,
                         "its files do not record how many ranks wrote them; `ckptfs export "
                         "--ranks` checks that");
    g_autofree char *left_over = account_left_over(plan->result.account);
    return left_over ? error_set(error, EXPORT_UNSUPPORTED, "that would leave out %s", left_over)
                     : 0;
}

/* Appends shards for the tensors of one fate. */
static void divide(struct plan *plan, enum fate fate, uint64_t limit)
{
    struct output_file *shard = NULL;
    FOR_EACH (struct tensor, tensor, plan->catalog->tensors) {
        if (tensor->fate != fate)
            continue;
        if (!shard || (shard->data_size > 0 && shard->data_size + plan_bytes(plan, tensor) > limit))
            shard = add_output_file(plan);
        g_ptr_array_add(shard->tensors, tensor);
        shard->data_size += plan_bytes(plan, tensor);
    }
}

static int alignment_of(const struct plan *plan, const struct tensor *tensor)
{
    return tensor->dtype->packed ? 1 : (int)plan_dtype(plan, tensor)->size;
}

static int wider_first(const void *left, const void *right, void *plan)
{
    return alignment_of(plan, *(struct tensor *const *)right) -
           alignment_of(plan, *(struct tensor *const *)left);
}

static struct shape shape_in_values(const struct tensor *tensor)
{
    struct shape shape = tensor->ragged ? *tensor->ragged : tensor->shape;
    if (tensor->dtype->packed && !tensor->ragged) {
        shape = shape.rank > 0 ? shape : (struct shape){1, {1}};
        shape.sizes[shape.rank - 1] *= tensor->dtype->packed;
    }
    return shape;
}

static int append_text(const char *text, size_t length, void *string)
{
    g_string_append_len(string, text, (gssize)length);
    return 0;
}

/* The format allows no gaps, so only this order and the header's padding keep tensors aligned. */
static void write_header(struct plan *plan, struct output_file *shard)
{
    g_ptr_array_sort_with_data(shard->tensors, wider_first, plan);
    json_auto_t *entries = json_pack("{s{ss}}", "__metadata__", "format", "pt");
    json_int_t start = 0;
    FOR_EACH (struct tensor, tensor, shard->tensors) {
        struct shape values = shape_in_values(tensor);
        json_t *shape = json_array();
        for (unsigned i = 0; i < values.rank; i++)
            json_array_append_new(shape, json_integer((json_int_t)values.sizes[i]));
        json_int_t end = start + (json_int_t)plan_bytes(plan, tensor);
        json_object_set_new(entries, name_in_output(tensor),
                            json_pack("{sssos[II]}", "dtype", plan_dtype(plan, tensor)->safetensors,
                                      "shape", shape, "data_offsets", start, end));
        start = end;
    }
    uint64_t length = 0;
    g_string_set_size(shard->head, sizeof length);
    json_dump_callback(entries, append_text, shard->head, JSON_COMPACT);
    while (shard->head->len % sizeof length)
        g_string_append_c(shard->head, ' ');
    length = shard->head->len - sizeof length;
    memcpy(shard->head->str, &length, sizeof length);
}

static void add_index(struct plan *plan)
{
    json_t *files = json_object();
    FOR_EACH (struct output_file, shard, plan->files) {
        FOR_EACH (struct tensor, tensor, shard->tensors)
            json_object_set_new(files, tensor->exported_name, json_string(shard->name));
    }
    json_auto_t *index = json_pack("{s{sI}so}", "metadata", "total_size",
                                   (json_int_t)plan->result.weight_bytes, "weight_map", files);
    GString *text = g_string_new(NULL);
    json_dump_callback(index, append_text, text, JSON_INDENT(2) | JSON_SORT_KEYS);
    g_autofree char *name = g_strconcat(plan->catalog->stem, ".safetensors.index.json", NULL);
    g_ptr_array_add(
        plan->companions,
        companion_new(name, NULL, g_string_free_to_bytes(g_string_append_c(text, '\n'))));
}

static int add_companion(struct plan *plan, const struct companion *companion, struct error *error)
{
    struct output_file *file = add_output_file(plan);
    uint64_t size = companion_size(companion);
    file->name = g_strdup(companion->name);
    if (companion->text)
        g_string_append_len(file->head, g_bytes_get_data(companion->text, NULL), (gssize)size);
    if (companion->text || size == 0)
        return 0;
    file->copy = tensor_new();
    if (!tensor_describe(file->copy, dtype_named("uint8"), &(struct shape){1, {size}}))
        return error_set(error, EXPORT_UNSUPPORTED, "%s is over 1 PiB", companion->name);
    tensor_add_piece(file->copy, NULL, &size)->source = companion->source;
    g_ptr_array_add(file->tensors, file->copy);
    file->data_size = size;
    return 0;
}

static int lay_out(struct plan *plan, uint64_t limit, struct error *error)
{
    const char *stem = plan->catalog->stem;
    /* PEFT reads no index. */
    divide(plan, FATE_EXPORTED, g_str_equal(stem, ADAPTER_STEM) ? UINT64_MAX : limit);
    unsigned count = plan->files->len;
    for (unsigned i = 0; i < count; i++)
        ((struct output_file *)plan->files->pdata[i])->name =
            count == 1 ? g_strconcat(stem, ".safetensors", NULL)
                       : g_strdup_printf("%s-%05u-of-%05u.safetensors", stem, i + 1, count);
    if (count > 1)
        add_index(plan);
    divide(plan, FATE_COPIED, UINT64_MAX);
    if (plan->files->len > count)
        ((struct output_file *)plan->files->pdata[count])->name = g_strdup(EXTRA_FILE);

    plan->result.files = json_object();
    FOR_EACH (struct output_file, shard, plan->files) {
        write_header(plan, shard);
        if (shard->head->len > MAX_HEADER)
            return error_set(error, EXPORT_UNSUPPORTED,
                             "too many tensors would share a file; lower --max-shard-size");
    }
    int rc = 0;
    FOR_EACH (struct companion, companion, plan->companions)
        rc = rc ?: add_companion(plan, companion, error);
    FOR_EACH (struct output_file, file, plan->files) {
        json_object_set_new(plan->result.files, file->name,
                            json_integer((json_int_t)output_file_size(file)));
        plan->result.bytes += output_file_size(file);
    }
    plan->result.ranks = plan->catalog->ranks;
    return rc
               ?: json_object_size(plan->result.files) == plan->files->len
                  ? 0
                  : error_set(error, EXPORT_UNSUPPORTED,
                              "a file to be copied has a name that is not UTF-8");
}

static void give_notes(const struct plan *plan, const struct export_options *options)
{
    if (options->note && plan->catalog->ranks_unproven && !options->ranks) {
        g_autofree char *note = g_strdup_printf("found the files of %u ranks, which do not record "
                                                "whether there were more; --ranks checks that",
                                                plan->catalog->ranks);
        options->note(options->context, note);
    }
    const struct companion *config = companions_named(plan->companions, "config.json");
    if (options->note && !config && !companions_named(plan->companions, "adapter_config.json"))
        options->note(options->context, "found no config.json, which from_pretrained needs; "
                                        "--config names a directory that has it");
    account_give_notes(plan->result.account, options);
    if (options->warn && plan->catalog->lacks_frozen)
        options->warn(options->context,
                      "it was saved with exclude_frozen_parameters, so any frozen "
                      "weights must come from the base model");
    g_autofree char *misfit = config && options->warn ? fit_check(plan->catalog, config) : NULL;
    if (misfit)
        options->warn(options->context, misfit);
}

int plan_make(struct plan *plan, const char *checkpoint, const struct export_options *options,
              struct error *error)
{
    int rc = survey(plan, checkpoint, options, true, error);
    if (rc < 0)
        return rc;
    unsigned ranks = plan->catalog->ranks;
    if (ranks && options->ranks && ranks != options->ranks)
        return error_set(error, EXPORT_DAMAGED, "it has the files of %u ranks, not of %u", ranks,
                         options->ranks);
    rc = check_tensors(plan, error);
    /* DeepSpeed's twins are a whole model, so they are read only if it is about to be deleted. */
    if (rc == 0 && (options->must_be_complete || !plan->catalog->is_deepspeed))
        rc = twins_compare(plan->catalog, error);
    if (rc < 0)
        return rc;
    plan->result.account = account_make(plan->catalog);
    rc = options->must_be_complete ? check_complete(plan, error) : 0;
    if (rc == 0)
        rc = lay_out(plan,
                     options->max_shard_size ? options->max_shard_size : EXPORT_DEFAULT_SHARD_SIZE,
                     error);
    if (rc == 0)
        give_notes(plan, options);
    return rc;
}
