/* A save that has been quiet for `settle` is drafted, checked for writers and inspected. The
 * verdict says how long it must stay quiet, and whether it is then sealed or torn. Sealing holds
 * the files, syncs them, and only then tells the index. A touch at any point starts all this again.
 *
 * Other units have no format to check, and one that never goes quiet, such as a log, is sealed at
 * intervals as it stands. */
#include "cache/seal/sealer.h"

#include <fcntl.h>

#include "base/log.h"
#include "base/path.h"
#include "cache/disk/ballast.h"
#include "cache/disk/tree.h"
#include "cache/model/contents.h"
#include "cache/model/folder.h"
#include "cache/model/links.h"
#include "cache/model/members.h"
#include "cache/model/membership.h"
#include "cache/model/persist.h"
#include "cache/model/replicas.h"
#include "cache/model/series.h"
#include "cache/seal/assign.h"
#include "cache/seal/damage.h"
#include "cache/seal/evidence.h"
#include "cache/seal/generation.h"
#include "cache/seal/resend.h"
#include "cache/seal/stamp.h"
#include "cache/seal/suggest.h"
#include "formats/classify.h"

#define TICK (25 * MILLISECOND)
#define RECHECK (100 * MILLISECOND)
#define RECHECK_AFTER_FAULT (2 * SECOND)
/* A log that grows earns an earlier turn, and its writes may go unseen. */
#define RECHECK_GROWTH MINUTE

/* Even when a command is waiting, a writer may pause this long between two files. */
static int64_t short_quiet(const struct cache *cache, bool hurry)
{
    return hurry ? MIN(cache->config->settle, 2 * SECOND) : cache->config->settle;
}

static int64_t look_time(const struct cache *cache, const struct unit *unit)
{
    int64_t settle = short_quiet(cache, unit->sealing.hurry);
    int64_t patience = state_long_quiet(cache);
    if (unit->sealing.check_now || (unit->sealing.hurry && !unit_is_save(unit)))
        return 0;
    int64_t at =
        unit->touched_at + (unit_is_provisional(unit) && !unit->sealing.hurry ? patience : settle);
    /* A new directory is wanted in the archive before anything in it, quiet or not. */
    bool new_directory =
        unit->kind == KIND_DIRECTORY && !unit->sealed && !unit_is_provisional(unit);
    if (!unit_is_save(unit))
        at = MIN(at, unit->sealing.dirty_since + (new_directory ? settle : patience));
    return MAX(at, unit->sealing.look_after);
}

/* Takes `why`. */
static void postpone(const struct draft *draft, int64_t until, enum tree_state state, char *why)
{
    g_autofree char *text = why;
    LOCK_SCOPE(&draft->cache->lock);
    if (!draft_is_current(draft))
        return;
    draft->unit->sealing.look_after = until;
    if (state == TREE_BLOCKED)
        draft->unit->sealing.blocked_at = clock_steady();
    unit_set_tree(draft->cache, draft->unit, state);
    g_free(draft->unit->waiting_for);
    draft->unit->waiting_for = text ? g_utf8_make_valid(text, -1) : NULL;
}

enum flaw {
    FLAW_DAMAGED,
    FLAW_INCOMPLETE, /* files are missing, which other nodes may have written */
    FLAW_ORPHAN,
};

static void give_up(const struct draft *draft, enum flaw flaw, const char *why)
{
    struct cache *cache = draft->cache;
    struct unit *unit = draft->unit;
    LOCK_SCOPE(&cache->lock);
    if (!draft_is_current(draft))
        return;
    members_settle(cache, unit, flaw == FLAW_ORPHAN ? TREE_ORPHAN : TREE_TORN);
    unit->disk_failure = draft->marks.failure;
    g_free(unit->waiting_for);
    unit->waiting_for = g_utf8_make_valid(why, -1);
    g_autofree char *path = unit_path(cache, unit);
    bool may_be_part = flaw == FLAW_INCOMPLETE && !membership_of(cache, unit);
    log_warning("%s is %s: %s%s", path, flaw == FLAW_ORPHAN ? "unreadable for now" : "torn", why,
                may_be_part ? "; " JOIN_ADVICE : "");
    membership_note_series_key(cache, unit);
    if (flaw == FLAW_ORPHAN)
        folder_request(cache, unit->directory);
}

static bool has_new_files(const struct draft *draft)
{
    LOCK_SCOPE(&draft->cache->lock);
    FOR_EACH (struct entry, entry, draft->manifest->entries)
        if (entry->type == ENTRY_FILE && !contents_were_synced(draft->cache, &entry->content))
            return true;
    return false;
}

/*
 * A save that was only renamed, or given new attributes, has nothing to lose, and is tried again.
 */
