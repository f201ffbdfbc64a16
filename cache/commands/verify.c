/* Reads both copies of everything archived, and compares them with the checksums of the commit.
 * An adopted file has none, and gets those of the bytes that are read. */
#include <fcntl.h>

#include "backends/archive/adopt.h"
#include "backends/archive/blocks.h"
#include "backends/archive/download.h"
#include "backends/archive/object.h"
#include "base/parallel.h"
#include "base/path.h"
#include "cache/commands/command.h"
#include "cache/disk/held.h"

/* Blocks between two reports of progress. */
#define ROUND (4 * ARCHIVE_WIDTH)

struct file_check {
    struct entry *entry;
    uint32_t *crcs; /* big-endian, as read from the archive */
    /* Set by whichever thread first finds that copy bad. */
    _Atomic(char *) archived_problem;
    _Atomic(char *) local_problem;
    atomic_bool has_local;
};

struct block_check {
    struct file_check *file;
    uint64_t block;
};

struct round {
    struct cache *cache;
    const struct block_check *blocks;
};

static void note_problem(_Atomic(char *) *slot, const char *problem)
{
    char *none = NULL;
    char *copy = g_strdup(problem);
    if (!atomic_compare_exchange_strong(slot, &none, copy))
        g_free(copy);
}

static void check_local(struct cache *cache, struct file_check *file, uint64_t block)
{
    const struct entry *entry = file->entry;
    auto_close int fd = held_open(cache->disk, &entry->content);
    if (fd < 0 || (!entry->crcs && file->archived_problem))
        return;
    file->has_local = true;
    uint64_t offset = block * entry->block_size;
    uint64_t length = blocks_length(entry, block);
    /* Drop the cached pages, so that the disk itself is checked. */
    (void)posix_fadvise(fd, (off_t)offset, (off_t)length, POSIX_FADV_DONTNEED);
    uint32_t crc;
    int rc = blocks_checksum(fd, offset, length, entry->block_size, &crc);
    if (rc < 0 ||
        crc != (entry->crcs ? GUINT32_TO_BE(blocks_crc(entry, block)) : file->crcs[block]))
        note_problem(&file->local_problem,
                     rc < 0 ? g_strerror(-rc) : "it does not match its checksum");
}

static int check_block(void *context, size_t index, struct error *error)
{
    const struct round *round = context;
    const struct block_check *check = &round->blocks[index];
    const struct entry *entry = check->file->entry;
    struct store *store = round->cache->store;
    int rc = check->block == 0 ? object_confirm(store, entry, error) : 0;
    struct download download = {.block = check->block, .fd = -1};
    if (rc == 0 && entry->size > 0 && !check->file->archived_problem)
        rc = download_blocks(store, entry, &download, error);
    check->file->crcs[check->block] = GUINT32_TO_BE(download.crc);
    if (rc == OBJECT_GONE || rc == -ENOENT || rc == -ESTALE || rc == -EBADMSG || rc == STORE_COLD) {
        note_problem(&check->file->archived_problem, error->message);
        rc = 0;
    }
    if (rc == 0 && entry->size > 0)
        check_local(round->cache, check->file, check->block);
    return rc;
}

static int check_files(struct command *command, struct file_check *files, size_t count,
                       struct error *error)
{
    g_autoptr(GArray) blocks = g_array_new(false, false, sizeof(struct block_check));
    for (size_t i = 0; i < count; i++)
        for (struct block_check check = {&files[i], 0};
             check.block < MAX(1, blocks_count(files[i].entry)); check.block++)
            g_array_append_val(blocks, check);

    for (guint at = 0; at < blocks->len; at += ROUND) {
        int rc = command_report(command);
        if (rc < 0)
            return error_system(error, rc, "stopped verifying");
        struct round round = {command->cache, &g_array_index(blocks, struct block_check, at)};
        size_t size = MIN(ROUND, blocks->len - at);
        rc = parallel_run(size, ARCHIVE_WIDTH, check_block, &round, error);
        if (rc < 0)
            return rc;
        for (size_t i = 0; i < size; i++)
            command->progress.done +=
                blocks_length(round.blocks[i].file->entry, round.blocks[i].block);
    }
    return 0;
}

/* Returns whether a good local copy can replace a bad archived one. */
static bool describe_problem(const struct file_check *file, const char *directory, json_t *problems)
{
    const char *archived = file->archived_problem;
    const char *local = file->local_problem;
    bool mendable = archived && !local && (file->has_local || file->entry->size == 0);
    g_autofree char *why = NULL;
    if (archived)
        why = g_strconcat(archived,
                          mendable ? "; the local copy is good, and is being sent again"
                          : local  ? "; the local copy is bad too"
                                   : "",
                          NULL);
    else if (local)
        why = g_strconcat("the local copy is bad: ", local,
                          "; `ckptfs evict` drops it for the archived one", NULL);
    g_autofree char *path = path_join(directory, file->entry->path);
    if (why)
        json_array_append_new(problems, json_pack("{ss ss}", "path", path, "why", why));
    return mendable;
}

