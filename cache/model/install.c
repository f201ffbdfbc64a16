#include "cache/model/install.h"

#include <fcntl.h>
#include <stdio.h>

#include "base/file.h"
#include "base/path.h"
#include "cache/disk/held.h"
#include "cache/disk/tree.h"
#include "cache/model/contents.h"
#include "cache/model/folder.h"
#include "cache/model/foreign.h"
#include "cache/model/members.h"

struct record *install_name_contents(struct cache *cache, const struct unit *unit,
                                     const struct record *record, struct manifest **manifest)
{
    g_autoptr(GHashTable) known = g_hash_table_new(g_str_hash, g_str_equal);
    FOR_EACH (struct manifest, indexed, unit->indexed)
        FOR_EACH (struct entry, entry, indexed->entries)
            if (entry->content.text[0])
                g_hash_table_insert(known, entry->id.text, &entry->content);

    struct record *copy = record_copy(record);
    *manifest = record_find_id(copy, &(*manifest)->id);
    FOR_EACH (struct entry, entry, (*manifest)->entries) {
        const struct token *content = g_hash_table_lookup(known, entry->id.text);
        /* Sharing a file that was renamed away would make the two names hard links. */
        bool usable =
            content && (!unit_is_removed(unit) || held_look(cache->disk, content).names == 0);
        if (entry->type == ENTRY_FILE)
            entry->content = usable ? *content : token_new();
    }
    if ((*manifest)->adopted)
        foreign_share_contents(cache, unit, *manifest);
    return copy;
}

static int check_names(struct cache *cache, const struct unit *unit,
                       const struct manifest *manifest)
{
    const struct unit *parent = g_hash_table_lookup(cache->members, unit->directory);
    if (*unit->directory && (!parent || parent->kind != KIND_DIRECTORY))
        return -ENOENT;
    FOR_EACH (struct entry, entry, manifest->entries) {
        if (strchr(entry->path, '/'))
            continue;
        g_autofree char *path = path_join(unit->directory, entry->path);
        struct stat attributes;
        if (g_hash_table_lookup(cache->members, path) == unit)
            continue;
        int rc = or_errno(fstatat(cache->disk->tree_fd, path, &attributes, AT_SYMLINK_NOFOLLOW));
        if (!file_is_missing(rc))
            return rc < 0 ? rc : -EEXIST;
    }
    return 0;
}

static bool has_entry(const struct manifest *manifest, const char *path)
{
    FOR_EACH (struct entry, entry, manifest->entries)
        if (g_str_equal(entry->path, path))
            return true;
    return false;
}

static int swap_members(struct cache *cache, const struct unit *unit,
                        const struct installation *installation, const struct stage *stage)
{
    int rc = 0;
    FOR_EACH (struct entry, entry, installation->manifest->entries)
        if (rc == 0 && !strchr(entry->path, '/'))
            rc = tree_put(cache->disk, stage->fd, unit->directory, entry->path, true);
    FOR_EACH (char, member, unit->members) {
        const char *name = path_name(member);
        if (rc == 0 && !has_entry(installation->manifest, name))
            rc = tree_take(cache->disk, member, stage->fd);
        if (rc == 0 && installation->displaced_fd >= 0)
            rc = or_errno(renameat(stage->fd, name, installation->displaced_fd, name));
    }
    return rc;
}

static void note_installed(struct cache *cache, struct unit *unit,
                           const struct installation *installation)
{
    struct manifest *manifest = installation->manifest;
    bool any_stub = false;
    bool any_local = false;
    FOR_EACH (struct entry, entry, manifest->entries) {
        if (entry->size == 0)
            continue;
        bool stub = held_look(cache->disk, &entry->content).stub;
        any_stub |= stub;
        any_local |= !stub && entry->size >= SMALL_FILE;
    }
    unit_set_bytes(cache, unit,
                   !any_stub   ? BYTES_LOCAL
                   : any_local ? BYTES_FETCHED
                               : BYTES_EVICTED);
    unit_set_presence(cache, unit, PRESENT);
    unit->naming = unit->naming == NAME_TEMPORARY ? NAME_FINAL : unit->naming;
    unit->disk_failure = 0;
    g_clear_pointer(&unit->waiting_for, g_free);
    if (installation->record)
        unit->base = manifest->id;
    unit_set_sealed(cache, unit, manifest);
    if (installation->record)
        unit_set_record(cache, unit, installation->record);
    members_from_sealed(cache, unit);
    members_settle(cache, unit, TREE_SETTLED);
    if (unit->kind == KIND_DIRECTORY)
        folder_add(cache, unit->members->pdata[0], FOLDER_UNFILLED);
}

/* Stubs that were renamed away find their objects through the contents of the old record. */
static bool is_being_renamed(struct cache *cache, const struct unit *unit,
                             const struct manifest *manifest)
{
    LOCK_SCOPE(&cache->lock);
    const struct manifest *known =
        unit_is_removed(unit) ? record_find_id(unit->record, &manifest->id) : NULL;
    return known && contents_are_moving(cache, unit, known);
}

int install(struct cache *cache, struct unit *unit, const struct installation *installation)
{
    CHECK_UNLOCKED(cache);
    const struct manifest *manifest = installation->manifest;
    auto_stage struct stage stage = {0};
    int rc =
        is_being_renamed(cache, unit, manifest) ? UNIT_CHANGED : stage_open(cache->disk, &stage);
    if (rc == 0)
        rc = stage_build(&stage, manifest->entries, manifest->kind == KIND_DIRECTORY);
    if (rc < 0)
        return rc;

    EXCLUSIVE_SCOPE(cache->disk);
    LOCK_SCOPE(&cache->lock);
    bool revised = installation->part && installation->part != unit->sealed;
    if (unit->touches != installation->touches || revised)
        return UNIT_CHANGED;
    /* If the files are in place, leave them: a swap would disturb the `rm -r` that adopted them. */
    rc = foreign_holds(cache, unit, manifest) ? foreign_hand_over(cache, unit, manifest) : 0;
    rc = rc ?: check_names(cache, unit, manifest) ?: swap_members(cache, unit, installation, &stage);
    if (rc >= 0)
        note_installed(cache, unit, installation);
    return MIN(rc, 0);
}

int install_undo(struct cache *cache, struct unit *unit, GPtrArray *doomed, int to_fd)
{
    while (unit->members->len > 0) {
        g_autofree char *member = g_strdup(unit->members->pdata[0]);
        int rc = doomed ? tree_discard(cache->disk, member, doomed)
                        : tree_take(cache->disk, member, to_fd);
        if (rc < 0)
            return rc;
        members_note_gone(cache, member);
    }
    return 0;
}
