#include "cache/seal/draft.h"

#include <fcntl.h>

#include "backends/archive/blocks.h"
#include "base/parallel.h"
#include "base/path.h"
#include "base/text.h"
#include "cache/disk/ctime.h"
#include "cache/disk/held.h"
#include "cache/disk/tree.h"
#include "cache/disk/writeback.h"
#include "formats/names.h"

/* Syncs that overlap share journal commits. */
#define SYNC_WIDTH 8
/* So many files are held before calls on the mount get a turn. */
#define HOLD_BATCH 16

/* Without root, recovered files belong to the daemon's user. Keep the archived owners, so that this
 * does not look like a change to upload. */
static void keep_owners(const struct draft *draft)
{
    g_autoptr(GHashTable) before = manifest_paths(draft->previous);
    FOR_EACH (struct entry, entry, draft->manifest->entries) {
        const struct entry *earlier = g_hash_table_lookup(before, entry->path);
        if (earlier && earlier->uid != entry->uid) {
            entry->uid = earlier->uid;
            entry->gid = earlier->gid;
        }
    }
}

int draft_begin(struct cache *cache, struct unit *unit, struct draft *draft)
{
    *draft = (struct draft){
        .cache = cache,
        .unit = unit,
        .names = g_ptr_array_new_with_free_func(g_free),
        .marks.stubs = g_hash_table_new(NULL, NULL),
    };
    bool deep;
    {
        LOCK_SCOPE(&cache->lock);
        draft->touches = unit->touches;
        draft->rewrites = unit->rewrites;
        draft->manifest = manifest_new(unit->kind);
        draft->previous =
            unit->sealed && !unit_is_removed(unit) ? manifest_ref(unit->sealed) : NULL;
        FOR_EACH (char, member, unit->members)
            g_ptr_array_add(draft->names, g_strdup(path_name(member)));
        deep = unit_is_save(unit);
    }
    g_ptr_array_sort(draft->names, text_compare);
    FOR_EACH (char, name, draft->names) {
        int rc = tree_describe(cache->disk, unit->directory, name, deep, draft->manifest->entries,
                               &draft->marks);
        if (rc < 0)
            return rc;
    }
    FOR_EACH (struct entry, entry, draft->manifest->entries)
        entry->block_size = BLOCK_BYTES;
    if (geteuid() != 0)
        keep_owners(draft);
    return draft->manifest->entries->len > 0 ? 0 : -ENOENT;
}

void draft_clear(struct draft *draft)
{
    g_clear_pointer(&draft->names, g_ptr_array_unref);
    g_clear_pointer(&draft->manifest, manifest_unref);
    g_clear_pointer(&draft->previous, manifest_unref);
    g_clear_pointer(&draft->marks.stubs, g_hash_table_unref);
}

bool draft_is_unchanged(const struct draft *draft)
{
    return manifest_matches(draft->manifest, draft->previous, MATCH_ALL);
}

bool draft_has_same_files(const struct draft *draft)
{
    return manifest_matches(draft->manifest, draft->previous, MATCH_FILE);
}

GPtrArray *draft_lost_entries(const struct draft *draft)
{
    g_autoptr(GHashTable) paths = manifest_paths(draft->manifest);
    GPtrArray *lost = g_ptr_array_new();
    FOR_EACH (struct entry, entry, draft->previous->entries)
        if (!g_hash_table_contains(paths, entry->path))
            g_ptr_array_add(lost, entry);
    return lost;
}

bool draft_only_lost_files(const struct draft *draft)
{
    FOR_EACH (struct entry, entry, draft->manifest->entries)
        if (entry->type == ENTRY_FILE && !entry->content.text[0])
            return false;
    return draft->previous && draft->manifest->entries->len < draft->previous->entries->len;
}

static int open_entry(const struct draft *draft, const struct entry *entry)
{
    g_autofree char *path = path_join(draft->unit->directory, entry->path);
    return open_as_owner(draft->cache->disk->tree_fd, path, O_RDONLY | O_NONBLOCK);
}

/*
 * A mapping outlives its descriptor, and a writer can outlive the daemon. Only a lease sees those.
 */
static bool has_writer(struct cache *cache, int fd)
{
    if (fcntl(fd, F_SETLEASE, F_RDLCK) == 0)
        return fcntl(fd, F_SETLEASE, F_UNLCK) < 0 && errno != EAGAIN;
    struct stat attributes;
    return errno == EAGAIN || fstat(fd, &attributes) < 0 ||
           writeback_has_writer(cache->disk, attributes.st_ino);
}

const struct entry *draft_find_writer(const struct draft *draft)
{
    FOR_EACH (struct entry, entry, draft->manifest->entries) {
        if (entry->type != ENTRY_FILE || entry->content.text[0])
            continue;
        auto_close int fd = open_entry(draft, entry);
        if (fd >= 0 && has_writer(draft->cache, fd))
            return entry;
    }
    return NULL;
}

