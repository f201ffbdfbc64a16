/* The task that commits a sealed generation.
 *
 * The generation is first recorded in the index as `sending`. That keeps its files in held/, and
 * lets a restart resume the same upload whatever has happened to the tree. It stays `sending` after
 * a failure. Files whose bytes the archive has under another name are copied there instead of being
 * uploaded. */
#include <fcntl.h>

#include "backends/archive/archive.h"
#include "backends/archive/blocks.h"
#include "backends/archive/forward.h"
#include "backends/archive/tags.h"
#include "base/log.h"
#include "base/path.h"
#include "base/text.h"
#include "cache/disk/held.h"
#include "cache/disk/writeback.h"
#include "cache/fetch/cold.h"
#include "cache/fetch/fetch.h"
#include "cache/mirror/on_commit.h"
#include "cache/mirror/worker.h"
#include "cache/model/contents.h"
#include "cache/model/members.h"
#include "cache/model/membership.h"
#include "cache/model/persist.h"
#include "cache/model/series.h"
#include "cache/policy/rules.h"
#include "job/part_record.h"

#define JOURNAL_PREFIX "journal/"

struct sender {
    struct cache *cache;
    struct unit *unit;
    uint64_t rewrites; /* of a loose file, when it was sealed */
};

static int open_held(void *context, const struct entry *entry)
{
    struct cache *cache = ((struct sender *)context)->cache;
    int fd = held_open(cache->disk, &entry->content);
    /* A stub is read only if its object cannot be copied. */
    if (fd == HELD_IS_STUB && fetch_content(cache, &entry->content, NULL) == 0)
        fd = held_open(cache->disk, &entry->content);
    return fd;
}

/* A loose file is not copied for a writer, so held/ may lack it. The file in the tree is then used,
 * provided that writers have only appended to it. */
static int open_loose(void *context, const struct entry *entry)
{
    const struct sender *sender = context;
    struct cache *cache = sender->cache;
    auto_close int fd = open_held(context, entry);
    if (fd == -ENOENT) {
        g_autofree char *path = path_join(sender->unit->directory, entry->path);
        struct mark mark;
        fd = open_as_owner(cache->disk->tree_fd, path, O_RDONLY | O_NONBLOCK);
        LOCK_SCOPE(&cache->lock);
        if (fd < 0 || mark_read(fd, &mark) < 0 || mark.stub || unit_is_removed(sender->unit) ||
            sender->unit->rewrites != sender->rewrites)
            return -ESTALE;
    }
    int rc = fd < 0 ? fd : writeback_sync(cache->disk, fd, false);
    return rc < 0 ? rc : steal_fd(&fd);
}

static char *recall(void *context, const char *name)
{
    g_autofree char *key = g_strconcat(JOURNAL_PREFIX, name, NULL);
    return index_get(((struct sender *)context)->cache->index, key);
}

static void remember(void *context, const char *name, const char *value)
{
    struct cache *cache = ((struct sender *)context)->cache;
    g_autofree char *key = g_strconcat(JOURNAL_PREFIX, name, NULL);
    index_put(cache->index, key, value);
    /* Without the journal an upload still succeeds; it only cannot resume. */
    persist_try_flush(cache);
}

static void forget(void *context, const char *prefix)
{
    g_autofree char *key = g_strconcat(JOURNAL_PREFIX, prefix, NULL);
    index_delete_prefix(((struct sender *)context)->cache->index, key);
}

static void advance(void *context, uint64_t bytes)
{
    ((struct sender *)context)->unit->task.sent += bytes;
}

/* Finds archived objects that the unit's files can be copied from. Adds to `formers` the other
 * units that own the objects of its large files. */
static GHashTable *find_origins(struct cache *cache, const struct unit *unit, GPtrArray *formers)
{
    GHashTable *origins = origins_new();
    FOR_EACH (struct entry, entry, unit->sending->entries) {
        const struct holder *source = contents_source(cache, &entry->content);
        /* A local file that is sent again to its own path replaces a damaged object, so do not copy
         * from that object. Sending also costs less than a copy that passes through this node. */
        bool resent =
            source && (store_relays_copies(cache->store) ||
                       (source->unit == unit && g_str_equal(source->entry->path, entry->path)));
        if (source && !(resent && contents_are_local(cache, &entry->content)))
            origins_add(origins, &entry->id, source->unit->record, source->entry);
        if (source && source->unit != unit && entry->size >= SMALL_FILE &&
            !g_ptr_array_find(formers, source->unit, NULL))
            g_ptr_array_add(formers, unit_ref(source->unit));
    }
    return origins;
}

