#include "admin/gc/gc.h"

#include <errno.h>

#include "base/clock.h"
#include "cli/output.h"
#include "cli/target.h"

/* A slow link can take many minutes over one part. */
#define SHORTEST_IDLENESS HOUR

struct gc_arguments {
    struct arguments common;
    int64_t abandoned_after;
    bool apply;
    bool empty_trash;
};

static int option_idleness(const char *text, void *field, struct error *error)
{
    int rc = option_duration(text, field, error);
    if (rc == 0 && *(int64_t *)field < SHORTEST_IDLENESS)
        return error_set(error, -EINVAL,
                         "a live upload can be idle for that long; give 1h or more, such as 7d");
    return rc;
}

static uint64_t sum_bytes(const json_t *items, bool purged)
{
    uint64_t bytes = 0;
    size_t index;
    json_t *item;
    json_array_foreach (items, index, item)
        if (field_flag(item, "purge") == purged)
            bytes += (uint64_t)field_number(item, "bytes");
    return bytes;
}

static void print_items(const struct gc *gc)
{
    struct table table = table_new("llrll");
    if (json_array_size(gc->items) > 0)
        table_add_cells(&table, "PATH", "KIND", "SIZE", "ACTION", "WHY", NULL);
    size_t purged = 0;
    size_t index;
    json_t *item;
    json_array_foreach (gc->items, index, item) {
        bool purge = field_flag(item, "purge");
        purged += purge;
        g_autofree char *size = field_size(item, "bytes");
        const char *verb = gc->apply ? "purged" : "purge";
        table_add_cells(&table, field_text(item, "path"), field_text(item, "kind"), size,
                        purge ? verb : "keep", field_text(item, "why"), NULL);
    }
    table_print(&table, stdout);
    json_auto_t *tally = json_pack("{sI sI}", "items", (json_int_t)purged, "bytes",
                                   (json_int_t)sum_bytes(gc->items, true));
    print_tally(gc->apply ? "purged" : "--apply would purge", tally);
    print_reasons("left alone", gc->problems);
}

static void print_as_json(const struct gc *gc)
{
    json_auto_t *result = json_pack("{sb sI sI sO sO}", "applied", gc->apply, "purge_bytes",
                                    (json_int_t)sum_bytes(gc->items, true), "keep_bytes",
                                    (json_int_t)sum_bytes(gc->items, false), "items", gc->items,
                                    "problems", gc->problems);
    print_json(result);
}

static int run_gc(struct invocation *invocation, struct error *error)
{
    const struct gc_arguments *arguments = (struct gc_arguments *)invocation->arguments;
    auto_target struct target target = {0};
    int status = target_open(invocation, &target, error);
    if (status != EXIT_DONE)
        return status;
    auto_gc struct gc gc = {
        .store = target.store,
        .scope = target.path,
        .now = clock_wall(),
        .abandoned_after = arguments->abandoned_after,
        .empty_trash = arguments->empty_trash,
        .apply = arguments->apply,
    };
    int rc = gc_run(&gc, error);
    if (rc == 0 || json_array_size(gc.items) > 0)
        (arguments->common.json ? print_as_json : print_items)(&gc);
    if (rc == 0 && json_array_size(gc.problems) > 0)
        rc = error_set(error, -EIO, "some of the archive could not be collected");
    return exit_status(rc);
}

#define GC(field) offsetof(struct gc_arguments, field)

const struct command command_gc = {
    .name = "gc",
    .operands = {"ARCHIVE"},
    .summary = "purge expired trash and abandoned uploads",
    .description =
        "Lists the trash and the unfinished uploads of ARCHIVE, or of a path in a mount, and with\n"
        "--apply purges what has expired or been abandoned. It needs no mount and is safe beside\n"
        "any number of them. It never touches another tool's objects.",
    .options =
        (const struct option_spec[]){
            {"apply", NULL, option_flag, GC(apply), NULL, "delete, rather than only print", false},
            {"empty-trash", NULL, option_flag, GC(empty_trash), NULL,
             "also purge trash that has not expired", false},
            {"abandoned-after", "TIME", option_idleness, GC(abandoned_after), "7d",
             "how long an upload must have been idle", false},
            OPTION_JSON,
            OPTIONS_STORE,
            {0},
        },
    .arguments_size = sizeof(struct gc_arguments),
    .run = run_gc,
};