static int note_sync_refused(struct draft *draft, int rc)
{
    if (!has_new_files(draft))
        return rc;
    g_autofree char *why =
        g_strdup_printf("the disk failed to store its directory: %s", g_strerror(-rc));
    state_report_disk(draft->cache, "the disk failed to store a directory: %s", g_strerror(-rc));
    draft->marks.failure = rc;
    give_up(draft, FLAW_DAMAGED, why);
    return 0;
}

/* A draft that is `renamed` has not been inspected, so it can be sealed only as an heir. */
static int seal(struct draft *draft, bool renamed)
{
    struct cache *cache = draft->cache;
    /* A loose file is synced by the worker that sends it. */
    bool save =
        draft->manifest->kind == KIND_CHECKPOINT || draft->manifest->kind == KIND_UNNUMBERED;
    bool refused = false;
    int rc = draft_hold(draft);
    if (ballast_release(cache->disk, rc))
        rc = draft_hold(draft);
    if (rc == 0 && save)
        rc = draft_sync(draft, &refused);
    if (rc < 0)
        return refused && rc != UNIT_CHANGED ? note_sync_refused(draft, rc) : rc;
    {
        LOCK_SCOPE(&cache->lock);
        if (!draft_is_current(draft) || (renamed && !contents_predecessor(cache, draft->manifest)))
            return UNIT_CHANGED;
        generation_seal(draft);
        members_settle(cache, draft->unit, TREE_SETTLED);
        links_attach(cache);
        suggest_after_seal(cache, draft->unit);
    }
    if (save)
        persist_try_flush(cache);
    return 0;
}

/* What the sealer needs to know of a save's surroundings. */
struct precedent {
    bool temporary;
    bool hurry;
    int64_t touched_at;
    struct manifest *newest; /* of its series */
};

/* Notes in the draft's manifest why the save is doubtful, if it is. */
static void weigh_evidence(struct draft *draft, const struct inspection *inspection)
{
    struct cache *cache = draft->cache;
    struct unit *unit = draft->unit;
    struct save_facts *facts = &draft->manifest->facts;
    g_autoptr(GPtrArray) precedents = NULL;
    bool pointed_at;
    {
        LOCK_SCOPE(&cache->lock);
        evidence_note_writers(cache, unit);
        precedents = evidence_precedents(cache, unit->directory, unit->series_name, unit->name);
        draft->manifest->step = unit->step;
        pointed_at = links_prove(cache, unit, draft->manifest);
    }
    if (draft->extent != EXTENT_WHOLE || inspection->marker)
        return;
    /* A whole save that is written again is compared with itself, in draft_inspect(). */
    if (!draft->previous || manifest_doubt(draft->previous))
        evidence_judge(draft->manifest, inspection, precedents);
    else if (inspection->part_reason &&
             !manifest_matches(draft->manifest, draft->previous, MATCH_INNER_PATH))
        facts->part_reason = g_utf8_make_valid(inspection->part_reason, -1);
    if (pointed_at)
        g_clear_pointer(&facts->lacks, g_free);
}

static void note_part_reason(const struct draft *draft, const char *reason)
{
    LOCK_SCOPE(&draft->cache->lock);
    g_free(draft->unit->part_reason);
    draft->unit->part_reason =
        reason && draft->extent == EXTENT_WHOLE ? g_utf8_make_valid(reason, -1) : NULL;
}

static int judge(struct draft *draft, const struct precedent *precedent)
{
    struct cache *cache = draft->cache;
    auto_inspection struct inspection inspection = {0};
    const struct manifest *usual = draft->previous ? draft->previous : precedent->newest;
    const char *usual_layout = precedent->newest ? precedent->newest->layout : NULL;
    int rc = 0;
    if (precedent->temporary)
        inspection = (struct inspection){.verdict = VERDICT_UNFINISHED,
                                         .reason = g_strdup("waiting for its final name")};
    else
        rc = draft_inspect(draft, usual_layout, &inspection);
    if (rc < 0)
        return rc;

    bool sound = inspection.verdict == VERDICT_COMPLETE || inspection.verdict == VERDICT_UNMARKED;
    note_part_reason(draft, inspection.part_reason);
    weigh_evidence(draft, &inspection);
    bool certain = inspection.verdict == VERDICT_DAMAGED ||
                   (inspection.verdict == VERDICT_COMPLETE && !draft_only_lost_files(draft)) ||
                   (sound && manifest_matches(draft->manifest, usual, MATCH_INNER_PATH));
    /* What it lacks may be about to come. */
    certain &= !(sound && draft->manifest->facts.lacks);
    int64_t until = precedent->touched_at + state_long_quiet(cache);
    if (!certain && !precedent->hurry && clock_steady() < until)
        postpone(draft, until, TREE_CHANGED,
                 g_strdup(sound && draft->manifest->facts.lacks ? draft->manifest->facts.lacks
                                                                : inspection.reason));
    else if (!sound)
        give_up(draft, inspection.verdict == VERDICT_UNFINISHED ? FLAW_INCOMPLETE : FLAW_DAMAGED,
                inspection.reason ? inspection.reason : "it is incomplete");
    else if (cache->disk->unclean_reboot)
        give_up(draft, FLAW_DAMAGED, "the machine or its disk went down before it was synced");
    else
        rc = seal(draft, false);
    return rc;
}

