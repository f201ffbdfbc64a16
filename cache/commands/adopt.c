#include "cache/adopt/adopt.h"

#include <fcntl.h>

#include "base/path.h"
#include "cache/commands/command.h"
#include "cache/listing/lister.h"
#include "cache/model/foreign.h"
#include "cache/model/links.h"
#include "cache/model/persist.h"
#include "cache/model/series.h"
#include "formats/pointer.h"

struct tally {
    struct command *command;
    json_t *saves;
    size_t items;
    uint64_t bytes;
    size_t failures;
};

static void note_save(void *context, const struct candidate *candidate, uint64_t total)
{
    static const char *const outcomes[] = {"adopted", "doubtful", "torn", "failed"};
    struct tally *tally = context;
    const struct manifest *manifest = candidate->manifest;
    uint64_t bytes = manifest_bytes(manifest);
    g_autofree char *why = candidate->why ? g_utf8_make_valid(candidate->why, -1) : NULL;
    json_array_append_new(
        tally->saves,
        json_pack("{ss so sI ss ss?}", "path", candidate->path, "step",
                  manifest->step >= 0 ? json_integer(manifest->step) : json_null(), "bytes",
                  (json_int_t)bytes, "outcome", outcomes[candidate->outcome], "why", why));
    bool taken = candidate->outcome <= OUTCOME_DOUBTFUL;
    tally->items += taken;
    tally->bytes += taken ? bytes : 0;
    tally->failures += candidate->outcome == OUTCOME_FAILED;
    tally->command->progress =
        (struct cache_progress){"adopting", tally->command->progress.done + bytes, total};
}

/* A file such as `latest` or best_checkpoint.txt counts only once its text has been read. */
static int read_pointers(struct cache *cache, const char *path, struct error *error)
{
    g_autoptr(GPtrArray) units = NULL;
    {
        LOCK_SCOPE(&cache->lock);
        units = unit_select(cache, path);
    }
    FOR_EACH (struct unit, unit, units) {
        struct token content;
        {
            LOCK_SCOPE(&cache->lock);
            const struct entry *object = foreign_object(unit);
            if (!object || !pointer_has_name(unit->name) || object->size > POINTER_MAX_SIZE ||
                object->cold || !series_any_in(cache, unit->directory))
                continue;
            content = object->content;
        }
        int rc = fetch_content(cache, &content, error);
        if (rc < 0)
            return rc;
        g_autofree char *pointer = path_join(unit->directory, unit->name);
        links_note(cache, pointer);
    }
    return 0;
}

int cache_adopt(struct cache *cache, const char *path, const struct cache_watch *watch,
                json_t **result, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "listing");
    bool dry_run = command_has_flag(&command, "dry_run");
    int rc = dry_run ? 0 : command_need_writable(cache, error);
    if (rc == 0)
        lister_freshen(cache, path, FRESHEN_FORCE);
    rc = rc ?: command_look(&command, path, error);
    if (rc == 0 &&
        faccessat(cache->disk->tree_fd, path_or_dot(path), F_OK, AT_SYMLINK_NOFOLLOW) < 0)
        rc = error_system(error, -errno, "%s/%s", cache->config->mountpoint, path);
    if (rc < 0)
        return rc;

    struct tally tally = {.command = &command, .saves = json_array()};
    struct adoption adoption = {.cache = cache,
                                .path = path,
                                .deep = true,
                                .dry_run = dry_run,
                                .patience = &command.patience,
                                .report = note_save,
                                .context = &tally,
                                .waits = true};
    rc = adopt_run(&adoption, error);
    *result = command_totals(tally.items, tally.bytes);
    json_object_update_new(*result, json_pack("{sb so}", "dry_run", dry_run, "saves", tally.saves));
    if (rc == 0 && !dry_run)
        rc = read_pointers(cache, path, error) ?: persist_flush(cache, error);
    return rc == 0 && tally.failures > 0
               ? error_set(error, -EIO, "%zu of the saves could not be adopted", tally.failures)
               : rc;
}
