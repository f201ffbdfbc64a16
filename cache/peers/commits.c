#include "cache/peers/commits.h"

#include "base/path.h"
#include "cache/disk/held.h"
#include "cache/disk/tree.h"
#include "cache/model/members.h"
#include "cache/model/part.h"
#include "cache/peers/contact.h"
#include "cache/peers/coordinator.h"
#include "cache/peers/describe.h"
#include "cache/peers/remote.h"
#include "cache/peers/swarm.h"
#include "peer/registry.h"

/* A file's mtime comes from a clock that lags by up to this. */
#define CLOCK_TICK (20 * MILLISECOND)

/* Whether the registry's file is the one that was committed. One whose mtime was set into the past
 * could be a later version with the same size and mtime, until its owner says otherwise. */
static bool is_committed(const struct peer_file *file, const struct entry *entry)
{
    return file && file->size == entry->size && file->mtime == entry->mtime &&
           (file->archived || file->stamp - CLOCK_TICK <= file->mtime);
}

/* Whether the tree's save is still the one that was committed, and was not removed and made anew.
 */
static bool is_continued(struct disk *disk, const struct manifest *current)
{
    FOR_EACH (struct entry, entry, current->entries)
        if (entry->part == 0 && entry->content.text[0] &&
            held_look(disk, &entry->content).names > 0)
            return true;
    return false;
}

/* Locked. Gives contents to the committed files that the tree lacks, and returns copies of them. */
static GPtrArray *name_missing(struct shared_run *run, struct unit *unit)
{
    GPtrArray *missing = g_ptr_array_new_with_free_func((GDestroyNotify)entry_free);
    auto_record struct record *record = record_copy(unit->record);
    const struct manifest *current = record_find(record, MANIFEST_CURRENT);
    bool continued = unit->members->len > 0 && is_continued(run->cache->disk, current);
    FOR_EACH (struct entry, entry, current->entries) {
        g_autofree char *path = path_join(unit->directory, entry->path);
        if (entry->type != ENTRY_FILE || entry->part == 0 || entry->content.text[0] ||
            !(continued || is_committed(registry_find(run->coordinator->registry, path), entry)))
            continue;
        entry->content = token_new();
        g_ptr_array_add(missing, entry_copy(entry));
    }
    if (missing->len > 0)
        unit_set_record(run->cache, unit, record);
    return missing;
}

static void put_stub(struct edit *edit, const char *directory, const struct entry *entry)
{
    struct disk *disk = edit->run->cache->disk;
    g_autofree char *path = path_join(directory, entry->path);
    g_autofree char *parent = path_parent(path);
    struct token name = token_new();
    struct stat attributes;
    g_autoptr(peer_file) own = NULL;
    struct mark mark;
    bool rewritten = describe_file(edit->run, path, false, &own) == 0 && !own->archived &&
                     !(tree_stat(disk, path, &attributes, &mark) == 0 && mark.stub);
    if (rewritten || describe_stat(edit->run, parent, &attributes) < 0 ||
        !S_ISDIR(attributes.st_mode))
        return;
    g_ptr_array_add(edit->doomed, g_strdup(name.text));
    auto_close int fd = tree_make_file(disk, name.text, entry);
    if (fd < 0 || held_link(disk, fd, &entry->content) < 0)
        return;
    held_note_candidate(disk, &entry->content);
    if (tree_replace_file(disk, name.text, path) < 0)
        return;
    LOCK_SCOPE(&edit->run->cache->lock);
    members_note_change(edit->run->cache, path, CHANGE_CLOSE);
}

/* A union takes the place of a part only if that has not changed since it was submitted. Otherwise
 * this adds the other nodes' files beside rank 0's own. Returns whether the tree has them all. */
