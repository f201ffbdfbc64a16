#include "cache/commands/carry_over.h"

#include <fcntl.h>

#include "base/log.h"
#include "base/path.h"
#include "cache/model/install.h"
#include "cache/model/links.h"
#include "cache/model/members.h"
#include "cache/model/persist.h"
#include "cache/model/replicas.h"
#include "cache/model/series.h"
#include "cache/seal/assign.h"

#define DIRECTORY_MODE 0755

void carry_over_claim(struct cache *cache, const char *run, const GPtrArray *carried)
{
    LOCK_SCOPE(&cache->lock);
    FOR_EACH (struct kept_part, kept, replicas_all(cache)) {
        if (!g_str_equal(kept->run, run))
            continue;
        kept->carried = false;
        FOR_EACH (struct carried, one, carried)
            kept->carried |= token_equal(&one->set->id, &kept->set->id);
    }
}

void carry_over_prune(struct cache *cache, GPtrArray *carried)
{
    LOCK_SCOPE(&cache->lock);
    for (guint i = carried->len; i-- > 0;) {
        const struct replica_set *set = ((struct carried *)carried->pdata[i])->set;
        if (replicas_are_covered(cache, set->save, set->saved_at,
                                 ((struct carried *)carried->pdata[i])->due))
            g_ptr_array_remove_index(carried, i);
    }
}

static int compare_entries(const void *left, const void *right)
{
    return path_compare((*(struct entry *const *)left)->path,
                        (*(struct entry *const *)right)->path);
}

/* Symlinks and pointers are only ever in rank 0's tree. */
static void add_entries(struct manifest *part, GHashTable *paths, const struct manifest *from,
                        enum entry_type type)
{
    FOR_EACH (struct entry, entry, from->entries) {
        if (entry->type != type || !g_hash_table_add(paths, entry->path))
            continue;
        struct entry *copy = entry_copy(entry);
        copy->id = token_new();
        copy->part = part->part.rank;
        g_ptr_array_add(part->entries, copy);
    }
}

static void describe_as(struct manifest *part, const struct manifest *model)
{
    part->layout = g_strdup(model->layout);
    part->pinned = model->pinned;
    manifest_set_facts(part, &model->facts);
    FOR_EACH (char, name, model->best)
        g_ptr_array_add(part->best, g_strdup(name));
}

/* Locked. NULL if this node no longer has one of the parts. */
static struct manifest *merge_parts(struct cache *cache, const struct roll_call *roll_call,
                                    const struct carried *carried)
{
    const struct notice *save = carried->set->save;
    auto_manifest struct manifest *part = manifest_new(notice_kind(save));
    g_autoptr(GHashTable) paths = g_hash_table_new(g_str_hash, g_str_equal);
    part->series = g_strdup(save->series);
    part->step = save->step;
    part->order = save->order;
    part->writer = cache->disk->id;
    part->node = g_strdup(cache->config->node);
    part->partial = roll_call->own.nodes > 1;
    if (part->partial) {
        part->job = roll_call->own.attempt;
        part->part = (struct part_facts){roll_call->rank, .proven = true, .marked = true,
                                         .lists = json_object()};
    }
    const struct manifest *model = carried->outline;
    if (model) {
        add_entries(part, paths, model, ENTRY_DIRECTORY);
        add_entries(part, paths, model, ENTRY_SYMLINK);
        FOR_EACH (struct entry, pointer, model->pointers)
            g_ptr_array_add(part->pointers, entry_copy(pointer));
    }
    for (guint i = 0; i < carried->parts->len; i++) {
        const struct kept_part *kept =
            replicas_find(cache, &carried->set->id, g_array_index(carried->parts, unsigned, i));
        if (!kept || !kept->whole)
            return NULL;
        if (!kept->files)
            continue;
        add_entries(part, paths, kept->files, ENTRY_DIRECTORY);
        add_entries(part, paths, kept->files, ENTRY_FILE);
        json_auto_t *lists = json_deep_copy(kept->files->part.lists);
        json_object_update(part->part.lists, lists);
        if (kept->files->marker && !part->marker)
            part->marker = g_strdup(kept->files->marker);
        model = model ? model : kept->files;
    }
    if (model)
        describe_as(part, model);
    g_ptr_array_sort(part->entries, compare_entries);
    return g_steal_pointer(&part);
}

