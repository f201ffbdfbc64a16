#include "cli/finish_report.h"

#include "base/path.h"
#include "base/text.h"
#include "cli/finish_saves.h"
#include "cli/output.h"
#include "formats/export/export.h"

struct bill {
    uint64_t bytes;
    double month;
    double early; /* at most, since nothing tells when an object entered its class */
};

static void add_bytes(struct bill *bill, const struct prices *prices, enum store_class storage,
                      uint64_t bytes)
{
    bill->bytes += bytes;
    bill->month += price_month(prices, storage, (double)bytes);
    bill->early += price_early_removal(prices, storage, bytes, 0);
}

static void add_save(struct bill *bill, const struct prices *prices, const json_t *save)
{
    const char *name;
    const json_t *bytes;
    json_object_foreach (json_object_get(save, "storage"), name, bytes)
        add_bytes(bill, prices, store_class_named(name), (uint64_t)json_integer_value(bytes));
}

static json_t *describe_bill(const struct bill *bill)
{
    return json_pack("{sI sf}", "bytes", (json_int_t)bill->bytes, "dollars_per_month", bill->month);
}

static bool is_output(const struct finish_plan *plan, const char *path)
{
    g_autofree char *folder = path_join(plan->client->path, FINISH_FOLDER);
    return path_within(path, folder);
}

/* Of an exported checkpoint, only what the export discarded. */
static void add_losses(json_t *lost, const struct finish_plan *plan, const json_t *save)
{
    json_t *path = json_object_get(save, "path");
    for (const struct role *role = plan->roles; role < plan->roles + FINISH_ROLES; role++) {
        if (role->source != save)
            continue;
        const json_t *parts = json_object_get(role->receipt, "discarded");
        for (size_t i = 0; i < json_array_size(parts); i++) {
            json_t *loss = json_pack("{sO}", "path", path);
            json_object_update(loss, json_array_get(parts, i));
            json_array_append_new(lost, loss);
        }
        return;
    }
    json_array_append_new(lost, json_pack("{sO sn sI sn}", "path", path, "role", "bytes",
                                          (json_int_t)save_bytes(save), "names"));
}

json_t *finish_report(const struct finish_plan *plan, uint64_t new_bytes,
                      const struct prices *prices)
{
    struct bill before = {0}, after = {0}, trash = {0};
    uint64_t loose_bytes = (uint64_t)field_number(plan->survey, "loose_bytes");
    add_bytes(&before, prices, STORE_STANDARD, loose_bytes);
    add_bytes(&after, prices, STORE_STANDARD, loose_bytes + new_bytes);
    json_t *kept = json_array();
    json_t *trashed = json_array();
    json_t *lost = json_array();
    const json_t *save;
    FOR_EACH_SAVE (save, plan) {
        const char *path = field_text(save, "path");
        const char *why = field_text(save, "stays");
        if (field_flag(save, "archived"))
            add_save(&before, prices, save);
        add_save(*why ? &after : &trash, prices, save);
        if (!*why) {
            json_array_append_new(trashed, json_string(path));
            add_losses(lost, plan, save);
        } else if (!is_output(plan, path)) {
            json_array_append_new(kept, json_pack("{ss ss}", "path", path, "why", why));
        }
    }
    return json_pack("{ss sO? sO so so s{so sI sO sf} so so}", "run", plan->client->path, "best",
                     plan->roles[FINISH_BEST].receipt, "final", plan->roles[FINISH_FINAL].receipt,
                     "kept", kept, "lost", lost, "trash", "paths", trashed, "bytes",
                     (json_int_t)trash.bytes, "seconds",
                     json_object_get(plan->survey, "trash_seconds"), "early_removal_dollars",
                     trash.early, "before", describe_bill(&before), "after", describe_bill(&after));
}

static void print_line(const GString *line)
{
    g_autofree char *printable = text_printable(line->str);
    puts(printable);
}

static void print_role(const json_t *report, const char *name)
{
    const json_t *role = json_object_get(report, name);
    if (!json_is_object(role)) {
        printf("%s: the run names none; --best chooses one\n", name);
        return;
    }
    g_autoptr(GString) line = g_string_new(NULL);
    g_string_printf(line, "%s: %s", name, field_text(role, "checkpoint"));
    const json_t *metric = json_object_get(role, "metric");
    if (json_is_object(metric))
        g_string_append_printf(line, " (%s %g)",
                               *field_text(metric, "name") ? field_text(metric, "name") : "metric",
                               json_number_value(json_object_get(metric, "value")));
    g_autofree char *size = field_size(role, "bytes");
    if (*field_text(role, "weights"))
        g_string_append_printf(line, " -> %s (%s)", field_text(role, "weights"), size);
    else
        g_string_append_printf(line, " stays whole: %s", field_text(role, "not_exported"));
    print_line(line);
}

static void print_losses(const json_t *lost)
{
    g_autoptr(GString) line = g_string_new(NULL);
    for (size_t i = 0; i < json_array_size(lost); i++) {
        const json_t *loss = json_array_get(lost, i);
        const char *role = field_text(loss, "role");
        g_autofree char *size = field_size(loss, "bytes");
        g_autofree char *names = export_list_names(json_object_get(loss, "names"));
        if (!*role)
            g_string_printf(line, "would lose: all of %s (%s)", field_text(loss, "path"), size);
        else
            g_string_printf(line, "would lose: %s%s of %s (%s): %s",
                            g_str_equal(role, "weights") ? "a second copy" : role,
                            g_str_equal(role, "weights") ? "" : " state", field_text(loss, "path"),
                            size, names);
        print_line(line);
    }
}