static bool absorb(struct edit *edit, struct unit *unit)
{
    struct shared_run *run = edit->run;
    GTree *registry = run->coordinator->registry;
    g_autoptr(GPtrArray) missing = NULL;
    auto_manifest struct manifest *current = NULL;
    {
        LOCK_SCOPE(&run->cache->lock);
        if (!record_find(unit->record, MANIFEST_CURRENT))
            return false;
        if (!unit->task.busy && !unit_is_orphan(unit))
            missing = name_missing(run, unit);
        current = manifest_ref(record_find(unit->record, MANIFEST_CURRENT));
    }
    if (missing)
        FOR_EACH (struct entry, entry, missing)
            put_stub(edit, unit->directory, entry);
    bool absorbed = true;
    FOR_EACH (struct entry, entry, current->entries) {
        g_autofree char *path = path_join(unit->directory, entry->path);
        const struct peer_file *file = registry_find(registry, path);
        if (is_committed(file, entry) && describe_has_committed(run, file))
            registry_remove(registry, path);
        else if (file && file->size == entry->size && file->mtime == entry->mtime)
            absorbed = false;
    }
    return absorbed;
}

/* References to the committed saves of which the registry still has files. */
static GPtrArray *find_unabsorbed(struct shared_run *run)
{
    struct cache *cache = run->cache;
    GPtrArray *units = unit_array_new();
    SHARED_SCOPE(cache->disk);
    FOR_EACH_WITHIN (at, run->coordinator->registry, "") {
        const struct peer_file *file = ((struct registry_item *)g_tree_node_value(at))->file;
        if (!file->archived)
            continue;
        LOCK_SCOPE(&cache->lock);
        struct unit *unit = members_owner(cache, file->path);
        if (unit && unit_is_save(unit) && !part_has_landed(unit) &&
            (units->len == 0 || units->pdata[units->len - 1] != unit))
            g_ptr_array_add(units, unit_ref(unit));
    }
    return units;
}

void commits_sweep(struct shared_run *run)
{
    g_autoptr(GPtrArray) units = find_unabsorbed(run);
    FOR_EACH (struct unit, unit, units) {
        EDIT_SCOPE(edit, run);
        (void)absorb(&edit, unit);
    }
}

static bool absorb_owner(struct edit *edit, const char *path, struct token *round)
{
    struct cache *cache = edit->run->cache;
    auto_unit struct unit *save = NULL;
    {
        LOCK_SCOPE(&cache->lock);
        struct unit *unit = members_owner(cache, path);
        if (!unit || !unit_is_save(unit))
            return unit != NULL;
        const struct manifest *current = record_find(unit->record, MANIFEST_CURRENT);
        if (!current)
            return unit->sealed && !unit_is_part(unit);
        *round = current->round;
        if (!unit_is_part(unit) && g_tree_nnodes(edit->run->coordinator->registry) == 0)
            return true;
        save = unit_ref(unit);
    }
    return absorb(edit, save);
}

bool commits_absorb(struct edit *edit, const char *path, struct token *round)
{
    struct cache *cache = edit->run->cache;
    bool absorbed = absorb_owner(edit, path, round);
    g_autoptr(GPtrArray) below = unit_array_new();
    if (registry_has_below(edit->run->coordinator->registry, path) && !round->text[0]) {
        LOCK_SCOPE(&cache->lock);
        g_autoptr(GPtrArray) units = unit_select(cache, path);
        FOR_EACH (struct unit, unit, units)
            if (unit_is_save(unit) && record_find(unit->record, MANIFEST_CURRENT))
                g_ptr_array_add(below, unit_ref(unit));
    }
    FOR_EACH (struct unit, unit, below)
        absorbed &= absorb(edit, unit);
    return absorbed;
}

static void absorb_landed(struct cache *cache, const struct record *record)
{
    g_autoptr(shared_run) run = run_find(cache, record->directory);
    auto_unit struct unit *unit = NULL;
    if (!run || run->rank > 0)
        return;
    {
        LOCK_SCOPE(&cache->lock);
        struct unit *found = unit_of_record(cache, record, false);
        if (!found || found->task.busy || !unit_is_submitted(found) ||
            !record_find_round(record, &found->sending->round))
            return;
        unit_set_record(cache, found, record);
        unit = part_has_landed(found) ? NULL : unit_ref(found);
    }
    if (unit) {
        EDIT_SCOPE(edit, run);
        if (run->coordinator->registry)
            (void)absorb(&edit, unit);
    }
}