static int store_checksums(struct cache *cache, struct unit *unit, const struct manifest *read,
                           struct error *error)
{
    auto_record struct record *record = NULL;
    {
        LOCK_SCOPE(&cache->lock);
        if (!unit_claim(cache, unit))
            return 0;
        record = unit->record ? record_ref(unit->record) : NULL;
    }
    int rc = record ? archive_add_checksums(cache->store, &record, read, error) : 0;
    LOCK_SCOPE(&cache->lock);
    unit_set_record(cache, unit, record);
    unit_unclaim(cache, unit);
    return rc;
}

/* Returns whether any file has gained checksums. */
static bool keep_checksums(const struct file_check *files, size_t count)
{
    bool any = false;
    for (const struct file_check *file = files; file < files + count; file++)
        if (!file->entry->crcs && !file->archived_problem && !file->local_problem &&
            file->entry->size > 0) {
            file->entry->crcs =
                g_bytes_new(file->crcs, blocks_count(file->entry) * sizeof *file->crcs);
            any = true;
        }
    return any;
}

/* Returns 1 if `read`, a copy of `archived`, has gained checksums. */
static int verify_unit(struct command *command, struct unit *unit, const struct manifest *archived,
                       struct manifest *read, json_t *problems, struct error *error)
{
    struct cache *cache = command->cache;
    g_autofree struct file_check *files = g_new0(struct file_check, read->entries->len);
    size_t count = 0;
    FOR_EACH (struct entry, entry, read->entries)
        if (entry->type == ENTRY_FILE)
            files[count++] = (struct file_check){.entry = entry,
                                                 .crcs = g_new0(uint32_t, blocks_count(entry) + 1)};
    int rc = check_files(command, files, count, error);
    bool gained = rc == 0 && keep_checksums(files, count);

    LOCK_SCOPE(&cache->lock);
    bool mend = false;
    bool local_damage = false;
    for (size_t i = 0; i < count; i++) {
        /* A mismatch means nothing if the save was rewritten or moved meanwhile. */
        if (rc == 0 && unit_current(unit) == archived)
            mend |= describe_problem(&files[i], unit->directory, problems);
        local_damage |= files[i].local_problem != NULL;
        g_free(files[i].crcs);
        g_free(files[i].archived_problem);
        g_free(files[i].local_problem);
    }
    if (mend && !local_damage && unit_is_whole(unit) && !cache->config->read_only)
        unit_renew(cache, unit);
    return rc ?: gained && unit_is_save(unit) && !cache->config->read_only;
}

/* The archived manifest, once no task is moving its objects; NULL if there is none. */
static struct manifest *settled_manifest(struct command *command, const struct unit *unit, int *rc)
{
    struct cache *cache = command->cache;
    for (; *rc == 0; *rc = command_report(command)) {
        LOCK_SCOPE(&cache->lock);
        if (!unit->task.busy)
            return unit_data_is_archived(unit) ? manifest_ref(unit_current(unit)) : NULL;
        clock_wait(&cache->progress, &cache->lock, 100 * MILLISECOND);
    }
    return NULL;
}

int cache_verify(struct cache *cache, const char *path, const struct cache_watch *watch,
                 json_t **result, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "listing");
    g_autoptr(GPtrArray) units = NULL;
    int rc = command_select(&command, path, false, ACCESS_READ, &units, error);
    if (rc < 0)
        return rc;
    command.progress = (struct cache_progress){.activity = "verifying"};
    {
        LOCK_SCOPE(&cache->lock);
        FOR_EACH (struct unit, unit, units)
            command.progress.total +=
                unit_data_is_archived(unit) ? manifest_bytes(unit->sealed) : 0;
    }

    json_auto_t *problems = json_array();
    size_t items = 0;
    for (guint i = 0; rc == 0 && i < units->len; i++) {
        struct unit *unit = units->pdata[i];
        auto_manifest struct manifest *archived = settled_manifest(&command, unit, &rc);
        if (rc < 0)
            return error_system(error, rc, "stopped verifying");
        if (!archived)
            continue;
        auto_manifest struct manifest *read = manifest_copy(archived);
        rc = verify_unit(&command, unit, archived, read, problems, error);
        {
            LOCK_SCOPE(&cache->lock);
            if (unit_current(unit) == archived)
                items++;
            else
                i--;
        }
        rc = rc > 0 ? store_checksums(cache, unit, read, error) : rc;
    }
    if (rc < 0)
        return rc;
    *result = command_totals(items, command.progress.done);
    json_object_set_new(*result, "unarchived", json_integer((json_int_t)(units->len - items)));
    json_object_set(*result, "problems", problems);
    size_t count = json_array_size(problems);
    return count ? error_set(error, -EBADMSG, "%zu %s damaged", count,
                             count == 1 ? "file is" : "files are")
                 : 0;
}
