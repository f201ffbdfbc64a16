#include "fs/metrics.h"

#include <glib.h>

#include "base/clock.h"

/* Metrics that are copied straight from a field of the status. */
static const struct {
    const char *name;
    const char *group;
    const char *field;
    const char *help;
} plain[] = {
    {"backlog_items", "backlog", "items", "Saves, files and directories that await upload."},
    {"backlog_bytes", "backlog", "bytes", "Bytes that await upload."},
    {"at_risk_bytes", "at_risk", "bytes", "Bytes of saves whose work is not archived."},
    {"unreplicated_bytes", "unreplicated", "bytes",
     "Bytes of saves that losing this node would lose."},
    {"replica_bytes", "space", "replica_bytes", "Bytes in the cache that only replica sets need."},
    {"cache_used_bytes", "space", "used_bytes", "Bytes in the cache."},
    {"cache_free_bytes", "space", "free_bytes", "Bytes free on the cache's disk."},
    {"cache_reserve_bytes", "space", "reserve_bytes", "Bytes wanted free for the next save."},
    {"disk_errors_total", "disk", "errors", "Writes that the cache's disk failed."},
    {"uploaded_bytes_total", "transfer", "uploaded_bytes", "Bytes sent to the archive."},
    {"downloaded_bytes_total", "transfer", "downloaded_bytes", "Bytes fetched from the archive."},
    {"shared_bytes_total", "transfer", "shared_bytes",
     "Bytes of archived files fetched from peers."},
    {"upload_bytes_per_second", "transfer", "upload_rate", "The rate of uploads now."},
    {"download_bytes_per_second", "transfer", "download_rate", "The rate of downloads now."},
    {"requests_total", "transfer", "requests", "Requests to the archive."},
    {"retries_total", "transfer", "retries", "Requests that were repeated."},
    {"doubtful_saves", NULL, "doubtful", "Saves that may have been cut short."},
    {"errors_total", NULL, "errors", "Faults of the archive, the disk or the --on-commit command."},
};

static void declare(GString *out, const char *name, const char *help)
{
    g_string_append_printf(out, "# HELP ckptfs_%s %s\n# TYPE ckptfs_%s %s\n", name, help, name,
                           g_str_has_suffix(name, "_total") ? "counter" : "gauge");
}

static void add_label(GString *out, const char *label, const char *value)
{
    g_autoptr(GString) text = g_string_new(value);
    g_string_replace(text, "\\", "\\\\", 0);
    g_string_replace(text, "\"", "\\\"", 0);
    g_string_replace(text, "\n", "\\n", 0);
    g_string_append_printf(out, "%s=\"%s\"", label, text->str);
}

static void add_labelled(GString *out, const char *name, const char *label, const char *value,
                         json_int_t number)
{
    g_string_append_printf(out, "ckptfs_%s{", name);
    add_label(out, label, value);
    g_string_append_printf(out, "} %lld\n", number);
}

static void add_single(GString *out, const char *name, const char *help, json_int_t number)
{
    declare(out, name, help);
    g_string_append_printf(out, "ckptfs_%s %lld\n", name, number);
}

static void add_counts(GString *out, const char *name, const char *help, const char *label,
                       json_t *counts)
{
    const char *key;
    json_t *count;
    declare(out, name, help);
    json_object_foreach (counts, key, count)
        add_labelled(out, name, label, key, json_integer_value(count));
}

/* 0 for a time that is null. */
static json_int_t age(const json_t *time)
{
    return json_is_integer(time) ? MAX(clock_wall() / SECOND - json_integer_value(time), 0) : 0;
}

static void add_ages(GString *out, const char *name, const char *help, const json_t *runs,
                     const char *field)
{
    declare(out, name, help);
    for (size_t i = 0; i < json_array_size(runs); i++) {
        const json_t *run = json_array_get(runs, i);
        const char *path = json_string_value(json_object_get(run, "run"));
        if (path && json_is_integer(json_object_get(run, field)))
            add_labelled(out, name, "run", *path ? path : ".", age(json_object_get(run, field)));
    }
}

static void add_info(GString *out, const json_t *status)
{
    static const char *const labels[] = {"version", "node", "archive", "mountpoint"};
    declare(out, "info", "What is mounted where.");
    for (size_t i = 0; i < G_N_ELEMENTS(labels); i++) {
        g_string_append(out, i ? "," : "ckptfs_info{");
        add_label(out, labels[i], json_string_value(json_object_get(status, labels[i])));
    }
    g_string_append(out, "} 1\n");
}

