#include "cache/fetch/tier.h"

#include "cache/disk/held.h"
#include "cache/disk/tree.h"
#include "cache/fetch/cold.h"
#include "cache/model/contents.h"
#include "cache/model/folder.h"
#include "cache/model/links.h"
#include "cache/model/members.h"

const char *tier_name(enum tier tier)
{
    static const char *const names[TIER_COUNT] = {"local", "both", "archive", "cold"};
    return names[tier];
}

enum tier tier_of_unit(struct cache *cache, const struct unit *unit)
{
    if (!unit_is_whole(unit))
        return TIER_LOCAL;
    bool away = unit->state.bytes == BYTES_EVICTED;
    FOR_EACH (struct entry, entry, unit->sealed->entries) {
        bool cold = entry->size > 0 && cold_has_content(cache, &entry->content);
        bool counts = entry->size >= (unit_is_save(unit) ? SMALL_FILE : 1);
        if ((cold || (counts && !away && !unit->stubless)) &&
            held_look(cache->disk, &entry->content).stub) {
            if (cold)
                return TIER_COLD;
            away = true;
        }
    }
    if (away)
        return TIER_ARCHIVE;
    return unit->foreign || unit_data_is_archived(unit) ? TIER_BOTH : TIER_LOCAL;
}

static enum tier tier_of_file(struct cache *cache, const struct mark *mark)
{
    const struct holder *source = contents_source(cache, &mark->content);
    if (mark->stub)
        return cold_has_content(cache, &mark->content) ? TIER_COLD : TIER_ARCHIVE;
    return source && source->manifest->state == MANIFEST_CURRENT ? TIER_BOTH : TIER_LOCAL;
}

static enum tier tier_of_directory(struct cache *cache, const char *path)
{
    enum tier farthest = folder_find_unfilled(cache, path) ? TIER_ARCHIVE : TIER_BOTH;
    FOR_EACH_VALUE (struct unit, unit, cache->members) {
        if (unit->kind == KIND_DIRECTORY || !unit_matches(unit, path) ||
            links_is_pointer(cache, unit->members->pdata[0]))
            continue;
        enum tier tier = tier_of_unit(cache, unit);
        if (tier == TIER_LOCAL)
            return tier;
        farthest = MAX(farthest, tier);
    }
    return farthest;
}

static enum tier tier_of_pointer(struct cache *cache, const char *path)
{
    const struct link *link = g_hash_table_lookup(cache->links, path);
    const struct unit *target = members_owner(cache, link->target);
    return target && unit_is_archived(target) ? TIER_BOTH : TIER_LOCAL;
}

enum tier tier_of_member(struct cache *cache, const char *path)
{
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = members_owner(cache, path);
    if (!unit)
        return TIER_LOCAL;
    return links_is_pointer(cache, path) ? tier_of_pointer(cache, path) : tier_of_unit(cache, unit);
}

enum tier tier_of_path(struct cache *cache, const char *path)
{
    struct stat attributes;
    struct mark mark;
    if (tree_stat(cache->disk, path, &attributes, &mark) < 0)
        return TIER_LOCAL;
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = members_owner(cache, path);
    if (unit && links_is_pointer(cache, path))
        return tier_of_pointer(cache, path);
    bool whole_unit = unit && unit_is_whole(unit) && unit->sealed->entries->len == 1;
    if (S_ISREG(attributes.st_mode) && !whole_unit)
        return tier_of_file(cache, &mark);
    if (!*path || (unit && unit->kind == KIND_DIRECTORY))
        return tier_of_directory(cache, path);
    return unit ? tier_of_unit(cache, unit) : TIER_LOCAL;
}
