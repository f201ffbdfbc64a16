#include "cache/model/dropped.h"

#include "base/path.h"
#include "base/process.h"

/* Of a larger checkpoint, only the top is kept, which is enough to remove it as a tree. */
#define MAX_ENTRIES 256
/* Past this many names, the older half is forgotten. */
#define MAX_NAMES 20000
/* No filesystem's inode numbers are this large. */
#define FIRST_INODE (UINT64_C(1) << 59)

struct dropped_name {
    struct writers *writers; /* reference counted */
    uint64_t serial;
    mode_t mode;
    uid_t uid;
    gid_t gid;
    int64_t mtime;
};

static void free_name(void *item)
{
    struct dropped_name *name = item;
    g_rc_box_release(name->writers);
    g_free(name);
}

GTree *dropped_new(void)
{
    return path_tree_new(free_name);
}

static bool any_is_running(const struct writers *writers)
{
    for (unsigned i = 0; i < writers->count; i++)
        if (!writers->processes[i] || process_is_running(writers->processes[i]))
            return true;
    return false;
}

static void make_room(struct cache *cache)
{
    g_autoptr(GPtrArray) paths = g_ptr_array_new();
    for (GTreeNode *at = g_tree_node_first(cache->dropped); at; at = g_tree_node_next(at)) {
        const struct dropped_name *name = g_tree_node_value(at);
        if (name->serial + MAX_NAMES / 2 < cache->dropped_count)
            g_ptr_array_add(paths, g_tree_node_key(at));
    }
    FOR_EACH (char, path, paths)
        g_tree_remove(cache->dropped, path);
}

void dropped_add(struct cache *cache, const struct unit *unit)
{
    CHECK_LOCKED(cache);
    if (!unit->writers || !unit->sealed || unit->members->len == 0 ||
        !any_is_running(unit->writers))
        return;
    if (g_tree_nnodes(cache->dropped) > MAX_NAMES)
        make_room(cache);
    struct writers *writers = g_rc_box_dup(sizeof *writers, unit->writers);
    FOR_EACH (struct entry, entry, unit->sealed->entries) {
        if (unit->sealed->entries->len > MAX_ENTRIES && strchr(entry->path, '/'))
            continue;
        struct dropped_name name = {
            .writers = g_rc_box_acquire(writers),
            .serial = cache->dropped_count++,
            .mode = entry->mode | (entry->type == ENTRY_DIRECTORY ? S_IFDIR : S_IFREG),
            .uid = entry->uid,
            .gid = entry->gid,
            .mtime = entry->mtime,
        };
        g_tree_insert(cache->dropped, path_join(unit->directory, entry->path),
                      g_memdup2(&name, sizeof name));
    }
    g_rc_box_release(writers);
}

bool dropped_has(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    return g_tree_lookup(cache->dropped, path) != NULL;
}

bool dropped_stat(struct cache *cache, const char *path, uint64_t process, struct stat *attributes)
{
    CHECK_LOCKED(cache);
    const struct dropped_name *name = g_tree_lookup(cache->dropped, path);
    if (!name || !writers_have(name->writers, process))
        return false;
    struct timespec time = clock_to_timespec(name->mtime);
    *attributes = (struct stat){.st_ino = FIRST_INODE + name->serial,
                                .st_mode = name->mode,
                                .st_nlink = 1,
                                .st_uid = name->uid,
                                .st_gid = name->gid,
                                .st_atim = time,
                                .st_mtim = time,
                                .st_ctim = time};
    return true;
}

void dropped_forget(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    path_tree_remove(cache->dropped, path);
}
