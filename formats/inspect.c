/* The verdict is the worst finding of three kinds: each file's own format, what the layout expects
 * to be written last, and names that only a save in progress has. */
#include "formats/inspect.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/path.h"
#include "base/scope.h"
#include "formats/examination.h"
#include "formats/layouts.h"
#include "formats/match.h"
#include "formats/names.h"
#include "formats/pointer.h"

/* A save as the table of layouts sees it. */
struct shape {
    const struct save *save;
    const char *directory; /* the save's directory, or "" if its files lie among others */
    GPtrArray *paths;      /* of save->files, relative to that directory */
    bool in_place;
    const struct layout *layout;
    const struct save_file *marker;
};

int save_file_compare(const void *left, const void *right)
{
    return strcmp(((const struct save_file *)left)->path, ((const struct save_file *)right)->path);
}

void inspection_clear(struct inspection *inspection)
{
    g_clear_pointer(&inspection->reason, g_free);
    g_clear_pointer(&inspection->marker, g_free);
    g_clear_pointer(&inspection->best, g_ptr_array_unref);
    g_clear_pointer(&inspection->part_reason, g_free);
    g_clear_pointer(&inspection->lists, json_decref);
}

static int64_t modified_at(const struct save *save, const char *path)
{
    struct stat status;
    if (fstatat(save->directory_fd, path, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return 0;
    return clock_from_timespec(status.st_mtim);
}

/* The first part of a path, with its slash. */
static char *entry_of(const char *path)
{
    return g_strndup(path, strcspn(path, "/") + 1);
}

static bool is_temporary(const char *path)
{
    g_auto(GStrv) parts = g_strsplit(path, "/", 0);
    for (char **part = parts; *part; part++)
        if (name_is_temporary_save(*part, part[1] != NULL))
            return true;
    return match_whole(".*(\\.metadata\\.tmp|\\.__lock)", path);
}

static bool is_payload(const char *path)
{
    return name_is_tensor_file(path_name(path)) && !layouts_have_accessory(path_name(path)) &&
           !is_temporary(path);
}

/* Prefers a file of this generation. */
static const struct save_file *find_file(const struct shape *shape, const char *pattern)
{
    const struct save_file *found = NULL;
    for (unsigned i = 0; i < shape->paths->len && (!found || found->inherited); i++)
        if (match_whole(pattern, shape->paths->pdata[i]))
            found = &shape->save->files[i];
    return found;
}

static void find_paths(struct shape *shape)
{
    const struct save *save = shape->save;
    for (size_t i = 0; i < save->file_count; i++) {
        g_autofree char *entry = entry_of(save->files[i].path);
        shape->in_place |= layouts_have_weights(entry) || name_is_anonymous_temporary(entry);
    }
    for (size_t i = 0; i < save->file_count; i++) {
        const char *path = save->files[i].path;
        const char *slash = shape->in_place ? NULL : strchr(path, '/');
        g_ptr_array_add(shape->paths, (char *)(slash ? slash + 1 : path));
        if (slash)
            shape->directory = save->members->pdata[0];
    }
}

/* A save that was cut off looks like a simpler layout: Trainer's starts as save_pretrained's. */
static bool may_grow_into(const struct shape *shape, const struct layout *layout)
{
    bool any = false;
    FOR_EACH (char, path, shape->paths) {
        g_autofree char *entry = entry_of(path);
        if (layout_has_entry(layout, entry))
            any = true;
        else if (!match_whole("global_step\\d+/", entry) &&
                 (is_payload(path) || layouts_have_accessory(path) ||
                  match_whole(shape->layout->marker, path)))
            return false;
    }
    return any;
}

static void find_layout(struct shape *shape)
{
    shape->layout = layout_recognise(shape->directory, shape->paths);
    const struct layout *previous = layout_named(shape->save->previous_layout);
    /* Rows come before those that they wrap. */
    if (*shape->directory && previous && previous < shape->layout && previous->marker &&
        may_grow_into(shape, previous))
        shape->layout = previous;
    shape->marker = find_file(shape, shape->layout->marker);
}

static bool has_replaced_weights(const struct shape *shape)
{
    for (unsigned i = 0; i < shape->paths->len; i++) {
        g_autofree char *entry = entry_of(shape->paths->pdata[i]);
        if (shape->save->files[i].replaced && match_whole(shape->layout->weights, entry))
            return true;
    }
    return false;
}

static void judge_marker(const struct shape *shape, struct examination *examination)
{
    const struct layout *layout = shape->layout;
    bool excused = shape->in_place && layout->marker_is_optional_in_place;
    enum verdict without = excused ? VERDICT_UNMARKED : VERDICT_UNFINISHED;
    if (!shape->marker) {
        examination_miss(examination, without, "waiting for %s", layout->marker_name);
    } else if (shape->marker->inherited && has_replaced_weights(shape)) {
        const struct save_file *opener = find_file(shape, layout->opener);
        examination_miss(examination, opener && opener->inherited ? VERDICT_UNMARKED : without,
                         "waiting for a new %s", path_name(shape->marker->path));
    } else if (layout->marker_is_early) {
        examination_find(examination, VERDICT_UNMARKED, "more files may follow %s",
                         path_name(shape->marker->path));
    }
}

/* Whether the save is new, and was begun after the pointer was last written. */
static bool is_newer_than_pointer(const struct shape *shape)
{
    int64_t pointed_at = modified_at(shape->save, shape->layout->pointer);
    for (size_t i = 0; i < shape->save->file_count; i++) {
        const struct save_file *file = &shape->save->files[i];
        if (file->inherited || file->replaced || modified_at(shape->save, file->path) < pointed_at)
            return false;
    }
    return true;
}

enum pointing {
    POINTS_ELSEWHERE,
    POINTS_AT_EARLIER,
    POINTS_AT_SAVE,
};

static enum pointing find_pointing(const struct shape *shape)
{
    const char *pointer = shape->layout->pointer;
    g_autoptr(GBytes) text = pointer_read(shape->save->directory_fd, pointer);
    if (!text)
        return POINTS_ELSEWHERE;
    int64_t step = pointer_step(pointer, text);
    auto_numbering struct numbering own = {0};
    if (step >= 0 && name_number(shape->directory, true, &own))
        return step == own.step  ? POINTS_AT_SAVE
               : step < own.step ? POINTS_AT_EARLIER
                                 : POINTS_ELSEWHERE;

    g_autoptr(GPtrArray) targets = pointer_targets(pointer, text);
    if (g_ptr_array_find_with_equal_func(targets, shape->directory, g_str_equal, NULL))
        return POINTS_AT_SAVE;
    bool earlier = targets->len > 0 && strverscmp(targets->pdata[0], shape->directory) < 0;
    return earlier ? POINTS_AT_EARLIER : POINTS_ELSEWHERE;
}

static void judge_pointer(const struct shape *shape, struct examination *examination)
{
    const struct layout *layout = shape->layout;
    const char *pointer = layout->pointer;
    enum pointing pointing = find_pointing(shape);
    if (pointing == POINTS_AT_SAVE)
        return;
    bool required = layout->pointer_is_required &&
                    (shape->save->extent == EXTENT_WHOLE || !layout->pointer_is_from_any_node);
    if (required && pointing == POINTS_AT_EARLIER && is_newer_than_pointer(shape))
        examination_find(examination, VERDICT_UNFINISHED, "waiting for %s to name it", pointer);
    else
        examination_find(examination, VERDICT_UNMARKED, "%s does not name it", pointer);
}

static void judge_unmarked(const struct shape *shape, struct examination *examination)
{
    bool lone = !*shape->directory && shape->paths->len == 1 &&
                !match_whole(".*(rank|shard|-of-).*", shape->paths->pdata[0]);
    if (!lone)
        examination_find(examination, VERDICT_UNMARKED, "no file marks the end of this layout");
    else if (examination->proven_files == 0)
        examination_find(examination, VERDICT_UNMARKED, "the format of %s cannot be checked",
                         (char *)shape->paths->pdata[0]);
}

/* What an earlier, killed attempt left is older than the marker, or than all tensor data. */
static int64_t leftovers_end_at(const struct shape *shape)
{
    if (shape->marker)
        return modified_at(shape->save, shape->marker->path);
    int64_t oldest = INT64_MAX;
    for (size_t i = 0; i < shape->save->file_count; i++) {
        const struct save_file *file = &shape->save->files[i];
        if (is_payload(file->path)) {
            int64_t modified = modified_at(shape->save, file->path);
            oldest = MIN(oldest, modified);
        }
    }
    return oldest == INT64_MAX ? 0 : oldest;
}

static void judge_names(const struct shape *shape, struct examination *examination)
{
    bool has_substance = false;
    int64_t leftovers_end = -1;
    for (size_t i = 0; i < shape->save->file_count; i++) {
        const struct save_file *file = &shape->save->files[i];
        if (!strchr(file->path, '/') && g_str_has_suffix(file->path, NAME_UNFINISHED)) {
            examination_find(examination, VERDICT_UNFINISHED, "%s is still there", file->path);
        } else if (!is_temporary(file->path)) {
            has_substance |= !layouts_have_accessory(path_name(file->path));
        } else if (!file->inherited && shape->save->extent != EXTENT_NAMES) {
            if (leftovers_end < 0)
                leftovers_end = leftovers_end_at(shape);
            if (modified_at(shape->save, file->path) >= leftovers_end)
                examination_find(examination, VERDICT_UNFINISHED, "waiting for %s to be renamed",
                                 file->path);
        }
    }
    if (!has_substance)
        examination_miss(examination, VERDICT_UNFINISHED, "waiting for tensor data");
    if (shape->layout->first_rank && !find_file(shape, shape->layout->first_rank))
        examination_miss(examination, VERDICT_UNFINISHED, "waiting for the files of rank 0");
}

static char *find_part_reason(const struct shape *shape, const struct examination *examination)
{
    if (examination->missing_shard)
        return g_strdup_printf("it lacks %s, which its .metadata lists",
                               examination->missing_shard);
    /* DCP's shards may have gaps, which only a .metadata tells from missing ones. */
    if (find_file(shape, "(.*/)?__\\d+_\\d+\\.distcp") &&
        !find_file(shape, "(.*/)?(__0_\\d+\\.distcp|\\.metadata)"))
        return g_strdup("it has none of rank 0's .distcp files");
    /* Files with no step are a save each, so the other ranks' may lie beside this one. */
    auto_numbering struct numbering numbering = {0};
    if (shape->paths->len == 1 && !*shape->directory && !shape->in_place &&
        !name_number(shape->paths->pdata[0], false, &numbering))
        return NULL;
    return ranks_find_missing(shape->save, &examination->stated_ranks);
}

static GPtrArray *sorted_names(GHashTable *set)
{
    GPtrArray *names = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GList) keys = g_list_sort(g_hash_table_get_keys(set), (GCompareFunc)strcmp);
    for (const GList *key = keys; key; key = key->next)
        g_ptr_array_add(names, g_strdup(key->data));
    return names;
}

int inspect_save(const struct save *save, struct inspection *inspection)
{
    g_autoptr(GPtrArray) paths = g_ptr_array_new();
    struct shape shape = {.save = save, .directory = "", .paths = paths};
    find_paths(&shape);
    find_layout(&shape);

    g_autoptr(GHashTable) files = g_hash_table_new(g_str_hash, g_str_equal);
    g_autoptr(GHashTable) best = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    for (size_t i = 0; i < save->file_count; i++)
        g_hash_table_insert(files, (char *)save->files[i].path, (void *)&save->files[i]);
    const struct progress unknown = {-1, -1};
    struct examination examination = {
        .save = save, .files = files, .best = best, .progress = unknown};

    judge_names(&shape, &examination);
    int rc = examination_check_files(&examination);
    g_autofree char *part_reason = find_part_reason(&shape, &examination);
    g_free(examination.missing_shard);
    if (rc < 0) {
        g_free(examination.reason);
        json_decref(examination.lists);
        return rc;
    }
    if (shape.layout->marker)
        judge_marker(&shape, &examination);
    else if (shape.layout->pointer && *shape.directory && save->extent <= EXTENT_FIRST_PART)
        judge_pointer(&shape, &examination);
    else
        judge_unmarked(&shape, &examination);

    const struct save_file *marker = shape.marker ? shape.marker : find_file(&shape, "\\.metadata");
    *inspection = (struct inspection){
        .verdict = examination.verdict,
        .layout = shape.layout->name,
        .reason = examination.reason,
        .marker = marker ? g_strdup(marker->path) : NULL,
        .best = sorted_names(best),
        .lacks_marker = examination.lacks_marker,
        .speaks_for_all = examination.verdict == VERDICT_COMPLETE &&
                          !(shape.layout->marker && shape.layout->first_rank),
        .lists = examination.lists,
        .training_state = examination.training_state,
        .progress = save->file_count == 1 ? examination.progress : unknown,
        .part_reason = g_steal_pointer(&part_reason),
    };
    return 0;
}
