#include "cli/client.h"
#include <unistd.h>

#include "base/clock.h"
#include "cli/output.h"
#include "fs/metrics.h"

struct status_arguments {
    struct arguments common;
    bool watch;
    bool prometheus;
};

#define OWN(field) offsetof(struct status_arguments, field)
#define WATCH_INTERVAL SECOND
#define ADD_LINE(table, label, ...) (table_add(table, label), table_add(table, __VA_ARGS__))

static void add_mount(struct table *table, const json_t *status)
{
    ADD_LINE(table, "mountpoint", "%s (%snode %s, daemon %lld)", field_text(status, "mountpoint"),
             field_flag(status, "read_only") ? "read-only, " : "", field_text(status, "node"),
             field_number(status, "pid"));
    ADD_LINE(table, "archive", "%s", field_text(status, "archive"));
    ADD_LINE(table, "cache", "%s", field_text(status, "cache"));
    ADD_LINE(table, "data path", "%s: %s", field_text(status, "data_path"),
             field_text(status, "data_path_reason"));
    const json_t *lent = json_object_get(status, "preload");
    if (field_number(lent, "files_read") + field_number(lent, "files_written") > 0)
        ADD_LINE(table, "preload", "in use: %lld files written and %lld read at the disk's speed",
                 field_number(lent, "files_written"), field_number(lent, "files_read"));
    const json_t *tasks = json_object_get(status, "tasks");
    if (field_number(tasks, "count") > 0)
        ADD_LINE(table, "ckptfs run", "%lld running%s", field_number(tasks, "count"),
                 field_flag(tasks, "transient") ? "; the last will unmount" : "");
    ADD_LINE(table, "policy", "keep %lld, mirror every %lld", field_number(status, "keep"),
             field_number(status, "mirror_every"));
}

static void add_space(struct table *table, const json_t *space)
{
    g_autofree char *used = field_size(space, "used_bytes");
    g_autofree char *available = field_size(space, "free_bytes");
    g_autofree char *limit = field_size(space, "limit_bytes");
    g_autofree char *reserve = field_size(space, "reserve_bytes");
    ADD_LINE(table, "space", "%s used (limit: %s), %s free, %s wanted for the next save", used,
             field_number(space, "limit_bytes") ? limit : "none", available, reserve);
    g_autofree char *replicas = field_size(space, "replica_bytes");
    if (field_number(space, "replica_bytes") > 0)
        ADD_LINE(table, "replica space", "%s, which is freed if a save needs it", replicas);
    if (json_is_integer(json_object_get(space, "free_inodes")))
        ADD_LINE(table, "inodes", "%lld free", field_number(space, "free_inodes"));
}

static void add_disk(struct table *table, const json_t *disk)
{
    const json_t *lost = json_object_get(disk, "lost");
    long long errors = field_number(disk, "errors");
    if (errors > 0)
        ADD_LINE(table, "disk", "%lld failed write%s; the last: %s", errors, errors == 1 ? "" : "s",
                 field_text(disk, "last_error"));
    if (*field_text(disk, "index_error"))
        ADD_LINE(table, "index", "failing: %s", field_text(disk, "index_error"));
    for (size_t i = 0; i < json_array_size(lost); i++)
        ADD_LINE(table, "torn", "%s: %s", field_text(json_array_get(lost, i), "path"),
                 field_text(json_array_get(lost, i), "why"));
}

static void add_checkpoints(struct table *table, json_t *counts)
{
    g_autoptr(GString) text = g_string_new(NULL);
    const char *kind;
    json_t *count;
    json_object_foreach (counts, kind, count) {
        if (json_integer_value(count) > 0)
            g_string_append_printf(text, "%s%lld %s", text->len ? ", " : "",
                                   json_integer_value(count), kind);
    }
    ADD_LINE(table, "checkpoints", "%s", text->len ? text->str : "none");
}

