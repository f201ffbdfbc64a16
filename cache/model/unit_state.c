#include "cache/model/unit_state.h"

#include "cache/model/series.h"

#define TO(state) (1U << (state))
#define TO_ANY_TREE_STATE (TO(TREE_STATE_COUNT) - 1)

/* For each state, those that may follow it. Any touch leads to TREE_CHANGED. */
static const unsigned tree_transitions[TREE_STATE_COUNT] = {
    /* The sealer can find damage in a generation that was put in place while it was looking. */
    [TREE_SETTLED] = TO(TREE_CHANGED) | TO(TREE_TORN),
    [TREE_CHANGED] = TO_ANY_TREE_STATE,
    [TREE_OPEN] = TO_ANY_TREE_STATE,
    [TREE_BLOCKED] = TO_ANY_TREE_STATE,
    /* These two settle when an earlier generation, or the archive's, takes their place. */
    [TREE_TORN] = TO(TREE_CHANGED) | TO(TREE_SETTLED),
    [TREE_ORPHAN] = TO(TREE_CHANGED) | TO(TREE_SETTLED),
};

static const unsigned presence_transitions[PRESENCE_COUNT] = {
    [PRESENT] = TO(REMOVED) | TO(FORGOTTEN),
    [REMOVED] = TO(PRESENT) | TO(REMOVED_BY_NAME) | TO(FORGOTTEN),
    [REMOVED_BY_NAME] = TO(PRESENT) | TO(FORGOTTEN),
    [FORGOTTEN] = 0,
};

/* The field is const, so that the compiler refuses a change anywhere else. */
static struct unit_state *writable(struct cache *cache, struct unit *unit)
{
    CHECK_LOCKED(cache);
    series_wake(unit);
    return (struct unit_state *)&unit->state;
}

void unit_set_tree(struct cache *cache, struct unit *unit, enum tree_state tree)
{
    CHECK(tree == unit->state.tree || tree_transitions[unit->state.tree] & TO(tree));
    writable(cache, unit)->tree = tree;
    if (unit_is_dirty(unit))
        g_hash_table_add(cache->dirty, unit);
    else
        g_hash_table_remove(cache->dirty, unit);
}

void unit_set_presence(struct cache *cache, struct unit *unit, enum presence presence)
{
    CHECK(presence == unit->state.presence ||
          presence_transitions[unit->state.presence] & TO(presence));
    writable(cache, unit)->presence = presence;
    if (presence != PRESENT)
        return;
    unit->returns++;
    g_clear_pointer(&unit->plan.named, g_hash_table_unref);
}

void unit_note_removed(struct cache *cache, struct unit *unit)
{
    if (unit->state.presence == PRESENT)
        unit_set_presence(cache, unit, REMOVED);
}

void unit_set_bytes(struct cache *cache, struct unit *unit, enum bytes_state bytes)
{
    writable(cache, unit)->bytes = bytes;
    unit->stubless = false;
}

void unit_note_fetched(struct cache *cache, struct unit *unit)
{
    if (unit->state.bytes != BYTES_EVICTED || unit_is_forgotten(unit))
        return;
    unit_set_bytes(cache, unit, BYTES_FETCHED);
    unit_changed(cache, unit);
}

void unit_set_due(struct cache *cache, struct unit *unit, bool due)
{
    writable(cache, unit)->due = due;
}

void unit_check(struct cache *cache, const struct unit *unit)
{
    CHECK_LOCKED(cache);
    CHECK(!unit_is_forgotten(unit));
    CHECK(g_hash_table_lookup(cache->units, unit->key) == unit);
    CHECK(unit_is_dirty(unit) == g_hash_table_contains(cache->dirty, unit));
    CHECK(!unit->state.due || unit->sealed);
    CHECK(!unit->disk_failure || unit_is_torn(unit) || unit->aside);
    CHECK(!unit->aside || (unit->members->len == 0 && !unit->sealed && !unit->record));
    CHECK(!unit->task.upload_cancelled || unit->task.busy);
    CHECK(!unit->series || g_str_equal(unit->series->directory, unit->directory));
    FOR_EACH (char, member, unit->members)
        CHECK(g_hash_table_lookup(cache->members, member) == unit);
}
