#include "cache/job/lead.h"

#include "base/log.h"
#include "base/path.h"
#include "base/text.h"
#include "cache/model/part.h"
#include "cache/model/series.h"
#include "cache/policy/rules.h"
#include "cache/seal/evidence.h"
#include "formats/inspect.h"
#include "formats/names.h"

static char *usual_layout(struct cache *cache, const struct notice *save)
{
    LOCK_SCOPE(&cache->lock);
    struct series *series = save->series ? series_find(cache, save->directory, save->series) : NULL;
    const struct manifest *newest = NULL;
    if (series)
        FOR_EACH (struct unit, unit, series_sorted(series))
            newest = unit_current(unit) ? unit_current(unit) : newest;
    return newest ? g_strdup(newest->layout) : NULL;
}

static char *find_empty_rank(const struct manifest *merged, const struct manifest *usual)
{
    unsigned nodes = merged->peers->len + 1;
    g_autofree bool *has_files = g_new0(bool, nodes);
    FOR_EACH (struct entry, entry, merged->entries)
        if (entry->type == ENTRY_FILE && entry->part < nodes)
            has_files[entry->part] = true;
    FOR_EACH (struct entry, entry, usual->entries)
        if (usual->peers->len > 0 && entry->type == ENTRY_FILE && entry->part < nodes &&
            !has_files[entry->part])
            return g_strdup_printf("rank %u has no files in it, though it had in %s", entry->part,
                                   manifest_first(usual)->path);
    return NULL;
}

static bool lacks_tensor_files(const struct manifest *merged, const struct manifest *usual)
{
    g_autoptr(GPtrArray) precedents = manifest_array_new();
    struct manifest *tensors = manifest_new(usual->kind);
    tensors->step = usual->step;
    g_ptr_array_add(precedents, tensors);
    FOR_EACH (struct entry, entry, usual->entries)
        if (entry->type == ENTRY_FILE &&
            (entry->size >= SMALL_FILE || name_is_tensor_file(path_name(entry->path))))
            g_ptr_array_add(tensors->entries, entry_copy(entry));
    g_autofree char *lack =
        tensors->entries->len > 0 ? evidence_find_lack(merged, merged->step, precedents) : NULL;
    return lack != NULL;
}

/* The same evidence as for one node's save, and beyond that what each rank had before. */
static int weigh_evidence(struct cache *cache, const struct notice *save, struct manifest *merged,
                          GPtrArray *precedents, const struct inspection *inspection,
                          struct error *error)
{
    bool peers;
    {
        LOCK_SCOPE(&cache->lock);
        peers = membership_sharing(cache, save->directory) != NULL;
        g_ptr_array_extend_and_steal(
            precedents, evidence_precedents(cache, save->directory, save->series, save->name));
    }
    const struct manifest *usual = precedents->len > 0 ? precedents->pdata[0] : NULL;
    g_autofree char *empty = usual ? find_empty_rank(merged, usual) : NULL;
    /* Among peers, another node may have written what that rank wrote before. */
    if (empty && (!peers || lacks_tensor_files(merged, usual)))
        return error_set(error, UNION_NOT_WHOLE, "all nodes have answered, and %s", empty);
    if (inspection->training_state == TRAINING_STATE_PRESENT)
        merged->facts.training_state = TRAINING_STATE_PRESENT;
    if (inspection->marker || merged->pointers->len > 0)
        return 0;
    /* A job of another size writes other files. With no save to compare with, a gap among the ranks
     * raises only a doubt, since some ranks may never write. */
    if (usual && usual->peers->len == merged->peers->len)
        merged->facts.lacks = evidence_find_lack(merged, save->step, precedents);
    else if (inspection->part_reason)
        merged->facts.lacks = g_utf8_make_valid(inspection->part_reason, -1);
    return 0;
}

