/* Rank 0's judgement of whether parts make a save that a job could resume from. It is the judgement
 * that a commit would get, and beyond that the parts must be what the directory shows. */
#include "base/path.h"
#include "cache/job/lead.h"
#include "cache/model/members.h"
#include "cache/model/replicas.h"
#include "cache/model/series.h"
#include "cache/peers/commits.h"
#include "cache/peers/coordinator.h"
#include "cache/peers/describe.h"
#include "cache/peers/replication.h"
#include "peer/registry.h"

/* Of each series, and of unnumbered saves. */
#define UNIONS_KEPT 3

/* With few commits, the earlier unions are the only precedents. */
struct judged {
    struct notice *save;
    struct manifest *merged;
};

static void judged_free(void *item)
{
    g_autofree struct judged *judged = item;
    notice_free(judged->save);
    manifest_unref(judged->merged);
}

GPtrArray *replica_judge_new_unions(void)
{
    return g_ptr_array_new_with_free_func(judged_free);
}

static void remember(GPtrArray *unions, const struct notice *save, struct manifest *merged)
{
    unsigned related = 1;
    for (guint i = unions->len; i-- > 0;) {
        const struct notice *other = ((struct judged *)unions->pdata[i])->save;
        if (notice_is_of(other, save->directory, save->name) ||
            (g_str_equal(other->directory, save->directory) &&
             g_strcmp0(other->series, save->series) == 0 && ++related > UNIONS_KEPT))
            g_ptr_array_remove_index(unions, i);
    }
    g_ptr_array_add(unions, g_memdup2(&(struct judged){notice_copy(save), manifest_ref(merged)},
                                      sizeof(struct judged)));
}

/* With the tree's lock. `top` is one of the union's top entries. */
static int check_shown(struct shared_run *run, const char *directory, const struct entry *top,
                       GHashTable *paths, unsigned *listed, struct error *error)
{
    g_autofree char *path = path_join(directory, top->path);
    if (commits_is_changing(run, path))
        return -EAGAIN;
    g_autoptr(GPtrArray) items = registry_select(run->coordinator->registry, path);
    FOR_EACH (struct registry_item, item, items) {
        const struct peer_file *file = item->file;
        const char *inside = file->path + strlen(path) - strlen(top->path);
        const struct entry *entry = g_hash_table_lookup(paths, inside);
        if (!entry || entry->part != file->owner || entry->size != file->size ||
            entry->mtime != file->mtime)
            return error_set(error, UNION_NOT_WHOLE, "rank %u has yet to seal %s", file->owner,
                             inside);
    }
    *listed += items->len;
    return 0;
}

/* With the tree's lock. The union must have, or replace, all that rank 0's tree has at `path`. */
static int check_own(struct shared_run *run, const char *path, GHashTable *paths, bool has_part,
                     struct error *error)
{
    struct stat attributes;
    if (describe_stat(run, path, &attributes) == -ENOENT)
        return 0;
    LOCK_SCOPE(&run->cache->lock);
    const struct unit *unit = members_owner(run->cache, path);
    if (!unit || !unit_is_save(unit) || !unit_is_whole(unit) || unit_is_part(unit) != has_part)
        return error_set(error, UNION_NOT_WHOLE, "rank 0 has yet to seal its part");
    FOR_EACH (struct entry, entry, unit->sealed->entries)
        if (!g_hash_table_contains(paths, entry->path))
            return error_set(error, UNION_NOT_WHOLE, "%s is only in the archive", entry->path);
    return 0;
}

static int check_directory(struct shared_run *run, const struct notice *save,
                           const struct manifest *merged, bool has_own, struct error *error)
{
    g_autoptr(GHashTable) paths = manifest_paths(merged);
    unsigned others = 0;
    unsigned listed = 0;
    SHARED_SCOPE(run->cache->disk);
    int rc = run->coordinator->registry ? 0 : -EAGAIN;
    FOR_EACH (struct entry, entry, merged->entries) {
        others += entry->type == ENTRY_FILE && entry->part > 0;
        if (rc < 0 || strchr(entry->path, '/'))
            continue;
        g_autofree char *path = path_join(save->directory, entry->path);
        if ((rc = check_own(run, path, paths, has_own, error)) == 0)
            rc = check_shown(run, save->directory, entry, paths, &listed, error);
    }
    return rc == 0 && listed != others ? -EAGAIN : rc;
}

