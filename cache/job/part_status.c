#include "cache/job/part_status.h"

#include "base/path.h"
#include "cache/model/members.h"
#include "cache/model/part.h"
#include "formats/names.h"

/* Finds a directory with the save's name that is not yet classified as a part, because it holds no
 * tensor data on this node. */
static char *find_unclassified(struct cache *cache, const struct notice *notice)
{
    FOR_EACH (char, name, notice->covers) {
        g_autofree char *path = path_join(notice->directory, name);
        const struct unit *unit = g_hash_table_lookup(cache->members, path);
        if (unit && unit->kind == KIND_DIRECTORY &&
            part_expected(cache, notice->directory, name, unit_is_provisional(unit)))
            return g_steal_pointer(&path);
    }
    return NULL;
}

void part_status_prepare(struct cache *cache, const struct board *board,
                         const struct notice *notice)
{
    g_autofree char *unclassified = find_unclassified(cache, notice);
    if (unclassified)
        members_note_change(cache, unclassified, CHANGE_CLOSE);
    /* If rank 0 has the marker file, all writers have finished, so skip the long quiet time. */
    struct unit *unit = unit_find(cache, notice->directory, notice->name, notice_kind(notice));
    if (unit && unit_is_dirty(unit))
        unit_hurry(unit, notice->marked || (board->closing && notice_has_round(notice)));
}

/*
 * Whether `name` is the notice's with something around it, as step-1.tmp is and step-10.tmp is not.
 */
static bool is_temporary_name_of(const char *name, const struct notice *notice)
{
    const char *found = strstr(name, notice->name);
    return found && !g_str_equal(name, notice->name) &&
           !g_ascii_isdigit(found[strlen(notice->name)]);
}

/* Some frameworks leave it to rank 0 to give the directory its final name. A temporary one that was
 * torn, and may have been set aside since, has left its name among the series keys. */
static bool has_temporary(const struct membership *membership, const struct notice *notice)
{
    FOR_EACH_VALUE (struct unit, unit, membership->watched)
        if (unit_is_temporary(unit) && unit->members->len > 0 &&
            is_temporary_name_of(unit->name, notice) &&
            g_str_equal(unit->directory, notice->directory))
            return true;
    g_autofree char *prefix = g_strconcat(notice->directory, "//", NULL);
    FOR_EACH_VALUE (char, key, membership->series_keys) {
        const char *name = g_str_has_prefix(key, prefix) ? key + strlen(prefix) : "";
        if (is_temporary_name_of(name, notice) && name_is_temporary_save(name, true))
            return true;
    }
    return false;
}

static enum part_status status_of_submitted(const struct unit *unit, const struct notice *notice)
{
    if (!token_equal(&unit->sending->round, &notice->token))
        return PART_STATUS_UNSURE;
    if (unit_is_dirty(unit))
        return PART_STATUS_WRITING;
    if (unit_is_torn(unit) || part_has_changed(unit))
        return PART_STATUS_CHANGED;
    return unit->part.delivered ? PART_STATUS_SENT : PART_STATUS_SENDING;
}

enum part_status part_status_of(struct cache *cache, const struct membership *membership,
                                const struct notice *notice, int64_t age)
{
    const struct board *board = membership->board;
    struct unit *unit = unit_find(cache, notice->directory, notice->name, notice_kind(notice));
    enum part_status missing = board->closing || board_supersedes(board, notice, true)
                                   ? PART_STATUS_LOST
                                   : PART_STATUS_EXPECTED;
    if (unit && unit_is_submitted(unit))
        return status_of_submitted(unit, notice);
    if (unit && unit_is_dirty(unit))
        return unit_is_blocked(unit) ? missing : PART_STATUS_WRITING;
    if (unit && unit_is_torn(unit))
        return missing;
    if (unit && membership->roster && unit_is_due(unit) && !unit_is_part(unit))
        return PART_STATUS_WRITING;
    if (unit && unit_is_part(unit)) {
        if (unit->task.busy || unit->sending || unit->abandoned)
            return PART_STATUS_WRITING;
        part_submit(cache, unit, &notice->token);
        return PART_STATUS_SENDING;
    }

    g_autofree char *unclassified = find_unclassified(cache, notice);
    /* Any peer may write any file, so rank 0 judges by the files and not by who wrote them. Once it
     * is gone, a node may have missed a rename. */
    bool follows_renames = membership->roster && board->state == BOARD_RUNNING;
    bool is_expected = !membership->roster && !(unit && unit->base.text[0]) &&
                       g_hash_table_contains(membership->series_keys, notice->series_key);
    if (is_expected || membership_has_lost_part(membership, notice) ||
        (!follows_renames && has_temporary(membership, notice)))
        return missing;
    /* Without a marker, wait the long quiet time before saying that this node has no part. */
    bool early = !notice->marked && !board->closing && age < state_long_quiet(cache);
    return unclassified || early ? PART_STATUS_UNSURE : PART_STATUS_NONE;
}