static bool holds_tensors(const struct entry *entry)
{
    return entry->size >= SMALL_FILE && name_is_tensor_file(path_name(entry->path));
}

/* A trainer deletes an old save one file at a time, and may be killed halfway. People who trim a
 * checkpoint delete only the optimizer's state. So the loss of any other tensor file tears the
 * save. */
static char *find_lost_weights(const struct draft *draft)
{
    g_autoptr(GPtrArray) lost =
        draft_only_lost_files(draft) ? draft_lost_entries(draft) : g_ptr_array_new();
    FOR_EACH (struct entry, entry, lost) {
        const char *inside = strchr(entry->path, '/');
        if (holds_tensors(entry) && !strstr(inside ? inside : entry->path, "optim"))
            return g_strdup_printf("%s was deleted", path_name(entry->path));
    }
    return NULL;
}

/* With no marker, only this shows that a writer stopped halfway through saving a step again. */
static char *find_stale_tensors(const struct draft *draft, GHashTable *before)
{
    const struct entry *stale = NULL;
    bool any_replaced = false;
    FOR_EACH (struct entry, entry, draft->manifest->entries) {
        const struct entry *earlier = g_hash_table_lookup(before, entry->path);
        if (!earlier || !holds_tensors(earlier))
            continue;
        stale = entry_same_file(earlier, entry) ? entry : stale;
        any_replaced |= !entry_same_file(earlier, entry);
    }
    return stale && any_replaced
               ? g_strdup_printf("%s is still the previous save's", path_name(stale->path))
               : NULL;
}

static void compare_generations(const struct draft *draft, GHashTable *before,
                                struct inspection *inspection)
{
    if (draft->manifest->kind != KIND_CHECKPOINT || inspection->verdict >= VERDICT_UNFINISHED)
        return;
    char *reason = find_lost_weights(draft);
    /* The union of a job's parts gets that check instead. */
    if (!reason && !inspection->marker && draft->extent == EXTENT_WHOLE)
        reason = find_stale_tensors(draft, before);
    if (!reason)
        return;
    inspection->verdict = VERDICT_UNFINISHED;
    g_free(inspection->reason);
    inspection->reason = reason;
}

int draft_inspect(struct draft *draft, const char *previous_layout, struct inspection *inspection)
{
    auto_close int fd =
        open_as_owner(draft->cache->disk->tree_fd, draft->unit->directory, O_RDONLY | O_DIRECTORY);
    return fd < 0 ? fd : draft_inspect_at(draft, fd, previous_layout, inspection);
}

int draft_inspect_at(struct draft *draft, int fd, const char *previous_layout,
                     struct inspection *inspection)
{
    g_autoptr(GHashTable) before = manifest_paths(draft->previous);
    g_autoptr(GArray) files = g_array_new(false, false, sizeof(struct save_file));
    FOR_EACH (struct entry, entry, draft->manifest->entries) {
        if (entry->type != ENTRY_FILE)
            continue;
        const struct entry *earlier = g_hash_table_lookup(before, entry->path);
        struct save_file file = {
            .path = entry->path,
            .inherited = earlier && entry_same_file(earlier, entry),
            .replaced = earlier && !entry_same_file(earlier, entry),
            .stub = g_hash_table_contains(draft->marks.stubs, entry),
        };
        g_array_append_val(files, file);
    }
    g_array_sort(files, save_file_compare);

    struct save save = {
        .extent = draft->extent,
        .directory_fd = fd,
        .members = draft->names,
        .files = (struct save_file *)files->data,
        .file_count = files->len,
        .previous_layout = previous_layout,
    };
    int rc = inspect_save(&save, inspection);
    if (rc < 0)
        return rc;
    compare_generations(draft, before, inspection);
    draft->manifest->part = (struct part_facts){.proven = !inspection->lacks_marker,
                                                .marked = inspection->speaks_for_all,
                                                .lists = json_incref(inspection->lists)};
    draft->manifest->facts.training_state = (int)inspection->training_state;
    draft->manifest->facts.step = inspection->progress.step;
    draft->manifest->facts.epoch = inspection->progress.epoch;
    draft->manifest->layout = g_strdup(inspection->layout);
    draft->manifest->marker = g_strdup(inspection->marker);
    if (inspection->best)
        FOR_EACH (char, name, inspection->best)
            g_ptr_array_add(draft->manifest->best, g_strdup(name));
    return 0;
}