/* As for a commit: if a name is saved again, every node must have rewritten its tensors. */
static int check_rewritten(const struct manifest *merged, const struct manifest *earlier,
                           struct error *error)
{
    g_autoptr(GHashTable) paths = manifest_paths(merged);
    g_autoptr(GHashTable) rewriters = g_hash_table_new(NULL, NULL);
    for (int pass = 0; pass < 2; pass++)
        FOR_EACH (struct entry, before, earlier->entries) {
            const struct entry *entry = g_hash_table_lookup(paths, before->path);
            void *rank = GUINT_TO_POINTER(before->part);
            if (before->size < SMALL_FILE || !entry)
                continue;
            if (!entry_same_file(entry, before))
                g_hash_table_add(rewriters, rank);
            else if (pass > 0 && g_hash_table_size(rewriters) > 0 &&
                     !g_hash_table_contains(rewriters, rank))
                return error_set(error, UNION_NOT_WHOLE,
                                 "the files of rank %u are still the previous save's",
                                 before->part);
        }
    return 0;
}

static int check_evidence(struct shared_run *run, const struct notice *save,
                          struct manifest *merged, bool *has_precedent, struct error *error)
{
    GPtrArray *unions = run->replication->unions;
    g_autoptr(GPtrArray) precedents = manifest_array_new();
    int rc = 0;
    /* A doubtful union counts too, since its writers have gone on to this save. */
    FOR_EACH (struct judged, judged, unions)
        if (notice_is_of(judged->save, save->directory, save->name))
            rc = check_rewritten(merged, judged->merged, error);
        else if (notice_precedes(judged->save, save))
            g_ptr_array_insert(precedents, 0, manifest_ref(judged->merged));
    if (rc == 0)
        rc = lead_judge(run->cache, save, merged, NULL, precedents, error);
    *has_precedent = precedents->len > 0;
    if (rc == 0)
        remember(unions, save, merged);
    return rc == 0 && manifest_doubt(merged)
               ? error_set(error, UNION_NOT_WHOLE, "it is doubtful: %s", manifest_doubt(merged))
               : rc;
}

static int judge(void *context, const struct notice *save, struct manifest *const *by_rank,
                 int64_t age, struct manifest **merged, struct error *error)
{
    struct shared_run *run = context;
    unsigned nodes = run->roster->nodes;
    bool proven = !by_rank[0] || by_rank[0]->part.proven;
    bool marked = false;
    unsigned parts = 0;
    for (unsigned rank = 0; rank < nodes; rank++) {
        const struct manifest *part = by_rank[rank];
        proven |= part && part->part.proven && part->marker;
        marked |= part && part->part.marked;
        parts += part != NULL;
    }
    if (!proven)
        return error_set(error, UNION_NOT_WHOLE, "it has no marker yet");

    g_autoptr(GPtrArray) names = g_ptr_array_new();
    g_autoptr(GPtrArray) rivals = manifest_array_new();
    auto_record struct record *nothing = record_new(save->directory, save->name);
    struct board board = {.job = run->job, .nodes = nodes};
    bool has_precedent = false;
    int rc = union_make(&(struct parts){&board, save, by_rank, names, nothing, NULL, NULL}, merged,
                        rivals, error);
    if (rc == 0 && rivals->len > 0)
        rc = error_set(error, UNION_NOT_WHOLE, "two nodes have one of its files");
    if (rc == 0)
        rc = check_directory(run, save, *merged, by_rank[0] != NULL, error);
    if (rc == 0)
        rc = check_evidence(run, save, *merged, &has_precedent, error);
    /* Nothing shows that the other nodes are not about to write. */
    if (rc == 0 && parts < nodes && !marked && !has_precedent && age < state_long_quiet(run->cache))
        return -EAGAIN;
    return rc;
}

static bool is_archived(void *context, const struct notice *save, int64_t saved_at, bool due)
{
    struct cache *cache = ((struct shared_run *)context)->cache;
    LOCK_SCOPE(&cache->lock);
    return replicas_are_covered(cache, save, saved_at, due);
}

/* A trainer that deletes its only checkpoint before it saves the next still needs that one. But
 * whoever removes the newest and leaves an older one means to go back. */
static bool was_removed(void *context, const struct replica_set *set)
{
    struct cache *cache = ((struct shared_run *)context)->cache;
    LOCK_SCOPE(&cache->lock);
    const struct kept_part *own = replicas_find(cache, &set->id, 0);
    if (own && own->withdrawn)
        return true;
    struct series *series =
        set->save->series ? series_find(cache, set->save->directory, set->save->series) : NULL;
    const struct unit *newest = series ? series_newest(series) : NULL;
    /* It may only have been renamed. */
    FOR_EACH_VALUE (struct unit, unit, cache->dirty)
        if (unit_is_save(unit))
            return false;
    return newest && newest->sealed->order < set->save->order &&
           g_hash_table_size(cache->changed) == 0 && !cache->assigning;
}

struct ledger_host replica_judge_host(struct shared_run *run)
{
    return (struct ledger_host){run, judge, is_archived, was_removed};
}
