#include "cache/commands/latest.h"
#include "backends/archive/object.h"
#include "cache/adopt/adopt.h"
#include "cache/commands/command.h"
#include "cache/commands/restore.h"
#include "cache/commands/resume.h"
#include "cache/fetch/cold.h"
#include "cache/listing/lister.h"
#include "cache/model/contents.h"
#include "cache/model/foreign.h"
#include "cache/model/members.h"
#include "cache/model/replicas.h"
#include "job/carry.h"

/* 1 if all of it can be read, 0 if not, or an errno if the archive cannot say. */
static int is_readable(struct cache *cache, struct unit *unit, struct error *error)
{
    auto_manifest struct manifest *away = manifest_new(KIND_CHECKPOINT);
    {
        LOCK_SCOPE(&cache->lock);
        if (!unit_is_whole(unit) || resume_is_stand_in(cache, unit))
            return unit_is_whole(unit);
        FOR_EACH (struct entry, entry, unit->sealed->entries) {
            if (entry->size == 0 || contents_are_local(cache, &entry->content) ||
                replicas_checksums(cache, &entry->content))
                continue;
            const struct holder *source = contents_source(cache, &entry->content);
            if (!source)
                return 0;
            g_ptr_array_add(away->entries, entry_copy(source->entry));
        }
    }
    int rc = cold_needs_restore(cache, unit, error);
    if (rc != 0)
        return MIN(rc, 0);
    rc = cold_confirm(cache, away, error);
    if (rc == OBJECT_GONE)
        state_report(cache, "a checkpoint cannot be resumed from: %s", error->message);
    return rc == OBJECT_GONE ? 0 : rc < 0 ? rc : 1;
}

static void note_whole(void *whole, const struct candidate *candidate, uint64_t total G_GNUC_UNUSED)
{
    *(bool *)whole = !candidate->why;
}

/* Of another tool's checkpoints in `run` that are past `step`, the last that is whole and not cold.
 * Returns 1 if there is one. */
static int find_foreign(struct command *command, const char *run, int64_t step, char **found,
                        struct error *error)
{
    bool whole = false;
    struct adoption trial = {
        command->cache, run,   .deep = true, .dry_run = true, .patience = &command->patience,
        note_whole,     &whole};
    g_autoptr(GPtrArray) candidates = candidates_new();
    int rc = candidates_find(&trial, candidates, error);
    for (guint i = candidates->len; rc == 0 && !whole && i-- > 0;) {
        const struct candidate *candidate = candidates->pdata[i];
        trial.path = candidate->path;
        if (candidate->manifest->step > step && g_str_equal(candidate->directory, run))
            rc = adopt_run(&trial, error);
    }
    if (rc == 0 && whole)
        *found = g_strdup(trial.path);
    return rc ?: whole;
}

static void warn_of_other_runs(struct command *command, const char *chosen, const GPtrArray *units)
{
    g_autoptr(GHashTable) runs = g_hash_table_new(g_str_hash, g_str_equal);
    FOR_EACH (struct unit, unit, units)
        if (unit->kind == KIND_CHECKPOINT)
            g_hash_table_add(runs, unit->directory);
    if (g_hash_table_size(runs) > 1)
        command_warn(command, chosen,
                     "chose among the checkpoints of %u runs; `ckptfs ls --runs` lists them",
                     g_hash_table_size(runs));
}

int latest_find(struct command *command, const char *run, bool archived, const GPtrArray *carried,
                char **found, struct error *error)
{
    struct cache *cache = command->cache;
    auto_resume_order struct resume_order order = {0};
    {
        LOCK_SCOPE(&cache->lock);
        order = resume_rank(cache, run, archived, carried);
    }
    FOR_EACH (struct unit, unit, order.units) {
        int rc = is_readable(cache, unit, error);
        if (rc < 0)
            return rc;
        g_autofree char *path = NULL;
        int64_t outdone_at = -1;
        {
            LOCK_SCOPE(&cache->lock);
            path = resume_path(cache, unit);
            if (rc > 0 && unit->series && unit->sealed && unit->sealed->adopted &&
                foreign_has_successor(cache, unit))
                outdone_at = unit->step;
        }
        /* Only some of the run has been adopted. */
        int later =
            outdone_at < 0 ? 0 : find_foreign(command, unit->directory, outdone_at, found, error);
        if (later != 0)
            return MIN(later, 0);
        if (rc == 0) {
            command_warn(command, path, "%s is passed over: it is cold, or cannot be read whole",
                         path);
            continue;
        }
        warn_of_other_runs(command, path, order.units);
        if (order.remark)
            command_warn(command, path, "%s", order.remark);
        *found = g_steal_pointer(&path);
        return 0;
    }
    int rc = find_foreign(command, run, -1, found, error) ?: restore_suggest(cache, run, error);
    if (rc != 0 || order.units->len == 0)
        return MIN(rc, 0);
    return error_set(error, -ENOENT,
                     "%s/%s has no checkpoint that can be read whole; `ckptfs verify` says why",
                     cache->config->mountpoint, run);
}

unsigned latest_explain(struct command *command, const char *run, const char *chosen,
                        const GPtrArray *carried)
{
    int64_t since = 0;
    if (chosen) {
        LOCK_SCOPE(&command->cache->lock);
        const struct unit *unit = members_owner(command->cache, chosen);
        since = unit && unit->sealed && unit_is_save(unit) ? manifest_saved_at(unit->sealed) : 0;
    }
    /* This node may have no part of it. */
    if (carried)
        FOR_EACH (struct carried, one, carried)
            since = MAX(since, one->set->save->order);
    return command_warn_of_flaws(command, run, since);
}

int cache_latest(struct cache *cache, const char *path, const struct cache_watch *watch,
                 json_t **result, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "settling");
    lister_freshen(cache, path, FRESHEN_FORCE);
    int rc = command_look(&command, path, error);
    if (rc == 0)
        rc = lister_check_shown(cache, path, error);
    if (rc == 0)
        rc = command_await(&command, path, GOAL_SETTLED, NULL, error);
    if (rc == 0)
        rc = command_set_aside(&command, path, error);
    if (rc < 0)
        return rc;

    g_autofree char *newest = NULL;
    rc = latest_find(&command, path, false, NULL, &newest, error);
    latest_explain(&command, path, newest, NULL);
    if (rc == 0 && !newest)
        return error_set(error, -ENOENT, "%s/%s has no checkpoint", cache->config->mountpoint,
                         path);
    *result = newest ? json_string(newest) : NULL;
    return rc;
}

int cache_readable(struct cache *cache, const char *path, const struct cache_watch *watch,
                   json_t **result, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "listing");
    int rc = command_look(&command, path, error);
    if (rc < 0)
        return rc;
    command_warn_of_foreign(&command, path);
    *result = json_array();
    LOCK_SCOPE(&cache->lock);
    g_autoptr(GPtrArray) saves = resume_models(cache, path);
    FOR_EACH (struct unit, unit, saves) {
        g_autofree char *name = resume_path(cache, unit);
        json_array_append_new(*result, json_pack("{ss sI}", "path", name, "saved",
                                                 (json_int_t)manifest_saved_at(unit->sealed)));
    }
    return 0;
}
