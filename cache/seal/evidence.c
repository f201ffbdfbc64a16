#include "cache/seal/evidence.h"

#include "base/log.h"
#include "base/path.h"
#include "base/text.h"
#include "cache/model/membership.h"
#include "formats/layouts.h"
#include "formats/match.h"
#include "formats/names.h"
#include "formats/shape.h"

#define MAX_PRECEDENTS 4
#define NAMED_MAX 3

void evidence_note_writers(struct cache *cache, const struct unit *unit)
{
    CHECK_LOCKED(cache);
    struct series *series =
        unit->series_name ? series_find(cache, unit->directory, unit->series_name) : NULL;
    if (!series)
        return;
    FOR_EACH (struct unit, earlier, series->units)
        if (!earlier->outlived && earlier != unit && unit_is_whole(earlier) &&
            writers_overlap(earlier->writers, unit->writers) &&
            unit_order(earlier) < unit_order(unit)) {
            earlier->outlived = true;
            series_wake(earlier);
        }
    evidence_clear_doubts(cache, series);
}

void evidence_clear_doubts(struct cache *cache, struct series *series)
{
    CHECK_LOCKED(cache);
    /* Once a job has committed a checkpoint, it is rank 0's to change. */
    if (membership_follows(cache, series->directory))
        return;
    g_autoptr(GPtrArray) units = series_awake(series);
    FOR_EACH (struct unit, unit, units) {
        if (!unit->outlived || !unit_is_whole(unit) || !manifest_doubt(unit->sealed) ||
            unit->sealed->facts.part_reason)
            continue;
        auto_manifest struct manifest *revised = manifest_copy(unit->sealed);
        revised->facts.vouched = true;
        unit_revise(cache, unit, revised);
        g_autofree char *path = unit_path(cache, unit);
        log_info("%s is whole after all: its writer has gone on to a later save", path);
    }
}

/*
 * An earlier release may have taken a second counter for a rank, and sealed several saves as one.
 */
static bool is_grouped_alike(const char *name, const char *other)
{
    return !strstr(name, NAME_MASK) == !strstr(other, NAME_MASK);
}

GPtrArray *evidence_precedents(struct cache *cache, const char *directory, const char *series_name,
                               const char *name)
{
    CHECK_LOCKED(cache);
    GPtrArray *precedents = manifest_array_new();
    struct series *series = series_name ? series_find(cache, directory, series_name) : NULL;
    const GPtrArray *units = series ? series_sorted(series) : NULL;
    for (guint i = units ? units->len : 0; i-- > 0 && precedents->len < MAX_PRECEDENTS;) {
        const struct unit *unit = units->pdata[i];
        struct manifest *manifest =
            unit->sealed && !unit_is_part(unit) ? unit->sealed : unit_current(unit);
        if (manifest && !manifest_doubt(manifest) && is_grouped_alike(name, unit->name) &&
            (precedents->len == 0 || manifest->facts.lacks))
            g_ptr_array_add(precedents, manifest_ref(manifest));
    }
    return precedents;
}

static GPtrArray *list_files(const GPtrArray *entries)
{
    GPtrArray *paths = g_ptr_array_new();
    FOR_EACH (struct entry, entry, entries)
        if (entry->type == ENTRY_FILE)
            g_ptr_array_add(paths, entry->path);
    return paths;
}

static const char *inner_path(const char *path)
{
    const char *slash = strchr(path, '/');
    return slash ? slash + 1 : path;
}

static char *find_missing(const struct manifest *save, int64_t step, const struct manifest *usual)
{
    if (manifest_matches(save, usual, MATCH_INNER_PATH))
        return NULL;
    g_autoptr(GPtrArray) found = list_files(save->entries);
    g_autoptr(GPtrArray) wanted = list_files(usual->entries);
    g_autoptr(GPtrArray) missing = shape_find_missing((struct save_paths){wanted, usual->step},
                                                      (struct save_paths){found, step});
    if (missing->len == 0)
        return NULL;
    GString *text = g_string_new("it lacks ");
    for (guint i = 0; i < MIN(missing->len, NAMED_MAX); i++)
        g_string_append_printf(text, "%s%s", i ? ", " : "", inner_path(missing->pdata[i]));
    if (missing->len > NAMED_MAX)
        g_string_append_printf(text, " and %u more", missing->len - NAMED_MAX);
    g_string_append_printf(text, ", which %s had", manifest_first(usual)->path);
    return g_string_free(text, false);
}

