#include "cli/client.h"
#include "cli/output.h"

struct adopt_arguments {
    struct arguments common;
    bool dry_run;
};

static void print_saves(const json_t *report)
{
    bool dry_run = field_flag(report, "dry_run");
    const json_t *saves = json_object_get(report, "saves");
    struct table table = table_new("lrll");
    if (json_array_size(saves) > 0)
        table_add_cells(&table, "PATH", "SIZE", "OUTCOME", "WHY", NULL);
    size_t left = 0;
    for (size_t i = 0; i < json_array_size(saves); i++) {
        const json_t *save = json_array_get(saves, i);
        const char *outcome = field_text(save, "outcome");
        g_autofree char *size = field_size(save, "bytes");
        left += g_str_equal(outcome, "torn");
        table_add_cells(&table, field_text(save, "path"), size,
                        dry_run && g_str_equal(outcome, "adopted") ? "whole" : outcome,
                        field_text(save, "why"), NULL);
    }
    table_print(&table, stdout);
    print_tally(dry_run ? "would adopt" : "adopted", report);
    if (left > 0)
        print_warning("%zu torn %s left alone", left, left == 1 ? "save is" : "saves are");
}

static int run_adopt(struct invocation *invocation, struct error *error)
{
    const struct adopt_arguments *arguments = (const void *)invocation->arguments;
    auto_client struct client client = {.options =
                                            json_pack("{sb}", "dry_run", arguments->dry_run)};
    json_auto_t *report = NULL;
    int rc = client_locate(&client, operand(invocation, 0), FOLLOW_SYMLINK, error)
                 ?: client_call(&client, "adopt", arguments->common.timeout, &report, error);
    if (report)
        (arguments->common.json ? print_json : print_saves)(report);
    return exit_status(rc);
}

const struct command command_adopt = {
    .name = "adopt",
    .operands = {"PATH"},
    .summary = "take over checkpoints that other tools put in the archive",
    .description =
        "Makes other tools' checkpoints under PATH ckptfs's own, where they lie. It reads only\n"
        "their headers and indexes, tags them, and leaves torn ones alone. After an interruption,\n"
        "run it again.",
    .options =
        (const struct option_spec[]){
            {"dry-run", NULL, option_flag, offsetof(struct adopt_arguments, dry_run), NULL,
             "only check them, and show what would be adopted", false},
            OPTION_JSON,
            OPTION_TIMEOUT,
            {0},
        },
    .arguments_size = sizeof(struct adopt_arguments),
    .run = run_adopt,
};