static void print_trash(const json_t *trash, bool dry_run)
{
    size_t count = json_array_size(json_object_get(trash, "paths"));
    g_autofree char *size = field_size(trash, "bytes");
    if (count == 0) {
        puts("nothing to trash");
        return;
    }
    printf("%s %zu checkpoint%s (%s) in the trash, where `ckptfs undelete` finds %s for %g days\n",
           dry_run ? "would put" : "put", count, count == 1 ? "" : "s", size,
           count == 1 ? "it" : "them", (double)field_number(trash, "seconds") * SECOND / DAY);
    double fee = json_real_value(json_object_get(trash, "early_removal_dollars"));
    g_autofree char *dollars = price_text(fee);
    if (fee > 0)
        printf("deleting before a storage class's minimum duration costs up to %s, once\n",
               dollars);
}

static void add_bill(struct table *table, const json_t *report, const char *name)
{
    const json_t *bill = json_object_get(report, name);
    g_autofree char *size = field_size(bill, "bytes");
    g_autofree char *dollars =
        price_text(json_real_value(json_object_get(bill, "dollars_per_month")));
    table_add(table, "%s:", name);
    table_add(table, "%s", size);
    table_add(table, "%s a month", dollars);
}

void finish_print(const json_t *report)
{
    print_role(report, "best");
    print_role(report, "final");
    const json_t *kept = json_object_get(report, "kept");
    g_autoptr(GString) line = g_string_new(NULL);
    for (size_t i = 0; i < json_array_size(kept); i++) {
        const json_t *save = json_array_get(kept, i);
        g_string_printf(line, "stays: %s (%s)", field_text(save, "path"), field_text(save, "why"));
        print_line(line);
    }
    if (field_flag(report, "dry_run"))
        print_losses(json_object_get(report, "lost"));
    print_trash(json_object_get(report, "trash"), field_flag(report, "dry_run"));
    struct table table = table_new("lrr");
    add_bill(&table, report, "before");
    add_bill(&table, report, "after");
    table_print(&table, stdout);
}

static json_t *sum_bills(const json_t *runs, const char *name)
{
    struct bill total = {0};
    for (size_t i = 0; i < json_array_size(runs); i++) {
        const json_t *bill = json_object_get(json_array_get(runs, i), name);
        total.bytes += (uint64_t)field_number(bill, "bytes");
        total.month += json_real_value(json_object_get(bill, "dollars_per_month"));
    }
    return describe_bill(&total);
}

json_t *finish_summary(json_t *runs, bool dry_run)
{
    return json_pack("{sO so so sb}", "runs", runs, "before", sum_bills(runs, "before"), "after",
                     sum_bills(runs, "after"), "dry_run", dry_run);
}

static char *find_note(const json_t *report)
{
    if (!json_object_get(report, "before"))
        return *field_text(report, "refused")
                   ? g_strconcat("refused: ", field_text(report, "refused"), NULL)
                   : g_strconcat("skipped: ", field_text(report, "skipped"), NULL);
    const char *why = field_text(json_object_get(report, "final"), "not_exported");
    if (*why)
        return g_strconcat("the final checkpoint stays whole: ", why, NULL);
    bool names_best = json_is_object(json_object_get(report, "best"));
    return g_strdup(!json_object_get(report, "final") || names_best ? "" : "it names no best");
}

static void add_summary_row(struct table *table, const char *name, const json_t *report)
{
    table_add(table, "%s", name);
    for (const char *const *side = (const char *[]){"before", "after", NULL}; *side; side++) {
        const json_t *bill = json_object_get(report, *side);
        g_autofree char *size = field_size(bill, "bytes");
        g_autofree char *dollars =
            price_text(json_real_value(json_object_get(bill, "dollars_per_month")));
        table_add_cells(table, bill ? size : "-", bill ? dollars : "-", NULL);
    }
    g_autofree char *note = find_note(report);
    table_add(table, "%s", note);
}

void finish_print_summary(const json_t *summary)
{
    const json_t *runs = json_object_get(summary, "runs");
    struct table table = table_new("lrrrrl");
    table_add_cells(&table, "RUN", "BEFORE", "A MONTH", "AFTER", "A MONTH", "NOTE", NULL);
    json_auto_t *trash = json_pack("{s[]}", "paths");
    json_int_t bytes = 0;
    json_int_t seconds = INT64_MAX;
    double fee = 0;
    for (size_t i = 0; i < json_array_size(runs); i++) {
        const json_t *report = json_array_get(runs, i);
        const json_t *own = json_object_get(report, "trash");
        add_summary_row(&table, path_or_dot(field_text(report, "run")), report);
        json_array_extend(json_object_get(trash, "paths"), json_object_get(own, "paths"));
        bytes += field_number(own, "bytes");
        seconds = own ? MIN(seconds, field_number(own, "seconds")) : seconds;
        fee += json_real_value(json_object_get(own, "early_removal_dollars"));
    }
    add_summary_row(&table, "total", summary);
    table_print(&table, stdout);
    json_object_update_new(trash, json_pack("{sI sI sf}", "bytes", bytes, "seconds", seconds,
                                            "early_removal_dollars", fee));
    print_trash(trash, field_flag(summary, "dry_run"));
}
