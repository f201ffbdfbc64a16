/* .tiers/ has a directory for each tier, which shows the tree with only what is in that tier. Each
 * save appears whole in exactly one of them. */

#include <fcntl.h>

#include "base/file.h"
#include "base/path.h"
#include "cache/disk/tree.h"
#include "cache/fetch/cold.h"
#include "cache/fetch/tier.h"
#include "cache/listing/lister.h"
#include "cache/model/members.h"
#include "cache/seal/assign.h"
#include "cache/vfs/call.h"
#include "cache/vfs/view.h"

#define BLOCK_UNIT 512
/* du counts an inode once, so each tier gets numbers of its own. */
#define INODE_SHIFT 60

struct place {
    enum tier tier;     /* TIER_COUNT for .tiers/ itself, and for an unknown name */
    const char *target; /* in the tree */
};

static struct place locate(const char *name)
{
    struct place place = {TIER_LOCAL, name + strcspn(name, "/")};
    place.target += *place.target == '/';
    while (place.tier < TIER_COUNT && !path_within(name, tier_name(place.tier)))
        place.tier++;
    return place;
}

static const char *target(const char *path)
{
    return locate(path).target;
}

static ino_t inode_in(enum tier tier, ino_t inode)
{
    return inode ^ ((ino_t)tier + 1) << INODE_SHIFT;
}

enum spot {
    SPOT_FOLDER, /* a directory whose entries each have their own tier */
    SPOT_MEMBER,
    SPOT_INSIDE, /* inside a save, whose tier was checked when the save was looked up */
};

static enum spot spot_of(struct cache *cache, const char *path)
{
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = members_owner(cache, path);
    if (!*path || (unit && unit->kind == KIND_DIRECTORY))
        return SPOT_FOLDER;
    return unit && !g_hash_table_contains(cache->members, path) ? SPOT_INSIDE : SPOT_MEMBER;
}

static int catch_up(struct cache_call *call, const char *path G_GNUC_UNUSED)
{
    assign_changes(call->cache);
    return 0;
}

static int stat_entry(struct cache_call *call, const char *path, struct stat *attributes)
{
    struct cache *cache = call->cache;
    struct place place = locate(path);
    if (place.tier == TIER_COUNT && *path)
        return -ENOENT;
    int rc = call_need_parent(call, place.target);
    if (rc < 0)
        return rc;
    if (call->prepare != catch_up)
        return call_defer(call, catch_up, path);
    rc = tree_stat(cache->disk, place.target, attributes, NULL);
    if (rc < 0)
        return rc;
    if (spot_of(cache, place.target) == SPOT_MEMBER &&
        tier_of_member(cache, place.target) != place.tier)
        return -ENOENT;

    attributes->st_ino = inode_in(place.tier, attributes->st_ino);
    attributes->st_nlink = 1;
    if (!S_ISLNK(attributes->st_mode))
        attributes->st_mode &= ~(mode_t)(S_IWUSR | S_IWGRP | S_IWOTH);
    attributes->st_blocks =
        S_ISREG(attributes->st_mode) ? (attributes->st_size + BLOCK_UNIT - 1) / BLOCK_UNIT : 0;
    return 0;
}

/* The names in `directory` that lead to something in the tier. */
static GHashTable *find_occupied(struct cache *cache, const char *directory, enum tier tier)
{
    g_autoptr(GPtrArray) paths = g_ptr_array_new_with_free_func(g_free);
    {
        LOCK_SCOPE(&cache->lock);
        FOR_EACH_VALUE (struct unit, unit, cache->units)
            if (unit->kind != KIND_DIRECTORY && path_within(unit->directory, directory))
                FOR_EACH (char, member, unit->members)
                    g_ptr_array_add(paths, g_strdup(member));
    }
    GHashTable *names = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    FOR_EACH (char, path, paths) {
        const char *rest = path_below(path, directory);
        g_autofree char *name = g_strndup(rest, strcspn(rest, "/"));
        if (!g_hash_table_contains(names, name) && tier_of_member(cache, path) == tier)
            g_hash_table_add(names, g_steal_pointer(&name));
    }
    return names;
}

static int add_contents(struct cache *cache, struct place place, GByteArray *entries)
{
    g_autoptr(GPtrArray) names = NULL;
    g_autoptr(GHashTable) occupied = spot_of(cache, place.target) == SPOT_FOLDER
                                         ? find_occupied(cache, place.target, place.tier)
                                         : NULL;
    auto_close int fd = open_as_owner(cache->disk->tree_fd, place.target, O_RDONLY | O_DIRECTORY);
    int rc = fd < 0 ? fd : file_list(fd, "", &names);
    if (rc != 0)
        return rc;
    FOR_EACH (char, name, names) {
        struct stat attributes;
        if ((!occupied || g_hash_table_contains(occupied, name)) &&
            fstatat(fd, name, &attributes, AT_SYMLINK_NOFOLLOW) == 0)
            view_add_entry(entries, name, inode_in(place.tier, attributes.st_ino),
                           attributes.st_mode);
    }
    return 0;
}

/* Lists what is needed to know the tiers. Only `archive` and `cold` need it, since a directory that
 * was never listed has nothing local. */
static int learn_tiers(struct cache_call *call, const char *path)
{
    struct place place = locate(path);
    struct fetch_patience patience = call_patience(call);
    bool far = place.tier == TIER_ARCHIVE || place.tier == TIER_COLD;
    if (far && spot_of(call->cache, place.target) == SPOT_FOLDER) {
        lister_freshen(call->cache, place.target, FRESHEN_ONE);
        int rc = lister_await_tree(call->cache, place.target, &patience, NULL);
        if (rc < 0)
            return rc;
        cold_freshen(call->cache, place.target);
    }
    return catch_up(call, path);
}

static int list(struct cache_call *call, const char *path, GByteArray *entries)
{
    if (call->prepare != learn_tiers)
        return call_defer(call, learn_tiers, path);
    struct place place = locate(path);
    struct stat own;
    int rc = tree_stat(call->cache->disk, place.target, &own, NULL);
    if (rc < 0)
        return rc;

    view_add_entry(entries, ".", inode_in(place.tier, own.st_ino), S_IFDIR);
    view_add_entry(entries, "..", own.st_ino, S_IFDIR);
    if (place.tier != TIER_COUNT)
        rc = add_contents(call->cache, place, entries);
    else
        for (enum tier tier = TIER_LOCAL; tier < TIER_COUNT; tier++)
            view_add_entry(entries, tier_name(tier), inode_in(tier, own.st_ino), S_IFDIR);
    return rc;
}

const struct view tiers_view = {".tiers", target, stat_entry, list, NULL};
