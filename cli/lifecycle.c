#include "admin/lifecycle/apply.h"

#include <errno.h>

#include "base/scope.h"
#include "base/text.h"
#include "cli/output.h"
#include "cli/target.h"

#define MAX_DAYS 36500

struct lifecycle_arguments {
    struct arguments common;
    struct actions actions;
    bool include_foreign;
    bool apply;
    bool terraform;
};

static int option_age(const char *text, void *field, struct error *error)
{
    char *unit;
    guint64 count = g_ascii_strtoull(text, &unit, 10);
    guint64 days = MIN(count, MAX_DAYS + 1) * (g_ascii_tolower(*unit) == 'y' ? 365 : 1);
    bool never = g_ascii_strcasecmp(text, "never") == 0;
    if (!never && (!g_regex_match_simple("^\\d+(d|days?|y|years?)?$", text, G_REGEX_CASELESS, 0) ||
                   days < 1 || days > MAX_DAYS))
        return error_set(error, -EINVAL,
                         "'%s' is neither 1 to %d whole days, such as 30d or 1y, nor 'never'", text,
                         MAX_DAYS);
    *(unsigned *)field = (unsigned)days;
    return 0;
}

static void print_rules(const struct schedule *schedule)
{
    struct table table = table_new("lll");
    table_add_cells(&table, "RULE", "COVERS", "DOES", NULL);
    for (size_t i = 0; i < SCHEDULE_RULES; i++) {
        const struct rule *rule = &schedule->rules[i];
        g_autofree char *text = rule_text(rule);
        if (!rule_is_empty(rule))
            table_add_cells(&table, rule->id, rule->covers, text, NULL);
    }
    table_print(&table, stdout);
    (void)fflush(stdout);
}

static int visit_bucket(struct store *store, const struct schedule *schedule, bool apply,
                        struct error *error)
{
    auto_bucket_rules struct bucket_rules rules = {0};
    int rc = lifecycle_read(store, schedule, &rules, error);
    if (rc < 0)
        return rc;
    FOR_EACH (char, id, rules.hazards) {
        g_autofree char *shown = text_printable(id);
        (void)fprintf(stderr,
                      "warning: the bucket's rule '%s' covers ckptfs's records, and a mount fails "
                      "once they are deleted or cold; give it a filter that spares them\n",
                      shown);
    }
    if (apply && !rules.in_place)
        rc = lifecycle_apply(store, schedule, &rules, error);
    if (rc == -ENOTRECOVERABLE) {
        g_autofree char *shown = text_printable(rules.stored.xml ?: "none");
        (void)fprintf(stderr, "the bucket's rules were: %s\n", shown);
    }
    if (rc == 0)
        printf("%s, beside %u other rule%s of the bucket\n",
               rules.in_place ? "in place"
               : apply        ? "applied and read back"
                              : "--apply would put these in place",
               rules.other_count, rules.other_count == 1 ? "" : "s");
    return rc;
}

static int run_lifecycle(struct invocation *invocation, struct error *error)
{
    const struct lifecycle_arguments *arguments =
        (struct lifecycle_arguments *)invocation->arguments;
    if (arguments->apply && arguments->terraform) {
        error_set(error, -EINVAL, "give --apply or --terraform, not both");
        return EXIT_USAGE;
    }
    auto_target struct target target = {0};
    int status = target_locate(invocation, &target, error);
    if (status != EXIT_DONE)
        return status;
    auto_schedule struct schedule schedule = {0};
    if (schedule_make(target.config->location, target.path, &arguments->actions,
                      arguments->include_foreign, &schedule, error) < 0)
        return EXIT_USAGE;
    if (arguments->terraform) {
        g_autofree char *resource = schedule_terraform(&schedule);
        (void)fputs(resource, stdout);
        return EXIT_DONE;
    }
    if (store_open(target.config, &target.store, error) < 0)
        return EXIT_FAILED;
    print_rules(&schedule);
    int rc = visit_bucket(target.store, &schedule, arguments->apply, error);
    if (rc == 0 && target.store->endpoint &&
        (arguments->actions.instant || arguments->actions.deep))
        print_warning("a store other than AWS may accept a storage class that it lacks, and then "
                      "move nothing; `ckptfs cost` shows the classes in use");
    return exit_status(rc);
}

#define LIFECYCLE(field) offsetof(struct lifecycle_arguments, field)

static const struct option_spec options[] = {
    {"apply", NULL, option_flag, LIFECYCLE(apply), NULL,
     "merge the rules with the bucket's, rather than only print", false},
    {"terraform", NULL, option_flag, LIFECYCLE(terraform), NULL,
     "print them as a Terraform resource", false},
    {"instant-after", "DAYS", option_age, LIFECYCLE(actions.instant),
     G_STRINGIFY(SCHEDULE_INSTANT_DAYS) "d", "move data to Glacier Instant Retrieval", false},
    {"deep-after", "DAYS", option_age, LIFECYCLE(actions.deep), G_STRINGIFY(SCHEDULE_DEEP_DAYS) "d",
     "move data to Deep Archive, where reading needs a restore", false},
    {"expire-after", "DAYS", option_age, LIFECYCLE(actions.expire), "never",
     "delete checkpoints that are not pinned, for good", false},
    {"versions-after", "DAYS", option_age, LIFECYCLE(actions.versions), "7d",
     "delete old versions, and then their delete markers", false},
    {"uploads-after", "DAYS", option_age, LIFECYCLE(actions.uploads), "7d",
     "abort unfinished uploads, whoever began them", false},
    {"include-foreign", NULL, option_flag, LIFECYCLE(include_foreign), NULL,
     "also move objects over 64 MiB that lack ckptfs's tags", false},
    OPTIONS_STORE,
    {0},
};

const struct command command_lifecycle = {
    .name = "lifecycle",
    .operands = {"ARCHIVE"},
    .summary = "have S3 move old data to cheaper storage",
    .description =
        "Prints or applies lifecycle rules for ARCHIVE, or for a path in a mount. They "
        "spare the\n"
        "current records. DAYS is such as 30d or 1y, or 'never' to leave that action out.",
    .options = options,
    .arguments_size = sizeof(struct lifecycle_arguments),
    .run = run_lifecycle,
};
