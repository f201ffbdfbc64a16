/* The commands about cold data. */
#include "cache/commands/restore.h"

#include "backends/archive/object.h"
#include "base/parallel.h"
#include "base/path.h"
#include "cache/commands/command.h"
#include "cache/fetch/cold.h"
#include "cache/fetch/tier.h"
#include "cache/listing/lister.h"

/* One more state, numbered after those of `enum store_restore`. */
#define MISSING (STORE_RESTORED + 1)
#define STATES (MISSING + 1)

struct restorer {
    struct cache *cache;
    GPtrArray *supplies;
    struct whereabouts **found; /* for each supply */
    guint first;                /* the supply or key at which the present round starts */

    GPtrArray *keys; /* borrowed: the objects to ask for */
    unsigned days;
    enum store_tier tier;
};

int restore_suggest(struct cache *cache, const char *path, struct error *error)
{
    LOCK_SCOPE(&cache->lock);
    g_autoptr(GPtrArray) units = unit_select(cache, path);
    for (guint i = units->len; i-- > 0;) {
        if (tier_of_unit(cache, units->pdata[i]) != TIER_COLD)
            continue;
        g_autofree char *cold = unit_path(cache, units->pdata[i]);
        return error_set(error, STORE_COLD,
                         "%s/%s is in cold storage; `ckptfs restore` makes it readable",
                         cache->config->mountpoint, cold);
    }
    return 0;
}

int cache_list_with_cold(struct cache *cache, const char *path, const struct cache_watch *watch,
                         json_t **result, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "listing");
    int rc = lister_await_tree(cache, path, &command.patience, error);
    if (rc < 0)
        return rc;
    cold_freshen(cache, path);
    return cache_list(cache, path, watch, result, error);
}

static int read_options(const json_t *options, struct restorer *restorer, struct error *error)
{
    json_int_t days = json_integer_value(json_object_get(options, "days"));
    const char *tier = json_string_value(json_object_get(options, "tier"));
    while (restorer->tier < STORE_TIER_COUNT && g_strcmp0(tier, store_tier_name(restorer->tier)))
        restorer->tier++;
    if (days < 1 || days > UINT_MAX || restorer->tier == STORE_TIER_COUNT)
        return error_set(error, -EINVAL, "a restore needs a number of days and a tier");
    restorer->days = (unsigned)days;
    return 0;
}

static int examine(void *context, size_t index, struct error *error)
{
    const struct restorer *restorer = context;
    index += restorer->first;
    const struct supply *supply = restorer->supplies->pdata[index];
    struct object_query query = {supply->directory, supply->manifest, NULL, QUERY_THOROUGH};
    return cold_examine(restorer->cache, &query, &restorer->found[index], error);
}

static int request(void *context, size_t index, struct error *error)
{
    const struct restorer *restorer = context;
    struct store *store = restorer->cache->store;
    return store->ops->restore(store, restorer->keys->pdata[restorer->first + index],
                               restorer->days, restorer->tier, error);
}

/* Works in batches, so that the command can be stopped between two. */
static int run_all(struct command *command, struct restorer *restorer, parallel_task *task,
                   guint count, struct error *error)
{
    int rc = 0;
    for (guint at = 0; rc == 0 && at < count; at += ARCHIVE_WIDTH) {
        rc = command_report(command);
        if (rc < 0)
            return error_system(error, rc, "stopped");
        restorer->first = at;
        rc = parallel_run(MIN(ARCHIVE_WIDTH, count - at), ARCHIVE_WIDTH, task, restorer, error);
    }
    return rc;
}

struct share {
    json_int_t objects;
    json_int_t bytes;
};

static json_t *describe(struct share shares[STORE_CLASS_COUNT][STATES])
{
    static const char *const states[STATES] = {"cold", "restoring", "restored", "missing"};
    json_t *classes = json_array();
    for (enum store_class storage = 0; storage < STORE_CLASS_COUNT; storage++)
        for (int state = 0; state < STATES; state++) {
            const struct share *share = &shares[storage][state];
            if (share->objects)
                json_array_append_new(classes,
                                      json_pack("{ss ss sI sI}", "class", store_class_name(storage),
                                                "state", states[state], "objects", share->objects,
                                                "bytes", share->bytes));
        }
    return json_pack("{so}", "classes", classes);
}

/* Fills in the keys. A restored object is among them, since asking again extends its days. */
static json_t *take_stock(struct restorer *restorer)
{
    struct share shares[STORE_CLASS_COUNT][STATES] = {0};
    for (guint at = 0; at < restorer->supplies->len; at++) {
        const struct supply *supply = restorer->supplies->pdata[at];
        for (guint i = 0; i < supply->manifest->entries->len; i++) {
            const struct entry *entry = supply->manifest->entries->pdata[i];
            const struct whereabouts *found = &restorer->found[at][i];
            int state = found->present ? (int)found->restore : MISSING;
            if (!g_hash_table_contains(supply->entries, entry) ||
                (state == STORE_NOT_RESTORED && !found->cold))
                continue;
            shares[found->storage][state].objects++;
            shares[found->storage][state].bytes += (json_int_t)entry->size;
            if (state == STORE_NOT_RESTORED || state == STORE_RESTORED)
                g_ptr_array_add(restorer->keys, entry->key);
        }
    }
    return describe(shares);
}

static GPtrArray *find_supplies(struct cache *cache, const GPtrArray *units, const char *path)
{
    GPtrArray *supplies = NULL;
    FOR_EACH (struct unit, unit, units) {
        LOCK_SCOPE(&cache->lock);
        /* A path that is a member selects its whole save. A path inside a member selects only that
         * file. */
        bool whole = g_hash_table_lookup(cache->members, path) == unit;
        GPtrArray *own = cold_supplies(cache, unit, whole ? "" : path);
        if (supplies)
            g_ptr_array_extend_and_steal(supplies, own);
        else
            supplies = own;
    }
    return supplies;
}

int cache_restore(struct cache *cache, const char *path, const struct cache_watch *watch,
                  json_t **result, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "listing");
    g_autoptr(GPtrArray) keys = g_ptr_array_new();
    g_autoptr(GPtrArray) units = NULL;
    struct restorer restorer = {.cache = cache, .keys = keys};
    int rc = read_options(watch->options, &restorer, error);
    if (rc == 0)
        rc = command_select(&command, path, false, ACCESS_READ, &units, error);
    if (rc != 0)
        return rc;

    g_autoptr(GPtrArray) supplies = find_supplies(cache, units, path);
    g_autofree struct whereabouts **found = g_new0(struct whereabouts *, supplies->len);
    restorer.supplies = supplies;
    restorer.found = found;
    rc = run_all(&command, &restorer, examine, supplies->len, error);
    if (rc == 0)
        *result = take_stock(&restorer);
    for (guint i = 0; i < supplies->len; i++)
        g_free(found[i]);
    if (rc < 0 || !command_has_flag(&command, "request"))
        return rc;
    command.progress.activity = "requesting";
    return run_all(&command, &restorer, request, keys->len, error);
}
