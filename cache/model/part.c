#include "cache/model/part.h"

#include "base/path.h"
#include "cache/model/links.h"
#include "job/part_record.h"

char *part_series_key(const struct unit *unit)
{
    g_autofree char *series_key = g_strconcat(
        unit->directory, "//", unit->series_name ? unit->series_name : unit->name, NULL);
    return g_utf8_make_valid(series_key, -1);
}

struct notice *part_notice(const struct unit *unit, enum notice_state state)
{
    g_autoptr(GPtrArray) covers = g_ptr_array_new();
    const struct manifest *sealed = unit_is_dirty(unit) || unit_is_torn(unit) ? NULL : unit->sealed;
    if (sealed) {
        FOR_EACH (struct entry, entry, sealed->entries)
            if (!strchr(entry->path, '/'))
                g_ptr_array_add(covers, entry->path);
    } else {
        FOR_EACH (char, member, unit->members)
            g_ptr_array_add(covers, (char *)path_name(member));
    }
    g_autofree char *series_key =
        unit->former_series_key ? g_strdup(unit->former_series_key) : part_series_key(unit);
    return notice_copy(&(struct notice){
        .directory = unit->directory,
        .name = unit->name,
        .series = sealed ? sealed->series : unit->series_name,
        .step = sealed ? sealed->step : unit->step,
        .order = MAX(unit_order(unit), 0),
        .covers = covers,
        .series_key = series_key,
        .marked = sealed && sealed->part.marked,
        .state = state,
    });
}

/* New ids keep the objects of this round apart from those of a failed one, which are deleted. */
void part_submit(struct cache *cache, struct unit *unit, const struct token *round)
{
    CHECK_LOCKED(cache);
    auto_manifest struct manifest *submitted = manifest_copy(unit->sealed);
    g_autoptr(GHashTable) committed = record_files(unit->record);
    FOR_EACH (struct entry, entry, submitted->entries)
        if (entry->type == ENTRY_FILE && entry->part == submitted->part.rank &&
            !g_hash_table_contains(committed, entry->id.text))
            entry->id = token_new();
    submitted->round = *round;
    bool due = unit_is_due(unit);
    unit_revise(cache, unit, submitted);
    unit_set_due(cache, unit, due);
    unit->sending = manifest_ref(submitted);
    unit->part.delivered = false;
    unit->part.seen_on_board = true;
    unit->part.resting = false;
    /* A listing that began before the round would show it as over. */
    unit->task.synced = ++cache->syncs;
    unit_changed(cache, unit);
}

bool part_has_changed(const struct unit *unit)
{
    return !manifest_matches(unit->sending, unit->sealed, MATCH_FILE);
}

bool part_has_landed(const struct unit *unit)
{
    return unit_is_submitted(unit) && record_find_round(unit->record, &unit->sending->round) &&
           unit_is_whole(unit) && !part_has_changed(unit);
}

static void end_submission(struct cache *cache, struct unit *unit)
{
    /* Nothing is left to clean up after a part that arrived, and was committed. */
    g_clear_pointer(&unit->sending, manifest_unref);
    g_clear_pointer(&unit->awaited, g_free);
    unit->part.stalled = false;
    unit_changed(cache, unit);
}

/* A pin or a pointer may have come after the part was submitted. */
static void carry_over(struct cache *cache, struct unit *unit, const struct manifest *part)
{
    FOR_EACH (struct entry, pointer, part->pointers)
        links_set_pointer(cache, unit, pointer->path, pointer);
    if (part->pinned && !unit->sealed->pinned) {
        auto_manifest struct manifest *pinned = manifest_copy(unit->sealed);
        pinned->pinned = true;
        unit_revise(cache, unit, pinned);
    }
}

void part_learn(struct cache *cache, struct unit *unit, const struct record *record)
{
    CHECK_LOCKED(cache);
    if (!unit_is_submitted(unit) || part_round_is_open(record, &unit->sending->round))
        return;
    unit_set_record(cache, unit, record);
    struct manifest *landed = record_find_round(unit->record, &unit->sending->round);
    if (!landed) {
        unit_abandon_upload(cache, unit);
        return;
    }
    if (part_has_landed(unit) && record_find(record, MANIFEST_CURRENT))
        return;

    /* The last daemon put the union in the tree, and died before it told the index. */
    if (unit_is_orphan(unit)) {
        unit_set_due(cache, unit, false);
        end_submission(cache, unit);
        return;
    }

    /* The save has been removed or written again here, or has already left the archive. */
    unit->base = landed->id;
    /* A peer keeps its part, since its tree lacks the other nodes' files. */
    bool keeps_part =
        unit_follows(unit) && !unit_is_removed(unit) && membership_sharing(cache, unit->directory);
    if (unit->sealed && !part_has_changed(unit) && !keeps_part) {
        auto_manifest struct manifest *part = manifest_ref(unit->sealed);
        unit_set_due(cache, unit, false);
        unit_set_sealed(cache, unit, unit_is_removed(unit) ? NULL : landed);
        if (unit->sealed)
            carry_over(cache, unit, part);
    }
    end_submission(cache, unit);
}

void part_absorb(struct cache *cache, struct unit *unit, const struct manifest *part,
                 enum reason reason)
{
    CHECK_LOCKED(cache);
    /* The stubs are other nodes' files. This node's own files are still local, so it is not
     * evicted. */
    unit_set_bytes(cache, unit, BYTES_LOCAL);
    unit->reason = reason == REASON_NONE ? REASON_JOB : reason;
    g_clear_pointer(&unit->former_series_key, g_free);
    end_submission(cache, unit);
    carry_over(cache, unit, part);
}

const struct notice *part_expected(struct cache *cache, const char *directory, const char *name,
                                   bool provisional)
{
    CHECK_LOCKED(cache);
    const struct membership *membership = membership_covering(cache, directory);
    if (!membership || !membership->board ||
        !(membership->roster || (membership->rank > 0 && provisional)))
        return NULL;
    FOR_EACH (struct notice, notice, membership->board->notices)
        if ((provisional ? notice->series || membership->roster : notice->state < NOTICE_SKIP) &&
            g_str_equal(notice->directory, directory) &&
            g_ptr_array_find_with_equal_func(notice->covers, name, g_str_equal, NULL))
            return notice;
    return NULL;
}
