#include "cache/commands/access.h"

#include "base/path.h"
#include "cache/commands/command.h"
#include "cache/disk/tree.h"

static bool permits(const struct cache_watch *watch, const struct entry *entry, int wanted)
{
    struct stat attributes = {.st_mode =
                                  entry->mode | (entry->type == ENTRY_DIRECTORY ? S_IFDIR : 0),
                              .st_uid = entry->uid,
                              .st_gid = entry->gid};
    return entry->type == ENTRY_SYMLINK ||
           watch->guest->may_use(watch->context, &attributes, wanted);
}

/* Each directory on the way must be searchable, and the last that exists must allow `wanted`. */
static bool may_reach(const struct command *command, const char *directory, int wanted)
{
    const struct cache_watch *watch = command->watch;
    struct stat attributes;
    bool exists = tree_stat(command->cache->disk, directory, &attributes, NULL) == 0;
    g_autofree char *parent = path_parent(directory);
    if (exists && !watch->guest->may_use(watch->context, &attributes, wanted))
        return false;
    return *directory ? may_reach(command, parent, exists ? 0 : wanted) : exists;
}

/* As the tree has it now, or else as it was last recorded. NULL if that cannot be told. */
static struct manifest *describe(struct cache *cache, const struct unit *unit, bool *in_tree)
{
    LOCK_SCOPE(&cache->lock);
    *in_tree = unit->members->len > 0;
    if (!*in_tree && !unit->aside)
        return unit_manifest(unit) ? manifest_ref(unit_manifest(unit)) : manifest_new(unit->kind);
    auto_manifest struct manifest *manifest = manifest_new(unit->kind);
    int rc = 0;
    FOR_EACH (char, member, unit->members)
        rc = rc
                 ?: tree_describe(cache->disk, unit->directory, path_name(member),
                                  unit_is_save(unit), manifest->entries, NULL);
    if (unit->aside) {
        g_autofree char *folder = path_join("../held", unit->aside);
        rc = tree_describe(cache->disk, folder, path_name(unit->aside_path), true,
                           manifest->entries, NULL);
    }
    return rc < 0 ? NULL : g_steal_pointer(&manifest);
}

bool access_allows(const struct command *command, const struct unit *unit, enum access access)
{
    const struct cache_watch *watch = command->watch;
    if (!watch || !watch->guest)
        return true;
    bool in_tree;
    auto_manifest struct manifest *manifest = describe(command->cache, unit, &in_tree);
    if (!manifest ||
        !may_reach(command, unit->directory, R_OK | (access >= ACCESS_REMOVE ? W_OK : 0)))
        return false;
    FOR_EACH (struct entry, entry, manifest->entries) {
        bool is_top = !strchr(entry->path, '/');
        bool removes = access == ACCESS_REMOVE && in_tree;
        g_autofree char *path = path_join(unit->directory, entry->path);
        if (!permits(watch, entry, R_OK) ||
            (removes ? !watch->guest->may_remove(watch->context, path)
                     : is_top && access > ACCESS_READ && !permits(watch, entry, W_OK | OR_OWNER)))
            return false;
    }
    return true;
}

int access_filter(const struct command *command, GPtrArray *units, enum access access,
                  struct error *error)
{
    guint before = units->len;
    for (guint i = units->len; i-- > 0;)
        if (!access_allows(command, units->pdata[i], access))
            g_ptr_array_remove_index(units, i);
    if (units->len == before)
        return 0;
    command->watch->guest->passed_over(command->watch->context, before - units->len);
    return units->len > 0 ? 0 : error_set(error, -EACCES, "Permission denied");
}

bool access_allows_all(const struct command *command, const char *path, enum access access)
{
    g_autoptr(GPtrArray) units = NULL;
    if (!command->watch || !command->watch->guest)
        return true;
    {
        LOCK_SCOPE(&command->cache->lock);
        units = unit_select(command->cache, path);
    }
    FOR_EACH (struct unit, unit, units)
        if (!access_allows(command, unit, access))
            return false;
    return true;
}

bool cache_guest_reads_all(struct cache *cache, const char *path, const struct cache_watch *watch)
{
    return access_allows_all(&(struct command){.cache = cache, .watch = watch}, path, ACCESS_READ);
}
