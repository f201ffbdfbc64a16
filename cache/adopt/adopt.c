/* Saves are taken a batch at a time. Their samples are fetched in parallel. They are then judged in
 * the order of their steps, since each is compared with the one before. Then their records are
 * written in parallel, and merged into the tree like any other node's. */
#include "cache/adopt/adopt.h"

#include "backends/archive/adopt.h"
#include "backends/archive/tags.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/path.h"
#include "cache/adopt/judge.h"
#include "cache/adopt/symlinks.h"
#include "cache/listing/lister.h"
#include "cache/listing/merge.h"
#include "cache/model/foreign.h"
#include "cache/model/series.h"

#define BATCH 8
#define POLL (50 * MILLISECOND)

struct batch {
    const struct adoption *adoption;
    struct candidate **candidates;
    size_t count;
    struct stage stages[BATCH];
};

static void note_failure(struct candidate *candidate, const char *why)
{
    candidate->outcome = OUTCOME_FAILED;
    g_free(candidate->why);
    candidate->why = g_strdup(why);
}

/* Returns `rc` if the next saves would fail in the same way. */
static int go_on(struct candidate *candidate, int rc, const struct error *error)
{
    if (rc != OBJECT_GONE && rc != -EEXIST && rc != -EFBIG && rc != -EBADMSG)
        return rc;
    note_failure(candidate, error->message);
    return 0;
}

static int sample_one(void *context, size_t index, struct error *error)
{
    struct batch *batch = context;
    struct cache *cache = batch->adoption->cache;
    struct candidate *candidate = batch->candidates[index];
    if (candidate->outcome == OUTCOME_FAILED)
        return 0;
    int rc = stage_open(cache->disk, &batch->stages[index]);
    if (rc < 0)
        return error_system(error, rc, "cannot make a folder in the cache");
    return go_on(candidate, judge_sample(cache, candidate, &batch->stages[index], error), error);
}

static int show(const struct adoption *adoption, struct candidate *candidate, struct error *error)
{
    struct cache *cache = adoption->cache;
    int64_t deadline = clock_steady() + cache->config->store.timeout;
    int rc;
    while ((rc = merge_save(cache, candidate->directory, candidate->name, error)) == UNIT_CHANGED &&
           clock_steady() < deadline && !cache->cancelled)
        clock_sleep(POLL);
    LOCK_SCOPE(&cache->lock);
    const struct unit *unit =
        unit_find(cache, candidate->directory, candidate->name, candidate->manifest->kind);
    if (rc == 0 && unit && unit->sealed)
        return 0;
    return rc < 0 && rc != UNIT_CHANGED
               ? rc
               : error_set(error, -EEXIST, "its files changed while it was being adopted");
}

static int record_one(void *context, size_t index, struct error *error)
{
    const struct batch *batch = context;
    struct cache *cache = batch->adoption->cache;
    struct candidate *candidate = batch->candidates[index];
    struct manifest *manifest = candidate->manifest;
    if (candidate->outcome > OUTCOME_DOUBTFUL)
        return 0;
    g_autofree char *run =
        manifest->series ? g_strdup(candidate->directory) : run_of(cache, candidate->directory);
    g_auto(GStrv) tags = tags_new(run, manifest);
    auto_record struct record *record = NULL;
    int rc = archive_adopt(cache->store, candidate->directory, candidate->name, manifest, tags,
                           &record, error)
                 ?: show(batch->adoption, candidate, error);
    if (rc == 0)
        log_info("adopted %s", candidate->path);
    return go_on(candidate, rc, error);
}

static int judge_one(const struct batch *batch, size_t index, GPtrArray *judged,
                     struct error *error)
{
    struct cache *cache = batch->adoption->cache;
    struct candidate *candidate = batch->candidates[index];
    struct manifest *manifest = candidate->manifest;
    if (candidate->outcome == OUTCOME_FAILED)
        return 0;
    manifest->adopted = true;
    manifest->writer = cache->disk->id;
    manifest->node = g_strdup(cache->config->node);
    int rc = judge_save(cache, candidate, &batch->stages[index], judged);
    if (rc < 0)
        return error_system(error, rc, "cannot check %s", candidate->path);
    if (candidate->outcome == OUTCOME_TORN && batch->adoption->even_torn) {
        candidate->outcome = OUTCOME_DOUBTFUL;
        manifest->facts.lacks = g_utf8_make_valid(candidate->why, -1);
    }
    g_ptr_array_add(judged, candidate);
    return 0;
}