static void add_backlog(struct table *table, const json_t *backlog)
{
    long long items = field_number(backlog, "items");
    g_autofree char *size = field_size(backlog, "bytes");
    const char *uploading = field_text(backlog, "uploading");
    if (items == 0)
        ADD_LINE(table, "backlog", "none");
    else
        ADD_LINE(table, "backlog", "%lld item%s, %s%s%s", items, items == 1 ? "" : "s", size,
                 *uploading ? "; uploading " : "", uploading);
}

static void add_transfer(struct table *table, const json_t *transfer)
{
    g_autofree char *up = field_size(transfer, "uploaded_bytes");
    g_autofree char *up_rate = field_size(transfer, "upload_rate");
    g_autofree char *down = field_size(transfer, "downloaded_bytes");
    g_autofree char *down_rate = field_size(transfer, "download_rate");
    ADD_LINE(table, "uploaded", "%s, now %s/s", up, up_rate);
    ADD_LINE(table, "downloaded", "%s, now %s/s", down, down_rate);
    g_autofree char *shared = field_size(transfer, "shared_bytes");
    if (field_number(transfer, "shared_bytes") > 0)
        ADD_LINE(table, "from peers", "%s of archived files", shared);
    ADD_LINE(table, "requests", "%lld, %lld retried", field_number(transfer, "requests"),
             field_number(transfer, "retries"));
}

/* A daemon that is older than this command knows no replicas. */
static void add_risk(struct table *table, const json_t *risk, const json_t *unreplicated)
{
    const json_t *exposed = unreplicated ? unreplicated : risk;
    long long count = field_number(exposed, "checkpoints");
    long long replicated = field_number(risk, "checkpoints") - count;
    g_autofree char *size = field_size(exposed, "bytes");
    g_autofree char *since = field_age(exposed, "since");
    if (count == 0)
        ADD_LINE(table, "at risk", "nothing");
    else
        ADD_LINE(table, "at risk", "%lld checkpoint%s (%s) on this disk only, the first saved %s",
                 count, count == 1 ? "" : "s", size, since);
    if (replicated > 0)
        ADD_LINE(
            table, "replicated",
            "the work of %lld checkpoint%s is not archived, but would survive the loss of a node",
            replicated, replicated == 1 ? "" : "s");
}

static void add_replicas(struct table *table, const json_t *saves)
{
    for (size_t i = 0; i < json_array_size(saves); i++) {
        const json_t *save = json_array_get(saves, i);
        ADD_LINE(table, "replicas", "%s: %s", field_text(save, "path"),
                 field_flag(save, "safe") ? "complete" : field_text(save, "why"));
    }
}

/* Adds a line for each run whose policy differs from the mount's. */
static void add_runs(struct table *table, const json_t *status)
{
    const json_t *runs = json_object_get(status, "runs");
    for (size_t i = 0; i < json_array_size(runs); i++) {
        const json_t *run = json_array_get(runs, i);
        if (field_number(run, "keep") != field_number(status, "keep") ||
            field_number(run, "mirror_every") != field_number(status, "mirror_every"))
            ADD_LINE(table, "policy", "/%s: keep %lld, mirror every %lld", field_text(run, "run"),
                     field_number(run, "keep"), field_number(run, "mirror_every"));
    }
}

static void add_jobs(struct table *table, const json_t *jobs)
{
    for (size_t i = 0; i < json_array_size(jobs); i++) {
        const json_t *job = json_array_get(jobs, i);
        ADD_LINE(table, "job", "%s on /%s: rank %lld of %lld nodes", field_text(job, "job"),
                 field_text(job, "run"), field_number(job, "rank"), field_number(job, "nodes"));
        const json_t *peers = json_object_get(job, "peers");
        const char *trouble = field_text(peers, "trouble");
        if (field_flag(job, "reads_only"))
            ADD_LINE(table, "peers", "listening on %s; they share their downloads",
                     field_text(peers, "address"));
        else if (json_is_object(peers))
            ADD_LINE(table, "peers", "listening on %s; %s", field_text(peers, "address"),
                     *trouble ? trouble : "all are in touch");
        add_replicas(table, json_object_get(json_object_get(peers, "replicas"), "saves"));
        const json_t *waiting = json_object_get(job, "waiting");
        for (size_t j = 0; j < json_array_size(waiting); j++) {
            const json_t *save = json_array_get(waiting, j);
            ADD_LINE(table, "uncommitted", "%s: %s%s", field_text(save, "path"),
                     field_text(save, "why"), field_flag(save, "stalled") ? " (stalled)" : "");
        }
    }
}

