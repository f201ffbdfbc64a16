#include "cache/commands/command.h"

#include <fcntl.h>

#include "base/file.h"
#include "base/path.h"
#include "cache/adopt/adopt.h"
#include "cache/listing/lister.h"
#include "cache/seal/assign.h"
#include "cache/seal/set_aside.h"

#define WARNINGS_MAX 10

static int check_watch(void *command)
{
    return command_report(command);
}

void command_begin(struct command *command, struct cache *cache, const struct cache_watch *watch,
                   const char *activity)
{
    *command =
        (struct command){cache, watch, {.activity = activity}, {check_watch, command}, false};
}

int command_report(struct command *command)
{
    if (command->cache->cancelled)
        return -ECANCELED;
    const struct cache_watch *watch = command->watch;
    return watch && watch->report ? watch->report(watch->context, &command->progress) : 0;
}

bool command_has_flag(const struct command *command, const char *option)
{
    return command->watch && json_is_true(json_object_get(command->watch->options, option));
}

void command_warn(struct command *command, const char *path, const char *format, ...)
{
    CHECK_UNLOCKED(command->cache);
    va_list arguments;
    va_start(arguments, format);
    g_autofree char *text = g_strdup_vprintf(format, arguments);
    va_end(arguments);
    if (command->watch && command->watch->warn)
        command->watch->warn(command->watch->context, path, text);
}

/* Locked. NULL for a save that is sound, or still being written. */
static char *describe_flaw(const struct unit *unit)
{
    const char *why = unit->waiting_for ? unit->waiting_for : "it is incomplete";
    if (unit->aside)
        return g_strconcat("was set aside: ", why, NULL);
    if (unit_is_save(unit) && unit_is_torn(unit))
        return g_strconcat("is torn: ", why, NULL);
    if (unit_is_whole(unit) && unit_lacks_marker(unit))
        return g_strdup("is not archived: it lacks a file that marks it as finished, such as the "
                        "index of its shards");
    if (!unit_is_whole(unit) || !manifest_doubt(unit->sealed))
        return NULL;
    return g_strconcat("is doubtful, and is passed over: ", manifest_doubt(unit->sealed),
                       "; if it is whole, `ckptfs pin` it", NULL);
}

unsigned command_warn_of_flaws(struct command *command, const char *path, int64_t since)
{
    struct cache *cache = command->cache;
    g_autoptr(GPtrArray) paths = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GPtrArray) flaws = g_ptr_array_new_with_free_func(g_free);
    {
        LOCK_SCOPE(&cache->lock);
        g_autoptr(GPtrArray) units = unit_select(cache, path);
        FOR_EACH (struct unit, unit, units) {
            char *flaw =
                MAX(unit_order(unit), unit->saved_order) > since ? describe_flaw(unit) : NULL;
            if (flaw) {
                g_ptr_array_add(paths, unit_path(cache, unit));
                g_ptr_array_add(flaws, flaw);
            }
        }
    }
    guint first = paths->len - MIN(paths->len, WARNINGS_MAX);
    if (first > 0)
        command_warn(command, path, "%u older saves are torn or doubtful; `ckptfs ls` lists them",
                     first);
    for (guint i = first; i < paths->len; i++)
        command_warn(command, paths->pdata[i], "%s %s", (char *)paths->pdata[i],
                     (char *)flaws->pdata[i]);
    return paths->len;
}

bool command_warn_of_foreign(struct command *command, const char *path)
{
    g_autoptr(GPtrArray) found = candidates_new();
    struct adoption adoption = {command->cache, path, .deep = true, .patience = &command->patience};
    {
        LOCK_SCOPE(&command->cache->lock);
        if (!adopt_is_possible(command->cache, path))
            return false;
    }
    if (candidates_find(&adoption, found, NULL) < 0 || found->len == 0)
        return false;
    command_warn(command, path,
                 "passed over %u save%s that another tool wrote in %s/%s; see `ckptfs adopt`",
                 found->len, found->len == 1 ? "" : "s", command->cache->config->mountpoint, path);
    return true;
}

int command_look(struct command *command, const char *path, struct error *error)
{
    struct cache *cache = command->cache;
    lister_freshen(cache, path, FRESHEN_TREE);
    int rc = lister_await_tree(cache, path, &command->patience, error);
    assign_changes(cache);
    return rc;
}

static int explain_nothing(struct cache *cache, const char *path, const GPtrArray *matching,
                           struct error *error)
{
    FOR_EACH (struct unit, unit, matching) {
        if (!unit_is_save(unit) || !(unit_is_dirty(unit) || unit_is_torn(unit)))
            continue;
        g_autofree char *name = unit_path(cache, unit);
        return error_set(error, -ENOENT, "%s is %s%s%s", name,
                         unit_is_torn(unit) ? "torn" : "not sealed yet",
                         unit->waiting_for ? ": " : "", unit->waiting_for ? unit->waiting_for : "");
    }
    if (faccessat(cache->disk->tree_fd, path_or_dot(path), F_OK, AT_SYMLINK_NOFOLLOW) < 0)
        return error_system(error, -errno, "%s/%s", cache->config->mountpoint, path);
    return error_set(error, -ENOENT, "%s/%s holds no checkpoint; `ckptfs ls` shows what there is",
                     cache->config->mountpoint, path);
}

static int find_whole(struct cache *cache, const char *path, bool saves_only, GPtrArray *whole,
                      struct error *error)
{
    LOCK_SCOPE(&cache->lock);
    g_autoptr(GPtrArray) matching = unit_select(cache, path);
    FOR_EACH (struct unit, unit, matching)
        if (unit_is_whole(unit) &&
            (unit_is_save(unit) || (!saves_only && unit->kind == KIND_LOOSE)))
            g_ptr_array_add(whole, unit_ref(unit));
    return whole->len == 0 ? explain_nothing(cache, path, matching, error) : 0;
}

int command_select(struct command *command, const char *path, bool saves_only, enum access access,
                   GPtrArray **units, struct error *error)
{
    int rc = command_look(command, path, error);
    if (rc == 0 || (file_is_full(rc) && command->frees_space))
        rc = command_await(command, path, GOAL_SETTLED, NULL, error);
    if (rc < 0)
        return rc;
    if (saves_only)
        command_warn_of_foreign(command, path);
    *units = unit_array_new();
    return find_whole(command->cache, path, saves_only, *units, error)
               ?: access_filter(command, *units, access, error);
}

int command_set_aside(struct command *command, const char *path, struct error *error)
{
    const struct cache_watch *watch = command->watch;
    struct removal_check check = {watch && watch->guest ? watch->guest->may_remove : NULL,
                                  watch ? watch->context : NULL};
    return aside_torn(command->cache, path, check, error);
}

int command_need_writable(const struct cache *cache, struct error *error)
{
    return cache->config->read_only
               ? error_set(error, -EROFS, "the mount is read-only; mount it without --read-only")
               : 0;
}

json_t *command_totals(size_t items, uint64_t bytes)
{
    return json_pack("{sI sI}", "items", (json_int_t)items, "bytes", (json_int_t)bytes);
}
