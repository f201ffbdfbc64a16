#include "cli/client.h"
#include "cli/job_options.h"
#include "cli/output.h"

static int run_join(struct invocation *invocation, struct error *error)
{
    const struct job_arguments *arguments = (struct job_arguments *)invocation->arguments;
    const char *run = operand(invocation, 0);
    auto_client struct client client = {.options = job_describe(arguments, error)};
    if (!client.options)
        return EXIT_USAGE;
    if (client_locate(&client, run, FOLLOW_SYMLINK, error) < 0)
        return EXIT_FAILED;
    if (g_mkdir_with_parents(run, 0777) < 0)
        return exit_status(error_system(error, -errno, "cannot create %s", run));

    json_auto_t *result = NULL;
    if (client_call(&client, "join", arguments->common.timeout, &result, error) < 0)
        return EXIT_FAILED;
    /* A daemon that is older than this command ignores what it does not know. */
    if (arguments->peers && !json_is_boolean(json_object_get(result, "peers")))
        return exit_status(
            error_set(error, -EPROTO, "the mount's ckptfs is too old for --peers; mount again"));
    const char *resume = field_text(result, "resume");
    g_autofree char *path = *resume ? client_absolute(&client, resume) : NULL;
    if (path)
        print_path(path);
    return EXIT_DONE;
}

const struct command command_join = {
    .name = "join",
    .operands = {"RUN"},
    .summary = "make this node one of a job's, and print where to resume",
    .description =
        "Run it once on every node before training. It waits for all of them, and prints the same\n"
        "checkpoint on each, or nothing for a new run. From then on the nodes' files under RUN "
        "are\n"
        "committed together.",
    .options = job_options,
    .arguments_size = sizeof(struct job_arguments),
    .run = run_join,
};
