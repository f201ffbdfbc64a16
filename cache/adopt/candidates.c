/* Finds the saves among other tools' files, by the names of their stubs. */
#include <fcntl.h>

#include "base/file.h"
#include "base/path.h"
#include "cache/adopt/adopt.h"
#include "cache/disk/tree.h"
#include "cache/listing/lister.h"
#include "cache/model/foreign.h"
#include "formats/classify.h"

#define POLL (50 * MILLISECOND)

struct search {
    const struct adoption *adoption;
    GPtrArray *candidates;
    GHashTable *grouped; /* the paths of their members */
    struct error *error;
};

static void candidate_free(void *item)
{
    struct candidate *candidate = item;
    g_free(candidate->directory);
    g_free(candidate->name);
    g_free(candidate->path);
    g_free(candidate->why);
    manifest_unref(candidate->manifest);
    g_free(candidate);
}

GPtrArray *candidates_new(void)
{
    return g_ptr_array_new_with_free_func(candidate_free);
}

static int fill(const struct search *search, const char *path)
{
    return lister_await_tree(search->adoption->cache, path, search->adoption->patience,
                             search->error);
}

/* Takes each file's object from its loose unit. Returns whether to try again, because a file that
 * was added through the mount is on its way to the archive. */
static bool take_objects(struct cache *cache, struct candidate *candidate)
{
    LOCK_SCOPE(&cache->lock);
    g_clear_pointer(&candidate->why, g_free);
    FOR_EACH (struct entry, entry, candidate->manifest->entries) {
        g_autofree char *path = path_join(candidate->directory, entry->path);
        struct unit *unit = g_hash_table_lookup(cache->members, path);
        if (foreign_object(unit)) {
            entry_set_object(entry, foreign_object(unit));
            entry->id = token_new();
        } else if (!foreign_may_be_grouped(unit, entry)) {
            candidate->why = g_strdup_printf("%s has been changed through a mount", entry->path);
            if (unit)
                unit_hurry(unit, true);
            return unit ? !unit_is_save(unit) && !unit_has_writer(unit) &&
                              (unit_is_dirty(unit) || unit_is_due(unit))
                        : cache->assigning || g_hash_table_size(cache->changed) > 0;
        }
    }
    return false;
}

static void await_objects(const struct adoption *adoption, struct candidate *candidate)
{
    struct cache *cache = adoption->cache;
    int64_t deadline = clock_steady() + cache->config->store.timeout;
    while (take_objects(cache, candidate) && adoption->waits && clock_steady() < deadline &&
           adoption->patience->check(adoption->patience->context) == 0)
        clock_sleep(POLL);
    candidate->outcome = candidate->why ? OUTCOME_FAILED : OUTCOME_ADOPTED;
}

static int add_candidate(const struct search *search, const char *directory, int fd,
                         const struct classification *class, const char *path)
{
    struct cache *cache = search->adoption->cache;
    g_autoptr(GPtrArray) names = NULL;
    int rc = classify_members(cache->classifier, fd, class->save, &names);
    if (rc < 0 || names->len == 0)
        return rc < 0 ? error_system(search->error, rc, "cannot look at /%s", path) : 0;

    bool numbered = class->role == ROLE_CHECKPOINT;
    bool in_place = g_str_equal(class->save, SAVE_IN_PLACE) && *directory;
    struct candidate *candidate = g_new(struct candidate, 1);
    *candidate = (struct candidate){
        .directory = g_strdup(directory),
        .name = g_strdup(class->save),
        .path = in_place ? g_strdup(directory) : path_join(directory, names->pdata[0]),
        .manifest = manifest_new(numbered ? KIND_CHECKPOINT : KIND_UNNUMBERED),
    };
    g_ptr_array_add(search->candidates, candidate);
    candidate->manifest->series = numbered ? g_strdup(class->series) : NULL;
    candidate->manifest->step = numbered ? class->step : -1;
    FOR_EACH (char, name, names) {
        char *member = path_join(directory, name);
        g_hash_table_add(search->grouped, member);
        if ((rc = fill(search, member)) < 0)
            return rc;
        rc = tree_describe(cache->disk, directory, name, true, candidate->manifest->entries, NULL);
        if (rc < 0 && !candidate->why) {
            candidate->outcome = OUTCOME_FAILED;
            candidate->why = g_strdup(rc == -E2BIG ? TREE_LIMITS : g_strerror(-rc));
        }
    }
    if (!candidate->why)
        await_objects(search->adoption, candidate);
    if (class->role == ROLE_TEMPORARY && !candidate->why) {
        candidate->outcome = OUTCOME_TORN;
        candidate->why = g_strdup("it never got its final name");
    }
    return 0;
}