/* Only a copy that keeps its source's times has an mtime from before the file existed. */
static void note_age(struct draft *draft, int fd, const struct entry *entry)
{
    struct statx times;
    if (entry->size == 0 || statx(fd, "", AT_EMPTY_PATH, STATX_BTIME, &times) < 0 ||
        !(times.stx_mask & STATX_BTIME))
        return;
    int64_t born =
        clock_from_timespec((struct timespec){times.stx_btime.tv_sec, times.stx_btime.tv_nsec});
    if (entry->mtime >= born) {
        draft->newer_bytes += entry->size;
        return;
    }
    const struct arrival *so_far = &draft->arrival;
    draft->arrival = draft->older_bytes ? (struct arrival){MAX(so_far->written_at, entry->mtime),
                                                           MIN(so_far->arrived_at, born)}
                                        : (struct arrival){entry->mtime, born};
    draft->older_bytes += entry->size;
}

static int hold_file(struct draft *draft, struct entry *entry)
{
    struct cache *cache = draft->cache;
    auto_close int fd = open_entry(draft, entry);
    struct mark mark;
    struct stat attributes;
    int rc = fd < 0 ? fd : mark_read(fd, &mark);
    if (rc == 0)
        rc = or_errno(fstat(fd, &attributes));
    if (rc != 0)
        return rc;
    if (mark.lost)
        return UNIT_CHANGED;

    CTIME_SCOPE(cache->disk, fd, NULL);
    if (!mark_exists(&mark)) {
        /* The file may have been written through a mapping or another hard link, which the mount
         * does not see. */
        if (has_writer(cache, fd) || entry->content.text[0] ||
            (uint64_t)attributes.st_size != entry->size ||
            clock_from_timespec(attributes.st_mtim) != entry->mtime)
            return UNIT_CHANGED;
        mark.content = token_new();
        rc = mark_write(fd, &mark);
    }
    if (rc == 0 && held_look(cache->disk, &mark.content).inode != attributes.st_ino)
        rc = held_link(cache->disk, fd, &mark.content);
    entry->content = mark.content;
    entry->id = token_new(); /* ahead of sealing, which keeps the cache locked */
    if (!mark.stub && !mark.recalled)
        note_age(draft, fd, entry);
    draft->allocated_bytes += MIN(entry->size, (uint64_t)attributes.st_blocks * 512);
    held_note_candidate(cache->disk, &mark.content);
    return rc;
}

static int hold_batch(struct draft *draft, guint first)
{
    struct cache *cache = draft->cache;
    EXCLUSIVE_SCOPE(cache->disk);
    {
        LOCK_SCOPE(&cache->lock);
        if (!draft_is_current(draft))
            return UNIT_CHANGED;
    }
    const GPtrArray *entries = draft->manifest->entries;
    int rc = 0;
    for (guint i = first; rc == 0 && i < MIN(entries->len, first + HOLD_BATCH); i++) {
        struct entry *entry = entries->pdata[i];
        rc = entry->type == ENTRY_FILE ? hold_file(draft, entry) : 0;
    }
    return rc;
}

int draft_hold(struct draft *draft)
{
    draft->allocated_bytes = draft->older_bytes = draft->newer_bytes = 0;
    int rc = 0;
    for (guint first = 0; rc == 0 && first < draft->manifest->entries->len; first += HOLD_BATCH)
        rc = hold_batch(draft, first);
    return rc;
}

struct syncing {
    const struct draft *draft;
    atomic_bool refused;
};

static int sync_directory(struct syncing *syncing, int fd)
{
    int rc = fd < 0 ? fd : or_errno(fsync(fd));
    if (fd >= 0 && rc < 0)
        syncing->refused = true;
    return rc;
}

static int sync_entry(void *context, size_t index, struct error *error G_GNUC_UNUSED)
{
    struct syncing *syncing = context;
    const struct draft *draft = syncing->draft;
    const struct entry *entry = draft->manifest->entries->pdata[index];
    if (entry->type == ENTRY_SYMLINK || g_hash_table_contains(draft->marks.stubs, entry))
        return 0;
    auto_close int fd = open_entry(draft, entry);
    if (fd < 0 || entry->type == ENTRY_DIRECTORY)
        return sync_directory(syncing, fd);
    int rc = writeback_sync(draft->cache->disk, fd, false);
    struct stat attributes;
    struct mark mark;
    g_autofree char *path = rc < 0 ? path_join(draft->unit->directory, entry->path) : NULL;
    /* The next draft finds the mark. */
    return path && tree_stat(draft->cache->disk, path, &attributes, &mark) == 0 && mark.lost
               ? UNIT_CHANGED
               : rc;
}

int draft_sync(const struct draft *draft, bool *refused)
{
    struct syncing syncing = {.draft = draft};
    int rc = parallel_run(draft->manifest->entries->len, SYNC_WIDTH, sync_entry, &syncing, NULL);
    auto_close int fd =
        open_as_owner(draft->cache->disk->tree_fd, draft->unit->directory, O_RDONLY | O_DIRECTORY);
    if (rc == 0)
        rc = sync_directory(&syncing, fd);
    if (rc == 0)
        rc = sync_directory(&syncing, draft->cache->disk->held_fd);
    *refused = syncing.refused;
    return rc;
}
