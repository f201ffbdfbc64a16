/* What is not known to be training state is copied to the same place in the output, since a loader
 * may look for it there. The directories that lead to the weights all become the output's top. */
#include "formats/export/side_files.h"

#include <string.h>

#include "base/path.h"
#include "base/scope.h"
#include "formats/export/companions.h"
#include "formats/export/state.h"
#include "formats/layouts.h"
#include "formats/match.h"
#include "formats/names.h"

/* Each takes two descriptors during the export. */
#define MAX_COPIES 1000
#define MAX_DEPTH 16
#define MAX_COMPARED ((size_t)64 << 20)
/* sentence-transformers and diffusers list a model's folders in these. */
#define FOLDER_LIST "modules\\.json|model_index\\.json"

struct walk {
    struct catalog *catalog;
    GPtrArray *companions;
    bool has_other_config;
    bool has_extra;
};

struct entry {
    const char *path;
    const char *name; /* in the output */
    struct stat status;
    bool is_link;
    unsigned depth;
};

static uint64_t size_of(const char *path, unsigned depth)
{
    struct stat status;
    if (stat(path, &status) < 0)
        return 0;
    if (!S_ISDIR(status.st_mode))
        return (uint64_t)status.st_size;
    g_autoptr(GPtrArray) names = NULL;
    if (depth == 0 || list_directory(path, &names, NULL) < 0)
        return 0;
    uint64_t bytes = 0;
    FOR_EACH (char, name, names) {
        g_autofree char *child = g_build_filename(path, name, NULL);
        bytes += size_of(child, depth - 1);
    }
    return bytes;
}

static void record(const struct walk *walk, const struct entry *entry, enum tensor_role role,
                   enum fate fate, const char *obstacle)
{
    struct side_file file = {g_strdup(entry->name), role, fate, obstacle, size_of(entry->path, 2)};
    g_ptr_array_add(walk->catalog->side_files, g_memdup2(&file, sizeof file));
}

/* Whether the output's weights, or a file in place of a folder, may have that name. */
static bool is_reserved(const struct walk *walk, const struct entry *entry)
{
    g_autofree char *stem =
        match_group("([^/]*?)(?:-\\d+-of-\\d+)?\\.safetensors(?:\\.index\\.json)?", entry->name);
    bool is_directory = S_ISDIR(entry->status.st_mode);
    if (g_strcmp0(stem, walk->catalog->stem) == 0 ||
        (walk->has_extra && path_within(EXTRA_FILE, entry->name) &&
         (!is_directory || g_str_equal(entry->name, EXTRA_FILE))))
        return true;
    FOR_EACH (struct companion, companion, walk->companions)
        if (is_directory ? g_str_equal(companion->name, entry->name)
                         : path_within(companion->name, entry->name))
            return true;
    return false;
}

static bool is_already_copied(const struct walk *walk, const struct entry *entry)
{
    const struct companion *known = companions_named(walk->companions, entry->name);
    g_autoptr(Source) source = source_new(entry->path);
    g_autoptr(GBytes) own = NULL;
    g_autoptr(GBytes) other = NULL;
    return known && source_read_whole(source, MAX_COMPARED, &own, NULL) == 0 &&
           source_read_whole(known->source, MAX_COMPARED, &other, NULL) == 0 &&
           g_bytes_equal(own, other);
}

/* Why it can't be copied, or NULL. A mount would take a numbered save in the output for one of a
 * series, which it may drop, and would never archive a temporary one. */
