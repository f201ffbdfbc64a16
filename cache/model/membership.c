#include "cache/model/membership.h"

#include "base/json.h"
#include "base/path.h"
#include "cache/model/part.h"

char *membership_index_key(const struct membership *membership)
{
    return g_strconcat(MEMBERSHIP_PREFIX, membership->job.text, NULL);
}

void membership_remember(struct cache *cache, const struct membership *membership)
{
    CHECK_LOCKED(cache);
    json_t *series_keys = json_array();
    FOR_EACH_VALUE (char, series_key, membership->series_keys)
        json_array_append_new(series_keys, json_string(series_key));
    json_auto_t *json = json_pack(
        "{ss ss ss si si so so so* si sI}", "run", membership->run, "id", membership->id, "job",
        membership->job.text, "rank", (int)membership->rank, "nodes", (int)membership->nodes,
        "names", json_from_strings(membership->names), "kins", series_keys, "peers",
        membership->roster ? roster_to_json(membership->roster) : NULL, "replicas",
        (int)membership->replicas, "peer_bandwidth", (json_int_t)membership->peer_bandwidth);
    g_autofree char *key = membership_index_key(membership);
    g_autofree char *text = json_dumps(json, JSON_COMPACT);
    index_put(cache->index, key, text);
}

struct membership *membership_covering(const struct cache *cache, const char *directory)
{
    CHECK_LOCKED(cache);
    struct membership *nearest = NULL;
    FOR_EACH (struct membership, membership, cache->memberships)
        if (!membership->over && path_within(directory, membership->run) &&
            (!nearest || path_within(membership->run, nearest->run)))
            nearest = membership;
    return nearest;
}

struct membership *membership_of(const struct cache *cache, const struct unit *unit)
{
    CHECK_LOCKED(cache);
    FOR_EACH (struct membership, membership, cache->memberships)
        if (g_hash_table_contains(membership->watched, unit) ||
            (unit_is_part(unit) && token_equal(&unit->sealed->job, &membership->job)))
            return membership;
    return membership_covering(cache, unit->directory);
}

bool membership_follows(const struct cache *cache, const char *directory)
{
    CHECK_LOCKED(cache);
    const struct membership *membership = membership_covering(cache, directory);
    return membership && membership->rank > 0;
}

struct membership *membership_sharing(const struct cache *cache, const char *directory)
{
    struct membership *membership = membership_covering(cache, directory);
    return membership && membership->roster ? membership : NULL;
}

void membership_disown(struct cache *cache, struct unit *unit)
{
    struct membership *membership = membership_sharing(cache, unit->directory);
    const struct token *generation = unit_is_submitted(unit) ? &unit->sending->round : &unit->base;
    if (membership && unit_is_save(unit))
        g_hash_table_replace(membership->discarded, g_strdup(unit->key),
                             g_strdup(generation->text));
    unit->base = (struct token){""};
    unit_changed(cache, unit);
}

bool membership_is_busy(const struct cache *cache, const struct membership *membership)
{
    CHECK_LOCKED(cache);
    FOR_EACH_VALUE (struct unit, unit, membership->watched)
        if (unit_is_dirty(unit) ? !unit_has_writer(unit) && !unit_is_blocked(unit)
                                : unit_is_whole(unit) && unit_is_part(unit) && !unit->sending &&
                                      !unit->part.resting && !unit->part.seen_on_board)
            return true;
    return g_hash_table_size(cache->changed) > 0 || cache->assigning;
}

void membership_note_change(struct cache *cache, struct unit *unit, bool written)
{
    CHECK_LOCKED(cache);
    bool save = unit_is_save(unit) && !unit->aside;
    struct membership *membership =
        save || unit_is_provisional(unit) ? membership_of(cache, unit) : NULL;
    if (!membership)
        return;
    if (written) {
        membership->news_at = clock_steady();
        membership->closed = false;
    }
    if (save && !g_hash_table_contains(membership->watched, unit))
        g_hash_table_add(membership->watched, unit_ref(unit));
    unit->part.was_here |= unit->members->len > 0 || unit_current(unit);
}

void membership_note_series_key(struct cache *cache, const struct unit *unit)
{
    CHECK_LOCKED(cache);
    struct membership *membership = unit_is_save(unit) ? membership_of(cache, unit) : NULL;
    if (membership && g_hash_table_add(membership->series_keys, part_series_key(unit)))
        membership_remember(cache, membership);
}

/* No series key starts with three slashes. */
static char *lost_key(const char *directory, const char *name)
{
    return g_strconcat("///", directory, "//", name, NULL);
}

void membership_note_lost_part(struct cache *cache, const struct unit *unit)
{
    CHECK_LOCKED(cache);
    struct membership *membership = membership_of(cache, unit);
    if (membership &&
        g_hash_table_add(membership->series_keys, lost_key(unit->directory, unit->name)))
        membership_remember(cache, membership);
}

bool membership_has_lost_part(const struct membership *membership, const struct notice *save)
{
    g_autofree char *key = lost_key(save->directory, save->name);
    return g_hash_table_contains(membership->series_keys, key);
}
