/* The task that turns archived files into stubs.
 *
 * It first confirms that every object is still in the archive. If one is not, the files are
 * uploaded again instead. A stub is then renamed over each file. Files are never truncated or
 * punched, so open descriptors and mappings keep their bytes. If the task stops halfway, some files
 * are stubs and all are still readable. */
#include <fcntl.h>

#include "backends/archive/object.h"
#include "base/file.h"
#include "base/log.h"
#include "base/path.h"
#include "base/text.h"
#include "cache/disk/ballast.h"
#include "cache/disk/ctime.h"
#include "cache/disk/held.h"
#include "cache/disk/tree.h"
#include "cache/fetch/fetch.h"
#include "cache/mirror/worker.h"
#include "cache/model/persist.h"

struct eviction {
    struct cache *cache;
    struct unit *unit;
    uint64_t touches;
    uint64_t freed;
    bool incomplete; /* fetched data stayed, because it is being read */
};

/* The caller closes `*old_fd` later, so that the slow freeing of its blocks happens after the tree
 * is unlocked. */
static int swap_in_stub(struct eviction *eviction, const struct entry *entry, const char *name,
                        int stub_fd, int *old_fd)
{
    struct cache *cache = eviction->cache;
    g_autofree char *path = path_join(eviction->unit->directory, entry->path);
    EXCLUSIVE_SCOPE(cache->disk);
    LOCK_SCOPE(&cache->disk->mark_lock);
    {
        LOCK_SCOPE(&cache->lock);
        if (eviction->unit->touches != eviction->touches)
            return UNIT_CHANGED;
    }
    struct mark mark;
    struct stat attributes;
    *old_fd = open_as_owner(cache->disk->tree_fd, path, O_PATH);
    int rc = *old_fd < 0 ? *old_fd : tree_stat(cache->disk, path, &attributes, &mark);
    if (rc < 0 || !token_equal(&mark.content, &entry->content))
        return rc < 0 ? rc : UNIT_CHANGED;
    bool in_use = mark.stub && fetch_is_open(cache, &mark.content);
    eviction->incomplete |= in_use;
    /* Another hard link would keep the bytes anyway. */
    if (in_use || attributes.st_nlink > 1)
        return 0;

    CTIME_SCOPE(cache->disk, *old_fd, &attributes);
    CTIME_SCOPE(cache->disk, stub_fd, &attributes);
    rc = held_link(cache->disk, stub_fd, &entry->content);
    if (rc == 0 && (rc = tree_replace_file(cache->disk, name, path)) < 0)
        (void)held_link(cache->disk, *old_fd, &entry->content);
    if (rc == 0) {
        tree_tell_observer(cache->disk, path, true);
        eviction->freed += tree_local_bytes(&mark, &attributes);
    }
    return rc;
}

static int evict_file(struct eviction *eviction, const struct entry *entry)
{
    struct cache *cache = eviction->cache;
    g_autofree char *path = path_join(eviction->unit->directory, entry->path);
    struct stat attributes;
    struct mark mark;
    if (tree_stat(cache->disk, path, &attributes, &mark) == 0 &&
        (!mark_exists(&mark) || (mark.stub && !held_look(cache->disk, &mark.content).local_bytes)))
        return 0;
    struct token name = token_new();
    auto_close int old_fd = -1;
    auto_close int stub_fd = tree_make_file(cache->disk, name.text, entry);
    int rc = stub_fd < 0 ? stub_fd : swap_in_stub(eviction, entry, name.text, stub_fd, &old_fd);
    tree_delete_one(cache->disk, name.text);
    return rc;
}

/* Handles a missing object. Reads the record first, because another node may have moved, replaced
 * or removed the save. */
static int recover(struct cache *cache, struct unit *unit, const struct manifest *archived,
                   struct error *error)
{
    auto_record struct record *record = NULL;
    if (archived->kind != KIND_LOOSE) {
        struct error cause;
        int rc = record_load(cache->store, unit->directory, unit->name, &record, &cause);
        if (rc < 0)
            return error_set(error, rc, "%s", cause.message);
    }
    LOCK_SCOPE(&cache->lock);
    if (record)
        unit_set_record(cache, unit, record);
    if (!unit_is_whole(unit) || !unit_is_archived(unit) ||
        !manifest_matches(unit->sealed, archived, MATCH_KEY))
        return UNIT_CHANGED;
    unit_renew(cache, unit);
    size_t length = strlen(error->message);
    g_strlcpy(error->message + length, "; sending it again", sizeof error->message - length);
    return OBJECT_GONE;
}

/* For a save of many nodes, confirms only the files that this node has. If every node confirmed
 * every file, the requests would grow with the square of the number of nodes. */
static int confirm(struct cache *cache, const struct manifest *archived, struct error *error)
{
    auto_manifest struct manifest *local = manifest_new(archived->kind);
    FOR_EACH (struct entry, entry, archived->entries)
        if (archived->peers->len == 0 ||
            (entry->size > 0 && !held_look(cache->disk, &entry->content).stub))
            g_ptr_array_add(local->entries, entry_copy(entry));
    return object_confirm_all(cache->store, local, error);
}

int task_evict(struct cache *cache, struct unit *unit, struct error *error)
{
    struct eviction eviction = {.cache = cache, .unit = unit};
    auto_manifest struct manifest *archived = NULL;
    {
        LOCK_SCOPE(&cache->lock);
        if (!unit_is_whole(unit) || !unit_is_archived(unit))
            return UNIT_CHANGED;
        archived = manifest_ref(unit->sealed);
        eviction.touches = unit->touches;
    }
    int rc = confirm(cache, archived, error);
    if (rc < 0)
        return rc == OBJECT_GONE ? recover(cache, unit, archived, error) : rc;
    /* A stub finds its object through the index, so flush that first. On a full disk, evict anyway,
     * since that frees the space that the index needs. A restart before the next flush reads the
     * record from the archive. */
    rc = persist_flush(cache, error);
    if (rc < 0 && !file_is_full(rc))
        return rc;
    rc = 0;
    {
        LOCK_SCOPE(&cache->lock);
        unit->stubless = false;
    }

    uint64_t smallest = archived->kind == KIND_LOOSE ? 1 : SMALL_FILE;
    FOR_EACH (struct entry, entry, archived->entries)
        if (rc == 0 && entry->size >= smallest &&
            ballast_release(cache->disk, rc = evict_file(&eviction, entry)))
            rc = evict_file(&eviction, entry);

    LOCK_SCOPE(&cache->lock);
    cache->releases += rc == 0 || eviction.freed > 0;
    if (rc < 0)
        return error_system(error, rc, "cannot make its stubs");
    g_autofree char *path = unit_path(cache, unit);
    g_autofree char *size = text_size(eviction.freed);
    log_info("evicted %s: freed %s, %s", path, size,
             unit->plan.action == ACTION_EVICT ? "older than those kept"
                                               : "for room or on request");
    unit_set_bytes(cache, unit, eviction.incomplete ? BYTES_FETCHED : BYTES_EVICTED);
    unit->plan.evict_wanted = false;
    unit->plan.action = ACTION_KEEP;
    unit_changed(cache, unit);
    return 0;
}