int lead_judge(struct cache *cache, const struct notice *save, struct manifest *merged,
               const struct manifest *current, GPtrArray *precedents, struct error *error)
{
    g_autoptr(GHashTable) before = manifest_paths(current);
    g_autoptr(GArray) files = g_array_new(false, false, sizeof(struct save_file));
    g_autoptr(GPtrArray) members = g_ptr_array_new();
    FOR_EACH (struct entry, entry, merged->entries) {
        const struct entry *earlier = g_hash_table_lookup(before, entry->path);
        bool same = earlier && token_equal(&earlier->id, &entry->id);
        struct save_file file = {
            .path = entry->path, .inherited = same, .replaced = earlier && !same, .stub = true};
        if (entry->type == ENTRY_FILE)
            g_array_append_val(files, file);
        if (!strchr(entry->path, '/'))
            g_ptr_array_add(members, entry->path);
    }
    g_array_sort(files, save_file_compare);
    g_autofree char *layout = usual_layout(cache, save);
    struct save whole = {.extent = EXTENT_NAMES,
                         .directory_fd = -1,
                         .members = members,
                         .files = (struct save_file *)files->data,
                         .file_count = files->len,
                         .previous_layout = layout};
    auto_inspection struct inspection inspection = {0};
    int rc = inspect_save(&whole, &inspection);
    if (rc < 0)
        return error_system(error, rc, "cannot inspect it");
    if (inspection.verdict >= VERDICT_UNFINISHED)
        return error_set(error, UNION_NOT_WHOLE, "all nodes have answered, and it is still %s",
                         inspection.reason);
    merged->layout = g_strdup(inspection.layout);
    merged->marker = g_strdup(inspection.marker);
    return weigh_evidence(cache, save, merged, precedents, &inspection, error);
}

static int judge(void *context, const struct notice *save, struct manifest *merged,
                 const struct manifest *current, struct error *error)
{
    struct cache *cache = context;
    g_autoptr(GPtrArray) precedents = manifest_array_new();
    int rc = cache->peers->check_union(cache, merged, save->directory, error);
    return rc < 0 ? rc : lead_judge(cache, save, merged, current, precedents, error);
}

static void log_rivals(const char *path, const struct record *record,
                       const struct manifest *current)
{
    FOR_EACH (struct manifest, rival, record->manifests)
        if (rival->state == MANIFEST_CONFLICT && token_equal(&rival->writer, &current->round))
            FOR_EACH (struct entry, entry, rival->entries) {
                g_autofree char *key = entry->type == ENTRY_FILE ? record_spare_key(entry) : NULL;
                if (key)
                    log_warning("%s: node %s wrote other bytes to %s than a lower rank; they are "
                                "kept in the archive as %s",
                                path, rival->node, entry->path, key);
            }
}

static bool is_gone_for_all(struct cache *cache, const struct notice *save)
{
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit = unit_find(cache, save->directory, save->name, notice_kind(save));
    return (!unit || (unit->members->len == 0 && !unit_is_part(unit))) &&
           membership_sharing(cache, save->directory);
}

static void closed(void *context, const struct notice *save, const struct record *record)
{
    struct cache *cache = context;
    g_autofree char *path = notice_path(save);
    const struct manifest *current = record_find(record, MANIFEST_CURRENT);
    if (save->state == NOTICE_TORN && !is_gone_for_all(cache, save))
        state_report(cache, "%s cannot be committed: %s", path,
                     save->why ? save->why : "it is torn");
    if (save->state == NOTICE_COMMITTED) {
        g_autofree char *size = text_size(manifest_bytes(current));
        log_info("committed %s: %s from %u nodes", path, size, current->peers->len + 1);
        if (manifest_doubt(current))
            log_warning("%s is doubtful: %s", path, manifest_doubt(current));
        log_rivals(path, record, current);
    }

    LOCK_SCOPE(&cache->lock);
    struct unit *unit = unit_of_record(cache, record, false);
    if (!unit) {
        unit = unit_of_record(cache, record, true);
        unit_note_removed(cache, unit);
    }
    unit->owns_tidying = true;
    unit->commit_hook_pending |= save->state == NOTICE_COMMITTED;
    if (!unit->task.busy)
        unit_set_record(cache, unit, record);
}

struct leader_host lead_host(struct cache *cache, const char *run)
{
    return (struct leader_host){cache,
                                judge,
                                closed,
                                cache->config->store.timeout,
                                rules_of(cache->config, run).trash,
                                cache->peers->view};
}

static bool has_newer_commit(const struct unit *unit)
{
    struct series *series = unit->series;
    if (series)
        FOR_EACH (struct unit, other, series->units)
            if (unit_current(other) && !manifest_doubt(unit_current(other)) &&
                unit_current(other)->order > unit_order(unit))
                return true;
    return false;
}

static enum notice_state state_of_part(const struct unit *unit)
{
    if (unit_is_due(unit) || (unit_is_removed(unit) && unit->sealed->pinned))
        return NOTICE_DUE;
    if (!unit_lacks_marker(unit))
        return NOTICE_HELD;
    return has_newer_commit(unit) ? NOTICE_TORN : NOTICE_OPEN;
}

