#include "cli/client.h"
#include "cli/output.h"
#include "cli/runs.h"

struct ls_arguments {
    struct arguments common;
    bool runs;
};

static void add_step(struct table *table, const json_t *row)
{
    if (json_is_integer(json_object_get(row, "step")))
        table_add(table, "%lld", field_number(row, "step"));
    else
        table_add(table, "-");
}

static void add_row(struct table *table, const json_t *checkpoint)
{
    g_autofree char *size = field_size(checkpoint, "bytes");
    g_autofree char *local = field_size(checkpoint, "local_bytes");
    g_autofree char *saved = field_age(checkpoint, "saved_at");
    table_add(table, "%s", field_text(checkpoint, "path"));
    add_step(table, checkpoint);
    table_add(table, "%s", field_text(checkpoint, "state"));
    table_add(table, "%s", field_text(checkpoint, "tier"));
    table_add(table, "%s", field_text(checkpoint, "safety"));
    table_add(table, "%s", size);
    table_add(table, "%s", local);
    table_add(table, "%s", field_number(checkpoint, "saved_at") ? saved : "-");
    table_add(table, "%s", field_text(checkpoint, "why"));
    table_add(table, "%s", field_text(checkpoint, "next"));
}

static void print_table(const json_t *checkpoints)
{
    static const char *const headings[] = {"PATH", "STEP",  "STATE", "TIER", "SAFETY",
                                           "SIZE", "LOCAL", "SAVED", "WHY",  "NEXT"};
    struct table table = table_new("lrlllrrrll");
    for (size_t i = 0; i < G_N_ELEMENTS(headings); i++)
        table_add(&table, "%s", headings[i]);
    for (size_t i = 0; i < json_array_size(checkpoints); i++)
        add_row(&table, json_array_get(checkpoints, i));
    table_print(&table, stdout);
}

static void print_runs(const json_t *runs)
{
    struct table table = table_new("lrrlrrr");
    table_add_cells(&table, "RUN", "CHECKPOINTS", "STEP", "SAFETY", "SIZE", "LOCAL", "SAVED", NULL);
    for (size_t i = 0; i < json_array_size(runs); i++) {
        const json_t *run = json_array_get(runs, i);
        g_autofree char *size = field_size(run, "bytes");
        g_autofree char *local = field_size(run, "local_bytes");
        g_autofree char *saved = field_age(run, "saved_at");
        table_add(&table, "%s", field_text(run, "run"));
        table_add(&table, "%lld", field_number(run, "checkpoints"));
        add_step(&table, run);
        table_add_cells(&table, field_text(run, "safety"), size, local,
                        field_number(run, "saved_at") ? saved : "-", NULL);
    }
    table_print(&table, stdout);
}

static int run_ls(struct invocation *invocation, struct error *error)
{
    json_auto_t *checkpoints = NULL;
    if (client_run(invocation, "ls", FOLLOW_SYMLINK, &checkpoints, error) < 0)
        return EXIT_FAILED;
    bool by_run = ((const struct ls_arguments *)invocation->arguments)->runs;
    json_auto_t *rows = by_run ? runs_from_saves(checkpoints) : json_incref(checkpoints);
    if (invocation->arguments->json)
        print_json(rows);
    else if (json_array_size(rows) == 0)
        puts("no checkpoints");
    else
        (by_run ? print_runs : print_table)(rows);
    return EXIT_DONE;
}

const struct command command_ls = {
    .name = "ls",
    .operands = {"PATH"},
    .summary = "list checkpoints, where each is, and why",
    .description = "Lists the checkpoints under PATH, oldest first: their state (writing, sealed,\n"
                   "doubtful, torn), their tier (local, both, archive, cold), their safety (disk,\n"
                   "replicated, archived), why they are there, and what happens next.",
    .options =
        (const struct option_spec[]){
            {"runs", NULL, option_flag, offsetof(struct ls_arguments, runs), NULL,
             "a row for each run instead", false},
            OPTION_JSON,
            {0},
        },
    .arguments_size = sizeof(struct ls_arguments),
    .run = run_ls,
};
