#include "cache/seal/generation.h"

#include "base/log.h"
#include "base/text.h"
#include "cache/model/contents.h"
#include "cache/model/foreign.h"
#include "cache/model/members.h"
#include "cache/model/part.h"
#include "cache/model/series.h"
#include "cache/seal/resend.h"
#include "cache/seal/sealer.h"
#include "cache/seal/stamp.h"
#include "formats/purpose.h"

/* A trainer that moves its save into the mount starts to do so within this time of writing it. */
#define TRAINER_MOVE_TIME (10 * SECOND)

/* Among peers, rank 0's tree can get other nodes' files from the record, without sealing them. */
static bool is_absorbed(const struct draft *draft, const struct holder *holder)
{
    return holder->unit == draft->unit && holder->archived && holder->entry->part != 0 &&
           membership_sharing(draft->cache, draft->unit->directory) &&
           !membership_follows(draft->cache, draft->unit->directory);
}

/* A file that is where it was keeps its id, and with it its object. */
static void assign_ids(const struct draft *draft)
{
    FOR_EACH (struct entry, entry, draft->manifest->entries) {
        if (entry->type != ENTRY_FILE)
            continue;
        entry->id = entry->id.text[0] ? entry->id : token_new();
        const GPtrArray *holders = contents_holders(draft->cache, &entry->content);
        FOR_EACH (struct holder, holder, holders)
            if ((holder->manifest == draft->unit->sealed || is_absorbed(draft, holder)) &&
                draft->unit->kind != KIND_LOOSE && g_str_equal(holder->entry->path, entry->path))
                entry->id = holder->entry->id;
    }
}

static void inherit(struct manifest *manifest, const struct manifest *from, bool same_name)
{
    manifest->order = from->order;
    manifest->pinned = from->pinned;
    manifest->adopted = from->adopted && same_name;
    if (same_name)
        FOR_EACH (struct entry, pointer, from->pointers)
            g_ptr_array_add(manifest->pointers, entry_copy(pointer));
    if (manifest->layout)
        return;
    manifest_set_facts(manifest, &from->facts);
    manifest->layout = g_strdup(from->layout);
    manifest->marker = same_name ? g_strdup(from->marker) : NULL;
    FOR_EACH (char, name, from->best)
        g_ptr_array_add(manifest->best, g_strdup(name));
}

/* Whatever our clock says, a save made here is newer than those that other nodes made before. */
static int64_t new_order(struct cache *cache, const struct unit *unit)
{
    int64_t order = unit->saved_order ? unit->saved_order : state_next_order(cache);
    struct series *series =
        unit->series_name ? series_find(cache, unit->directory, unit->series_name) : NULL;
    if (series)
        FOR_EACH (struct unit, other, series->units)
            if (other->reason == REASON_RECOVERED && other->sealed)
                order = MAX(order, other->sealed->order + 1);
    return order;
}

/* Whether this node's policy decides if it is mirrored. In a job, only rank 0's does. */
static bool decides(const struct unit *unit)
{
    return !unit_follows(unit) && !unit_lacks_marker(unit);
}

/* Whether the checkpoint came from somewhere else, as by `mv` or `rsync -a`. Old times alone do not
 * show that, because Lightning writes each save in a temporary directory and then moves it in. But
 * a trainer moves a save at once, and before it writes the next. So this also makes due the
 * checkpoints that turn out to have been moved together with this one. */
static bool note_arrival(const struct draft *draft)
{
    struct unit *unit = draft->unit;
    bool copied = unit->kind == KIND_CHECKPOINT && draft->older_bytes > draft->newer_bytes;
    const struct arrival own = unit->arrival = copied ? draft->arrival : (struct arrival){0};
    bool brought_in = own.arrived_at - own.written_at > TRAINER_MOVE_TIME;
    struct series *series =
        copied ? series_find(draft->cache, unit->directory, unit->series_name) : NULL;
    g_autoptr(GPtrArray) together = g_ptr_array_new();
    if (series)
        FOR_EACH (struct unit, other, series->units)
            if (other != unit && own.written_at < other->arrival.arrived_at &&
                other->arrival.written_at < own.arrived_at)
                g_ptr_array_add(together, other);
    FOR_EACH (struct unit, other, together)
        if (decides(other) && !unit_is_removed(other))
            unit_make_due(draft->cache, other, REASON_BROUGHT_IN);
    return brought_in || together->len > 0;
}

