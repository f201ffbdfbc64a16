#include "cache/model/links.h"

#include <fcntl.h>

#include "base/path.h"
#include "cache/disk/tree.h"
#include "cache/model/members.h"
#include "cache/model/membership.h"
#include "cache/model/series.h"
#include "formats/classify.h"
#include "formats/document.h"
#include "formats/pointer.h"
#include "formats/purpose.h"

void link_free(struct link *link)
{
    g_free(link->path);
    g_free(link->target);
    entry_free(link->entry);
    g_free(link);
}

/* NULL if it leads out of the mount. */
static char *resolve_symlink(const struct cache *cache, const char *directory, const char *target)
{
    const char *mountpoint = cache->config->mountpoint;
    g_autofree char *base = g_build_filename(mountpoint, directory, NULL);
    g_autofree char *absolute = g_canonicalize_filename(target, base);
    size_t length = strlen(mountpoint);
    return path_within(absolute, mountpoint) && absolute[length] ? g_strdup(absolute + length + 1)
                                                                 : NULL;
}

static char *resolve_pointer(struct cache *cache, const char *directory, struct entry *entry)
{
    auto_close int directory_fd =
        open_as_owner(cache->disk->tree_fd, directory, O_RDONLY | O_DIRECTORY);
    auto_classification struct classification class = {0};
    if (entry->size > POINTER_MAX_SIZE || directory_fd < 0 ||
        classify_entry(cache->classifier, directory_fd, entry->path, &class) < 0 ||
        class.role != ROLE_POINTER)
        return NULL;
    auto_close int fd = open_as_owner(directory_fd, entry->path, O_RDONLY | O_NONBLOCK);
    if (fd < 0 || document_read(fd, POINTER_MAX_SIZE, &entry->text) < 0)
        return NULL;
    g_autofree char *name =
        classify_pointer_target(cache->classifier, directory_fd, entry->path, entry->text);
    return name ? path_join(directory, name) : NULL;
}

static struct link *link_new(const char *path, const char *target, const struct entry *entry)
{
    struct link link = {g_strdup(path), g_strdup(target), entry ? entry_copy(entry) : NULL,
                        clock_steady(), 0};
    return g_memdup2(&link, sizeof link);
}

/* Some layouts count a save as finished only once their pointer names it. */
static void look_again(struct cache *cache, const char *target)
{
    struct unit *unit = g_hash_table_lookup(cache->members, target);
    if (unit && unit_is_save(unit) && (unit_is_torn(unit) || unit_is_dirty(unit)))
        members_touch(cache, unit, unit->touched_at);
}

void links_note(struct cache *cache, const char *path)
{
    CHECK_UNLOCKED(cache);
    g_autofree char *directory = path_parent(path);
    g_autoptr(GPtrArray) entries = g_ptr_array_new_with_free_func((GDestroyNotify)entry_free);
    if (tree_describe(cache->disk, directory, path_name(path), false, entries, NULL) < 0 ||
        entries->len == 0)
        return;
    struct entry *entry = entries->pdata[0];
    entry->content = (struct token){""};
    g_autofree char *target = entry->target ? resolve_symlink(cache, directory, entry->target)
                                            : resolve_pointer(cache, directory, entry);

    LOCK_SCOPE(&cache->lock);
    /* A checkpoint's name has a number in it. */
    if (!target || !strpbrk(target, "0123456789")) {
        links_note_gone(cache, path);
        return;
    }
    g_autofree char *target_directory = path_parent(target);
    /* A file such as best_epoch.txt is also a result, which must outlast the checkpoint. */
    bool is_result = entry->text && name_is_best(entry->path);
    bool beside = g_str_equal(directory, target_directory) && !is_result;
    struct link *link = link_new(path, target, beside ? entry : NULL);
    const struct link *known = g_hash_table_lookup(cache->links, path);
    if (beside && !(known && known->entry && !known->gone_at && entry_same(known->entry, entry))) {
        g_ptr_array_add(cache->pending_links, link_new(path, target, entry));
        look_again(cache, target);
        state_wake_scheduler(cache);
    }
    g_hash_table_replace(cache->links, link->path, link);
}

void links_note_gone(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    struct link *link = g_hash_table_lookup(cache->links, path);
    if (link && !link->gone_at)
        link->gone_at = clock_steady();
}