/* Locked. Whether the tree has had this file of the committed generation. */
static bool was_absorbed(const struct unit *unit, const char *inside)
{
    const struct manifest *current = record_find(unit->record, MANIFEST_CURRENT);
    if (current)
        FOR_EACH (struct entry, entry, current->entries)
            if (g_str_equal(entry->path, inside))
                return entry->content.text[0] != '\0';
    return false;
}

static enum sight view(void *context, const char *directory, const char *inside, unsigned *owner)
{
    struct cache *cache = context;
    g_autoptr(shared_run) run = run_find(cache, directory);
    if (!run || run->rank > 0)
        return SIGHT_UNKNOWN;
    g_autofree char *path = path_join(directory, inside);
    SHARED_SCOPE(cache->disk);
    struct stat attributes;
    int rc = describe_stat(run, path, &attributes);
    if (!run->coordinator->registry || (rc < 0 && rc != -ENOENT))
        return SIGHT_UNKNOWN;
    const struct peer_file *listed = registry_find(run->coordinator->registry, path);
    *owner = listed ? listed->owner : 0;
    if (rc == 0 || listed)
        return SIGHT_SHOWN;
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = members_owner(cache, path);
    return unit && unit_is_whole(unit) && was_absorbed(unit, inside) ? SIGHT_GONE : SIGHT_UNKNOWN;
}

bool commits_is_changing(struct shared_run *run, const char *path)
{
    LOCK_SCOPE(&run->lock);
    for (const GList *at = run->log.changes.head; at; at = at->next) {
        struct peer_change change;
        if (peer_change_from_json(at->data, run->path, &change) && change.type <= PEER_SUPERSEDE &&
            (peer_change_moves(&change, path) || path_within(change.path, path)))
            return true;
    }
    return false;
}

/* A node that has yet to hear of a rename does not know that it has a part. */
static int check_union(struct cache *cache, const struct manifest *merged, const char *directory,
                       struct error *error)
{
    g_autoptr(shared_run) run = run_find(cache, directory);
    if (!run || run->rank > 0 || !token_equal(&run->job, &merged->job))
        return 0;
    /* The next job cannot wait for nodes that are gone. */
    bool recovering = cache->shared_runs->joining > 0;
    g_autofree bool *has_part = g_new0(bool, run->roster->nodes);
    FOR_EACH (struct entry, entry, merged->entries)
        if (entry->part < run->roster->nodes)
            has_part[entry->part] = true;
    g_autoptr(GHashTable) paths = manifest_paths(merged);
    SHARED_SCOPE(cache->disk);
    FOR_EACH (struct entry, entry, merged->entries) {
        if (strchr(entry->path, '/') || !run->coordinator->registry)
            continue;
        g_autofree char *path = path_join(directory, entry->path);
        if (!recovering && commits_is_changing(run, path))
            return error_set(error, -EAGAIN, "some node has yet to hear of a change to %s", path);
        g_autoptr(GPtrArray) items = registry_select(run->coordinator->registry, path);
        FOR_EACH (struct registry_item, item, items) {
            const struct peer_file *file = item->file;
            const char *inside = file->path + strlen(path) - strlen(entry->path);
            if (!has_part[file->owner] && !file->archived && !g_hash_table_contains(paths, inside))
                return error_set(error, UNION_NOT_WHOLE, "rank %u wrote %s, but has sent no part",
                                 file->owner, inside);
        }
    }
    return 0;
}

static bool catch_up(struct cache *cache, const char *path)
{
    g_autoptr(shared_run) run = run_find(cache, path);
    json_auto_t *reply = NULL;
    if (!run || run->rank == 0)
        return true;
    {
        LOCK_SCOPE(&run->lock);
        if (run->contact.lost_at)
            return false;
    }
    return contact_ask(run, json_pack("{ss}", "verb", "sync"), &reply, NULL) == 0;
}

const struct peer_hooks peer_hooks = {&peer_source,  view,         check_union, catch_up,
                                      absorb_landed, swarm_covers, swarm_fetch};
