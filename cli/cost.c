#include <errno.h>
#include <math.h>
#include <string.h>

#include "admin/cost/estimate.h"
#include "admin/cost/report.h"
#include "base/path.h"
#include "cli/cost_tables.h"
#include "cli/prices.h"
#include "cli/target.h"

#define MAX_PARAMETERS 1e14
#define MAX_ARCHIVE_BYTES 9e18

struct cost_arguments {
    struct arguments common;
    bool html;
    bool estimate;
    struct plan plan;
};

static int option_parameters(const char *text, void *field, struct error *error)
{
    static const char suffixes[] = "kmbt";
    char *end;
    double count = g_ascii_strtod(text, &end);
    end += *end == ' ';
    const char *suffix = *end && !end[1] ? strchr(suffixes, g_ascii_tolower(*end)) : NULL;
    if (suffix)
        count *= pow(1000, (double)(suffix - suffixes + 1));
    if ((*end && !suffix) || !(count >= 1000 && count <= MAX_PARAMETERS))
        return error_set(error, -EINVAL,
                         "'%s' is not a number of parameters from 1K to 100T, such as 350M or 7B",
                         text);
    *(double *)field = count;
    return 0;
}

#define COST(field) offsetof(struct cost_arguments, field)

static const struct option_spec options[] = {
    OPTION_JSON,
    {"html", NULL, option_flag, COST(html), NULL, "print one self-contained page, with charts",
     false},
    OPTION_PRICES,
    OPTIONS_STORE,
    {"estimate", NULL, option_flag, COST(estimate), NULL,
     "size a planned run, described by the options below", false},
    {"parameters", "COUNT", option_parameters, COST(plan.parameters), NULL,
     "the model's, such as 7B", false},
    {"save-every", "TIME", option_duration, COST(plan.save_every), NULL,
     "between checkpoints, such as 30m", false},
    {"duration", "TIME", option_duration, COST(plan.duration), NULL, "of training, such as 14d",
     false},
    {"retain", "N", option_count, COST(plan.retain), NULL,
     "checkpoints that the framework's rotation leaves (default: all)", false},
    {"keep", "N", option_count, COST(plan.keep), "3", "as for mount", false},
    {"mirror-every", "N", option_count, COST(plan.mirror_every), "1", "as for mount", false},
    {"trash", "TIME", option_duration, COST(plan.trash), "1d", "as for mount", false},
    {"versions-after", "TIME", option_duration, COST(plan.versions), NULL,
     "how long a versioned bucket keeps what is deleted, such as 7d", false},
    {"runs", "N", option_count, COST(plan.runs), "1", "how many such runs", false},
    {0},
};

static int check_plan(const struct plan *plan, struct error *error)
{
    if (!(plan->parameters > 0 && plan->save_every > 0 && plan->duration > 0))
        return error_set(error, -EINVAL,
                         "--estimate needs --parameters, --save-every and --duration");
    if (plan->save_every < SECOND || plan->duration < plan->save_every)
        return error_set(error, -EINVAL,
                         "--save-every must be from 1s up to --duration; a bare number is seconds");
    double saves = (double)plan->duration / (double)plan->save_every;
    if (plan->parameters * ESTIMATE_HIGH_BYTES * saves * plan->runs > MAX_ARCHIVE_BYTES)
        return error_set(error, -EINVAL, "the plan writes more than 9 EB; check its units");
    return 0;
}

static int check_usage(const struct invocation *invocation, struct error *error)
{
    const struct cost_arguments *arguments = (struct cost_arguments *)invocation->arguments;
    if (arguments->html && (arguments->common.json || arguments->estimate))
        return error_set(error, -EINVAL, "--html goes with neither --json nor --estimate");
    if (arguments->estimate && operand(invocation, 0))
        return error_set(error, -EINVAL, "--estimate takes no ARCHIVE");
    if (arguments->estimate)
        return check_plan(&arguments->plan, error);
    for (const struct option_spec *option = options; option->name; option++)
        if (option->offset >= COST(plan) &&
            g_hash_table_contains(invocation->line.given, option->name))
            return error_set(error, -EINVAL, "--%s needs --estimate", option->name);
    return operand(invocation, 0) ? 0 : error_set(error, -EINVAL, "ARCHIVE is missing");
}

static void show(const struct cost_arguments *arguments, const json_t *result)
{
    if (arguments->common.json) {
        /* Limit the digits, to hide the rounding errors of sums. */
        json_dumpf(result, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(12));
        putchar('\n');
    } else if (arguments->html) {
        g_autofree char *page = report_html(result);
        (void)fputs(page, stdout);
    } else {
        (arguments->estimate ? cost_print_estimate : cost_print_report)(result);
    }
}

static int report_on(const struct invocation *invocation, const struct prices *prices,
                     json_t **report, struct error *error)
{
    auto_target struct target target = {0};
    int status = target_open(invocation, &target, error);
    if (status != EXIT_DONE)
        return status;
    auto_inventory struct inventory inventory = {0};
    if (inventory_take(target.store, target.path, &inventory, error) < 0)
        return EXIT_FAILED;
    g_autofree char *subject = path_join(target.store->location, target.path);
    *report = report_new(subject, &inventory, prices);
    return EXIT_DONE;
}

static int run_cost(struct invocation *invocation, struct error *error)
{
    const struct cost_arguments *arguments = (struct cost_arguments *)invocation->arguments;
    struct prices prices;
    if (check_usage(invocation, error) < 0 || prices_load(&arguments->common, &prices, error) < 0)
        return EXIT_USAGE;
    json_auto_t *result = arguments->estimate ? estimate_new(&arguments->plan, &prices) : NULL;
    int status = result ? EXIT_DONE : report_on(invocation, &prices, &result, error);
    if (status == EXIT_DONE)
        show(arguments, result);
    return status;
}

const struct command command_cost = {
    .name = "cost",
    .operands = {"ARCHIVE"},
    .optional_operands = 1,
    .summary = "show what an archive costs, and what could be saved",
    .description =
        "Gives bytes and dollars a month by run, owner and storage class, with trash, unfinished\n"
        "uploads and old versions, and what gc, finish and lifecycle would save. ARCHIVE is any\n"
        "bucket or directory, whoever filled it, or a path in a mount. It only reads.",
    .options = options,
    .arguments_size = sizeof(struct cost_arguments),
    .run = run_cost,
};