static bool is_save(const struct classification *class)
{
    return class->role == ROLE_CHECKPOINT || class->role == ROLE_UNNUMBERED ||
           class->role == ROLE_TEMPORARY;
}

/* A run may be huge, so what lies below a directory is listed only if its name calls for that. */
static int classify(const struct search *search, int fd, const char *path,
                    struct classification *class)
{
    struct cache *cache = search->adoption->cache;
    int rc = lister_await(cache, path, search->adoption->patience, search->error);
    if (rc < 0 || classify_entry(cache->classifier, fd, path_name(path), class) < 0 ||
        !(is_save(class) || class->provisional))
        return rc;
    classification_clear(class);
    class->role = ROLE_LOOSE;
    rc = fill(search, path);
    if (rc == 0)
        (void)classify_entry(cache->classifier, fd, path_name(path), class);
    return rc;
}

static int search_directory(const struct search *search, const char *directory);

static int search_entry(const struct search *search, const char *directory, int fd,
                        const char *name)
{
    struct cache *cache = search->adoption->cache;
    g_autofree char *path = path_join(directory, name);
    bool foreign;
    bool is_directory;
    {
        LOCK_SCOPE(&cache->lock);
        const struct unit *unit = g_hash_table_lookup(cache->members, path);
        if (!unit || g_hash_table_contains(search->grouped, path))
            return 0;
        foreign = unit_is_foreign(unit);
        is_directory = unit->kind == KIND_DIRECTORY;
    }
    auto_classification struct classification class = {.role = ROLE_LOOSE};
    int rc = foreign ? classify(search, fd, path, &class) : 0;
    if (rc == 0 && is_save(&class))
        return add_candidate(search, directory, fd, &class, path);
    return rc == 0 && is_directory ? search_directory(search, path) : rc;
}

static int search_directory(const struct search *search, const char *directory)
{
    const struct adoption *adoption = search->adoption;
    bool is_above = !path_within(directory, adoption->path);
    if (!is_above && !adoption->deep)
        return 0;
    auto_close int fd =
        open_as_owner(adoption->cache->disk->tree_fd, directory, O_RDONLY | O_DIRECTORY);
    if (is_above && fd >= 0) {
        const char *rest = path_below(adoption->path, directory);
        g_autofree char *name = g_strndup(rest, strcspn(rest, "/"));
        return search_entry(search, directory, fd, name);
    }
    g_autoptr(GPtrArray) names = NULL;
    int rc = fd < 0 ? fd : file_list(fd, "", &names);
    if (rc < 0)
        return file_is_missing(rc) ? 0
                                   : error_system(search->error, rc, "cannot list /%s", directory);
    FOR_EACH (char, name, names)
        rc = rc ?: search_entry(search, directory, fd, name);
    return rc;
}

static int compare_candidates(const void *left, const void *right)
{
    const struct candidate *first = *(struct candidate *const *)left;
    const struct candidate *second = *(struct candidate *const *)right;
    int64_t steps[] = {first->manifest->step, second->manifest->step};
    return strcmp(first->directory, second->directory)
               ?: (steps[0] > steps[1]) - (steps[0] < steps[1]) ?: strcmp(first->name, second->name);
}

int candidates_find(const struct adoption *adoption, GPtrArray *candidates, struct error *error)
{
    g_autoptr(GHashTable) grouped = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    const struct search search = {adoption, candidates, grouped, error};
    int rc = adoption->deep ? fill(&search, adoption->path) : 0;
    rc = rc ?: search_directory(&search, "");
    g_ptr_array_sort(candidates, compare_candidates);
    return rc;
}
