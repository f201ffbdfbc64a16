#include "cache/peers/copies.h"

#include <fcntl.h>

#include "base/path.h"
#include "cache/disk/tree.h"
#include "cache/model/contents.h"
#include "cache/model/install.h"
#include "cache/model/members.h"
#include "cache/model/part.h"
#include "cache/peers/describe.h"

/* Its part has committed, though this node has yet to learn so from the archive. */
static bool has_landed(const struct edit *edit, const struct unit *unit)
{
    return edit->change && unit_is_submitted(unit) &&
           token_equal(&unit->sending->round, &edit->change->round);
}

static bool is_committed(const struct edit *edit, const struct unit *unit,
                         const struct entry *entry)
{
    const GPtrArray *holders = contents_holders(edit->run->cache, &entry->content);
    FOR_EACH (struct holder, holder, holders)
        if (holder->archived ? holder->entry->etag != NULL
                             : has_landed(edit, unit) && holder->manifest == unit->sending)
            return true;
    return false;
}

static bool was_written_here(const struct edit *edit, const char *path)
{
    auto_close int fd = open_as_owner(edit->run->cache->disk->tree_fd, path, O_RDONLY | O_NONBLOCK);
    return fd < 0 || mark_read_stamp(fd) != 0;
}

static bool is_copied_file(const struct edit *edit, const struct unit *unit,
                           const struct entry *entry)
{
    /* A crash can keep a save that was just installed out of the index. */
    if (!is_committed(edit, unit, entry))
        return unit_is_orphan(unit) && entry->content.text[0] &&
               !was_written_here(edit, entry->path);
    /* Until rank 0's tree has a node's committed files, the others see them only through that node.
     */
    bool absorbed = edit->change ? edit->change->absorbed : !unit_is_orphan(unit);
    return absorbed || !was_written_here(edit, entry->path);
}

/* Adds the paths of the save's files that are copies. Returns how many others it has, or an errno.
 */
static int sort_files(const struct edit *edit, const struct unit *unit, GPtrArray *copies)
{
    g_autoptr(GPtrArray) entries = g_ptr_array_new_with_free_func((GDestroyNotify)entry_free);
    FOR_EACH (char, member, unit->members) {
        int rc = tree_describe(edit->run->cache->disk, "", member, true, entries, NULL);
        if (rc < 0)
            return rc;
    }
    int others = 0;
    FOR_EACH (struct entry, entry, entries)
        if (entry->type == ENTRY_FILE && is_copied_file(edit, unit, entry))
            g_ptr_array_add(copies, g_strdup(entry->path));
        else
            others += entry->type == ENTRY_FILE;
    return others;
}

static bool was_committed(const struct edit *edit, const struct unit *unit)
{
    return unit_is_save(unit) && unit->members->len > 0 &&
           (record_find(unit->record, MANIFEST_CURRENT) || has_landed(edit, unit) ||
            unit_is_orphan(unit));
}

static bool is_copy(const struct edit *edit, const struct unit *unit)
{
    if (!unit_is_save(unit))
        return unit->kind != KIND_DIRECTORY && unit_is_whole(unit) &&
               unit->reason == REASON_RECOVERED;
    g_autoptr(GPtrArray) copies = g_ptr_array_new_with_free_func(g_free);
    bool in_round = unit_is_submitted(unit) && !has_landed(edit, unit) && !part_has_landed(unit);
    return was_committed(edit, unit) && !in_round && sort_files(edit, unit, copies) == 0;
}

static GPtrArray *select_units(struct cache *cache, const char *path)
{
    struct unit *owner = members_owner(cache, path);
    if (owner && owner->kind == KIND_DIRECTORY)
        return unit_select(cache, path);
    GPtrArray *units = unit_array_new();
    if (owner)
        g_ptr_array_add(units, unit_ref(owner));
    return units;
}

static int discard(struct edit *edit, const char *path, bool only_orphans)
{
    struct cache *cache = edit->run->cache;
    LOCK_SCOPE(&cache->lock);
    g_autoptr(GPtrArray) units = select_units(cache, path);
    FOR_EACH (struct unit, unit, units) {
        if ((only_orphans && !unit_is_orphan(unit)) || !is_copy(edit, unit))
            continue;
        membership_disown(cache, unit);
        int rc = install_undo(cache, unit, edit->doomed, -1);
        if (rc < 0)
            return rc;
        if (!unit->task.busy)
            unit_abandon_upload(cache, unit);
        unit_set_sealed(cache, unit, NULL);
    }
    return 0;
}

int copies_discard(struct edit *edit, const char *path)
{
    return discard(edit, path, false);
}

int copies_discard_orphans(struct edit *edit)
{
    return discard(edit, edit->run->path, true);
}

int copies_strip(struct edit *edit, const char *path)
{
    struct cache *cache = edit->run->cache;
    g_autoptr(GPtrArray) copies = g_ptr_array_new_with_free_func(g_free);
    int rc = 0;
    {
        LOCK_SCOPE(&cache->lock);
        g_autoptr(GPtrArray) units = select_units(cache, path);
        FOR_EACH (struct unit, unit, units)
            if (rc >= 0 && was_committed(edit, unit) && unit->members->len == 1 &&
                path_within(unit->members->pdata[0], path) &&
                (rc = sort_files(edit, unit, copies)) >= 0)
                membership_disown(cache, unit);
    }
    FOR_EACH (char, copy, copies)
        if (rc >= 0)
            rc = edit_unlink(edit, copy, 0);
    return MIN(rc, 0);
}
