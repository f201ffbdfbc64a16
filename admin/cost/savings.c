/* What gc, finish and the default lifecycle rules would each save. */
#include "admin/cost/report.h"
#include "admin/lifecycle/schedule.h"
#include "base/scope.h"

/* S3 moves no smaller object to another class. */
#define SMALLEST_MOVED (128 << 10)
/* If weights and optimizer state cannot be told apart, assume that weights are 2 of every 12
 * bytes. */
#define WEIGHT_SHARE (2.0 / 12)

struct saving {
    double monthly;
    double once;
};

static json_t *describe(const char *name, const char *description, struct saving saving)
{
    return json_pack("{ss ss sf sf}", "name", name, "description", description, "dollars",
                     saving.monthly, "one_time_dollars", saving.once);
}

static struct saving by_gc(const struct inventory *inventory, const struct prices *prices)
{
    struct saving saving = {0};
    FOR_EACH (struct stored_data, stored_data, inventory->stored_data)
        if (stored_data->content == CONTENT_EXPIRED) {
            saving.monthly += report_month(prices, stored_data);
            saving.once += report_early_fee(prices, stored_data, inventory->now);
        }
    return saving;
}

struct checkpoint {
    const struct group *group;
    struct saving removal;
    uint64_t bytes;
    uint64_t optimizer_bytes;
    uint64_t safetensors_bytes;
};

static void add_file(struct checkpoint *checkpoint, const struct stored_data *stored_data)
{
    const struct store_item *item = &stored_data->item;
    /* Match only the part of the key below the run, whose own name might contain "optim". */
    const char *run = stored_data->group->run;
    g_autofree char *name =
        g_ascii_strdown(item->key + (g_str_has_prefix(item->key, run) ? strlen(run) : 0), -1);
    checkpoint->bytes += item->size;
    if (strstr(name, "optim"))
        checkpoint->optimizer_bytes += item->size;
    else if (g_str_has_suffix(name, ".safetensors"))
        checkpoint->safetensors_bytes += item->size;
}

static double weights_of(const struct checkpoint *checkpoint)
{
    if (checkpoint->safetensors_bytes)
        return (double)checkpoint->safetensors_bytes;
    if (checkpoint->optimizer_bytes)
        return (double)(checkpoint->bytes - checkpoint->optimizer_bytes);
    return (double)checkpoint->bytes * WEIGHT_SHARE;
}

struct run {
    const struct group *group; /* any of its own */
    struct saving removal;
    unsigned checkpoints;
    double weights; /* the largest */
};

/* The entry for `key`, zeroed if it is new. */
static void *find_or_add(GHashTable *table, const void *key, size_t size)
{
    if (!g_hash_table_contains(table, key))
        g_hash_table_insert(table, (void *)key, g_malloc0(size));
    return g_hash_table_lookup(table, key);
}

static struct saving by_finish(const struct inventory *inventory, const struct prices *prices,
                               json_t *by_run)
{
    g_autoptr(GHashTable) checkpoints = g_hash_table_new_full(NULL, NULL, NULL, g_free);
    FOR_EACH (struct stored_data, stored_data, inventory->stored_data) {
        if (stored_data->content != CONTENT_CHECKPOINTS || stored_data->group->pinned)
            continue;
        struct checkpoint *checkpoint =
            find_or_add(checkpoints, stored_data->group, sizeof *checkpoint);
        checkpoint->group = stored_data->group;
        checkpoint->removal.monthly += report_month(prices, stored_data);
        checkpoint->removal.once += report_early_fee(prices, stored_data, inventory->now);
        add_file(checkpoint, stored_data);
    }
    g_autoptr(GHashTable) runs = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, g_free);
    FOR_EACH_VALUE (struct checkpoint, checkpoint, checkpoints) {
        struct run *run = find_or_add(runs, checkpoint->group->run, sizeof *run);
        run->group = checkpoint->group;
        run->removal.monthly += checkpoint->removal.monthly;
        run->removal.once += checkpoint->removal.once;
        run->checkpoints++;
        run->weights = MAX(run->weights, weights_of(checkpoint));
    }

    struct saving saving = {0};
    FOR_EACH_VALUE (struct run, run, runs) {
        double left = price_month(prices, STORE_STANDARD, run->weights * MIN(run->checkpoints, 2));
        if (left >= run->removal.monthly)
            continue;
        saving.monthly += run->removal.monthly - left;
        saving.once += run->removal.once;
        g_autofree char *name = report_run_name(run->group);
        json_object_set_new(by_run, name, json_real(run->removal.monthly - left));
    }
    return saving;
}

static bool is_movable(const struct stored_data *stored_data)
{
    bool visible =
        stored_data->content == CONTENT_CHECKPOINTS || stored_data->content == CONTENT_FILES;
    return visible && (stored_data->group->tagged ? stored_data->item.size >= SMALLEST_MOVED
                                                  : stored_data->item.size > SCHEDULE_FOREIGN_SIZE);
}

/* Once every object is at least `days` old. */
static struct saving by_lifecycle(const struct inventory *inventory, const struct prices *prices,
                                  unsigned days)
{
    static const struct {
        enum store_class storage;
        int64_t age;
    } moves[] = {{STORE_GLACIER_IR, SCHEDULE_INSTANT_DAYS * DAY},
                 {STORE_DEEP_ARCHIVE, SCHEDULE_DEEP_DAYS * DAY}};
    struct saving saving = {0};
    FOR_EACH (struct stored_data, stored_data, inventory->stored_data) {
        const struct store_item *item = &stored_data->item;
        int64_t age = MAX(inventory->now - MAX(item->modified, 0), days * DAY);
        enum store_class storage = item->storage;
        for (size_t i = 0; is_movable(stored_data) && i < G_N_ELEMENTS(moves); i++)
            if (age >= moves[i].age && storage < moves[i].storage) {
                storage = moves[i].storage;
                saving.once += price_puts(prices, storage, 1);
            }
        saving.monthly += price_object_month(prices, item->storage, item->size) -
                          price_object_month(prices, storage, item->size);
    }
    return saving;
}

static void add_lifecycle(json_t *savings, const struct inventory *inventory,
                          const struct prices *prices)
{
    static const struct {
        const char *name;
        const char *when;
        unsigned days;
    } stages[] = {
        {"lifecycle-now", "at once", 0},
        {"lifecycle-instant", "once all is 30 days old", SCHEDULE_INSTANT_DAYS},
        {"lifecycle-deep", "once all is a year old", SCHEDULE_DEEP_DAYS},
    };
    bool foreign = false;
    FOR_EACH (struct stored_data, stored_data, inventory->stored_data)
        foreign |= is_movable(stored_data) && !stored_data->group->tagged;
    for (size_t i = 0; i < G_N_ELEMENTS(stages); i++) {
        g_autofree char *description = g_strdup_printf(
            "ckptfs lifecycle%s, %s", foreign ? " --include-foreign" : "", stages[i].when);
        json_array_append_new(savings, describe(stages[i].name, description,
                                                by_lifecycle(inventory, prices, stages[i].days)));
    }
}

json_t *report_savings(const struct inventory *inventory, const struct prices *prices,
                       json_t *by_run)
{
    json_t *savings = json_pack(
        "[o o]", describe("gc", "ckptfs gc, on the expired trash", by_gc(inventory, prices)),
        describe("finish", "ckptfs finish, on every run", by_finish(inventory, prices, by_run)));
    if (inventory->has_lifecycle)
        add_lifecycle(savings, inventory, prices);
    return savings;
}
