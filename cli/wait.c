/* wait and mirror, which differ in what they first make due. */
#include "cli/client.h"
#include "cli/output.h"

static int run_wait(struct invocation *invocation, struct error *error)
{
    const struct arguments *arguments = invocation->arguments;
    const char *command = arguments->archived     ? "wait-archived"
                          : arguments->replicated ? "wait-replicated"
                                                  : "wait";
    json_auto_t *unarchived = NULL;
    int rc = client_run(invocation, command, FOLLOW_SYMLINK, &unarchived, error);
    if (rc < 0)
        print_reasons("not archived", unarchived);
    return exit_status(rc);
}

static int run_mirror(struct invocation *invocation, struct error *error)
{
    json_auto_t *unused = NULL;
    return exit_status(client_run_each(invocation, FOLLOW_SYMLINK, &unused, error));
}

static const struct option_spec wait_options[] = {
    {"archived", NULL, option_flag, ARGUMENT(archived), NULL,
     "first make the newest checkpoint of each series due", false},
    {"replicated", NULL, option_flag, ARGUMENT(replicated), NULL,
     "wait only until the newest would survive the loss of any one node", false},
    OPTION_TIMEOUT,
    {0},
};

const struct command command_wait = {
    .name = "wait",
    .operands = {"PATH"},
    .summary = "wait until the background work is done",
    .description = "Returns when nothing under PATH is settling, due for upload or to be evicted. "
                   "On failure it\n"
                   "lists what is not archived.",
    .options = wait_options,
    .run = run_wait,
};

const struct command command_mirror = {
    .name = "mirror",
    .operands = {"PATH"},
    .repeats_operand = true,
    .summary = "archive now, whatever --mirror-every says",
    .description = "Makes everything under PATH due for upload, and waits until it is archived. On "
                   "failure it\n"
                   "lists what is not; the uploads go on in the background.",
    .options = (const struct option_spec[]){OPTION_TIMEOUT, {0}},
    .run = run_mirror,
};