static int examine_save(struct draft *draft)
{
    struct cache *cache = draft->cache;
    struct precedent precedent;
    bool renamed;
    {
        LOCK_SCOPE(&cache->lock);
        const struct unit *unit = draft->unit;
        const struct unit *from = contents_predecessor(cache, draft->manifest);
        draft->extent = part_extent(draft, draft->previous);
        renamed = !draft->previous && from && unit_is_save(from) && !unit_is_temporary(unit);
        struct series *series =
            unit->series_name ? series_find(cache, unit->directory, unit->series_name) : NULL;
        const struct unit *newest = series ? series_newest(series) : NULL;
        precedent =
            (struct precedent){unit_is_temporary(unit), unit->sealing.hurry, unit->touched_at,
                               newest ? manifest_ref(newest->sealed) : NULL};
    }
    auto_manifest struct manifest *newest G_GNUC_UNUSED = precedent.newest;
    if (renamed)
        return seal(draft, true);
    if (clock_steady() < precedent.touched_at + short_quiet(cache, precedent.hurry))
        return 0;
    if (draft_has_same_files(draft))
        return seal(draft, false);

    const struct entry *written = draft_find_writer(draft);
    if (!written)
        return judge(draft, &precedent);
    postpone(draft, clock_steady() + MAX(cache->config->settle, RECHECK), TREE_OPEN,
             g_strdup_printf("%s is open for writing", path_name(written->path)));
    return 0;
}

/* Seals what a file holds now, while its writer goes on. */
static void take_snapshot(struct draft *draft, struct entry *entry)
{
    struct cache *cache = draft->cache;
    struct unit *unit = draft->unit;
    const struct entry *earlier = draft->previous ? manifest_first(draft->previous) : NULL;
    LOCK_SCOPE(&cache->lock);
    if (!draft_is_current(draft))
        return;
    entry->content = token_new();
    if (!earlier || earlier->size != entry->size || earlier->mtime != entry->mtime ||
        (!unit_is_due(unit) && !unit_is_archived(unit)))
        generation_seal(draft);
    unit->sealed_at = clock_steady();
    unit->sealing.look_after = unit->sealed_at + MAX(state_long_quiet(cache), RECHECK);
    unit_set_tree(cache, unit, TREE_OPEN);
    unit->sealing.hurry = false;
}

static bool retire_as_pointer(const struct draft *draft)
{
    struct cache *cache = draft->cache;
    struct unit *unit = draft->unit;
    LOCK_SCOPE(&cache->lock);
    if (!draft_is_current(draft) || !links_is_pointer(cache, unit->members->pdata[0]))
        return false;
    unit_note_removed(cache, unit);
    unit_set_sealed(cache, unit, NULL);
    members_settle(cache, unit, TREE_SETTLED);
    return true;
}

/* A file that is added to another tool's save, such as a score, leaves that as it is. */
static bool settle_as_foreign_save(const struct draft *draft)
{
    struct cache *cache = draft->cache;
    struct unit *unit = draft->unit;
    g_autofree char *path = path_join(unit->directory, draft->names->pdata[0]);
    {
        LOCK_SCOPE(&cache->lock);
        if (!unit->foreign)
            return false;
        FOR_EACH_VALUE (struct unit, inner, cache->members)
            if (unit_is_save(inner) && path_within(inner->directory, path))
                return false;
    }
    auto_close int fd =
        open_as_owner(cache->disk->tree_fd, unit->directory, O_RDONLY | O_DIRECTORY);
    auto_classification struct classification class = {0};
    if (fd < 0 || classify_entry(cache->classifier, fd, path_name(path), &class) < 0 ||
        class.role == ROLE_DIRECTORY)
        return false;
    LOCK_SCOPE(&cache->lock);
    if (draft_is_current(draft))
        members_settle(cache, unit, TREE_SETTLED);
    return true;
}

