/* The first choice is what the run's pointer names. Then come the other saves, newest first, except
 * that copies of weights and the like come after all that training can go on from. */
#include "cache/commands/resume.h"

#include "base/file.h"
#include "base/path.h"
#include "cache/disk/held.h"
#include "cache/model/links.h"
#include "cache/model/series.h"
#include "formats/inspect.h"
#include "formats/match.h"
#include "formats/purpose.h"
#include "formats/words.h"
#include "job/carry.h"

/* How many earlier saves of a series show what is usual in it. */
#define USUAL_SPAN 4
/* A zip ends with the checksums of all its entries. */
#define TAIL_SIZE ((size_t)64 << 10)

static const struct entry *only_file(const struct manifest *manifest)
{
    const struct entry *found = NULL;
    FOR_EACH (struct entry, entry, manifest->entries) {
        if (entry->type == ENTRY_FILE && found)
            return NULL;
        found = entry->type == ENTRY_FILE ? entry : found;
    }
    return found;
}

char *resume_path(struct cache *cache, const struct unit *unit)
{
    const struct entry *file = unit->sealed ? only_file(unit->sealed) : NULL;
    return file && name_is_split_by_metric(file->path) ? path_join(unit->directory, file->path)
                                                       : unit_path(cache, unit);
}

static bool has_state(const struct unit *unit, enum training_state state)
{
    return unit->sealed->facts.training_state == (int)state;
}

/* As optim_5.pt beside model_5.pt. */
static bool is_only_optimizer(const struct unit *unit)
{
    return match_whole(".*" WORD(OPTIMIZER_WORDS "|scheduler|scaler|rng") ".*", unit->name);
}

/* True if most of the last saves had it, or if it came back after a save that had none. */
static bool usually_has_state(const struct unit *unit, const GPtrArray *saves)
{
    unsigned seen = 0;
    unsigned with_state = 0;
    bool later_has_state = false;
    for (guint i = saves->len; i-- > 0;) {
        const struct unit *other = saves->pdata[i];
        if (other->series != unit->series || unit_order(other) >= unit_order(unit))
            continue;
        if (later_has_state && has_state(other, TRAINING_STATE_ABSENT))
            return true;
        later_has_state |= has_state(other, TRAINING_STATE_PRESENT);
        with_state += seen++ < USUAL_SPAN && has_state(other, TRAINING_STATE_PRESENT);
    }
    return with_state > 0 && 2 * with_state >= MIN(seen, USUAL_SPAN);
}

/* Why training should rather go on from another save, or NULL. It is empty if that is plain from
 * the name. The caller frees it. */
static char *find_drawback(struct cache *cache, const char *run, const struct unit *unit,
                           const GPtrArray *saves)
{
    bool other_has_state = false;
    bool other_is_as_far = false;
    bool state_beside = false;
    bool any_model = false;
    FOR_EACH (struct unit, other, saves) {
        if (other == unit || (other->series && other->series == unit->series) ||
            !g_str_equal(other->directory, unit->directory))
            continue;
        if (is_only_optimizer(other)) {
            state_beside |= other->step == unit->step;
            continue;
        }
        any_model = true;
        other_has_state |= has_state(other, TRAINING_STATE_PRESENT);
        other_is_as_far |=
            !name_is_best(other->name) && (!other->series || other->step >= unit->step);
    }
    if ((is_only_optimizer(unit) && any_model) || (name_is_best(unit->name) && other_is_as_far))
        return g_strdup("");
    const struct unit *unmatched = unit->series ? series_find_unmatched(cache, unit, run) : NULL;
    if (unmatched) {
        g_autofree char *path = unit_path(cache, unmatched);
        return g_strdup_printf("was saved without a file like %s", path);
    }
    bool expected = other_has_state || (unit->series && usually_has_state(unit, saves));
    return has_state(unit, TRAINING_STATE_ABSENT) && expected && !state_beside
               ? g_strdup("has no optimizer state")
               : NULL;
}

static GBytes *read_tail(struct cache *cache, const struct entry *entry)
{
    size_t size = MIN(entry->size, TAIL_SIZE);
    g_autofree char *bytes = g_malloc(size);
    auto_close int fd = held_open(cache->disk, &entry->content);
    if (fd < 0 || file_read_exactly(fd, bytes, size, entry->size - size) < 0)
        return NULL;
    return g_bytes_new_take(g_steal_pointer(&bytes), size);
}

