/* The tasks that take things out of the archive. */
#include <fcntl.h>

#include "backends/archive/archive.h"
#include "base/file.h"
#include "base/log.h"
#include "base/path.h"
#include "cache/disk/held.h"
#include "cache/fetch/fetch.h"
#include "cache/mirror/task.h"
#include "cache/mirror/worker.h"
#include "cache/model/contents.h"
#include "cache/model/membership.h"
#include "cache/model/persist.h"
#include "cache/policy/rules.h"

int task_rescue_stub(struct cache *cache, struct unit *unit, struct error *error)
{
    struct token content;
    bool wanted;
    {
        LOCK_SCOPE(&cache->lock);
        const struct manifest *current = unit_current(unit);
        g_autoptr(GHashTable) needed = contents_needed_from(cache, unit);
        if (!current)
            return 0;
        content = manifest_first(current)->content;
        wanted = g_hash_table_size(needed) > 0 &&
                 !(unit->sending && token_equal(&content, &manifest_first(unit->sending)->content));
    }
    /* A stub of this file may have its own object by now. The index must record that before the old
     * object goes. */
    int rc = held_look(cache->disk, &content).stub ? persist_flush(cache, error) : 0;
    if (rc < 0)
        return rc;
    rc = wanted ? fetch_content(cache, &content, error) : 0;
    /* Sync the fetched file, or a power cut could turn it back into a stub. */
    auto_close int fd = held_open(cache->disk, &content);
    int synced = fd >= 0 ? or_errno(fsync(fd)) : fd == -ENOENT || fd == HELD_IS_STUB ? 0 : fd;
    if (rc == 0 && synced < 0)
        return error_system(error, synced, "cannot sync its old contents");
    /* If the object is already missing or damaged, there is nothing left to rescue. */
    return rc == -ENOENT || rc == -ESTALE || rc == -EBADMSG ? 0 : rc;
}

/* Makes the removal from the tree durable. Otherwise a power cut could bring back stubs whose
 * objects have been deleted. */
static int sync_removal(struct cache *cache, const char *directory, struct error *error)
{
    auto_close int fd = open_as_owner(cache->disk->tree_fd, directory, O_RDONLY | O_DIRECTORY);
    if (*directory && file_is_missing(fd)) {
        g_autofree char *parent = path_parent(directory);
        return sync_removal(cache, parent, error);
    }
    int rc = fd < 0 ? fd : or_errno(fsync(fd));
    return rc < 0 ? error_system(error, rc, "cannot sync its directory") : 0;
}

/* Among peers, only rank 0 can tell a save that was removed from one that was renamed. */
static bool is_left_to_rank_0(struct cache *cache, const struct unit *unit)
{
    return unit_is_save(unit) && !unit_is_removed_by_name(unit) &&
           task_retiree(cache, unit) == unit_current(unit) &&
           membership_sharing(cache, unit->directory) && membership_follows(cache, unit->directory);
}

/* Another tool's directory has no record, but may have a marker. */
static int retire_foreign(struct cache *cache, struct unit *unit, struct error *error)
{
    g_autofree char *name = g_strndup(unit->name, strcspn(unit->name, "/"));
    int rc = archive_remove_marker(cache->store, unit->directory, name, error);
    LOCK_SCOPE(&cache->lock);
    unit->foreign &= rc < 0;
    unit_changed(cache, unit);
    return rc;
}

int task_retire(struct cache *cache, struct unit *unit, struct error *error)
{
    auto_record struct record *record = NULL;
    auto_manifest struct manifest *retiree = NULL;
    g_autofree char *path = NULL;
    bool trash;
    {
        LOCK_SCOPE(&cache->lock);
        if (!unit_is_removed(unit) || !(task_retiree(cache, unit) || unit->foreign))
            return UNIT_CHANGED;
        if (is_left_to_rank_0(cache, unit)) {
            membership_disown(cache, unit);
            return 0;
        }
        if (task_retiree(cache, unit)) {
            record = record_ref(unit->record);
            retiree = manifest_ref(task_retiree(cache, unit));
        }
        trash = retiree && unit_is_save(unit) &&
                contents_succession(cache, unit, retiree) != SUCCESSION_COMPLETE;
        path = unit_path(cache, unit);
    }
    if (!retiree)
        return retire_foreign(cache, unit, error);

    bool loose = retiree->kind == KIND_LOOSE;
    int64_t expires = clock_wall() + rules_of(cache->config, unit->directory).trash;
    int rc = sync_removal(cache, unit->directory, error);
    /* Flush first. Otherwise, after a crash, renamed stubs would know only the record that is being
     * removed. */
    if (rc == 0 && !loose)
        rc = persist_flush(cache, error);
    if (rc < 0)
        return rc;
    rc = loose ? task_rescue_stub(cache, unit, error)
               : archive_shift(cache->store, &record, &retiree->id, retiree->state,
                               trash ? MANIFEST_TRASH : MANIFEST_REPLACED, expires, error);
    if (loose && rc == 0)
        rc = archive_remove_loose(cache->store, unit->directory, manifest_first(retiree), error);
    if (rc < 0)
        return rc;
    /* Every node of a job may remove the same checkpoint. Only the first logs it and tidies. */
    const struct manifest *shifted = record_find_id(record, &retiree->id);
    bool first = shifted && shifted->expires == expires;
    if (trash && first)
        log_info("moved %s to the archive's trash: it was removed", path);
    LOCK_SCOPE(&cache->lock);
    if (token_equal(&unit->base, &retiree->id))
        unit->base = (struct token){""};
    unit->owns_tidying = first;
    unit_set_record(cache, unit, loose ? NULL : record);
    return 0;
}

int task_tidy(struct cache *cache, struct unit *unit, struct error *error)
{
    auto_record struct record *record = NULL;
    g_autoptr(GHashTable) needed = NULL;
    g_autoptr(GHashTable) copied = NULL;
    bool vacates;
    {
        LOCK_SCOPE(&cache->lock);
        if (!unit->record)
            return UNIT_CHANGED;
        record = record_ref(unit->record);
        needed = contents_needed_from(cache, unit);
        copied = contents_copied_from(cache, unit);
        vacates = unit_is_supplanted(cache, unit);
    }
    /* Flush first. Otherwise, after a crash, renamed stubs would know only the objects that are
     * being deleted. */
    int rc = persist_flush(cache, error);
    if (rc < 0)
        return rc;
    rc = archive_tidy(cache->store, &record,
                      &(struct tidying){cache->disk->id, clock_wall(), needed, copied, vacates},
                      error);
    LOCK_SCOPE(&cache->lock);
    unit_set_record(cache, unit, record);
    return rc;
}
