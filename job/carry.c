#include "job/carry.h"

#include "base/scope.h"

/* A set, and the nodes that have its parts. */
struct found {
    struct replica_set *set;
    struct manifest *outline;
    GHashTable *takers; /* part to rank */
    bool due;
};

static void found_free(void *item)
{
    g_autofree struct found *found = item;
    g_hash_table_unref(found->takers);
}

static void carried_free(void *item)
{
    g_autofree struct carried *carried = item;
    replica_set_unref(carried->set);
    manifest_unref(carried->outline);
    g_array_unref(carried->parts);
    json_decref(carried->takers);
}

/* A node may come back with replicas of a job that has since been followed by another. */
static bool is_live(const struct replica_set *set, const struct board *last)
{
    return last &&
           (token_equal(&set->job, &last->job) ||
            g_ptr_array_find_with_equal_func(last->carried, set->id.text, g_str_equal, NULL));
}

/* The owner's files are preferred, since they need no check. */
static void note_holding(GHashTable *sets, unsigned rank, const struct holding *holding)
{
    struct found *found = g_hash_table_lookup(sets, holding->set->id.text);
    if (!found) {
        found = g_memdup2(&(struct found){holding->set, NULL, g_hash_table_new(NULL, NULL), false},
                          sizeof *found);
        g_hash_table_insert(sets, holding->set->id.text, found);
    }
    found->due |= holding->due;
    found->outline = holding->outline ? holding->outline : found->outline;
    if (holding->own || !g_hash_table_contains(found->takers, GUINT_TO_POINTER(holding->part)))
        g_hash_table_insert(found->takers, GUINT_TO_POINTER(holding->part), GUINT_TO_POINTER(rank));
}

static bool is_whole(const struct found *found)
{
    return found->outline && g_hash_table_size(found->takers) == found->set->parts;
}

static bool is_due(const struct roll_call *roll_call, const struct board *last,
                   const struct notice *save)
{
    const struct notice *posted = notice_find(last->notices, save->directory, save->name);
    bool due = posted && notice_has_round(posted);
    for (unsigned rank = 0; !due && rank < roll_call->own.nodes; rank++) {
        const struct notice *past =
            notice_find(roll_call->roll[rank].past_saves, save->directory, save->name);
        due = past && past->state == NOTICE_DUE;
    }
    return due;
}

static bool is_wanted(const struct found *found, GHashTable *sets, bool due)
{
    FOR_EACH_VALUE (struct found, later, sets)
        if (is_whole(later) && replica_sets_are_related(later->set, found->set) &&
            replica_set_is_newer(later->set, found->set) &&
            (!due || later->set->save->order == found->set->save->order ||
             g_str_equal(later->set->save->name, found->set->save->name)))
            return false;
    return true;
}

/* Takes `takers`. */
static struct carried *carried_new(struct replica_set *set, json_t *takers, unsigned rank)
{
    struct carried carried = {replica_set_ref(set), NULL, false,
                              g_array_new(false, false, sizeof(unsigned)), takers};
    for (size_t i = 0; i < json_array_size(takers); i++) {
        int part, taker;
        if (json_unpack(json_array_get(takers, i), "[ii]", &part, &taker) == 0 &&
            taker == (int)rank)
            g_array_append_val(carried.parts, part);
    }
    return g_memdup2(&carried, sizeof carried);
}

static int compare_age(const void *left, const void *right)
{
    int64_t first = (*(struct carried *const *)left)->set->saved_at;
    int64_t second = (*(struct carried *const *)right)->set->saved_at;
    return (first > second) - (first < second);
}

GPtrArray *carry_choose(const struct roll_call *roll_call, const struct board *last)
{
    g_autoptr(GHashTable) sets = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, found_free);
    for (unsigned rank = 0; rank < roll_call->own.nodes; rank++)
        FOR_EACH (struct holding, holding, roll_call->roll[rank].replicas->holdings)
            if (is_live(holding->set, last))
                note_holding(sets, rank, holding);

    GPtrArray *chosen = g_ptr_array_new_with_free_func(carried_free);
    FOR_EACH_VALUE (struct found, found, sets) {
        bool due = found->due || is_due(roll_call, last, found->set->save);
        if (!is_whole(found) || !is_wanted(found, sets, due))
            continue;
        json_t *takers = json_array();
        GHashTableIter at;
        void *part, *rank;
        for (g_hash_table_iter_init(&at, found->takers); g_hash_table_iter_next(&at, &part, &rank);)
            json_array_append_new(takers,
                                  json_pack("[ii]", GPOINTER_TO_INT(part), GPOINTER_TO_INT(rank)));
        struct carried *carried = carried_new(found->set, takers, 0);
        carried->due = due;
        carried->outline = manifest_ref(found->outline);
        g_ptr_array_add(chosen, carried);
    }
    g_ptr_array_sort(chosen, compare_age);
    return chosen;
}

json_t *carry_to_json(const GPtrArray *carried)
{
    json_t *json = json_array();
    FOR_EACH (struct carried, one, carried)
        json_array_append_new(json, json_pack("{so sO}", "set", replica_set_to_json(one->set),
                                              "takers", one->takers));
    return json;
}

GPtrArray *carry_from_json(const json_t *json, const char *run, unsigned rank)
{
    GPtrArray *carried = g_ptr_array_new_with_free_func(carried_free);
    for (size_t i = 0; i < json_array_size(json); i++) {
        const json_t *one = json_array_get(json, i);
        g_autoptr(replica_set) set = replica_set_from_json(json_object_get(one, "set"), run);
        if (set)
            g_ptr_array_add(carried,
                            carried_new(set, json_incref(json_object_get(one, "takers")), rank));
    }
    return carried;
}