/* Formats that formats/inspect.h cannot tell to be cut short, apart from logs. */
static bool has_no_check(const struct entry *entry)
{
    return entry->type == ENTRY_FILE &&
           !match_whole(".*\\.(pth?|pth\\.tar|ckpt|safetensors|distcp|zip|npz|keras|log|out|err)",
                        entry->path);
}

/* Maps the shape of each such file to the total size of the files that have it. */
static GHashTable *sum_unchecked(const struct manifest *manifest, int64_t step)
{
    GHashTable *sizes = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    FOR_EACH (struct entry, entry, manifest->entries)
        if (has_no_check(entry)) {
            char *shape = name_shape(entry->path, step);
            gsize before = GPOINTER_TO_SIZE(g_hash_table_lookup(sizes, shape));
            g_hash_table_insert(sizes, shape, GSIZE_TO_POINTER(before + entry->size));
        }
    return sizes;
}

static uint64_t size_of(GHashTable *sizes, const char *shape)
{
    return GPOINTER_TO_SIZE(g_hash_table_lookup(sizes, shape));
}

/* Tensors keep their size from one save to the next, and a header varies by only a few bytes. */
static bool has_shrunk(uint64_t before, uint64_t size)
{
    return before >= SMALL_FILE && size < before - before / 100;
}

static bool varies_in_size(const char *shape, uint64_t size, const GPtrArray *precedents)
{
    FOR_EACH (struct manifest, other, precedents) {
        g_autoptr(GHashTable) sizes = sum_unchecked(other, other->step);
        uint64_t other_size = size_of(sizes, shape);
        if (other_size && has_shrunk(MAX(size, other_size), MIN(size, other_size)))
            return true;
    }
    return false;
}

static char *find_short(const struct manifest *save, int64_t step, const struct manifest *usual,
                        const GPtrArray *precedents)
{
    g_autoptr(GHashTable) found = sum_unchecked(save, step);
    g_autoptr(GHashTable) wanted = sum_unchecked(usual, usual->step);
    FOR_EACH (struct entry, entry, save->entries) {
        if (!has_no_check(entry))
            continue;
        g_autofree char *shape = name_shape(entry->path, step);
        uint64_t size = size_of(found, shape);
        uint64_t before = size_of(wanted, shape);
        bool is_short = size == 0 ? before > 0
                                  : has_shrunk(before, size) &&
                                        name_is_tensor_file(path_name(entry->path)) &&
                                        !varies_in_size(shape, before, precedents);
        if (!is_short)
            continue;
        g_autofree char *now = text_size(size);
        g_autofree char *then = text_size(before);
        return g_strdup_printf("%s has %s, and had %s in %s", inner_path(entry->path), now, then,
                               manifest_first(usual)->path);
    }
    return NULL;
}

char *evidence_find_lack(const struct manifest *save, int64_t step, const GPtrArray *precedents)
{
    g_autofree char *first = NULL;
    FOR_EACH (struct manifest, usual, precedents) {
        g_autofree char *lack = find_missing(save, step, usual);
        lack = lack ? lack : find_short(save, step, usual, precedents);
        if (!lack)
            return NULL;
        first = first ? first : g_steal_pointer(&lack);
    }
    return g_steal_pointer(&first);
}

void evidence_judge(struct manifest *save, const struct inspection *inspection,
                    const GPtrArray *precedents)
{
    /* A lone file that passes its check can still be the first of several. */
    save->facts.lacks = evidence_find_lack(save, save->step, precedents);
    /* Some ranks may never write. It is no flaw if a whole save had the same files. */
    if (inspection->part_reason && (precedents->len == 0 || save->facts.lacks))
        save->facts.part_reason = g_utf8_make_valid(inspection->part_reason, -1);
}

bool evidence_is_beginning(const GPtrArray *entries, int64_t step, const struct manifest *usual)
{
    g_autoptr(GPtrArray) found = list_files(entries);
    FOR_EACH (char, path, found)
        if (!layouts_have_accessory(path_name(path)))
            return false;
    g_autoptr(GPtrArray) known = list_files(usual->entries);
    g_autoptr(GPtrArray) unusual = shape_find_missing((struct save_paths){found, step},
                                                      (struct save_paths){known, usual->step});
    return found->len > 0 && step > usual->step && unusual->len == 0;
}