/* A new node has not got the directories of a run that has archived nothing. */
static int make_directory(struct cache *cache, const char *path, const struct entry *model)
{
    struct stat attributes;
    if (!*path || fstatat(cache->disk->tree_fd, path, &attributes, AT_SYMLINK_NOFOLLOW) == 0)
        return *path && !S_ISDIR(attributes.st_mode) ? -ENOTDIR : 0;
    g_autofree char *parent = path_parent(path);
    int rc = make_directory(cache, parent, model);
    if (rc == 0)
        rc = or_errno(mkdirat(cache->disk->tree_fd, path, DIRECTORY_MODE));
    if (rc < 0)
        return rc;
    (void)fchownat(cache->disk->tree_fd, path, model->uid, model->gid, AT_SYMLINK_NOFOLLOW);
    LOCK_SCOPE(&cache->lock);
    members_note_change(cache, path, CHANGE_REWRITE);
    return 0;
}

static int put_in_tree(struct cache *cache, struct unit *unit, struct manifest *part)
{
    int rc;
    {
        EXCLUSIVE_SCOPE(cache->disk);
        rc = make_directory(cache, unit->directory, manifest_first(part));
    }
    assign_changes(cache);
    struct installation installation = {part, .displaced_fd = -1};
    {
        LOCK_SCOPE(&cache->lock);
        installation.touches = unit->touches;
    }
    return rc < 0 ? rc : install(cache, unit, &installation);
}

static bool has_files(const struct manifest *part)
{
    FOR_EACH (struct entry, entry, part->entries)
        if (entry->type == ENTRY_FILE)
            return true;
    return false;
}

static void note_installed(struct cache *cache, struct unit *unit, bool decides)
{
    unit_set_bytes(cache, unit, BYTES_LOCAL);
    unit->reason = REASON_NONE;
    unit->part = (struct part_state){.was_here = true};
    unit->sealed_at = clock_steady();
    if (decides)
        unit_make_due(cache, unit, REASON_NEWEST);
    FOR_EACH (struct entry, entry, unit->sealed->entries)
        if (replicas_checksums(cache, &entry->content))
            fetch_ahead(cache, &entry->content);
}

static int install_one(struct cache *cache, const struct roll_call *roll_call,
                       const struct carried *carried, struct error *error)
{
    const struct notice *save = carried->set->save;
    g_autofree char *path = replica_set_path(carried->set);
    auto_manifest struct manifest *part = NULL;
    auto_unit struct unit *unit = NULL;
    {
        LOCK_SCOPE(&cache->lock);
        if (!(part = merge_parts(cache, roll_call, carried)))
            return error_set(error, -ENOSPC,
                             "this node has just given up its part of %s; join again", path);
        /* Rank 0 has every save's directory, but some saves have none. */
        if (roll_call->rank > 0 ? !has_files(part) : part->entries->len == 0)
            return 0;
        while (!unit || !unit_claim(cache, unit)) {
            unit_unref(unit);
            unit = unit_ref(unit_get(cache, save->directory, save->name, part->kind));
        }
    }
    int rc = put_in_tree(cache, unit, part);
    {
        LOCK_SCOPE(&cache->lock);
        if (rc == 0)
            note_installed(cache, unit,
                           roll_call->rank == 0 || manifest_first(part)->type == ENTRY_FILE);
        unit_unclaim(cache, unit);
    }
    if (rc == 0)
        links_restore(cache, save->directory);
    if (rc == 0 && carried->parts->len > 0)
        log_info("carried over %u of the %u parts of %s", carried->parts->len, carried->set->parts,
                 path);
    return rc < 0 ? error_system(error, rc, "cannot put %s in place", path) : 0;
}

int carry_over_install(struct cache *cache, const struct roll_call *roll_call,
                       const GPtrArray *carried, struct error *error)
{
    int rc = 0;
    FOR_EACH (struct carried, one, carried)
        if (rc == 0)
            rc = install_one(cache, roll_call, one, error);
    if (rc < 0)
        return rc;
    carry_over_claim(cache, roll_call->run, carried);
    {
        LOCK_SCOPE(&cache->lock);
        replicas_release_run(cache, roll_call->run, roll_call->own.nodes > 1);
    }
    return carried->len > 0 ? persist_flush(cache, error) : 0;
}
