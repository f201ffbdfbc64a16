#include "cli/client.h"
#include "cli/output.h"

static void add_row(struct table *table, const json_t *checkpoint)
{
    g_autofree char *size = field_size(checkpoint, "bytes");
    g_autofree char *local = field_size(checkpoint, "local_bytes");
    g_autofree char *saved = field_age(checkpoint, "saved_at");
    table_add(table, "%s", field_text(checkpoint, "path"));
    if (json_is_integer(json_object_get(checkpoint, "step")))
        table_add(table, "%lld", field_number(checkpoint, "step"));
    else
        table_add(table, "-");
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

static int run_ls(struct invocation *invocation, struct error *error)
{
    json_auto_t *checkpoints = NULL;
    if (client_run(invocation, "ls", FOLLOW_SYMLINK, &checkpoints, error) < 0)
        return EXIT_FAILED;
    if (invocation->arguments->json)
        print_json(checkpoints);
    else if (json_array_size(checkpoints) == 0)
        puts("no checkpoints");
    else
        print_table(checkpoints);
    return EXIT_DONE;
}

const struct command command_ls = {
    .name = "ls",
    .operands = {"PATH"},
    .summary = "list checkpoints, where each is, and why",
    .description = "Lists the checkpoints under PATH, oldest first: their state (writing, sealed,\n"
                   "doubtful, torn), their tier (local, both, archive, cold), their safety (disk,\n"
                   "replicated, archived), why they are there, and what happens next.",
    .options = (const struct option_spec[]){OPTION_JSON, {0}},
    .run = run_ls,
};
