#include <inttypes.h>
#include <signal.h>

#include "base/clock.h"
#include "base/scope.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "formats/export/account.h"
#include "formats/export/plan.h"
#include "formats/export/roles.h"

#define REDRAW_INTERVAL (100 * MILLISECOND)

struct export_arguments {
    struct arguments common;
    enum export_dtype dtype;
    char *key;
    uint64_t max_shard_size;
    char *config;
    unsigned ranks;
    bool no_sync;
    bool list;
};

struct display {
    bool is_terminal;
    struct progress progress;
    int64_t drawn;
};

static _Atomic bool interrupted;

static void interrupt(G_GNUC_UNUSED int number)
{
    interrupted = true;
}

/* The first signal lets the export remove what it has written, and a second ends it at once. */
static void catch_signals(void)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    struct sigaction action = {.sa_handler = interrupt, .sa_flags = SA_RESTART | SA_RESETHAND};
    for (size_t i = 0; i < G_N_ELEMENTS(numbers); i++) {
        struct sigaction before;
        if (sigaction(numbers[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
            sigaction(numbers[i], &action, NULL);
    }
    (void)signal(SIGXFSZ, SIG_IGN);
}

static int show_progress(void *context, uint64_t done, uint64_t total)
{
    struct display *display = context;
    if (display->is_terminal && clock_steady() - display->drawn > REDRAW_INTERVAL) {
        display->drawn = clock_steady();
        progress_show(&display->progress, &(struct cache_progress){"exporting", done, total});
    }
    return interrupted ? -ECANCELED : 0;
}

static void show_note(G_GNUC_UNUSED void *context, const char *text)
{
    g_autofree char *line = text_printable(text);
    (void)fprintf(stderr, "note: %s\n", line);
}

static void show_warning(G_GNUC_UNUSED void *context, const char *text)
{
    g_autofree char *line = text_printable(text);
    (void)fprintf(stderr, "warning: %s\n", line);
}

static const char *fate_name(enum fate fate)
{
    static const char *const names[] = {"discarded", "exported", "copied", "left_over"};
    return names[fate];
}

static json_t *json_text(const char *text)
{
    g_autofree char *valid = text ? g_utf8_make_valid(text, -1) : NULL;
    return valid ? json_string(valid) : json_null();
}

static json_t *describe_tensor(const struct tensor *tensor)
{
    json_t *shape = tensor->dtype ? json_array() : json_null();
    for (unsigned i = 0; i < tensor->shape.rank; i++)
        json_array_append_new(shape, json_integer((json_int_t)tensor->shape.sizes[i]));
    return json_pack("{sosssoss?sosIss?ss}", "name", json_text(tensor->name), "role",
                     role_name(tensor->role), "exported_as", json_text(tensor->exported_name),
                     "dtype", tensor->dtype ? tensor->dtype->torch : NULL, "shape", shape, "bytes",
                     (json_int_t)tensor_bytes(tensor), "problem", tensor->obstacle, "fate",
                     fate_name(tensor->fate));
}

static void list_as_json(const struct plan *plan)
{
    json_t *tensors = json_array();
    FOR_EACH (struct tensor, tensor, plan->catalog->tensors)
        json_array_append_new(tensors, describe_tensor(tensor));
    json_t *files = json_array();
    FOR_EACH (struct side_file, file, plan->catalog->side_files)
        if (file->fate == FATE_DISCARDED)
            json_array_append_new(files, json_pack("{sosssI}", "name", json_text(file->name),
                                                   "role", role_name(file->role), "bytes",
                                                   (json_int_t)file->bytes));
    json_auto_t *listing =
        json_pack("{sososo}", "key", json_text(plan->key), "tensors", tensors, "files", files);
    json_object_update_new(listing, account_make(plan->catalog));
    print_json(listing);
}

static void add_row(struct table *table, enum tensor_role role, enum fate fate, const char *name,
                    const char *type, uint64_t bytes)
{
    g_autofree char *size = text_size(bytes);
    table_add(table, "%s", role_name(role));
    table_add(table, "%s", size);
    table_add(table, "%s", type);
    table_add(table, "%s%s", name,
              fate == FATE_COPIED      ? " (copied)"
              : fate == FATE_LEFT_OVER ? " (left over)"
                                       : "");
}

static void add_tensor(struct table *table, const struct tensor *tensor)
{
    g_autoptr(GString) type = g_string_new(tensor->dtype ? tensor->dtype->torch : "?");
    for (unsigned i = 0; i < tensor->shape.rank; i++)
        g_string_append_printf(type, "%s%" PRIu64, i ? "x" : " ", tensor->shape.sizes[i]);
    g_autofree char *name = g_strjoin(
        " ", tensor->exported_name ? tensor->exported_name : tensor->name, tensor->obstacle, NULL);
    add_row(table, tensor->role, tensor->fate, name, type->str, tensor_bytes(tensor));
}

static void list_as_table(const struct catalog *catalog)
{
    static const char *const headings[] = {"ROLE", "SIZE", "TYPE", "NAME"};
    struct table table = table_new("lrll");
    struct table totals = table_new("lr");
    for (size_t i = 0; i < G_N_ELEMENTS(headings); i++)
        table_add(&table, "%s", headings[i]);
    for (enum tensor_role role = TENSOR_WEIGHTS; role <= TENSOR_OTHER; role++) {
        unsigned cells = table.cells->len;
        uint64_t bytes = 0;
        FOR_EACH (struct tensor, tensor, catalog->tensors) {
            if (tensor->role == role) {
                add_tensor(&table, tensor);
                bytes += tensor_bytes(tensor);
            }
        }
        FOR_EACH (struct side_file, file, catalog->side_files) {
            if (file->role == role) {
                g_autofree char *name = g_strjoin(" ", file->name, file->obstacle, NULL);
                add_row(&table, role, file->fate, name, "file", file->bytes);
                bytes += file->bytes;
            }
        }
        g_autofree char *size = text_size(bytes);
        if (table.cells->len > cells) {
            table_add(&totals, "%s", role_name(role));
            table_add(&totals, "%s", size);
        }
    }
    table_print(&table, stdout);
    putchar('\n');
    table_print(&totals, stdout);
}

/* A listing is how one finds the right key, so it goes ahead where that is unclear. */
static int list(const char *checkpoint, const struct export_options *options, bool json,
                struct error *error)
{
    auto_plan struct plan plan = {0};
    int rc = plan_survey(&plan, checkpoint, options, error);
    if (rc < 0 && (!plan.catalog || options->key))
        return error_prefix(error, rc, "cannot list %s", checkpoint);
    if (rc < 0)
        show_note(NULL, error->message);
    if (json)
        list_as_json(&plan);
    else
        list_as_table(plan.catalog);
    return 0;
}

static void print_result(const char *output, const struct export_result *result, bool json)
{
    size_t files = json_object_size(result->files);
    if (json) {
        json_auto_t *summary = json_pack(
            "{sosIsIsIsIsI}", "path", json_text(output), "tensors", (json_int_t)result->tensors,
            "files", (json_int_t)files, "bytes", (json_int_t)result->bytes, "weight_bytes",
            (json_int_t)result->weight_bytes, "left_out_bytes", (json_int_t)result->left_out_bytes);
        json_object_update(summary, result->account);
        print_json(summary);
        return;
    }
    g_autofree char *path = text_printable(output);
    g_autofree char *size = text_size(result->bytes);
    g_autofree char *left_out = text_size(result->left_out_bytes);
    printf("exported %u tensor%s to %s (%s in %zu file%s), leaving out %s\n", result->tensors,
           result->tensors == 1 ? "" : "s", path, size, files, files == 1 ? "" : "s", left_out);
}

static int run_export(struct invocation *invocation, struct error *error)
{
    const struct export_arguments *arguments = (struct export_arguments *)invocation->arguments;
    const char *checkpoint = operand(invocation, 0);
    const char *output = operand(invocation, 1);
    if ((!output && !arguments->list) || arguments->max_shard_size == 0) {
        error_set(error, -EINVAL,
                  arguments->max_shard_size ? "OUTDIR is missing" : "--max-shard-size is zero");
        return EXIT_USAGE;
    }
    struct display display = {.is_terminal = isatty(STDERR_FILENO)};
    struct export_options options = {
        .dtype = arguments->dtype,
        .key = arguments->key,
        .max_shard_size = arguments->max_shard_size,
        .config = arguments->config,
        .ranks = arguments->ranks,
        .no_sync = arguments->no_sync,
        .note = show_note,
        .warn = show_warning,
        .progress = show_progress,
        .context = &display,
    };
    if (arguments->list)
        return exit_status(list(checkpoint, &options, arguments->common.json, error));

    catch_signals();
    auto_export_result struct export_result result = {0};
    int rc = export_checkpoint(checkpoint, output, &options, &result, error);
    progress_end(&display.progress);
    if (rc == 0)
        print_result(output, &result, arguments->common.json);
    return exit_status(rc);
}

#define OWN(field) offsetof(struct export_arguments, field)

const struct command command_export = {
    .name = "export",
    .operands = {"CHECKPOINT", "OUTDIR"},
    .optional_operands = 1,
    .summary = "write a checkpoint's weights as safetensors, for inference",
    .description =
        "Writes the model in CHECKPOINT to the new directory OUTDIR as safetensors. Optimizer,\n"
        "scheduler, RNG and trainer state are left out, and everything else is copied. Reads DCP,\n"
        "torch.save, Lightning, Trainer and Accelerate checkpoints, DeepSpeed's partitions and a\n"
        "file of DTensors for each rank, in a mount or not. OUTDIR appears whole or not at all.",
    .options =
        (const struct option_spec[]){
            {"dtype", "TYPE", export_parse_dtype, OWN(dtype), "keep",
             "bf16 or fp16 converts floating-point tensors", false},
            {"key", "KEY", option_text, OWN(key), NULL,
             "where the model is, such as ema or app.model; . is the top level", false},
            {"max-shard-size", "SIZE", option_size, OWN(max_shard_size), "5GiB",
             "split the weights into files of this size", false},
            {"config", "DIR", option_path, OWN(config), NULL,
             "take the config and tokenizer files from here", false},
            {"ranks", "N", option_count, OWN(ranks), NULL,
             "require per-rank files to come from this many ranks", false},
            {"no-sync", NULL, option_flag, OWN(no_sync), NULL,
             "don't wait for the disk; a power cut may corrupt the output", false},
            {"list", NULL, option_flag, OWN(list), NULL,
             "show the tensors and their sizes by role, and write nothing", false},
            OPTION_JSON,
            {0}},
    .arguments_size = sizeof(struct export_arguments),
    .run = run_export,
};