/* A save's place depends on those of the others, so one batch is taken at a time. */
static int take_batch(struct batch *batch, GPtrArray *judged, struct error *error)
{
    const struct adoption *adoption = batch->adoption;
    int rc = parallel_run(batch->count, BATCH, sample_one, batch, error);
    LOCK_SCOPE(&adoption->cache->adoption_lock);
    for (size_t i = 0; i < batch->count; i++) {
        rc = rc ?: judge_one(batch, i, judged, error);
        stage_close(&batch->stages[i]);
    }
    return rc < 0 || adoption->dry_run
               ? rc
               : parallel_run(batch->count, BATCH, record_one, batch, error);
}

int adopt_run(const struct adoption *adoption, struct error *error)
{
    g_autoptr(GPtrArray) candidates = candidates_new();
    g_autoptr(GPtrArray) judged = g_ptr_array_new();
    int rc = candidates_find(adoption, candidates, error)
                 ?: symlinks_apply(adoption->cache->store, candidates, error);
    uint64_t total = 0;
    for (guint i = 0; i < candidates->len; i++)
        total += manifest_bytes(((struct candidate *)candidates->pdata[i])->manifest);
    for (guint at = 0; rc == 0 && at < candidates->len; at += BATCH) {
        struct batch batch = {.adoption = adoption,
                              .candidates = (struct candidate **)candidates->pdata + at,
                              .count = MIN(BATCH, candidates->len - at)};
        rc = adoption->patience->check(adoption->patience->context);
        rc = rc < 0 ? error_system(error, rc, "stopped; run it again to go on")
                    : take_batch(&batch, judged, error);
        for (size_t i = 0; rc == 0 && i < batch.count && adoption->report; i++)
            adoption->report(adoption->context, batch.candidates[i], total);
    }
    return rc;
}

bool adopt_is_possible(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    FOR_EACH_VALUE (struct unit, unit, cache->members)
        if (unit_is_foreign(unit) && path_overlaps(unit->members->pdata[0], path))
            return true;
    return false;
}

/* Locked. Returns whether any foreign unit at `path`, or with `deep` below it, had not been
 * examined. With `mark`, all now have. */
static bool visit_unexamined(struct cache *cache, const char *path, bool deep, bool mark)
{
    struct unit *own = g_hash_table_lookup(cache->members, path);
    if (!own)
        return false;
    g_autoptr(GPtrArray) units = g_ptr_array_new();
    g_ptr_array_add(units, own);
    if (deep && own->kind == KIND_DIRECTORY)
        FOR_EACH_VALUE (struct unit, unit, cache->members)
            if (path_within(unit->directory, path))
                g_ptr_array_add(units, unit);
    bool found = false;
    FOR_EACH (struct unit, unit, units)
        if (!unit->examined && unit_is_foreign(unit)) {
            found = true;
            unit->examined = mark;
        }
    return found;
}

bool adopt_is_pending(struct cache *cache, const char *path, bool deep)
{
    CHECK_LOCKED(cache);
    return visit_unexamined(cache, path, deep, false);
}

static void note_outcome(void *failure, const struct candidate *candidate,
                         uint64_t total G_GNUC_UNUSED)
{
    if (candidate->outcome == OUTCOME_FAILED)
        error_set(failure, -EIO, "%s: %s", candidate->path, candidate->why);
}

int adopt_before_change(struct cache *cache, const char *path, bool deep,
                        const struct fetch_patience *patience)
{
    struct error error;
    struct error failure = {""};
    struct adoption adoption = {.cache = cache,
                                .path = path,
                                .deep = deep,
                                .even_torn = true,
                                .patience = patience,
                                .report = note_outcome,
                                .context = &failure,
                                .waits = true};
    lister_freshen(cache, path, FRESHEN_TREE);
    int rc = adopt_run(&adoption, &error);
    /* The usual cause is a listing that is out of date. */
    if (rc == 0 && *failure.message) {
        *failure.message = '\0';
        lister_freshen(cache, path, FRESHEN_FORCE);
        rc = adopt_run(&adoption, &error);
    }
    if (*failure.message)
        state_report(cache, "cannot adopt %s", failure.message);
    if (rc < 0 && rc != -EINTR)
        state_report(cache, "cannot adopt /%s before it is changed: %s", path, error.message);
    if (rc < 0)
        return rc;
    LOCK_SCOPE(&cache->lock);
    visit_unexamined(cache, path, deep, true);
    return 0;
}
