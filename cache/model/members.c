#include "cache/model/members.h"

#include "base/path.h"
#include "cache/model/contents.h"
#include "cache/model/folder.h"
#include "cache/model/links.h"
#include "cache/model/membership.h"

struct unit *members_owner(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    g_autofree char *prefix = g_strdup(path);
    for (char *slash = strchr(prefix, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        struct unit *unit = g_hash_table_lookup(cache->members, prefix);
        if (unit && unit_is_save(unit))
            return unit;
        *slash = '/';
    }
    return g_hash_table_lookup(cache->members, path);
}

void members_touch(struct cache *cache, struct unit *unit, int64_t at)
{
    CHECK_LOCKED(cache);
    bool was_dirty = unit_is_dirty(unit);
    unit_set_tree(cache, unit, TREE_CHANGED);
    if (!was_dirty) {
        unit->sealing.dirty_since = at;
        pthread_cond_signal(&cache->sealer_wake);
        if (cache->scheduler_dozes)
            state_wake_scheduler(cache);
        membership_note_change(cache, unit, true);
    }
    unit->touches++;
    unit->touched_at = MAX(unit->touched_at, at);
    unit->sealing.look_after = 0;
    unit->disk_failure = 0;
    g_clear_pointer(&unit->waiting_for, g_free);
}

void members_touch_holders(struct cache *cache, const struct token *content)
{
    CHECK_LOCKED(cache);
    const GPtrArray *holders = contents_holders(cache, content);
    FOR_EACH (struct holder, holder, holders)
        if (!holder->archived && holder->unit->members->len > 0)
            members_touch(cache, holder->unit, clock_steady());
}

void members_settle(struct cache *cache, struct unit *unit, enum tree_state outcome)
{
    CHECK_LOCKED(cache);
    unit_set_tree(cache, unit, outcome);
    unit->sealing.hurry = false;
    g_hash_table_add(cache->units_to_schedule, unit);
    state_wake_scheduler(cache);
    pthread_cond_broadcast(&cache->progress);
}

static void lose_member(struct cache *cache, struct unit *unit, const char *path)
{
    g_hash_table_remove(cache->members, path);
    guint at;
    if (g_ptr_array_find_with_equal_func(unit->members, path, g_str_equal, &at))
        g_ptr_array_remove_index(unit->members, at);
    members_touch(cache, unit, clock_steady());
    if (unit->members->len > 0)
        return;

    members_settle(cache, unit, TREE_SETTLED);
    if (unit->kind == KIND_DIRECTORY)
        folder_remove(cache, path);
    if (unit->kind == KIND_LOOSE)
        unit_set_due(cache, unit, false);

    unit_note_removed(cache, unit);
    unit->plan.evict_wanted = false;
    if (unit->sealed || unit->record)
        unit_changed(cache, unit);
}

void members_note_gone(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    links_note_gone(cache, path);
    struct unit *unit = g_hash_table_lookup(cache->members, path);
    if (unit)
        lose_member(cache, unit, path);
    else if ((unit = members_owner(cache, path)))
        members_touch(cache, unit, clock_steady());
}

void members_note_subtree_gone(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    const struct unit *owner = members_owner(cache, path);
    g_autoptr(GPtrArray) below = g_ptr_array_new_with_free_func(g_free);
    if (!owner || !unit_is_save(owner)) {
        GHashTableIter at;
        void *member;
        for (g_hash_table_iter_init(&at, cache->members);
             g_hash_table_iter_next(&at, &member, NULL);)
            if (path_within(member, path) && !g_str_equal(member, path))
                g_ptr_array_add(below, g_strdup(member));
    }
    FOR_EACH (char, member, below)
        members_note_gone(cache, member);
    members_note_gone(cache, path);
}

bool members_add(struct cache *cache, struct unit *unit, const char *path)
{
    CHECK_LOCKED(cache);
    struct unit *previous = g_hash_table_lookup(cache->members, path);
    if (previous == unit)
        return false;
    if (previous && previous->kind == KIND_DIRECTORY)
        members_note_subtree_gone(cache, path);
    else if (previous)
        lose_member(cache, previous, path);
    unit->superseded = false;
    char *member = g_strdup(path);
    g_ptr_array_add(unit->members, member);
    g_hash_table_insert(cache->members, member, unit);
    return true;
}

void members_clear(struct cache *cache, struct unit *unit)
{
    CHECK_LOCKED(cache);
    FOR_EACH (char, member, unit->members)
        g_hash_table_remove(cache->members, member);
    g_ptr_array_set_size(unit->members, 0);
}

void members_from_sealed(struct cache *cache, struct unit *unit)
{
    CHECK_LOCKED(cache);
    members_clear(cache, unit);
    FOR_EACH (struct entry, entry, unit->sealed->entries) {
        if (strchr(entry->path, '/'))
            continue;
        g_autofree char *path = path_join(unit->directory, entry->path);
        members_add(cache, unit, path);
    }
    unit->kind = unit->sealed->kind;
    unit->step = unit->sealed->step;
    g_free(unit->series_name);
    unit->series_name = g_strdup(unit->sealed->series);
    unit->touches++;
}

void members_note_change(struct cache *cache, const char *path, enum change_kind kind)
{
    CHECK_LOCKED(cache);
    if (!*path)
        return;
    struct change *change = g_hash_table_lookup(cache->changed, path);
    if (!change) {
        change = g_new0(struct change, 1);
        g_hash_table_insert(cache->changed, g_strdup(path), change);
        if (g_hash_table_size(cache->changed) == 1)
            pthread_cond_signal(&cache->sealer_wake);
    }
    change->at = clock_steady();
    change->put_off = false;
    if (kind != CHANGE_CLOSE)
        change->order = state_next_order(cache);

    struct unit *unit = members_owner(cache, path);
    if (unit) {
        members_touch(cache, unit, change->at);
        unit->saved_order = MAX(unit->saved_order, change->order);
        unit->rewrites += kind == CHANGE_REWRITE;
    }
}

void members_note_parent(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    g_autofree char *parent = path_parent(path);
    struct unit *unit = members_owner(cache, parent);
    if (unit)
        members_touch(cache, unit, clock_steady());
}

void members_note_writer(struct cache *cache, const char *path, uint64_t process)
{
    CHECK_LOCKED(cache);
    struct change *change = g_hash_table_lookup(cache->changed, path);
    change->has_writer = true;
    change->writer = process;
}
