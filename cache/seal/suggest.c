#include "cache/seal/suggest.h"

#include "base/log.h"
#include "base/path.h"
#include "cache/model/folder.h"
#include "cache/model/foreign.h"
#include "cache/model/series.h"
#include "formats/names.h"
#include "formats/suggest.h"

/* Smaller loose files cost little to keep. */
#define LARGE_LOOSE_FILE (UINT64_C(1) << 20)

#define ALWAYS_LOOK 64

/* The path that a pattern would have to match, or NULL. For a save that lies directly in a
 * directory, that is the directory. The caller frees it. */
static char *find_unrecognised(struct cache *cache, const struct unit *unit)
{
    if (!unit_is_whole(unit) || (unit->kind != KIND_UNNUMBERED && unit->kind != KIND_LOOSE) ||
        manifest_bytes(unit->sealed) < (unit_is_save(unit) ? SMALL_FILE : LARGE_LOOSE_FILE))
        return NULL;
    g_autofree char *path = unit_path(cache, unit);
    /* Such files are loose only until they are adopted. */
    auto_numbering struct numbering numbering = {0};
    if (unit_is_foreign(unit) && (name_number(path_name(path), false, &numbering) ||
                                  name_number(path_name(unit->directory), true, &numbering)))
        return NULL;
    return g_steal_pointer(&path);
}

/* Notes the path's name, and that of its directory, among the names of their parents. */
static void add_names(GHashTable *directories, const char *path, unsigned levels)
{
    if (!*path || levels == 0)
        return;
    g_autofree char *parent = path_parent(path);
    GHashTable *names = g_hash_table_lookup(directories, parent);
    if (!names) {
        names = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
        g_hash_table_insert(directories, g_strdup(parent), names);
    }
    g_hash_table_add(names, g_strdup(path_name(path)));
    add_names(directories, parent, levels - 1);
}

static char *suggest(GHashTable *set)
{
    g_autoptr(GPtrArray) names = g_ptr_array_new();
    FOR_EACH_VALUE (char, name, set)
        g_ptr_array_add(names, name);
    g_autofree char *pattern = names_suggest_pattern(names);
    return pattern ? g_strdup_printf("some large files look like a series of checkpoints, but are "
                                     "not recognised, so all are mirrored and kept; if they are "
                                     "one, mount with --pattern '%s'",
                                     pattern)
                   : NULL;
}

GHashTable *suggest_all(struct cache *cache, const char *path)
{
    CHECK_LOCKED(cache);
    g_autoptr(GHashTable) directories =
        g_hash_table_new_full(g_str_hash, g_str_equal, g_free, (GDestroyNotify)g_hash_table_unref);
    FOR_EACH_VALUE (struct unit, unit, cache->units) {
        g_autofree char *found =
            path_within(unit->directory, path) ? find_unrecognised(cache, unit) : NULL;
        /* The numbered directories of runs, such as seed-1/, are no series of checkpoints. */
        if (found)
            add_names(directories, found,
                      series_any_in(cache, unit->directory) || g_str_equal(found, unit->directory)
                          ? 1
                          : 2);
    }
    GHashTable *suggestions = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    GHashTableIter at;
    void *directory;
    void *names;
    for (g_hash_table_iter_init(&at, directories);
         g_hash_table_iter_next(&at, &directory, &names);) {
        char *text = path_within(directory, path) ? suggest(names) : NULL;
        if (text)
            g_hash_table_insert(suggestions, g_strdup(directory), text);
    }
    return suggestions;
}

void suggest_after_seal(struct cache *cache, const struct unit *unit)
{
    g_autofree char *found = find_unrecognised(cache, unit);
    g_autofree char *above = path_parent(unit->directory);
    struct folder *counting = found ? folder_find(cache, above) : NULL;
    /* Looking costs a walk of all units, so after a while it is done only each time that the count
     * has doubled. */
    uint64_t count = counting ? ++counting->large_seals : 0;
    if (count == 0 || (count > ALWAYS_LOOK && (count & (count - 1)) != 0))
        return;
    g_autoptr(GHashTable) suggestions = suggest_all(cache, above);
    GHashTableIter at;
    void *directory;
    void *text;
    for (g_hash_table_iter_init(&at, suggestions);
         g_hash_table_iter_next(&at, &directory, &text);) {
        struct folder *folder = folder_find(cache, directory);
        if (folder && !folder->suggested)
            log_warning("/%s: %s", (char *)directory, (char *)text);
        if (folder)
            folder->suggested = true;
    }
}
