#include "cache/mirror/room.h"

#include <fcntl.h>

#include "base/file.h"
#include "base/path.h"
#include "cache/disk/ballast.h"
#include "cache/disk/held.h"
#include "cache/disk/tree.h"
#include "cache/fetch/fetch.h"
#include "cache/mirror/sweep.h"
#include "cache/mirror/task.h"
#include "cache/model/drop.h"
#include "cache/model/persist.h"
#include "cache/model/replicas.h"
#include "cache/model/series.h"
#include "cache/model/space.h"
#include "cache/policy/rules.h"
#include "cache/seal/sealer.h"
#include "cache/seal/set_aside.h"

/* Saves older than this are not used to predict the size of the next. */
#define RECENT (7 * DAY)

static uint64_t disk_usage(int root_fd, const char *path, GHashTable *seen)
{
    struct stat attributes;
    if (fstatat(root_fd, path, &attributes, AT_SYMLINK_NOFOLLOW) < 0)
        return 0;
    if (!S_ISDIR(attributes.st_mode)) {
        bool counted = attributes.st_blocks == 0 ||
                       (attributes.st_nlink > 1 &&
                        !g_hash_table_add(seen, GSIZE_TO_POINTER(attributes.st_ino)));
        return counted ? 0 : (uint64_t)attributes.st_blocks * 512;
    }
    uint64_t bytes = 0;
    g_autoptr(GPtrArray) names = NULL;
    if (file_list(root_fd, path, &names) == 0)
        FOR_EACH (char, name, names) {
            g_autofree char *child = path_join(path, name);
            bytes += disk_usage(root_fd, child, seen);
        }
    return bytes;
}

static uint64_t largest_recent_save(struct cache *cache)
{
    int64_t since = clock_wall() - RECENT;
    uint64_t largest = 0;
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct series, series, cache->series)
        if (series->sealed_at > since)
            largest = MAX(largest, series->largest);
    return cache->sealer->unnumbered_at > since ? MAX(largest, cache->sealer->largest_unnumbered)
                                                : largest;
}

void room_measure(struct cache *cache, bool with_used, struct space *space)
{
    struct disk_space disk = disk_measure_space(cache->disk);
    *space = (struct space){.free = disk.free_bytes,
                            .free_inodes = disk.free_inodes,
                            .reserve = policy_reserve(largest_recent_save(cache))};
    g_autoptr(GHashTable) seen = g_hash_table_new(NULL, NULL);
    if (with_used)
        space->used = disk_usage(cache->disk->root_fd, "tree", seen) +
                      disk_usage(cache->disk->root_fd, "held", seen);
}

/* The bytes of saves in progress. They count as part of the reserve, which was kept for them. */
static uint64_t bytes_being_saved(struct cache *cache)
{
    g_autoptr(GPtrArray) paths = g_ptr_array_new_with_free_func(g_free);
    {
        LOCK_SCOPE(&cache->lock);
        FOR_EACH_VALUE (struct unit, unit, cache->dirty)
            if (unit_is_save(unit))
                FOR_EACH (char, member, unit->members)
                    g_ptr_array_add(paths, g_strdup(member));
    }
    struct usage usage = {0};
    FOR_EACH (char, path, paths)
        tree_measure(cache->disk, "tree", path, &usage);
    return usage.allocated_bytes;
}

static uint64_t lacking(uint64_t wanted, uint64_t available)
{
    return wanted - MIN(wanted, available);
}

static struct shortage measure_shortage(struct cache *cache, bool urgent)
{
    uint64_t limit = cache->config->size_limit;
    struct space space;
    room_measure(cache, limit > 0, &space);
    uint64_t available = space.free + (space.free < space.reserve ? bytes_being_saved(cache) : 0);
    uint64_t too_little = lacking(space.reserve, available);
    uint64_t too_much = limit ? lacking(space.used, limit) : 0;
    return (struct shortage){
        .bytes = MAX(too_little, too_much),
        .urgent_bytes = urgent ? lacking(SPACE_WANTED_BYTES, space.free) : 0,
        .inodes = lacking(SPACE_WANTED_INODES, space.free_inodes),
        .urgent = urgent,
    };
}

/* The bytes that evicting the unit would free. Small files, files with other hard links and stubs
 * that are being read do not count. */
static uint64_t evictable_bytes(struct cache *cache, const struct unit *unit)
{
    uint64_t bytes = 0;
    FOR_EACH (struct entry, entry, unit->sealed->entries) {
        if (entry->size < SMALL_FILE || fetch_is_open(cache, &entry->content))
            continue;
        struct held held = held_look(cache->disk, &entry->content);
        bytes += held.names <= 1 ? MIN(held.local_bytes, held.allocated_bytes) : 0;
    }
    return bytes;
}