static struct notice *describe_gone(struct cache *cache, struct unit *unit)
{
    const struct unit *successor =
        unit_is_forgotten(unit) ? g_hash_table_lookup(cache->units, unit->key) : NULL;
    if (!unit->part.was_here || unit_current(unit) || (successor && successor->members->len > 0))
        return NULL;
    unit->part.was_here = false;
    return part_notice(unit, unit->part.unfinished ? NOTICE_TORN : NOTICE_SKIP);
}

/* The notice to report for the unit, or NULL if there is nothing to report. */
static struct notice *describe(struct cache *cache, const struct membership *membership,
                               struct unit *unit)
{
    const struct notice *posted =
        membership->board ? notice_find(membership->board->notices, unit->directory, unit->name)
                          : NULL;
    if (unit_is_temporary(unit))
        return NULL;
    if (unit->members->len == 0 && !unit_is_part(unit))
        return describe_gone(cache, unit);
    if (unit_is_submitted(unit))
        return unit_is_whole(unit) && part_has_changed(unit) && unit_is_due(unit)
                   ? part_notice(unit, NOTICE_DUE)
                   : NULL;
    if (unit_is_dirty(unit) || unit_is_torn(unit)) {
        struct notice *notice = part_notice(unit, NOTICE_OPEN);
        notice->why =
            g_strdup(unit_is_dirty(unit) ? "waiting for rank 0, which is writing it" : NULL);
        return notice;
    }
    if (unit_is_part(unit))
        return posted && posted->state == NOTICE_TORN && unit->part.seen_on_board
                   ? NULL
                   : part_notice(unit, state_of_part(unit));
    if (!unit_is_archived(unit))
        return NULL;
    struct notice *notice = part_notice(unit, NOTICE_COMMITTED);
    notice->token = unit->base;
    return notice;
}

/* Returns whether nothing is left to archive. */
static bool flush(struct cache *cache, const struct membership *membership, bool closing)
{
    bool settling =
        g_hash_table_size(cache->changed) > 0 || cache->assigning || membership->peers_busy;
    FOR_EACH_VALUE (struct unit, unit, membership->watched) {
        if (!unit_is_dirty(unit) || unit_has_writer(unit) || unit_is_blocked(unit))
            continue;
        settling = true;
        unit_hurry(unit, closing);
    }
    if (settling)
        return false;

    g_autoptr(GPtrArray) wanted = g_ptr_array_new();
    FOR_EACH_VALUE (struct unit, unit, membership->watched)
        if (unit_is_part(unit) && unit->series && !unit_lacks_marker(unit) &&
            (series_newest(unit->series) == unit ||
             (closing && unit->plan.protection != REASON_NONE)))
            g_ptr_array_add(wanted, unit);
    FOR_EACH (struct unit, unit, wanted)
        unit_make_due(cache, unit, closing ? REASON_NEWEST : REASON_REQUESTED);
    FOR_EACH_VALUE (struct unit, unit, membership->watched)
        if (unit_is_submitted(unit) || (unit_is_part(unit) && unit_is_due(unit)))
            return false;
    return !board_has_round(membership->leader->board);
}

static void grant_requests(struct cache *cache, struct membership *membership)
{
    struct leader *leader = membership->leader;
    bool closing = leader->requests[REQUEST_CLOSE] != 0;
    bool flushed =
        (closing || leader->requests[REQUEST_FLUSH]) && flush(cache, membership, closing);
    if (closing || leader->requests[REQUEST_FLUSH])
        membership->flushing_at = clock_steady();
    if (flushed)
        leader_flushed(leader);
    leader_set_closing(leader, closing && !flushed);
    if (leader->requests[REQUEST_LEAVE] && !board_has_round(leader->board) &&
        !membership->request_began)
        leader_end(leader);
}

bool lead_report(struct cache *cache, struct membership *membership)
{
    LOCK_SCOPE(&cache->lock);
    if (membership->leader->board)
        grant_requests(cache, membership);
    bool news = membership->leader->changed;
    GHashTableIter at;
    void *item;
    for (g_hash_table_iter_init(&at, membership->watched);
         g_hash_table_iter_next(&at, &item, NULL);) {
        struct notice *notice = describe(cache, membership, item);
        news |= notice && leader_report(membership->leader, notice);
        notice_free(notice);
        if (!unit_needs_watching(item))
            g_hash_table_iter_remove(&at);
    }
    return news;
}