static bool is_copy(struct cache *cache, const struct entry *left, const struct entry *right)
{
    if (!left || !right || left->size != right->size || left->size == 0)
        return false;
    if (left->crcs && right->crcs)
        return g_bytes_equal(left->crcs, right->crcs);
    g_autoptr(GBytes) left_tail = read_tail(cache, left);
    g_autoptr(GBytes) right_tail = read_tail(cache, right);
    return left_tail && right_tail && g_bytes_equal(left_tail, right_tail);
}

/* Whether last.ckpt or the like is of the same step as a numbered checkpoint. */
static bool is_same_step(struct cache *cache, const struct manifest *rolling,
                         const struct manifest *numbered)
{
    if (rolling->facts.step >= 0 && numbered->facts.step >= 0)
        return rolling->facts.step == numbered->facts.step;
    if (rolling->facts.epoch >= 0 && numbered->facts.epoch >= 0)
        return rolling->facts.epoch == numbered->facts.epoch;
    if (only_file(rolling))
        return is_copy(cache, only_file(rolling), only_file(numbered));
    /* A directory records no step that is read here, but its twin is written just before it. */
    return manifest_saved_at(rolling) - numbered->order < state_long_quiet(cache) &&
           manifest_bytes(rolling) == manifest_bytes(numbered);
}

static int compare_saved(const void *left, const void *right)
{
    int64_t first = manifest_saved_at((*(struct unit *const *)left)->sealed);
    int64_t second = manifest_saved_at((*(struct unit *const *)right)->sealed);
    return first != second ? (first > second) - (first < second) : unit_compare_order(left, right);
}

bool resume_is_stand_in(const struct cache *cache, const struct unit *unit)
{
    return !unit_is_forgotten(unit) && g_hash_table_lookup(cache->units, unit->key) != unit;
}

/* They are in their series, so that they are weighed like the others, until remove_stand_ins(). */
static GPtrArray *add_stand_ins(struct cache *cache, const GPtrArray *carried)
{
    GPtrArray *units = unit_array_new();
    if (carried)
        FOR_EACH (struct carried, one, carried) {
            const struct notice *save = one->set->save;
            struct unit *unit = unit_new(save->directory, save->name, notice_kind(save));
            unit->step = save->step;
            unit->sealed = manifest_copy(one->outline);
            unit->sealed->order = save->series ? save->order : MAX(save->order, one->set->saved_at);
            series_update(cache, unit);
            g_ptr_array_add(units, unit);
        }
    return units;
}

static void remove_stand_ins(const GPtrArray *units)
{
    FOR_EACH (struct unit, unit, units)
        if (unit->series)
            g_ptr_array_remove(g_steal_pointer(&unit->series)->units, unit);
}

/* Oldest first. */
static GPtrArray *find_saves(struct cache *cache, const char *run, bool archived,
                             const GPtrArray *stand_ins)
{
    g_autoptr(GPtrArray) units = unit_select(cache, run);
    FOR_EACH (struct unit, unit, stand_ins)
        g_ptr_array_add(units, unit_ref(unit));
    g_autoptr(GPtrArray) own = g_ptr_array_new();
    g_autoptr(GPtrArray) below = g_ptr_array_new();
    FOR_EACH (struct unit, unit, units) {
        if (!unit_is_save(unit) || !unit_is_whole(unit) || unit_is_part(unit) ||
            unit_is_doubtful(unit) ||
            (archived && !unit_data_is_archived(unit) && !resume_is_stand_in(cache, unit)))
            continue;
        g_autofree char *path = unit_path(cache, unit);
        g_autofree char *directory = path_parent(path);
        if (unit->series || name_is_rolling_save(path_name(path)))
            g_ptr_array_add(g_str_equal(directory, run) ? own : below, unit);
    }
    GPtrArray *saves = g_ptr_array_ref(own->len > 0 ? own : below);
    g_ptr_array_sort(saves, compare_saved);
    return saves;
}

