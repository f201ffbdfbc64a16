#include "cache/model/series.h"

#include "base/path.h"
#include "cache/model/members.h"
#include "cache/policy/rules.h"
#include "formats/inspect.h"
#include "formats/purpose.h"

static char *series_key(const char *directory, const char *name)
{
    return g_strconcat(directory, "//", name, NULL);
}

struct series *series_find(const struct cache *cache, const char *directory, const char *name)
{
    CHECK_LOCKED(cache);
    g_autofree char *key = series_key(directory, name);
    return g_hash_table_lookup(cache->series, key);
}

struct series *series_get(struct cache *cache, const char *directory, const char *name)
{
    CHECK_LOCKED(cache);
    struct series *series = series_find(cache, directory, name);
    if (series)
        return series;
    series = g_new0(struct series, 1);
    series->key = series_key(directory, name);
    series->directory = g_strdup(directory);
    series->is_piece = name_is_piece_directory(path_name(directory));
    series->units = g_ptr_array_new();
    series->prefetched = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    g_hash_table_insert(cache->series, series->key, series);
    return series;
}

void series_free(struct series *series)
{
    g_free(series->key);
    g_free(series->directory);
    g_ptr_array_unref(series->units);
    g_hash_table_unref(series->prefetched);
    g_free(series);
}

bool series_any_in(const struct cache *cache, const char *directory)
{
    CHECK_LOCKED(cache);
    FOR_EACH_VALUE (struct series, series, cache->series)
        if (g_str_equal(series->directory, directory))
            return true;
    return false;
}

static int compare_rank(const void *left, const void *right)
{
    const struct unit *first = *(struct unit *const *)left;
    const struct unit *second = *(struct unit *const *)right;
    if (first->rank != second->rank)
        return first->rank < second->rank ? -1 : 1;
    /* An heir has the order of the save that was renamed, and comes after it. */
    return unit_is_removed(second) - unit_is_removed(first);
}

const GPtrArray *series_sorted(struct series *series)
{
    if (!series->sorted) {
        g_ptr_array_sort(series->units, compare_rank);
        series->resting = 0;
    }
    series->sorted = true;
    return series->units;
}

GPtrArray *series_awake(struct series *series)
{
    const GPtrArray *units = series_sorted(series);
    GPtrArray *awake = g_ptr_array_sized_new(units->len - series->resting);
    for (guint i = series->resting; i < units->len; i++)
        g_ptr_array_add(awake, units->pdata[i]);
    return awake;
}

static bool is_sound(const struct unit *unit)
{
    return unit->sealed && !unit_is_removed(unit) && !unit_is_doubtful(unit);
}

struct unit *series_newest(struct series *series)
{
    const GPtrArray *units = series_sorted(series);
    for (guint i = units->len; i-- > 0;) {
        struct unit *unit = units->pdata[i];
        if (is_sound(unit))
            return unit;
    }
    return NULL;
}

void series_wake(struct unit *unit)
{
    if (unit->series && unit->plan.rests)
        unit->series->resting = 0;
    unit->plan.rests = false;
}

/* Searches from the newest, which are the ones that change. */
static bool is_in_place(const struct series *series, const struct unit *unit)
{
    void **units = series->units->pdata;
    guint at = series->units->len - 1;
    while (units[at] != unit)
        at--;
    return (at == 0 || compare_rank(&units[at - 1], &units[at]) <= 0) &&
           (at + 1 == series->units->len || compare_rank(&units[at], &units[at + 1]) <= 0);
}

void series_update(struct cache *cache, struct unit *unit)
{
    CHECK_LOCKED(cache);
    const struct manifest *manifest = unit->sealed ?: unit_current(unit);
    series_wake(unit);
    struct series *series =
        manifest && manifest->series ? series_get(cache, unit->directory, manifest->series) : NULL;
    if (unit->series && unit->series != series)
        g_ptr_array_remove(unit->series->units, unit);
    if (series && unit->series != series)
        g_ptr_array_add(series->units, unit);
    unit->series = series;
    if (!series)
        return;
    unit->rank = manifest->order;
    series->sorted = series->sorted && is_in_place(series, unit);
    series->has_had_state |= manifest->facts.training_state == TRAINING_STATE_PRESENT;
}

static bool are_side_by_side(const struct series *left, const struct series *right)
{
    if (!left->is_piece && !right->is_piece)
        return left != right && g_str_equal(left->directory, right->directory);
    g_autofree char *left_parent = path_parent(left->directory);
    g_autofree char *right_parent = path_parent(right->directory);
    return left != right && g_str_equal(left_parent, right_parent);
}

