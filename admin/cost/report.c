#include "admin/cost/report.h"

#include "admin/lifecycle/schedule.h"
#include "backends/archive/record.h"
#include "base/json.h"
#include "base/path.h"
#include "base/scope.h"

#define REPORT_VERSION 1

static const char *const content_names[CONTENT_COUNT] = {
    "checkpoints",        "other files",  "records",   "trash",          "expired trash",
    "unfinished uploads", "old versions", "conflicts", "unclaimed data",
};

struct tally {
    char *name;
    uint64_t objects;
    uint64_t bytes;
    double storage;
    double requests;
    double hidden;
    double early_fees;
    GHashTable *checkpoints; /* a set of groups */
};

double report_month(const struct prices *prices, const struct stored_data *stored_data)
{
    const struct store_item *item = &stored_data->item;
    if (stored_data->present || stored_data->content != CONTENT_UNFINISHED)
        return price_object_month(prices, item->storage, item->size);
    /* The parts of a cold object are billed as standard storage until it is finished. */
    bool staged = store_class_needs_restore(item->storage);
    return price_month(prices, staged ? STORE_STANDARD : item->storage, (double)item->size);
}

double report_early_fee(const struct prices *prices, const struct stored_data *stored_data,
                        int64_t now)
{
    const struct store_item *item = &stored_data->item;
    /* No listing says when an object entered its class. The default rules are the best guess. */
    int64_t age = now - CLAMP(item->modified, 0, now);
    int64_t entered = DAY * (item->storage == STORE_GLACIER_IR     ? SCHEDULE_INSTANT_DAYS
                             : item->storage == STORE_DEEP_ARCHIVE ? SCHEDULE_DEEP_DAYS
                                                                   : 0);
    return price_early_removal(prices, item->storage, item->size,
                               age >= entered ? age - entered : age);
}

char *report_run_name(const struct group *group)
{
    return g_utf8_make_valid(*group->run ? group->run : ".", -1);
}

static void free_tally(void *item)
{
    struct tally *tally = item;
    g_free(tally->name);
    g_hash_table_unref(tally->checkpoints);
    g_free(tally);
}

static struct tally *find_tally(GHashTable *tallies, const char *name)
{
    struct tally *tally = g_hash_table_lookup(tallies, name);
    if (!tally) {
        tally = g_new(struct tally, 1);
        *tally =
            (struct tally){.name = g_strdup(name), .checkpoints = g_hash_table_new(NULL, NULL)};
        g_hash_table_insert(tallies, tally->name, tally);
    }
    return tally;
}

static void count(struct tally *tally, const struct stored_data *stored_data,
                  const struct prices *prices, int64_t now)
{
    const struct store_item *item = &stored_data->item;
    double month = report_month(prices, stored_data);
    tally->objects++;
    tally->bytes += item->size;
    tally->storage += month;
    tally->hidden += stored_data->content >= CONTENT_TRASH ? month : 0;
    tally->early_fees += report_early_fee(prices, stored_data, now);
    if (item->modified > now - PRICE_MONTH)
        tally->requests += price_puts(prices, item->storage, item->writes);
    if (stored_data->content == CONTENT_CHECKPOINTS)
        g_hash_table_add(tally->checkpoints, stored_data->group);
}

static json_t *describe(const struct tally *tally)
{
    return json_pack("{ss sI sI si sf sf sf sf sf}", "name", tally->name, "bytes",
                     (json_int_t)tally->bytes, "objects", (json_int_t)tally->objects, "checkpoints",
                     (int)g_hash_table_size(tally->checkpoints), "dollars",
                     tally->storage + tally->requests, "storage_dollars", tally->storage,
                     "request_dollars", tally->requests, "hidden_dollars", tally->hidden,
                     "early_deletion_dollars", tally->early_fees);
}

static int compare_cost(const void *left, const void *right)
{
    const struct tally *first = *(struct tally *const *)left;
    const struct tally *second = *(struct tally *const *)right;
    double difference = second->storage + second->requests - first->storage - first->requests;
    return ABS(difference) > 1e-12 ? (difference > 0) - (difference < 0)
                                   : strcmp(first->name, second->name);
}

/* Names the row that an item is counted in, or gives NULL for none. The caller frees it. */
typedef char *row_namer(const struct stored_data *stored_data);

/* `always` (NULL-terminated) names rows to include even if they are empty. The most expensive row
 * comes first. */
