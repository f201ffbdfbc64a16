#include <errno.h>

#include "base/text.h"
#include "cli/client.h"
#include "cli/output.h"
#include "cli/prices.h"
#include "fs/control/protocol.h"

/* The pause between checks grows, because each costs a request for every object and a restore takes
 * hours. */
#define FIRST_PAUSE SECOND
#define LONGEST_PAUSE (5 * MINUTE)

struct restore_arguments {
    struct arguments common;
    unsigned days;
    enum store_tier tier;
    bool wait;
    bool dry_run;
};

static int parse_tier(const char *text, void *field, struct error *error)
{
    for (enum store_tier tier = 0; tier < STORE_TIER_COUNT; tier++)
        if (g_ascii_strcasecmp(text, store_tier_name(tier)) == 0) {
            *(enum store_tier *)field = tier;
            return 0;
        }
    return error_set(error, -EINVAL, "'%s' is not standard, bulk or expedited", text);
}

/* `*classes` is the caller's. */
static int call(struct client *client, const struct restore_arguments *arguments, bool request,
                json_t **classes, struct error *error)
{
    json_decref(client->options);
    client->options = json_pack("{sI ss sb}", "days", (json_int_t)arguments->days, "tier",
                                store_tier_name(arguments->tier), "request", request);
    json_auto_t *result = NULL;
    int rc = client_call(client, "restore", arguments->common.timeout, &result, error);
    *classes = json_incref(json_object_get(result, "classes"));
    return rc;
}

static json_t *count(const json_t *classes, const char *state)
{
    json_int_t objects = 0;
    json_int_t bytes = 0;
    for (size_t i = 0; i < json_array_size(classes); i++) {
        const json_t *share = json_array_get(classes, i);
        if (g_str_equal(field_text(share, "state"), state)) {
            objects += field_number(share, "objects");
            bytes += field_number(share, "bytes");
        }
    }
    return json_pack("{sI sI}", "objects", objects, "bytes", bytes);
}

static long long objects_of(const json_t *report, const char *state)
{
    return field_number(json_object_get(report, state), "objects");
}

static json_t *count_all(const json_t *classes)
{
    return json_pack("{so so so so}", "cold", count(classes, "cold"), "restoring",
                     count(classes, "restoring"), "restored", count(classes, "restored"), "missing",
                     count(classes, "missing"));
}

static int add_quote(const struct restore_arguments *arguments, const struct prices *prices,
                     const json_t *share, struct restore_quote *sum, struct error *error)
{
    struct restore_quote quote;
    const char *state = field_text(share, "state");
    enum store_class storage = store_class_named(field_text(share, "class"));
    if (!price_restore(prices, storage, arguments->tier, (uint64_t)field_number(share, "bytes"),
                       (uint64_t)field_number(share, "objects"), arguments->days, &quote))
        return error_set(error, -EINVAL, "%s has no %s restore; choose another --tier",
                         store_class_name(storage), store_tier_name(arguments->tier));
    if (g_str_equal(state, "cold")) {
        sum->retrieval += quote.retrieval;
        sum->requests += quote.requests;
    }
    /* A restore in progress is already paid for. For restored objects, only the longer life of the
     * copy costs anything. */
    if (!g_str_equal(state, "restoring"))
        sum->copy += quote.copy;
    if (!g_str_equal(state, "restored"))
        sum->delay = MAX(sum->delay, quote.delay);
    return 0;
}

static int make_report(const struct restore_arguments *arguments, const struct prices *prices,
                       const json_t *classes, json_t **report, struct error *error)
{
    struct restore_quote sum = {0};
    for (size_t i = 0; i < json_array_size(classes); i++) {
        int rc = add_quote(arguments, prices, json_array_get(classes, i), &sum, error);
        if (rc < 0)
            return rc;
    }
    g_autofree char *tier = g_ascii_strdown(store_tier_name(arguments->tier), -1);
    *report = count_all(classes);
    json_object_update_new(
        *report,
        json_pack("{ss sI s{sf sf sf sf} sI sb sb}", "tier", tier, "days",
                  (json_int_t)arguments->days, "dollars", "retrieval", sum.retrieval, "requests",
                  sum.requests, "copy", sum.copy, "total", sum.retrieval + sum.requests + sum.copy,
                  "delay_seconds", (json_int_t)(sum.delay / SECOND), "dry_run", arguments->dry_run,
                  "readable", objects_of(*report, "cold") + objects_of(*report, "restoring") == 0));
    return 0;
}

static void print_share(const json_t *report, const char *state, const char *label)
{
    long long objects = objects_of(report, state);
    g_autofree char *size = field_size(json_object_get(report, state), "bytes");
    if (objects > 0)
        printf("%s: %lld object%s (%s)\n", label, objects, objects == 1 ? "" : "s", size);
}

static char *dollars_text(const json_t *report, const char *key)
{
    return price_text(json_real_value(json_object_get(json_object_get(report, "dollars"), key)));
}