/* Such checkpoints arrive in any order, so they are placed by their own times. The step breaks
 * ties, and none goes before one of a lower step. */
static int64_t order_by_age(const struct draft *draft, int64_t arrival)
{
    int64_t newest = 0;
    FOR_EACH (struct entry, entry, draft->manifest->entries)
        if (entry->type == ENTRY_FILE)
            newest = MAX(newest, entry->mtime);
    int64_t order = MIN(newest, arrival) + CLAMP(draft->unit->step, 1, MILLISECOND);
    const struct unit *unit = draft->unit;
    const struct series *series = series_find(draft->cache, unit->directory, unit->series_name);
    if (series)
        FOR_EACH (struct unit, other, series->units)
            if (other->step < unit->step && other->sealed)
                order = MAX(order, other->sealed->order + 1);
    return order;
}

static void log_seal(struct cache *cache, const struct unit *unit)
{
    g_autofree char *path = unit_path(cache, unit);
    g_autofree char *size = text_size(manifest_bytes(unit->sealed));
    if (manifest_doubt(unit->sealed)) {
        log_warning("%s is doubtful: %s%s", path, manifest_doubt(unit->sealed),
                    unit->sealed->facts.part_reason ? "; " JOIN_ADVICE : "");
        return;
    }
    log_info("sealed %s%s: %s, %s", unit_is_part(unit) ? "this node's part of " : "", path, size,
             decides(unit) ? reason_text(unit->reason) : "awaiting the other nodes");
}

/* A job that resumed from an earlier checkpoint has reached this step again, and saved it anew. */
static bool is_reached_again(const struct draft *draft)
{
    const struct unit *unit = draft->unit;
    const struct unit *newest = unit->series ? series_newest(unit->series) : NULL;
    if (!newest || newest->step >= unit->step || newest->sealed->order < unit->sealed->order)
        return false;
    uint64_t new_bytes = 0;
    FOR_EACH (struct entry, entry, draft->manifest->entries)
        if (entry->type == ENTRY_FILE && !contents_were_synced(draft->cache, &entry->content))
            new_bytes += entry->size;
    return new_bytes > manifest_bytes(draft->manifest) / 2;
}

static void seal_rewrite(struct draft *draft)
{
    struct unit *unit = draft->unit;
    bool same_files = draft_has_same_files(draft);
    bool uncounted = unit_is_doubtful(unit);
    inherit(draft->manifest, unit->sealed, true);
    if (is_reached_again(draft))
        draft->manifest->order = new_order(draft->cache, unit);
    g_autoptr(GPtrArray) lost = draft_lost_entries(draft);
    unit->trash_base |= lost->len > 0;
    if (!same_files)
        unit_set_bytes(draft->cache, unit, BYTES_LOCAL);
    unit->foreign = false;
    unit->outlived &= same_files;
    if (unit->reason == REASON_RECOVERED && !same_files)
        unit->reason = REASON_REPLACES;
    unit_revise(draft->cache, unit, draft->manifest);
    if (uncounted && !unit_is_doubtful(unit) && decides(unit) && unit->series && !unit_is_due(unit))
        series_count(draft->cache, unit);
    if (unit_is_save(unit) && !same_files)
        log_seal(draft->cache, unit);
}

static void seal_heir(struct draft *draft, struct unit *from)
{
    struct cache *cache = draft->cache;
    struct unit *unit = draft->unit;
    bool owed = unit_is_due(from) || unit_current(from) || unit_in_conflict(from);
    const struct series *old_series = from->series;
    inherit(draft->manifest, from->sealed, g_str_equal(from->name, unit->name));
    if (unit_is_part(from) && from != unit) {
        g_free(unit->former_series_key);
        unit->former_series_key = part_series_key(from);
        from->part.unfinished = true;
    }
    unit_set_bytes(cache, unit, from->state.bytes);
    unit->reason = from->reason;
    unit_set_due(cache, unit, owed);
    bool run_stays = !*from->directory || g_hash_table_contains(cache->members, from->directory);
    unit_revise(cache, unit, draft->manifest);
    if (unit->series && old_series && !run_stays)
        series_inherit(unit->series, old_series);
    /* Someone took this one out of its series, presumably to keep it. */
    else if (unit->series != old_series)
        unit_make_due(cache, unit, REASON_REQUESTED);
    /* Without peers, the other nodes still have their parts under the old name. */
    if (from == unit || (owed && unit_is_part(from) && !membership_sharing(cache, from->directory)))
        return;
    /* The heir is uploaded in its place. */
    unit_set_due(cache, from, false);
    unit_set_sealed(cache, from,
                    unit_current(from) || unit_in_conflict(from) ? from->sealed : NULL);
}