GPtrArray *resume_models(struct cache *cache, const char *run)
{
    g_autoptr(GPtrArray) none = g_ptr_array_new();
    GPtrArray *saves = find_saves(cache, run, false, none);
    bool numbered = false;
    bool any_model = false;
    FOR_EACH (struct unit, unit, saves) {
        numbered |= unit->series != NULL;
        any_model |= !is_only_optimizer(unit);
    }
    for (guint i = saves->len; i-- > 0;) {
        const struct unit *unit = saves->pdata[i];
        if ((numbered && !unit->series) || (any_model && is_only_optimizer(unit)))
            g_ptr_array_remove_index(saves, i);
    }
    return saves;
}

/* Puts the newest numbered checkpoint before a rolling save of the same step. */
static void prefer_numbered(struct cache *cache, GPtrArray *ranked)
{
    const struct unit *first = ranked->len > 0 ? ranked->pdata[0] : NULL;
    for (guint i = 1; first && !first->series && i < ranked->len; i++) {
        const struct unit *unit = ranked->pdata[i];
        if (!unit->series)
            continue;
        if (is_same_step(cache, first->sealed, unit->sealed))
            g_ptr_array_insert(ranked, 0, g_ptr_array_steal_index(ranked, i));
        return;
    }
}

static void follow_pointer(struct cache *cache, struct resume_order *order)
{
    const struct unit *first = order->units->pdata[0];
    const char *pointer;
    const struct unit *named = links_find_latest(cache, first->directory, &pointer);
    guint at;
    /* A stand-in's pointer is not in the tree yet. */
    if (!named || (resume_is_stand_in(cache, first) && first->sealed->pointers->len > 0) ||
        !g_ptr_array_find(order->units, named, &at) || at == 0)
        return;
    g_clear_pointer(&order->remark, g_free);
    if (first->step != named->step && compare_saved(&first, &named) > 0) {
        g_autofree char *path = unit_path(cache, first);
        order->remark =
            g_strdup_printf("%s is newer, but the pointer %s names another", path, pointer);
    }
    g_ptr_array_insert(order->units, 0, g_ptr_array_steal_index(order->units, at));
}

static void remark_on_state(struct cache *cache, struct resume_order *order)
{
    const struct unit *first = order->units->pdata[0];
    const struct unit *resumable = first->series ? series_find_resumable(first) : NULL;
    if (!resumable || order->remark)
        return;
    g_autofree char *path = unit_path(cache, first);
    g_autofree char *older = unit_path(cache, resumable);
    order->remark =
        g_strdup_printf("%s has no optimizer state; the last that has is %s", path, older);
}

struct resume_order resume_rank(struct cache *cache, const char *run, bool archived,
                                const GPtrArray *carried)
{
    CHECK_LOCKED(cache);
    struct resume_order order = {unit_array_new(), NULL};
    g_autoptr(GPtrArray) stand_ins = add_stand_ins(cache, carried);
    g_autoptr(GPtrArray) saves = find_saves(cache, run, archived, stand_ins);
    g_autoptr(GPtrArray) lesser = g_ptr_array_new();
    for (guint i = saves->len; i-- > 0;) {
        struct unit *unit = saves->pdata[i];
        /* Judging takes a walk of all saves, and the older ones are only a fallback. */
        g_autofree char *drawback =
            order.units->len < USUAL_SPAN ? find_drawback(cache, run, unit, saves) : NULL;
        g_autofree char *path = drawback && *drawback ? unit_path(cache, unit) : NULL;
        if (path && order.units->len == 0 && !order.remark)
            order.remark = g_strdup_printf("%s is newer, but %s", path, drawback);
        g_ptr_array_add(drawback ? lesser : order.units, drawback ? unit : unit_ref(unit));
    }
    if (order.units->len == 0)
        g_clear_pointer(&order.remark, g_free);
    prefer_numbered(cache, order.units);
    FOR_EACH (struct unit, unit, lesser)
        g_ptr_array_add(order.units, unit_ref(unit));
    if (order.units->len > 0) {
        follow_pointer(cache, &order);
        remark_on_state(cache, &order);
    }
    remove_stand_ins(stand_ins);
    return order;
}

void resume_order_clear(struct resume_order *order)
{
    g_clear_pointer(&order->units, g_ptr_array_unref);
    g_clear_pointer(&order->remark, g_free);
}