static void add_trouble(struct table *table, const json_t *conflicts, const json_t *last_error)
{
    for (size_t i = 0; i < json_array_size(conflicts); i++)
        ADD_LINE(table, "conflict", "%s", json_string_value(json_array_get(conflicts, i)));
    g_autofree char *when = field_age(last_error, "at");
    if (json_is_object(last_error))
        ADD_LINE(table, "last error", "%s: %s", when, field_text(last_error, "message"));
    else
        ADD_LINE(table, "last error", "none");
}

static void print_table(const json_t *status)
{
    struct table table = table_new("ll");
    add_mount(&table, status);
    add_runs(&table, status);
    add_space(&table, json_object_get(status, "space"));
    add_disk(&table, json_object_get(status, "disk"));
    add_checkpoints(&table, json_object_get(status, "checkpoints"));
    if (field_number(status, "doubtful") > 0)
        ADD_LINE(&table, "doubtful", "%lld of those; `ckptfs ls` says why",
                 field_number(status, "doubtful"));
    add_backlog(&table, json_object_get(status, "backlog"));
    add_transfer(&table, json_object_get(status, "transfer"));
    add_risk(&table, json_object_get(status, "at_risk"), json_object_get(status, "unreplicated"));
    add_jobs(&table, json_object_get(status, "jobs"));
    add_trouble(&table, json_object_get(status, "conflicts"),
                json_object_get(status, "last_error"));
    table_print(&table, stdout);
}

static void print_status(const struct status_arguments *arguments, const json_t *status)
{
    g_autofree char *metrics = arguments->prometheus ? metrics_render(status) : NULL;
    bool redraws = arguments->watch && isatty(STDOUT_FILENO) && !arguments->common.json;
    if (redraws)
        (void)fputs("\033[H\033[2J", stdout);
    if (metrics)
        (void)fputs(metrics, stdout);
    else if (!arguments->common.json)
        print_table(status);
    else if (arguments->watch)
        json_dumpf(status, stdout, JSON_COMPACT);
    else
        print_json(status);
    if (arguments->watch && !redraws)
        putchar('\n');
}

static int run_status(struct invocation *invocation, struct error *error)
{
    const struct status_arguments *arguments = (const void *)invocation->arguments;
    if (arguments->prometheus && arguments->common.json) {
        error_set(error, -EINVAL, "give either --json or --prometheus");
        return EXIT_USAGE;
    }
    for (;;) {
        json_auto_t *status = NULL;
        if (client_run(invocation, "status", FOLLOW_SYMLINK, &status, error) < 0)
            return EXIT_FAILED;
        print_status(arguments, status);
        if (!arguments->watch || fflush(stdout) != 0)
            return EXIT_DONE;
        clock_sleep(WATCH_INTERVAL);
    }
}

const struct command command_status = {
    .name = "status",
    .operands = {"PATH"},
    .summary = "show space, backlog, rates and the work at risk",
    .description = "Shows the mount that holds PATH: its data path, space, upload backlog, "
                   "transfer rates, the\n"
                   "work that would be lost with this machine, and the last error.",
    .options =
        (const struct option_spec[]){{"watch", NULL, option_flag, OWN(watch), NULL,
                                      "show it again every second; with --json, a line each time",
                                      false},
                                     {"prometheus", NULL, option_flag, OWN(prometheus), NULL,
                                      "print the metrics that --metrics serves", false},
                                     OPTION_JSON,
                                     {0}},
    .arguments_size = sizeof(struct status_arguments),
    .run = run_status,
};
