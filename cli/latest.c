#include "cli/client.h"
#include "cli/output.h"

static int run_latest(struct invocation *invocation, struct error *error)
{
    auto_client struct client client = {0};
    json_auto_t *found = NULL;
    if (client_locate(&client, operand(invocation, 0), FOLLOW_SYMLINK, error) < 0 ||
        client_call(&client, "latest", invocation->arguments->timeout, &found, error) < 0)
        return EXIT_FAILED;
    g_autofree char *path = client_absolute(&client, json_string_value(found));
    print_path(path);
    return EXIT_DONE;
}

const struct command command_latest = {
    .name = "latest",
    .operands = {"RUN"},
    .summary = "print the checkpoint to resume from",
    .description =
        "Prints the absolute path of the checkpoint in the directory RUN that a job should resume\n"
        "from: the one that the run's pointer names, or else the newest whole one with training\n"
        "state. Sets torn saves aside, and says on stderr what it passed over. Fails if there is "
        "none.",
    .options = (const struct option_spec[]){OPTION_TIMEOUT, {0}},
    .run = run_latest,
};