bool links_is_pointer(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    const struct link *link = g_hash_table_lookup(cache->links, path);
    if (!link || !link->entry || link->gone_at)
        return false;
    const struct unit *target = g_hash_table_lookup(cache->members, link->target);
    g_autofree char *directory = path_parent(path);
    return target ? target->kind == KIND_CHECKPOINT : series_any_in(cache, directory);
}

void links_note_renamed(struct cache *cache, const char *path)
{
    const struct link *link = g_hash_table_lookup(cache->links, path);
    if (!link || !link->entry || link->gone_at ||
        clock_steady() - link->made_at > state_long_quiet(cache))
        return;
    for (guint i = cache->pending_links->len; i-- > 0;) {
        const struct link *pending = cache->pending_links->pdata[i];
        if (g_str_equal(pending->path, path) && g_str_equal(pending->target, link->target))
            g_ptr_array_remove_index(cache->pending_links, i);
    }
    struct unit *target = g_hash_table_lookup(cache->members, link->target);
    if (target && target->sealed && !unit_is_removed(target))
        links_set_pointer(cache, target, link->entry->path, NULL);
}

/* A pointer that was written before the save's files does not show that the save finished. */
static bool proves(const struct entry *pointer, const struct manifest *save)
{
    FOR_EACH (struct entry, entry, save->entries)
        if (pointer && entry->type == ENTRY_FILE && entry->mtime > pointer->mtime)
            return false;
    return pointer != NULL;
}

bool links_prove(struct cache *cache, const struct unit *unit, const struct manifest *save)
{
    CHECK_LOCKED(cache);
    FOR_EACH (struct link, link, cache->pending_links)
        if (g_hash_table_lookup(cache->members, link->target) == unit && proves(link->entry, save))
            return true;
    FOR_EACH_VALUE (struct link, link, cache->links)
        if (!link->gone_at && g_hash_table_lookup(cache->members, link->target) == unit &&
            proves(link->entry, save))
            return true;
    return false;
}

struct unit *links_find_latest(struct cache *cache, const char *directory, const char **name)
{
    CHECK_LOCKED(cache);
    const struct link *newest = NULL;
    FOR_EACH_VALUE (struct link, link, cache->links) {
        g_autofree char *parent = path_parent(link->path);
        if (!link->entry || link->gone_at || !g_str_equal(parent, directory))
            continue;
        const char *own = link->entry->path;
        if (!name_is_best(own) && (link->entry->text || name_is_rolling_save(own)) &&
            (!newest || newest->entry->mtime < link->entry->mtime))
            newest = link;
    }
    *name = newest ? newest->entry->path : NULL;
    return newest ? g_hash_table_lookup(cache->members, newest->target) : NULL;
}

static struct entry *find_pointer(const struct manifest *manifest, const char *name)
{
    FOR_EACH (struct entry, pointer, manifest->pointers)
        if (g_str_equal(pointer->path, name))
            return pointer;
    return NULL;
}

void links_set_pointer(struct cache *cache, struct unit *unit, const char *name,
                       const struct entry *entry)
{
    CHECK_LOCKED(cache);
    const struct entry *known = find_pointer(unit->sealed, name);
    /* Once a job has committed a checkpoint, its pointers are rank 0's to change. */
    if ((known && entry ? known->mtime == entry->mtime : known == entry) ||
        (!unit_is_part(unit) && membership_follows(cache, unit->directory)))
        return;
    auto_manifest struct manifest *revised = manifest_copy(unit->sealed);
    if (known)
        g_ptr_array_remove(revised->pointers, find_pointer(revised, name));
    if (entry)
        g_ptr_array_add(revised->pointers, entry_copy(entry));
    revised->facts.vouched |=
        revised->facts.lacks && !revised->facts.part_reason && proves(entry, revised);
    unit_revise(cache, unit, revised);
}

/* Returns whether the link has been dealt with, and can leave `pending_links`. */
static bool attach(struct cache *cache, const struct link *pending)
{
    struct unit *unit = g_hash_table_lookup(cache->members, pending->target);
    /* A directory that has shown no tensor data so far may yet turn out to be a checkpoint. */
    if (!unit || (unit->kind == KIND_DIRECTORY && unit_is_provisional(unit))) {
        const struct link *link = g_hash_table_lookup(cache->links, pending->path);
        return !cache->assigning && !g_hash_table_contains(cache->changed, pending->target) &&
               (!link || !g_str_equal(link->target, pending->target));
    }
    if (unit->kind == KIND_CHECKPOINT && (!unit->sealed || unit_is_removed(unit)))
        return false;
    if (unit->kind == KIND_CHECKPOINT)
        links_set_pointer(cache, unit, pending->entry->path, pending->entry);
    return true;
}