static void print_report(const struct restore_arguments *arguments, const json_t *report)
{
    bool pending = !field_flag(report, "readable");
    print_share(report, "missing", "missing from the archive, which no restore mends");
    if (!pending && objects_of(report, "restored") == 0) {
        puts("nothing needs a restore");
        return;
    }
    print_share(report, "cold", arguments->dry_run ? "would request" : "requested");
    print_share(report, "restoring", "under way");
    print_share(report, "restored", "readable already");
    g_autofree char *total = dollars_text(report, "total");
    g_autofree char *retrieval = dollars_text(report, "retrieval");
    g_autofree char *requests = dollars_text(report, "requests");
    g_autofree char *copy = dollars_text(report, "copy");
    printf("expected cost: %s (retrieval %s, requests %s, a readable copy for %u day%s %s)\n",
           total, retrieval, requests, arguments->days, arguments->days == 1 ? "" : "s", copy);
    g_autofree char *delay = text_duration(field_number(report, "delay_seconds") * SECOND);
    if (pending)
        printf("expected delay: up to %s at the %s tier\n", delay, field_text(report, "tier"));
    (void)fflush(stdout);
}

static int await_readable(struct client *client, const struct restore_arguments *arguments,
                          int64_t began, struct error *error)
{
    int64_t timeout = arguments->common.timeout;
    for (int64_t pause = FIRST_PAUSE;; pause = MIN(2 * pause, LONGEST_PAUSE)) {
        json_auto_t *classes = NULL;
        int rc = call(client, arguments, false, &classes, error);
        /* The wait takes hours, so keep going through an outage of the archive. */
        if (rc < 0 && rc != -ETIMEDOUT)
            return rc;
        json_auto_t *counts = count_all(classes);
        long long left = objects_of(counts, "cold") + objects_of(counts, "restoring");
        if (rc == 0 && left == 0)
            return 0;
        int64_t spare = timeout == CONTROL_NO_TIMEOUT ? pause : began + timeout - clock_steady();
        if (spare <= 0)
            return rc < 0 ? rc
                          : error_set(error, -ETIMEDOUT,
                                      "timed out with %lld still cold; the restore goes on", left);
        clock_sleep(MIN(pause, spare));
    }
}

static int restore(const struct invocation *invocation, const struct prices *prices,
                   struct error *error)
{
    const struct restore_arguments *arguments = (const void *)invocation->arguments;
    int64_t began = clock_steady();
    auto_client struct client client = {0};
    json_auto_t *classes = NULL;
    json_auto_t *requested = NULL;
    json_auto_t *report = NULL;
    int rc = client_locate(&client, operand(invocation, 0), FOLLOW_SYMLINK, error);
    if (rc == 0)
        rc = call(&client, arguments, false, &classes, error);
    if (rc == 0)
        rc = make_report(arguments, prices, classes, &report, error);
    if (rc == 0 && !arguments->dry_run && json_array_size(classes) > 0)
        rc = call(&client, arguments, true, &requested, error);
    if (rc != 0)
        return rc;

    if (!arguments->common.json)
        print_report(arguments, report);
    if (arguments->wait && !field_flag(report, "readable")) {
        rc = await_readable(&client, arguments, began, error);
        json_object_set_new(report, "readable", json_boolean(rc == 0));
        if (rc == 0 && !arguments->common.json)
            puts("all of it is readable now");
    }
    if (arguments->common.json)
        print_json(report);
    return rc;
}

static int run_restore(struct invocation *invocation, struct error *error)
{
    const struct restore_arguments *arguments = (const void *)invocation->arguments;
    if (arguments->wait && arguments->dry_run) {
        error_set(error, -EINVAL, "--dry-run requests nothing, so there is nothing to --wait for");
        return EXIT_USAGE;
    }
    struct prices prices;
    if (prices_load(&arguments->common, &prices, error) < 0)
        return EXIT_USAGE;
    return exit_status(restore(invocation, &prices, error));
}

#define OWN(field) offsetof(struct restore_arguments, field)

const struct command command_restore = {
    .name = "restore",
    .operands = {"PATH"},
    .summary = "make cold data readable again",
    .description =
        "Asks the archive for a readable copy of all that is cold under PATH, and prints the\n"
        "expected cost and delay. Repeating it extends the days of what is restored.",
    .options =
        (const struct option_spec[]){
            {"days", "N", option_count, OWN(days), "7", "how long the copy lasts", false},
            {"tier", "TIER", parse_tier, OWN(tier), "standard",
             "standard, bulk (slower and cheaper) or expedited", false},
            {"wait", NULL, option_flag, OWN(wait), NULL, "return when all can be read", false},
            {"dry-run", NULL, option_flag, OWN(dry_run), NULL, "only print the cost and delay",
             false},
            OPTION_PRICES,
            OPTION_JSON,
            OPTION_TIMEOUT,
            {0},
        },
    .arguments_size = sizeof(struct restore_arguments),
    .run = run_restore,
};