static int examine_other(struct draft *draft)
{
    struct cache *cache = draft->cache;
    struct entry *entry = manifest_first(draft->manifest);
    bool written = draft_find_writer(draft) != NULL;
    if (!written && (retire_as_pointer(draft) || settle_as_foreign_save(draft)))
        return 0;

    int64_t until = 0;
    {
        LOCK_SCOPE(&cache->lock);
        const struct unit *unit = draft->unit;
        if (draft->previous && (written || !entry->content.text[0]))
            until = resend_time(unit, entry->size);
        if (written)
            until = MAX(until,
                        MAX(unit->sealed_at, unit->sealing.dirty_since) + state_long_quiet(cache));
        until = unit->sealing.hurry ? 0 : until;
    }
    if (clock_steady() < until)
        postpone(draft, MIN(until, clock_steady() + RECHECK_GROWTH),
                 written ? TREE_OPEN : TREE_CHANGED, NULL);
    else if (written)
        take_snapshot(draft, entry);
    else
        return seal(draft, false);
    return 0;
}

static bool settle_if_unchanged(const struct draft *draft)
{
    if (!draft_is_unchanged(draft))
        return false;
    LOCK_SCOPE(&draft->cache->lock);
    if (draft_is_current(draft))
        members_settle(draft->cache, draft->unit, TREE_SETTLED);
    return true;
}

/* A part that is saved again in place can have stubs of other nodes' files that a later commit has
 * replaced. It does not need them. */
static bool has_orphan(const struct draft *draft)
{
    LOCK_SCOPE(&draft->cache->lock);
    FOR_EACH_VALUE (struct entry, stub, draft->marks.stubs)
        if (!contents_source(draft->cache, &stub->content) &&
            !replicas_checksums(draft->cache, &stub->content) && !part_leaves_out(draft, stub))
            return true;
    return false;
}

static void examine(struct cache *cache, struct unit *unit, GHashTable *placed)
{
    auto_draft struct draft draft;
    int rc = draft_begin(cache, unit, &draft);
    if (rc == 0 && damage_forgive(&draft))
        return;
    g_autofree char *damage = rc == 0 ? damage_find(&draft) : NULL;
    if (damage)
        give_up(&draft, FLAW_DAMAGED, damage);
    if (damage || (rc == 0 && settle_if_unchanged(&draft)))
        return;
    assign_unit(cache, unit, placed);
    bool save;
    {
        LOCK_SCOPE(&cache->lock);
        if (!draft_is_current(&draft) || !unit_is_dirty(unit))
            return;
        save = unit_is_save(unit);
    }

    if (rc == 0 && has_orphan(&draft))
        give_up(&draft, FLAW_ORPHAN, "the index has lost track of its archived files");
    else if (rc == 0)
        rc = save ? examine_save(&draft) : examine_other(&draft);

    if (rc == UNIT_CHANGED || rc == -ENOENT || rc == -ENOTDIR) {
        postpone(&draft, clock_steady() + RECHECK, TREE_CHANGED, NULL);
    } else if (rc < 0) {
        const char *cause = rc == -E2BIG ? TREE_LIMITS : g_strerror(-rc);
        state_report(cache, "cannot seal %s%s%s: %s", unit->directory, *unit->directory ? "/" : "",
                     unit->name, cause);
        postpone(&draft, clock_steady() + RECHECK_AFTER_FAULT, TREE_BLOCKED, g_strdup(cause));
    }
}

void sealer_pass(struct cache *cache)
{
    assign_changes(cache);
    g_autoptr(GPtrArray) ready = unit_array_new();
    {
        LOCK_SCOPE(&cache->lock);
        int64_t now = clock_steady();
        FOR_EACH_VALUE (struct unit, unit, cache->dirty)
            if (look_time(cache, unit) <= now)
                g_ptr_array_add(ready, unit_ref(unit));
        FOR_EACH (struct unit, unit, ready)
            unit->sealing.check_now = false;
        g_ptr_array_sort(ready, unit_compare_order);
    }
    g_autoptr(GHashTable) placed = assign_placed_new();
    FOR_EACH (struct unit, unit, ready)
        if (!cache->cancelled)
            examine(cache, unit, placed);
}

void *sealer_run(void *context)
{
    struct cache *cache = context;
    while (!cache->cancelled) {
        sealer_pass(cache);
        /* Sleeping, not waiting, so that a burst of calls is surveyed as one batch. */
        clock_sleep(TICK);
        LOCK_SCOPE(&cache->lock);
        if (g_hash_table_size(cache->dirty) + g_hash_table_size(cache->changed) +
                    g_hash_table_size(cache->sealer->unseen) ==
                0 &&
            !cache->cancelled)
            pthread_cond_wait(&cache->sealer_wake, &cache->lock);
    }
    return NULL;
}

struct sealer *sealer_new(void)
{
    struct sealer *sealer = g_new0(struct sealer, 1);
    pthread_mutex_init(&sealer->lock, NULL);
    sealer->unseen = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    sealer->unplaced = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    return sealer;
}

void sealer_free(struct sealer *sealer)
{
    g_hash_table_unref(sealer->unseen);
    g_hash_table_unref(sealer->unplaced);
    g_free(sealer);
}