/* A link from one file of a save to another is just one of its files. A pointer is replaced by
 * deleting it first, so only one that stays away was really removed. */
static gboolean prune(void *key G_GNUC_UNUSED, void *value, void *context)
{
    struct cache *cache = context;
    const struct link *link = value;
    const struct unit *owner = members_owner(cache, link->path);
    if (owner && unit_is_save(owner) && owner == members_owner(cache, link->target))
        return true;
    if (!link->gone_at || clock_steady() - link->gone_at < cache->config->settle)
        return false;
    if (!link->entry)
        return true;
    g_autofree char *directory = path_parent(link->path);
    g_autoptr(GPtrArray) units = unit_select(cache, directory);
    FOR_EACH (struct unit, unit, units)
        if (unit->sealed && !unit_is_removed(unit) && g_str_equal(unit->directory, directory))
            links_set_pointer(cache, unit, link->entry->path, NULL);
    return true;
}

void links_attach(struct cache *cache)
{
    CHECK_LOCKED(cache);
    for (guint i = 0; i < cache->pending_links->len;) {
        if (attach(cache, cache->pending_links->pdata[i]))
            g_ptr_array_remove_index(cache->pending_links, i);
        else
            i++;
    }
    g_hash_table_foreach_remove(cache->links, prune, cache);
}

static bool may_restore(struct cache *cache, const char *path, const struct entry *pointer)
{
    const struct link *link = g_hash_table_lookup(cache->links, path);
    const struct unit *unit = g_hash_table_lookup(cache->members, path);
    if (!link)
        return !unit && !g_hash_table_contains(cache->changed, path);
    return link->entry && !link->gone_at && !(unit && unit_has_writer(unit)) &&
           (link->entry->mtime < pointer->mtime ||
            !(g_hash_table_contains(cache->members, link->target) || cache->assigning ||
              g_hash_table_contains(cache->changed, link->target)));
}

/* Copies of the newest pointer of each name, where the tree lacks it. */
static GPtrArray *find_restorable(struct cache *cache, const char *directory)
{
    g_autoptr(GHashTable) newest = g_hash_table_new(g_str_hash, g_str_equal);
    GPtrArray *pointers = g_ptr_array_new_with_free_func((GDestroyNotify)entry_free);
    LOCK_SCOPE(&cache->lock);
    FOR_EACH_VALUE (struct series, series, cache->series) {
        if (!g_str_equal(series->directory, directory))
            continue;
        FOR_EACH (struct unit, unit, series->units)
            if (unit->sealed && !unit_is_removed(unit) && !unit_is_torn(unit))
                FOR_EACH (struct entry, pointer, unit->sealed->pointers) {
                    const struct entry *rival = g_hash_table_lookup(newest, pointer->path);
                    if (!rival || rival->mtime <= pointer->mtime)
                        g_hash_table_insert(newest, pointer->path, pointer);
                }
    }
    FOR_EACH_VALUE (struct entry, pointer, newest) {
        g_autofree char *path = path_join(directory, pointer->path);
        if (may_restore(cache, path, pointer))
            g_ptr_array_add(pointers, entry_copy(pointer));
    }
    return pointers;
}

void links_restore(struct cache *cache, const char *directory)
{
    CHECK_UNLOCKED(cache);
    g_autoptr(GPtrArray) pointers = find_restorable(cache, directory);
    auto_stage struct stage stage = {0};
    if (pointers->len == 0 || stage_open(cache->disk, &stage) < 0 ||
        stage_build(&stage, pointers, false) < 0)
        return;
    FOR_EACH (struct entry, pointer, pointers) {
        g_autofree char *path = path_join(directory, pointer->path);
        EXCLUSIVE_SCOPE(cache->disk);
        {
            LOCK_SCOPE(&cache->lock);
            bool replace = g_hash_table_contains(cache->links, path);
            if (!may_restore(cache, path, pointer) ||
                tree_put(cache->disk, stage.fd, directory, pointer->path, replace) < 0)
                continue;
            members_note_change(cache, path, CHANGE_REWRITE);
        }
        links_note(cache, path);
    }
}
