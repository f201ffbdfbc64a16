#include "cli/cost_tables.h"

#include "admin/cost/report.h"
#include "base/text.h"
#include "cli/output.h"

#define MAX_ROWS 100

static void add_dollars(struct table *table, const json_t *object, const char *key)
{
    g_autofree char *text = price_text(report_number(object, key));
    table_add(table, "%s", text);
}

static void add_size(struct table *table, const json_t *object, const char *key)
{
    g_autofree char *text = field_size(object, key);
    table_add(table, "%s", text);
}

static void print_rows(const json_t *report, const char *key, const char *heading)
{
    const json_t *rows = json_object_get(report, key);
    bool runs = g_str_equal(key, "runs");
    struct table table = table_new(runs ? "lrrrrrr" : "lrrrrr");
    table_add_cells(&table, heading, runs ? "CHECKPOINTS" : "OBJECTS", "SIZE", "STORAGE",
                    "REQUESTS", "A MONTH", runs ? "FINISH SAVES" : NULL, NULL);
    for (size_t i = 0; i < MIN(json_array_size(rows), MAX_ROWS); i++) {
        const json_t *row = json_array_get(rows, i);
        table_add(&table, "%s", field_text(row, "name"));
        table_add(&table, "%lld", field_number(row, runs ? "checkpoints" : "objects"));
        add_size(&table, row, "bytes");
        add_dollars(&table, row, "storage_dollars");
        add_dollars(&table, row, "request_dollars");
        add_dollars(&table, row, "dollars");
        if (runs)
            add_dollars(&table, row, "finish_saves_dollars");
    }
    table_print(&table, stdout);
    if (json_array_size(rows) > MAX_ROWS)
        printf("and %zu more, which --json and --html show\n", json_array_size(rows) - MAX_ROWS);
    putchar('\n');
}

static void print_savings(const json_t *report)
{
    struct table table = table_new("lrr");
    table_add_cells(&table, "BY ITSELF", "SAVES A MONTH", "COSTS ONCE", NULL);
    size_t index;
    json_t *saving;
    json_array_foreach (json_object_get(report, "savings"), index, saving) {
        table_add(&table, "%s", field_text(saving, "description"));
        add_dollars(&table, saving, "dollars");
        add_dollars(&table, saving, "one_time_dollars");
    }
    table_print(&table, stdout);
    putchar('\n');
}

void cost_print_report(const json_t *report)
{
    const json_t *total = json_object_get(report, "total");
    if (field_number(total, "objects") > 0) {
        print_rows(report, "runs", "RUN");
        print_rows(report, "owners", "OWNER");
        print_rows(report, "classes", "CLASS");
        print_rows(report, "contents", "CONTENT");
        print_savings(report);
    }
    g_autofree char *archive = text_printable(field_text(report, "archive"));
    g_autofree char *size = field_size(total, "bytes");
    g_autofree char *dollars = price_text(report_number(total, "dollars"));
    g_autofree char *hidden = price_text(report_number(total, "hidden_dollars"));
    printf("%s: %s (%.1f billed GB) for %s a month, of which %s is hidden\n", archive, size,
           report_number(total, "bytes") / report_number(report, "gb_bytes"), dollars, hidden);
    size_t index;
    json_t *note;
    json_array_foreach (json_object_get(report, "notes"), index, note) {
        g_autofree char *text = text_printable(json_string_value(note));
        puts(text);
    }
}

void cost_print_estimate(const json_t *estimate)
{
    static const struct {
        const char *label;
        const char *key;
        void (*add)(struct table *table, const json_t *object, const char *key);
    } lines[] = {
        {"one checkpoint", "checkpoint_bytes", add_size},
        {"local disk for one run", "local_bytes", add_size},
        {"upload a second for one run", "upload_rate", add_size},
        {"archive at its peak, with trash", "peak_bytes", add_size},
        {"archive at the end", "archived_bytes", add_size},
        {"storage while training, in all", "training_dollars", add_dollars},
        {"  more for old versions", "version_dollars", add_dollars},
        {"  more for minimum durations", "early_deletion_dollars", add_dollars},
        {"requests, in all", "request_dollars", add_dollars},
        {"a month afterwards, in Standard", "standard_dollars", add_dollars},
        {"  in Glacier Instant Retrieval", "instant_dollars", add_dollars},
        {"    for its minimum duration", "instant_minimum_dollars", add_dollars},
        {"  in Deep Archive", "deep_dollars", add_dollars},
        {"    for its minimum duration", "deep_minimum_dollars", add_dollars},
        {"  after finish, as 16-bit weights", "finished_dollars", add_dollars},
    };
    const json_t *ends[] = {json_object_get(estimate, "low"), json_object_get(estimate, "high")};
    printf("Each run saves %lld times, mirrors %lld and ends with %lld in the archive.\n\n",
           field_number(estimate, "saves"), field_number(estimate, "mirrored"),
           field_number(estimate, "retained"));
    struct table table = table_new("lrr");
    table_add(&table, "BYTES A PARAMETER");
    for (size_t end = 0; end < G_N_ELEMENTS(ends); end++)
        table_add(&table, "%lld", field_number(ends[end], "bytes_per_parameter"));
    for (size_t i = 0; i < G_N_ELEMENTS(lines); i++) {
        table_add(&table, "%s", lines[i].label);
        for (size_t end = 0; end < G_N_ELEMENTS(ends); end++)
            lines[i].add(&table, ends[end], lines[i].key);
    }
    table_print(&table, stdout);
    printf("\nA billed GB is %lld bytes, and a month 30 days.\n",
           field_number(estimate, "gb_bytes"));
}