static void note_committed(struct cache *cache, struct unit *unit, const struct record *record)
{
    const struct manifest *stored = record_find_id(record, &unit->sending->id);
    /* A directory's commit may have kept the manifest that another node had already stored. */
    bool deferred = !stored && unit->kind == KIND_DIRECTORY;
    stored = deferred ? record_find(record, MANIFEST_CURRENT) : stored;
    bool won = stored && stored->state == MANIFEST_CURRENT;
    bool new_data = unit->task.sent > 0;
    if (won) {
        unit->base = stored->id;
        unit->trash_base = false;
        unit->plan.overrule = false;
    }
    unit->owns_tidying = true;
    unit_set_record(cache, unit, record);
    if (deferred && unit->sealed == unit->sending)
        unit_set_sealed(cache, unit, unit_current(unit));
    g_clear_pointer(&unit->sending, manifest_unref);
    unit_set_due(cache, unit, unit_is_due(unit) && !unit_in_conflict(unit));
    unit_changed(cache, unit);

    g_autofree char *path = unit_path(cache, unit);
    g_autofree char *size = text_size(unit->task.sent);
    if (!won)
        log_warning("%s was also saved by another node, whose version stands; ours is kept as a "
                    "conflict, and `ckptfs mirror` on it puts it in place",
                    path);
    else if (unit_is_save(unit) && new_data)
        log_info("committed %s: %s, %s", path, size, reason_text(unit->reason));
    if (won && unit_is_save(unit) && new_data)
        hook_note_commit(cache, unit);
}

static int note_failed(struct cache *cache, struct unit *unit, const struct record *record, int rc)
{
    if (record)
        unit_set_record(cache, unit, record);
    bool superseded = !unit->sealed || !token_equal(&unit->sealed->id, &unit->sending->id);
    bool spoiled = rc == SOURCE_SPOILED || rc == -EBADMSG;
    if (unit->task.upload_cancelled) {
        rc = UNIT_CHANGED;
    } else if (unit->kind == KIND_LOOSE && spoiled &&
               (unit_is_dirty(unit) || unit_is_removed(unit) || superseded)) {
        unit_set_due(cache, unit, unit_is_due(unit) && superseded);
        rc = UNIT_CHANGED;
    } else if (rc == OBJECT_GONE && !superseded) {
        unit_renew(cache, unit);
    } else if (!(superseded && (spoiled || rc == OBJECT_GONE))) {
        return rc;
    }
    unit_abandon_upload(cache, unit);
    return rc;
}

static int deliver(struct cache *cache, struct unit *unit, const struct commit *commit,
                   struct error *error)
{
    /* Rank 0 may commit the part at any time once it is sent. So flush first, to let a restart know
     * that it was sent. */
    int rc = persist_flush(cache, error);
    if (rc == 0)
        rc = part_deliver(cache->store, commit, error);
    LOCK_SCOPE(&cache->lock);
    unit->part.delivered = rc == 0;
    struct membership *membership = membership_of(cache, unit);
    if (membership)
        membership->answers += rc == 0;
    /* Another node took the key meanwhile, so the next try picks a spare one. */
    return rc == -ESTALE ? UNIT_CHANGED : rc;
}

