/* The commands that move checkpoints between tiers, or in and out of the trash. */
#include "cli/client.h"
#include "cli/output.h"

static const struct option_spec options[] = {OPTION_JSON, OPTION_TIMEOUT, {0}};

static int act(const struct invocation *invocation, const char *verb, enum final_symlink final,
               struct error *error)
{
    json_auto_t *tally = NULL;
    int rc = client_run_each(invocation, final, &tally, error);
    if (tally && invocation->arguments->json)
        print_json(tally);
    else if (tally)
        print_tally(verb, tally);
    return exit_status(rc);
}

static int run_fetch(struct invocation *invocation, struct error *error)
{
    return act(invocation, "fetched", FOLLOW_SYMLINK, error);
}

const struct command command_fetch = {
    .name = "fetch",
    .operands = {"PATH"},
    .repeats_operand = true,
    .summary = "download archived files ahead of use",
    .description = "Downloads everything under PATH that is only in the archive, so that reads "
                   "need no network.",
    .options = options,
    .run = run_fetch,
};

static int run_evict(struct invocation *invocation, struct error *error)
{
    return act(invocation, "evicted", FOLLOW_SYMLINK, error);
}

const struct command command_evict = {
    .name = "evict",
    .operands = {"PATH"},
    .repeats_operand = true,
    .summary = "free local space, archiving first",
    .description = "Frees the local copies of everything under PATH, after archiving what is not "
                   "archived yet.\n"
                   "The files stay visible, and are fetched when read.",
    .options = options,
    .run = run_evict,
};

static int run_pin(struct invocation *invocation, struct error *error)
{
    return act(invocation, "pinned", FOLLOW_SYMLINK, error);
}

const struct command command_pin = {
    .name = "pin",
    .operands = {"PATH"},
    .repeats_operand = true,
    .summary = "protect checkpoints from being dropped",
    .description = "Protects the checkpoints under PATH: they are archived, and never dropped.",
    .options = options,
    .run = run_pin,
};

static int run_unpin(struct invocation *invocation, struct error *error)
{
    return act(invocation, "unpinned", FOLLOW_SYMLINK, error);
}

const struct command command_unpin = {
    .name = "unpin",
    .operands = {"PATH"},
    .repeats_operand = true,
    .summary = "leave checkpoints to the policy again",
    .description =
        "Removes the pins from the checkpoints under PATH. What is archived stays archived.",
    .options = options,
    .run = run_unpin,
};

static int run_rm(struct invocation *invocation, struct error *error)
{
    return act(invocation, "removed", KEEP_SYMLINK, error);
}

const struct command command_rm = {
    .name = "rm",
    .operands = {"PATH"},
    .repeats_operand = true,
    .summary = "remove checkpoints here and in the archive",
    .description =
        "Removes the checkpoints under PATH, and moves their archived copies to the trash at "
        "once.\n"
        "Unlike plain rm, it also takes a series' newest checkpoint away from other nodes,\n"
        "and cancels uploads: what is not archived yet is gone for good.",
    .options = options,
    .run = run_rm,
};

static int run_undelete(struct invocation *invocation, struct error *error)
{
    return act(invocation, "brought back", KEEP_SYMLINK, error);
}

const struct command command_undelete = {
    .name = "undelete",
    .operands = {"PATH"},
    .repeats_operand = true,
    .summary = "bring back what was removed or set aside",
    .description = "Brings PATH back from the trash, or from where a torn save was set aside.",
    .options = options,
    .run = run_undelete,
};