static void measure_discardable(struct cache *cache, const struct unit *unit,
                                struct room_candidate *candidate)
{
    struct usage usage = {0};
    if (unit->aside)
        tree_measure(cache->disk, "held", unit->aside, &usage);
    FOR_EACH (char, member, unit->members)
        tree_measure(cache->disk, "tree", member, &usage);
    candidate->bytes = usage.allocated_bytes + (unit->sealed ? evictable_bytes(cache, unit) : 0);
    candidate->inodes = usage.files + (unit->sealed ? unit->sealed->entries->len : 0);
}

/* Whether its series has a newer whole checkpoint. A save with no series is superseded by a newer
 * checkpoint in its directory. One that was set aside is also superseded by a whole save at its old
 * path. */
static bool is_superseded(struct cache *cache, const struct unit *unit)
{
    FOR_EACH_VALUE (struct series, series, cache->series) {
        bool related =
            unit->series ? series == unit->series : g_str_equal(series->directory, unit->directory);
        const struct unit *newest = related ? series_newest(series) : NULL;
        if (newest && newest != unit && newest->sealed->order > unit_order(unit))
            return true;
    }
    if (!unit->aside)
        return false;
    const struct unit *successor = g_hash_table_lookup(cache->members, unit->aside_path);
    return successor && unit_is_whole(successor) && !successor->series;
}

static bool is_torn(struct cache *cache G_GNUC_UNUSED, struct unit *unit)
{
    return (unit->aside || (unit_is_torn(unit) && !unit->sealed && unit_is_save(unit))) &&
           !unit->task.busy;
}

static bool is_unwanted(struct cache *cache, struct unit *unit)
{
    bool unwanted = unit_is_removed(unit) && unit->series && unit->sealed &&
                    !unit->sealed->pinned && unit->members->len == 0 && !unit_follows(unit) &&
                    !unit_is_submitted(unit);
    return (is_torn(cache, unit) || (unwanted && !unit->task.busy)) && is_superseded(cache, unit);
}

static bool is_skippable(struct cache *cache, struct unit *unit)
{
    return rules_of(cache->config, unit->directory).when_full == WHEN_FULL_SKIP && unit->series &&
           unit_is_whole(unit) && !unit->task.busy && !unit_current(unit) &&
           !unit_is_evicted(unit) && !unit_follows(unit) && !unit->sealed->pinned &&
           unit->plan.protection == REASON_NONE && is_superseded(cache, unit);
}

static bool describe(struct cache *cache, struct unit *unit, struct room_candidate *candidate)
{
    *candidate = (struct room_candidate){.stalled = unit->task.failures > 0};
    if (is_unwanted(cache, unit) || is_torn(cache, unit)) {
        candidate->class = is_unwanted(cache, unit) ? ROOM_DISCARDED : ROOM_TORN;
        measure_discardable(cache, unit, candidate);
        return true;
    }
    if (!unit_is_whole(unit) || unit_in_conflict(unit) || (unit->state.bytes == BYTES_EVICTED))
        return false;
    /* Recently fetched data counts as in use, so that a load of several files does not lose the
     * first ones while it reads the rest. */
    candidate->in_use =
        unit_is_evicted(unit) && clock_steady() - unit->fetched_at < cache->config->settle;
    candidate->class = !unit_is_archived(unit) ? ROOM_UNARCHIVED
                       : unit_is_evicted(unit) ? ROOM_FETCHED
                                               : ROOM_ARCHIVED;
    candidate->bytes = evictable_bytes(cache, unit);
    candidate->skippable = is_skippable(cache, unit);
    return candidate->bytes > 0;
}

struct choice {
    GPtrArray *unwanted;
    GPtrArray *torn;
    GPtrArray *skipped;
    bool coming; /* space may be freed soon, by an eviction or by a save that proves to be torn */
};

/* Replicas go before anything that would have to be uploaded, and displace only what would not. */
static void weigh_replicas(struct cache *cache, const struct room_candidate *candidates,
                           size_t count, struct shortage *shortage)
{
    uint64_t spare = 0;
    for (size_t i = 0; i < count; i++)
        spare += candidates[i].class <= ROOM_ARCHIVED && !candidates[i].stalled
                     ? candidates[i].bytes
                     : 0;
    uint64_t wanted = MAX(shortage->bytes, shortage->urgent_bytes);
    uint64_t freed = replicas_give_way(cache, lacking(wanted, spare));
    shortage->bytes =
        lacking(shortage->bytes, freed) + MIN(cache->replica_room, lacking(spare, wanted));
    shortage->urgent_bytes = lacking(shortage->urgent_bytes, freed);
}