static json_t *tabulate(const struct inventory *inventory, const struct prices *prices,
                        row_namer *name_row, const char *const *always)
{
    g_autoptr(GHashTable) tallies =
        g_hash_table_new_full(g_str_hash, g_str_equal, NULL, free_tally);
    for (; *always; always++)
        find_tally(tallies, *always);
    FOR_EACH (struct stored_data, stored_data, inventory->stored_data) {
        g_autofree char *name = name_row(stored_data);
        if (name)
            count(find_tally(tallies, name), stored_data, prices, inventory->now);
    }
    g_autoptr(GPtrArray) sorted = g_ptr_array_new();
    FOR_EACH_VALUE (struct tally, tally, tallies)
        g_ptr_array_add(sorted, tally);
    g_ptr_array_sort(sorted, compare_cost);
    json_t *rows = json_array();
    FOR_EACH (struct tally, tally, sorted)
        json_array_append_new(rows, describe(tally));
    return rows;
}

static char *as_total(const struct stored_data *stored_data G_GNUC_UNUSED)
{
    return g_strdup("total");
}

static char *by_run(const struct stored_data *stored_data)
{
    return g_str_equal(path_name(stored_data->group->run), ARCHIVE_OWN)
               ? NULL
               : report_run_name(stored_data->group);
}

static char *by_owner(const struct stored_data *stored_data)
{
    return g_strdup(stored_data->owner ?: "(unknown)");
}

static char *by_class(const struct stored_data *stored_data)
{
    return g_strdup(store_class_name(stored_data->item.storage));
}

static char *by_content(const struct stored_data *stored_data)
{
    return g_strdup(content_names[stored_data->content]);
}

static void add_note(json_t *notes, const char *format, ...) G_GNUC_PRINTF(2, 3);
static void add_note(json_t *notes, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    json_array_append_new(notes, json_vsprintf(format, args));
    va_end(args);
}

static json_t *write_notes(const struct inventory *inventory, const struct prices *prices,
                           const json_t *total)
{
    json_t *notes = json_from_strings(inventory->gaps);
    add_note(notes, "A billed GB is %s bytes, and a month 30 days. Standard storage is $%g a GB.",
             prices->gb == UINT64_C(1) << 30 ? "2^30" : "10^9",
             prices->classes[STORE_STANDARD].storage);
    if (inventory->has_lifecycle)
        add_note(notes, "Request fees are for writing what is here from the last 30 days. Reads, "
                        "transfer and what has since been deleted leave no trace in a listing.");
    else
        add_note(notes, "A directory is priced as standard storage, without request fees.");
    g_autofree char *fees = price_text(report_number(total, "early_deletion_dollars"));
    if (report_number(total, "early_deletion_dollars") > 0)
        add_note(notes, "Minimum durations commit about %s, even if all were deleted now.", fees);
    return notes;
}

json_t *report_new(const char *subject, const struct inventory *inventory,
                   const struct prices *prices)
{
    static const char *const none[] = {NULL};
    const char *hidden[] = {content_names[CONTENT_TRASH], content_names[CONTENT_UNFINISHED],
                            content_names[CONTENT_OLD_VERSIONS], NULL};
    json_auto_t *totals = tabulate(inventory, prices, as_total, (const char *[]){"total", NULL});
    json_t *total = json_array_get(totals, 0);

    json_auto_t *finish = json_object();
    json_t *savings = report_savings(inventory, prices, finish);
    json_t *runs = tabulate(inventory, prices, by_run, none);
    size_t index;
    json_t *run;
    json_array_foreach (runs, index, run)
        json_object_set_new(
            run, "finish_saves_dollars",
            json_real(report_number(finish, json_string_value(json_object_get(run, "name")))));

    g_autofree char *valid = g_utf8_make_valid(subject, -1);
    return json_pack("{si ss sI sI sO so so so so so so}", "version", REPORT_VERSION, "archive",
                     valid, "time", (json_int_t)(inventory->now / SECOND), "gb_bytes",
                     (json_int_t)prices->gb, "total", total, "runs", runs, "owners",
                     tabulate(inventory, prices, by_owner, none), "classes",
                     tabulate(inventory, prices, by_class, none), "contents",
                     tabulate(inventory, prices, by_content, hidden), "savings", savings, "notes",
                     write_notes(inventory, prices, total));
}
