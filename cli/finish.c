/* Chooses the runs to finish, and sums up their reports. */
#include "base/path.h"
#include "base/text.h"
#include "cli/finish_report.h"
#include "cli/finish_run.h"
#include "cli/output.h"
#include "cli/prices.h"
#include "cli/runs.h"
#include "fs/control/protocol.h"

struct sweep {
    struct finish_request request;
    json_t *runs;      /* the result for each */
    GHashTable *tried; /* their absolute paths */
    size_t refused;
};

static void refuse(struct sweep *sweep, const char *run, const struct error *error)
{
    g_autofree char *name = g_utf8_make_valid(run, -1);
    g_autofree char *why = g_utf8_make_valid(error->message, -1);
    json_array_append_new(sweep->runs, json_pack("{ss ss}", "run", name, "refused", why));
    sweep->refused++;
}

/* `run` is a row of `ls --runs`, or NULL if there is none. */
static void finish_if_idle(struct sweep *sweep, const struct client *client, const char *name,
                           const json_t *run)
{
    char *path = client_absolute(client, g_str_equal(name, ".") ? "" : name);
    if (!g_hash_table_add(sweep->tried, path))
        return;
    int64_t idle_for = sweep->request.arguments->idle_for;
    if (idle_for > 0 && clock_wall() - field_number(run, "saved_at") * SECOND < idle_for) {
        g_autofree char *age = field_age(run, "saved_at");
        g_autofree char *why = g_strconcat("saved to ", age, NULL);
        json_array_append_new(sweep->runs, json_pack("{ss ss}", "run", name, "skipped", why));
        return;
    }
    json_t *report = NULL;
    struct error error;
    if (finish_run(&sweep->request, path, &report, &error) < 0)
        refuse(sweep, name, &error);
    else
        json_array_append_new(sweep->runs, report);
}

static void finish_operand(struct sweep *sweep, const char *path)
{
    bool recursive = sweep->request.arguments->recursive;
    auto_client struct client client = {.quiet = !recursive};
    json_auto_t *saves = NULL;
    struct error error;
    if (client_locate(&client, path, FOLLOW_SYMLINK, &error) < 0 ||
        client_call(&client, "ls", client_time_left(sweep->request.deadline), &saves, &error) < 0) {
        refuse(sweep, path, &error);
        return;
    }
    json_auto_t *runs = runs_from_saves(saves);
    const json_t *own = NULL;
    for (size_t i = 0; i < json_array_size(runs); i++) {
        const json_t *run = json_array_get(runs, i);
        const char *name = field_text(run, "run");
        own = g_str_equal(name, path_or_dot(client.path)) ? run : own;
        /* A folder whose saves have no steps may be a model or a dataset. */
        if (recursive && field_number(run, "checkpoints") > 0 &&
            (run == own || path_within(name, client.path)))
            finish_if_idle(sweep, &client, name, run);
    }
    if (!recursive)
        finish_if_idle(sweep, &client, path_or_dot(client.path), own);
}

static int finish_many(const struct invocation *invocation, struct finish_request request,
                       struct error *error)
{
    g_autoptr(GHashTable) tried = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    json_auto_t *runs = json_array();
    request.evicts = !request.arguments->dry_run;
    struct sweep sweep = {request, runs, tried, 0};
    for (unsigned i = 0; operand(invocation, i); i++)
        finish_operand(&sweep, operand(invocation, i));
    json_auto_t *summary = finish_summary(runs, request.arguments->dry_run);
    (request.arguments->common.json ? print_json : finish_print_summary)(summary);
    return sweep.refused ? error_set(error, -EIO, "%zu of %zu runs could not be finished",
                                     sweep.refused, json_array_size(runs))
                         : 0;
}

static int run_finish(struct invocation *invocation, struct error *error)
{
    const struct finish_arguments *arguments = (const void *)invocation->arguments;
    bool several = operand(invocation, 1) || arguments->recursive;
    struct prices prices;
    if (several && arguments->best) {
        error_set(error, -EINVAL, "--best names a checkpoint of one run, so give only that run");
        return EXIT_USAGE;
    }
    if (prices_load(&arguments->common, &prices, error) < 0)
        return EXIT_USAGE;
    struct finish_request request = {arguments, &prices, client_deadline(invocation), false};
    if (several || arguments->idle_for > 0)
        return exit_status(finish_many(invocation, request, error));

    json_auto_t *report = NULL;
    if (finish_run(&request, operand(invocation, 0), &report, error) < 0)
        return EXIT_FAILED;
    (arguments->common.json ? print_json : finish_print)(report);
    return EXIT_DONE;
}

#define OWN(field) offsetof(struct finish_arguments, field)

const struct command command_finish = {
    .name = "finish",
    .operands = {"RUN"},
    .repeats_operand = true,
    .summary = "keep a run's best and final weights, and trash its checkpoints",
    .description =
        "Exports the best and the final checkpoint to RUN/weights/best and RUN/weights/final, and\n"
        "verifies them in the archive. Then the run's checkpoints go to the trash for seven days.\n"
        "Pinned checkpoints, configs and logs stay. After an interruption, run it again.",
    .options =
        (const struct option_spec[]){
            {"recursive", NULL, option_flag, OWN(recursive), NULL,
             "finish every run with numbered checkpoints, at any depth", false},
            {"idle-for", "TIME", option_duration, OWN(idle_for), NULL,
             "skip runs that were saved to more recently, such as 30d", false},
            {"best", "PATH", option_text, OWN(best), NULL,
             "the best checkpoint (default: the one that the run names)", false},
            {"keep-optimizer", NULL, option_flag, OWN(keep_optimizer), NULL,
             "also keep those two checkpoints whole, to resume from", false},
            {"dry-run", NULL, option_flag, OWN(dry_run), NULL,
             "only show the plan: what would be lost, and bytes and dollars", false},
            {"force", NULL, option_flag, OWN(force), NULL,
             "the job has ended, despite an open log, an upload or steps to go", false},
            {"dtype", "TYPE", export_parse_dtype, OWN(dtype), "keep", "keep, bf16 or fp16", false},
            {"key", "KEY", option_text, OWN(key), NULL,
             "where the model's tensors are, as for export", false},
            OPTION_PRICES,
            OPTION_JSON,
            OPTION_TIMEOUT,
            {0},
        },
    .arguments_size = sizeof(struct finish_arguments),
    .run = run_finish,
};
