/* Finds the owner of each item. Listings have no tags, so the tags of one object in each group are
 * read. */
#include <stdatomic.h>

#include "admin/cost/inventory.h"
#include "backends/archive/object.h"
#include "backends/archive/tags.h"
#include "base/parallel.h"
#include "base/scope.h"

#define MAX_SAMPLES 5000

struct sampling {
    struct store *store;
    GPtrArray *groups;
    atomic_int refusal; /* once a request for tags is refused, no more are made */
};

static int sample(void *context, size_t index, struct error *error)
{
    struct sampling *sampling = context;
    struct store *store = sampling->store;
    struct group *group = sampling->groups->pdata[index];
    g_auto(GStrv) tags = NULL;
    int rc =
        sampling->refusal ?: store->ops->get_tags(store, group->largest->item.key, &tags, error);
    if (rc == -EACCES || rc == -EOPNOTSUPP)
        sampling->refusal = rc;
    const char *owner = tags_find(tags, TAG_OWNER);
    if (owner && *owner) {
        g_free(group->owner);
        group->owner = g_strdup(owner);
    }
    group->tagged = tags_find(tags, TAG_ROLE) != NULL;
    return rc == -ETIMEDOUT || rc == -ECANCELED ? rc : 0;
}

static int compare_sizes(const void *left, const void *right)
{
    uint64_t first = (*(struct group *const *)left)->bytes;
    uint64_t second = (*(struct group *const *)right)->bytes;
    return (first < second) - (first > second);
}

/* The groups that have data, largest first. */
static GPtrArray *weigh_groups(const struct inventory *inventory)
{
    GPtrArray *groups = g_ptr_array_new();
    FOR_EACH (struct stored_data, stored_data, inventory->stored_data) {
        struct group *group = stored_data->group;
        if (!stored_data->present || stored_data->content == CONTENT_RECORDS)
            continue;
        if (!group->largest)
            g_ptr_array_add(groups, group);
        if (!group->largest || stored_data->item.size > group->largest->item.size)
            group->largest = stored_data;
        group->bytes += stored_data->item.size;
    }
    g_ptr_array_sort(groups, compare_sizes);
    return groups;
}

static const char *user_name(struct inventory *inventory, GHashTable *names, uid_t uid)
{
    char *name = g_hash_table_lookup(names, GUINT_TO_POINTER(uid));
    if (!name) {
        g_autofree char *found = tags_user_name(uid);
        name = g_string_chunk_insert(inventory->strings, found);
        g_hash_table_insert(names, GUINT_TO_POINTER(uid), name);
    }
    return name;
}

/* An item with no owner of its own, such as a record, gets the owner of its run's largest group. */
static void assign(struct inventory *inventory, const GPtrArray *groups)
{
    g_autoptr(GHashTable) of_run = g_hash_table_new(g_str_hash, g_str_equal);
    FOR_EACH (struct group, group, groups)
        if (group->owner && !g_hash_table_contains(of_run, group->run))
            g_hash_table_insert(of_run, group->run, group->owner);
    g_autoptr(GHashTable) names = g_hash_table_new(NULL, NULL);
    FOR_EACH (struct stored_data, stored_data, inventory->stored_data) {
        const struct group *group = stored_data->group;
        stored_data->owner = group->largest ? group->owner : NULL;
        if (!stored_data->owner && stored_data->item.uid >= 0)
            stored_data->owner = user_name(inventory, names, (uid_t)stored_data->item.uid);
        if (!stored_data->owner)
            stored_data->owner = g_hash_table_lookup(of_run, group->run) ?: group->owner;
    }
}

int inventory_find_owners(struct inventory *inventory, struct store *store, struct error *error)
{
    g_autoptr(GPtrArray) groups = weigh_groups(inventory);
    struct sampling sampling = {store, groups, 0};
    size_t count = store->ops->get_tags ? MIN(groups->len, MAX_SAMPLES) : 0;
    int rc = parallel_run(count, ARCHIVE_WIDTH, sample, &sampling, error);
    if (sampling.refusal == -EACCES)
        inventory_add_gap(inventory, "Owners come from records alone: reading tags needs "
                                     "s3:GetObjectTagging.");
    else if (count > 0 && count < groups->len)
        inventory_add_gap(inventory, "Tags were read for the %d largest saves only.", MAX_SAMPLES);
    assign(inventory, groups);
    return rc;
}