static const char *obstacle_of(const struct walk *walk, const struct entry *entry)
{
    const char *name = path_name(entry->path);
    bool is_directory = S_ISDIR(entry->status.st_mode);
    auto_numbering struct numbering numbering = {0};
    if (!S_ISREG(entry->status.st_mode) && (!is_directory || entry->is_link))
        return "is neither a directory, nor a file or a link to one";
    if (!g_utf8_validate(name, -1, NULL))
        return "has a name that is not UTF-8";
    if (is_directory && *name == '.')
        return "is a hidden directory";
    if (name_is_temporary_save(name, is_directory))
        return "is named like an unfinished save";
    bool may_be_save = is_directory || (name_is_tensor_file(name) && !layouts_have_companion(name));
    if (may_be_save && name_number(name, is_directory, &numbering))
        return "is named like a checkpoint of its own";
    if (is_reserved(walk, entry))
        return "has a name that the output needs for another file";
    if (entry->depth > MAX_DEPTH || walk->companions->len >= MAX_COPIES)
        return "is past the limit of " G_STRINGIFY(MAX_COPIES) " files, " G_STRINGIFY(
            MAX_DEPTH) " levels deep";
    g_autofree char *directory = g_path_get_dirname(entry->path);
    if (entry->depth == 0 && match_whole(FOLDER_LIST, name) &&
        !g_str_equal(directory, walk->catalog->directory))
        return "expects the weights in their folder, and they move to the top";
    return NULL;
}

static int visit_directory(const struct walk *walk, const struct entry *directory,
                           enum tensor_role above, struct error *error);

static int visit(const struct walk *walk, struct entry *entry, enum tensor_role above,
                 struct error *error)
{
    if (lstat(entry->path, &entry->status) < 0)
        return error_system(error, -errno, "%s", entry->path);
    entry->is_link = S_ISLNK(entry->status.st_mode);
    if (entry->is_link && stat(entry->path, &entry->status) < 0 && errno != ENOENT &&
        errno != ELOOP)
        return error_system(error, -errno, "%s", entry->path);

    bool is_duplicate = g_hash_table_contains(walk->catalog->duplicates, entry->path);
    bool is_replaced =
        walk->has_other_config && entry->depth == 0 && companions_include(entry->name);
    enum tensor_role role = is_replaced ? TENSOR_OTHER : state_judge_path(entry->path, above);
    if (is_duplicate || role != TENSOR_WEIGHTS) {
        record(walk, entry, role, FATE_DISCARDED, NULL);
        return 0;
    }
    const char *obstacle = obstacle_of(walk, entry);
    if (obstacle) {
        if (!is_already_copied(walk, entry))
            record(walk, entry, TENSOR_OTHER, FATE_LEFT_OVER, obstacle);
        return 0;
    }
    if (S_ISDIR(entry->status.st_mode)) {
        role = state_role_of_name(path_name(entry->path));
        entry->depth++;
        return visit_directory(walk, entry, role == TENSOR_WEIGHTS ? above : role, error);
    }
    record(walk, entry, TENSOR_OTHER, FATE_COPIED, NULL);
    struct source *source = catalog_source(walk->catalog, entry->path);
    g_ptr_array_add(walk->companions, companion_new(entry->name, source, NULL));
    return source_open(source, error);
}

static int visit_directory(const struct walk *walk, const struct entry *directory,
                           enum tensor_role above, struct error *error)
{
    g_autoptr(GPtrArray) names = NULL;
    int rc = list_directory(directory->path, &names, error);
    for (unsigned i = 0; rc == 0 && i < names->len; i++) {
        g_autofree char *path = g_build_filename(directory->path, names->pdata[i], NULL);
        g_autofree char *name = path_join(directory->name, names->pdata[i]);
        if (!g_hash_table_contains(walk->catalog->sources, path) &&
            !g_ptr_array_find_with_equal_func(walk->catalog->folders, path, g_str_equal, NULL))
            rc = visit(walk, &(struct entry){.path = path, .name = name, .depth = directory->depth},
                       above, error);
    }
    return rc;
}

int side_files_find(struct catalog *catalog, bool has_other_config, GPtrArray *companions,
                    struct error *error)
{
    struct walk walk = {catalog, companions, has_other_config, catalog_has_extra(catalog)};
    int rc = 0;
    /* Of two files with one name, the one nearer the weights is copied. */
    for (unsigned i = catalog->folders->len; rc == 0 && i-- > 0;)
        rc = visit_directory(&walk, &(struct entry){.path = catalog->folders->pdata[i], .name = ""},
                             TENSOR_WEIGHTS, error);
    return rc;
}
