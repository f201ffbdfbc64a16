#include "cli/client.h"
#include "cli/output.h"

static void print_success(const json_t *report)
{
    print_tally("verified", report);
    long long skipped = field_number(report, "unarchived");
    if (skipped > 0)
        printf("%lld not archived yet, so with no checksums to compare\n", skipped);
}

static int run_verify(struct invocation *invocation, struct error *error)
{
    json_auto_t *report = NULL;
    int rc = client_run_each(invocation, FOLLOW_SYMLINK, &report, error);
    if (report && invocation->arguments->json)
        print_json(report);
    else if (rc < 0)
        print_reasons("problem", json_object_get(report, "problems"));
    else
        print_success(report);
    return exit_status(rc);
}

const struct command command_verify = {
    .name = "verify",
    .operands = {"PATH"},
    .repeats_operand = true,
    .summary = "check archived and local bytes against their checksums",
    .description = "Reads every archived and local byte under PATH and compares it with the "
                   "recorded checksums.\n"
                   "Lists each problem, and fails if there is one.",
    .options = (const struct option_spec[]){OPTION_JSON, OPTION_TIMEOUT, {0}},
    .run = run_verify,
};