static json_int_t count_stalled(const json_t *jobs)
{
    json_int_t stalled = 0;
    for (size_t i = 0; i < json_array_size(jobs); i++) {
        const json_t *waiting = json_object_get(json_array_get(jobs, i), "waiting");
        for (size_t j = 0; j < json_array_size(waiting); j++)
            stalled += json_is_true(json_object_get(json_array_get(waiting, j), "stalled"));
    }
    return stalled;
}

static json_int_t count_out_of_touch(const json_t *jobs)
{
    json_int_t count = 0;
    for (size_t i = 0; i < json_array_size(jobs); i++) {
        const json_t *peers = json_object_get(json_array_get(jobs, i), "peers");
        count += json_is_string(json_object_get(peers, "trouble"));
    }
    return count;
}

static json_int_t count_replicas(const json_t *jobs)
{
    json_int_t most = 0;
    for (size_t i = 0; i < json_array_size(jobs); i++) {
        const json_t *replicas =
            json_object_get(json_object_get(json_array_get(jobs, i), "peers"), "replicas");
        most = MAX(most, json_integer_value(json_object_get(replicas, "count")));
    }
    return most;
}

char *metrics_render(const json_t *status)
{
    GString *out = g_string_new(NULL);
    const json_t *runs = json_object_get(status, "runs");
    add_info(out, status);
    add_ages(out, "newest_archived_age_seconds",
             "Time since a run's newest archived checkpoint was saved.", runs, "newest_archived");
    add_ages(out, "newest_saved_age_seconds", "Time since a run's newest checkpoint was saved.",
             runs, "newest_saved");
    add_counts(out, "tier_bytes", "Bytes of whole saves, by tier.", "tier",
               json_object_get(status, "tier_bytes"));
    add_counts(out, "checkpoints", "Saves, by tier or state.", "state",
               json_object_get(status, "checkpoints"));
    add_counts(out, "saves", "Whole saves, by what they would survive.", "safety",
               json_object_get(status, "safety"));
    for (size_t i = 0; i < G_N_ELEMENTS(plain); i++) {
        const json_t *group = plain[i].group ? json_object_get(status, plain[i].group) : status;
        add_single(out, plain[i].name, plain[i].help,
                   json_integer_value(json_object_get(group, plain[i].field)));
    }
    add_single(out, "at_risk_age_seconds", "Time since the oldest save at risk was made, or 0.",
               age(json_object_get(json_object_get(status, "at_risk"), "since")));
    add_single(out, "unreplicated_age_seconds",
               "Time since the oldest save that losing this node would lose was made, or 0.",
               age(json_object_get(json_object_get(status, "unreplicated"), "since")));
    add_single(out, "replicas", "How many other nodes should have a replica of this node's saves.",
               count_replicas(json_object_get(status, "jobs")));
    const json_t *disk = json_object_get(status, "disk");
    const json_t *inodes = json_object_get(json_object_get(status, "space"), "free_inodes");
    add_single(out, "disk_lost_saves", "Saves and files that the cache's disk failed to store.",
               (json_int_t)json_array_size(json_object_get(disk, "lost")));
    add_single(out, "index_failing", "Whether the last write of the index failed.",
               json_is_string(json_object_get(disk, "index_error")));
    if (json_is_integer(inodes))
        add_single(out, "cache_free_inodes", "Inodes free on the cache's disk.",
                   json_integer_value(inodes));
    add_single(out, "conflicts", "Paths that two nodes saved.",
               (json_int_t)json_array_size(json_object_get(status, "conflicts")));
    add_single(out, "stalled_saves", "Saves of many nodes that wait for one which is silent.",
               count_stalled(json_object_get(status, "jobs")));
    add_single(out, "jobs_out_of_touch", "Jobs of peers in which some node cannot be reached.",
               count_out_of_touch(json_object_get(status, "jobs")));
    add_single(out, "passthrough", "Whether the kernel reads and writes local files itself.",
               g_strcmp0(json_string_value(json_object_get(status, "data_path")), "passthrough") ==
                   0);
    return g_string_free(out, FALSE);
}