int task_commit(struct cache *cache, struct unit *unit, struct error *error)
{
    struct sender sender = {cache, unit, 0};
    struct upload_source source = {
        &sender, open_held, recall, remember, forget, advance, &unit->task.upload_cancelled};

    auto_record struct record *known = NULL;
    /* Freeing a large one is slow, so this keeps it until the cache is unlocked. */
    auto_manifest struct manifest *sending = NULL;
    auto_manifest struct manifest *expired = NULL;
    g_autoptr(GHashTable) origins = NULL;
    g_autoptr(GPtrArray) formers = unit_array_new();
    struct commit commit = {.directory = unit->directory, .name = unit->name, .source = &source};
    bool loose;
    {
        LOCK_SCOPE(&cache->lock);
        loose = unit->kind == KIND_LOOSE;
        if (loose && unit->sealed && unit->sending &&
            !token_equal(&unit->sending->id, &unit->sealed->id))
            unit_abandon_upload(cache, unit);
        if (unit->abandoned || (!unit->sending && (!unit->sealed || unit_is_part(unit))))
            return UNIT_CHANGED;
        if (!unit->sending)
            unit->sending = manifest_ref(unit->sealed);
        unit_changed(cache, unit);
        sender.rewrites = unit->sealed_rewrites;
        known = unit->record ? record_ref(unit->record) : NULL;
        const struct manifest *base = unit_current(unit);
        commit.manifest = sending = manifest_ref(unit->sending);
        expired = base ? NULL : cold_expired(cache, unit);
        commit.base = base ? base : expired;
        commit.origins = origins = find_origins(cache, unit, formers);
        /* Peers have already settled whose version of a loose file stands. */
        commit.overrule =
            unit->plan.overrule || (loose && membership_sharing(cache, unit->directory));
        g_autofree char *inside = path_join(unit->directory, unit->name);
        commit.defers = unit->kind == KIND_DIRECTORY && membership_follows(cache, inside);
        commit.trash_replaced = unit->trash_base && base &&
                                contents_succession(cache, unit, base) != SUCCESSION_COMPLETE;
        commit.trash_expires = clock_wall() + rules_of(cache->config, unit->directory).trash;
    }

    g_autofree char *run = run_of(cache, unit->directory);
    g_auto(GStrv) tags = tags_new(run, commit.manifest);
    commit.tags = tags;

    if (commit.manifest->partial)
        return deliver(cache, unit, &commit, error);
    /* Upload even if the index cannot be written, to get the save off a failing disk. A loose file
     * that fits in one request needs no flush, since an interrupted upload of it leaves nothing
     * behind. */
    if (!loose ||
        blocks_part_size(manifest_bytes(commit.manifest)) < manifest_bytes(commit.manifest))
        persist_try_flush(cache);
    auto_record struct record *record = NULL;
    int rc;
    if (loose) {
        source.open = open_loose;
        rc = task_rescue_stub(cache, unit, error);
        if (rc == 0)
            rc = archive_commit_loose(cache->store, &commit, &record, error);
    } else {
        rc = archive_commit(cache->store, &commit, &record, error);
    }
    /* Best effort: without a forwarding note, only a read in progress on another node fails. */
    FOR_EACH (struct unit, former, formers)
        if (rc == 0)
            (void)forward_note(cache->store, former->directory, former->name, unit->directory,
                               unit->name, loose, &(struct error){""});

    LOCK_SCOPE(&cache->lock);
    if (unit->task.upload_cancelled)
        *error = (struct error){""};
    if (rc < 0)
        return note_failed(cache, unit, record, rc);
    note_committed(cache, unit, record);
    return 0;
}

int task_abandon(struct cache *cache, struct unit *unit, struct error *error)
{
    struct sender sender = {cache, unit, 0};
    struct upload_source source = {
        &sender, open_held, recall, remember, forget, advance, &unit->task.upload_cancelled};
    int rc = 0;
    FOR_EACH (struct entry, entry, unit->abandoned->entries)
        if (rc == 0 && entry->type == ENTRY_FILE)
            rc = upload_abandon(cache->store, &source, entry, error);

    if (rc == 0 && unit->abandoned->partial)
        rc = part_withdraw(cache->store, unit->directory, unit->name, unit->abandoned, error);

    /* Load the record, so that tidying sees the intent and deletes the objects already uploaded. */
    auto_record struct record *record = NULL;
    if (rc == 0 && unit->abandoned->kind != KIND_LOOSE)
        rc = record_load(cache->store, unit->directory, unit->name, &record, error);
    if (rc < 0)
        return rc;
    LOCK_SCOPE(&cache->lock);
    g_clear_pointer(&unit->abandoned, manifest_unref);
    if (record)
        unit_set_record(cache, unit, record);
    unit_changed(cache, unit);
    return 0;
}