/* A best checkpoint is a copy, which neither needs the others nor is needed by them. */
static GPtrArray *find_siblings(struct cache *cache, const struct unit *unit)
{
    GPtrArray *siblings = g_ptr_array_new();
    if (name_is_best(unit->name))
        return siblings;
    FOR_EACH_VALUE (struct series, series, cache->series) {
        if (!are_side_by_side(series, unit->series))
            continue;
        FOR_EACH (struct unit, other, series->units)
            if (is_sound(other) && other->sealed->step >= 0 &&
                other->sealed->step == unit->sealed->step && !name_is_best(other->name))
                g_ptr_array_add(siblings, other);
    }
    return siblings;
}

/* The next sound checkpoint before this one, going back from `*at`; or NULL. */
static struct unit *find_earlier(const struct unit *unit, guint *at)
{
    const GPtrArray *units = series_sorted(unit->series);
    while (*at > 0) {
        struct unit *other = units->pdata[--*at];
        if (is_sound(other) && other->sealed->order < unit->sealed->order)
            return other;
    }
    return NULL;
}

static bool has_sibling_in(struct cache *cache, const struct unit *unit,
                           const struct series *series)
{
    g_autoptr(GPtrArray) siblings = find_siblings(cache, unit);
    FOR_EACH (struct unit, sibling, siblings)
        if (sibling->series == series)
            return true;
    return false;
}

const struct unit *series_find_unmatched(struct cache *cache, const struct unit *unit,
                                         const char *path)
{
    CHECK_LOCKED(cache);
    guint at = unit->series->units->len;
    const struct unit *last = find_earlier(unit, &at);
    const struct unit *before_last = find_earlier(unit, &at);
    if (!last)
        return NULL;
    g_autoptr(GPtrArray) usual = find_siblings(cache, last);
    /* The other series may be saved less often, so ask two checkpoints where there are two. */
    FOR_EACH (struct unit, sibling, usual)
        if (path_within(sibling->directory, path) &&
            !has_sibling_in(cache, unit, sibling->series) &&
            (!before_last || has_sibling_in(cache, before_last, sibling->series)))
            return sibling;
    return NULL;
}

struct unit *series_find_resumable(const struct unit *unit)
{
    if (unit->sealed->facts.training_state != TRAINING_STATE_ABSENT || !unit->series->has_had_state)
        return NULL;
    guint at = unit->series->units->len;
    for (struct unit *other; (other = find_earlier(unit, &at));)
        if (other->sealed->facts.training_state == TRAINING_STATE_PRESENT)
            return other;
    return NULL;
}

void series_note_sealed(struct unit *unit, uint64_t bytes)
{
    struct series *series = unit->series;
    int64_t now = clock_wall();
    series->interval =
        policy_usual_interval(series->interval, series->sealed_at ? now - series->sealed_at : 0);
    series->sealed_at = now;
    series->largest = policy_recent_largest(series->largest, bytes);
    series->unsaved = true;
}

void series_count(struct cache *cache, struct unit *unit)
{
    CHECK_LOCKED(cache);
    struct series *series = unit->series;
    series->since_due++;
    series->unsaved = true;

    if (policy_is_nth(series->since_due, rules_of(cache->config, unit->directory).mirror_every))
        unit_make_due(cache, unit, REASON_NTH);
    g_autoptr(GPtrArray) siblings = find_siblings(cache, unit);
    FOR_EACH (struct unit, sibling, siblings)
        if (unit_is_due(sibling) || unit_current(sibling))
            unit_make_due(cache, unit, REASON_SIBLING);
}

void series_note_due(struct cache *cache, struct unit *unit)
{
    CHECK_LOCKED(cache);
    if (series_newest(unit->series) == unit) {
        unit->series->since_due = 0;
        unit->series->unsaved = true;
    }
    g_autoptr(GPtrArray) siblings = find_siblings(cache, unit);
    FOR_EACH (struct unit, sibling, siblings)
        unit_make_due(cache, sibling, REASON_SIBLING);

    struct unit *resumable = unit_is_doubtful(unit) ? NULL : series_find_resumable(unit);
    if (resumable)
        unit_make_due(cache, resumable, REASON_RESUMABLE);

    /* A job that resumes from this checkpoint will ask for the ones that it names as best. */
    auto_manifest struct manifest *sealed = manifest_ref(unit->sealed);
    FOR_EACH (char, name, sealed->best) {
        g_autofree char *path = path_join(unit->directory, name);
        struct unit *best = members_owner(cache, path);
        if (best && best->series)
            unit_make_due(cache, best, REASON_BEST);
    }
}

void series_inherit(struct series *series, const struct series *from)
{
    if (series->sealed_at)
        return;
    series->since_due = from->since_due;
    series->sealed_at = from->sealed_at;
    series->interval = from->interval;
    series->largest = from->largest;
    series->unsaved = true;
}

char *run_of(struct cache *cache, const char *directory)
{
    LOCK_SCOPE(&cache->lock);
    const char *run = "";
    FOR_EACH_VALUE (struct series, series, cache->series)
        if (strlen(series->directory) > strlen(run) && path_within(directory, series->directory))
            run = series->directory;
    return g_strdup(*run ? run : directory);
}