/* What is mirrored whatever --mirror-every says does not count towards the next Nth. */
static void apply_policy(const struct draft *draft, bool brought_in)
{
    struct cache *cache = draft->cache;
    struct unit *unit = draft->unit;
    if (unit_is_doubtful(unit))
        unit_make_due(cache, unit, REASON_DOUBTFUL);
    else if (brought_in)
        unit_make_due(cache, unit, REASON_BROUGHT_IN);
    else if (name_is_best(unit->name))
        unit_make_due(cache, unit, REASON_BEST);
    else
        series_count(cache, unit);
}

static void seal_first(struct draft *draft)
{
    struct cache *cache = draft->cache;
    struct unit *unit = draft->unit;
    int64_t order = new_order(cache, unit);
    bool brought_in = note_arrival(draft);
    draft->manifest->order = brought_in ? order_by_age(draft, order) : order;
    if (unit->series_name && foreign_wrote_most(cache, draft->manifest)) {
        g_autoptr(GPtrArray) neighbours = manifest_array_new();
        foreign_add_neighbours(cache, unit->directory, unit->series_name, neighbours);
        draft->manifest->order = foreign_order(draft->manifest, neighbours);
        draft->manifest->adopted = brought_in = true;
    }
    unit->outlived = false;
    unit_set_bytes(cache, unit, BYTES_LOCAL);
    unit->reason = REASON_NONE;
    unit_set_due(cache, unit, false);
    /* A save under the name of an archived one replaces it there, Nth or not. */
    bool replaces = unit_current(unit) || unit->sending;
    unit->base = replaces ? unit->base : (struct token){""};
    unit_revise(cache, unit, draft->manifest);
    unit_set_due(cache, unit, false);
    if (unit->series && !manifest_doubt(unit->sealed))
        series_note_sealed(unit, draft->allocated_bytes);
    if (unit->series && decides(unit))
        apply_policy(draft, brought_in);
    if ((replaces || !unit->series) && decides(unit))
        unit_make_due(cache, unit, unit->series ? REASON_REPLACES : REASON_ALWAYS);
    if (unit_is_save(unit))
        log_seal(cache, unit);
}

void generation_seal(struct draft *draft)
{
    struct cache *cache = draft->cache;
    struct unit *unit = draft->unit;
    struct manifest *manifest = draft->manifest;
    manifest->series = g_strdup(unit->series_name);
    manifest->step = unit->step;
    assign_ids(draft);

    struct unit *from = draft->previous ? NULL : contents_predecessor(cache, manifest);
    bool is_heir = from && from->kind == unit->kind;
    bool was_due = unit_is_due(unit) && unit_is_part(unit);
    if (unit_is_save(unit))
        part_stamp(draft, from && unit_is_save(from) ? from->sealed : draft->previous);
    if (unit_is_removed(unit) && unit_current(unit))
        unit->trash_base = from != unit;
    unit_set_presence(cache, unit, PRESENT);
    if (draft->previous)
        resend_note(unit, manifest_bytes(manifest));
    if (draft->previous)
        seal_rewrite(draft);
    else if (is_heir)
        seal_heir(draft, from);
    else
        seal_first(draft);

    if (!draft->previous)
        unit_note_supplanted(cache, unit);
    /* Stubs must never be dropped, or left to depend on the objects of another name. */
    if (!decides(unit))
        unit_set_due(cache, unit, was_due);
    else if (!unit->series || g_hash_table_size(draft->marks.stubs) > 0)
        unit_make_due(cache, unit, REASON_ALWAYS);
    if (unit->kind == KIND_UNNUMBERED && !from) {
        cache->sealer->largest_unnumbered =
            policy_recent_largest(cache->sealer->largest_unnumbered, draft->allocated_bytes);
        cache->sealer->unnumbered_at = clock_wall();
    }
    unit->stubless = g_hash_table_size(draft->marks.stubs) == 0;
    unit->sealed_at = clock_steady();
    unit->sealed_rewrites = draft->rewrites;
}