static void choose(struct cache *cache, struct shortage *shortage, struct choice *choice)
{
    g_autoptr(GPtrArray) all = unit_select(cache, "");
    g_autoptr(GPtrArray) units = g_ptr_array_new();
    g_autofree struct room_candidate *candidates = g_new(struct room_candidate, all->len);
    FOR_EACH (struct unit, unit, all) {
        if (describe(cache, unit, &candidates[units->len]))
            g_ptr_array_add(units, unit);
        choice->coming |= unit_is_save(unit) && unit_is_dirty(unit) && !unit_has_writer(unit) &&
                          !unit_is_blocked(unit);
        /* An eviction that has swapped in its stubs may still be freeing the old blocks. */
        choice->coming |= unit->task.busy && task_of(cache, unit) == TASK_EVICT;
    }
    weigh_replicas(cache, candidates, units->len, shortage);
    policy_make_room(candidates, units->len, shortage);

    for (guint i = 0; i < units->len; i++) {
        struct unit *unit = units->pdata[i];
        enum room_class class = candidates[i].class;
        if (candidates[i].action == ROOM_DISCARD)
            g_ptr_array_add(class == ROOM_DISCARDED ? choice->unwanted
                            : class == ROOM_TORN    ? choice->torn
                                                    : choice->skipped,
                            unit_ref(unit));
        if (candidates[i].action != ROOM_EVICT)
            continue;
        choice->coming |= !candidates[i].stalled;
        if (!unit->plan.evict_wanted) {
            unit_make_due(cache, unit, REASON_ROOM);
            unit->plan.evict_wanted = true;
            g_hash_table_add(cache->units_to_schedule, unit);
            state_wake_scheduler(cache);
        }
    }
}

static void discard(struct cache *cache, const struct choice *choice)
{
    /* A whole save is dropped only once the index durably has the save that supersedes it. */
    bool indexed = persist_flush(cache, NULL) == 0;
    FOR_EACH (struct unit, unit, choice->unwanted)
        (void)drop_unit(cache, unit, indexed ? is_unwanted : is_torn,
                        "torn or removed, superseded, and space is short");
    FOR_EACH (struct unit, unit, choice->torn)
        (void)drop_unit(cache, unit, is_torn, "torn, and a read needs its space");
    FOR_EACH (struct unit, unit, choice->skipped)
        if (indexed)
            (void)drop_unit(cache, unit, is_skippable,
                            "superseded, space is short, and --when-full is skip");
}

void room_make(struct cache *cache, bool urgent)
{
    /* A torn save that overwrote a whole one must be set aside before it can be deleted. */
    if (urgent)
        aside_torn_overwrites(cache);
    uint64_t releases;
    uint64_t replica_room;
    {
        LOCK_SCOPE(&cache->lock);
        replica_room = cache->replica_room;
        releases = cache->releases;
    }
    struct shortage shortage = measure_shortage(cache, urgent);
    g_autoptr(GPtrArray) unwanted = unit_array_new();
    g_autoptr(GPtrArray) torn = unit_array_new();
    g_autoptr(GPtrArray) skipped = unit_array_new();
    struct choice choice = {unwanted, torn, skipped, false};
    if (shortage.bytes + shortage.urgent_bytes + shortage.inodes + replica_room > 0) {
        LOCK_SCOPE(&cache->lock);
        if (cache->releases == releases)
            choose(cache, &shortage, &choice);
        else
            cache->room_wanted = choice.coming = true;
        cache->room_coming = urgent ? choice.coming : cache->room_coming;
    }
    if (unwanted->len + torn->len + skipped->len > 0)
        discard(cache, &choice);
    sweep_held(cache);
    ballast_lay(cache->disk);
}

/* With less than this free, a save has outgrown the reserve. */
static uint64_t last_margin(const struct space *space)
{
    return MAX(space->reserve / 8, 2 * SPACE_WANTED_BYTES);
}

bool room_admit_replica(struct cache *cache, uint64_t bytes)
{
    uint64_t limit = cache->config->size_limit;
    struct space space;
    room_measure(cache, limit > 0, &space);
    uint64_t too_little = lacking(bytes + space.reserve + last_margin(&space), space.free);
    LOCK_SCOPE(&cache->lock);
    cache->replica_room = MAX(too_little, limit ? lacking(space.used + bytes, limit) : 0);
    cache->room_wanted |= cache->replica_room > 0;
    return cache->replica_room == 0;
}

void room_watch_replicas(struct cache *cache)
{
    {
        LOCK_SCOPE(&cache->lock);
        if (replicas_all(cache)->len == 0)
            return;
    }
    struct space space;
    room_measure(cache, false, &space);
    LOCK_SCOPE(&cache->lock);
    if (space.free < last_margin(&space))
        (void)replicas_give_way(cache, UINT64_MAX);
}
