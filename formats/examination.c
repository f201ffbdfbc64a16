#include "formats/examination.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"
#include "formats/best.h"
#include "formats/document.h"
#include "formats/file_list.h"
#include "formats/layouts.h"
#include "formats/match.h"
#include "formats/names.h"
#include "formats/safetensors.h"
#include "formats/torch_zip.h"
#include "formats/training_state.h"
#include "formats/zip_file.h"

/* Where Lightning's strategies keep the state of its callbacks. */
#define LIGHTNING_STATE \
    ".*\\.ckpt|meta\\.pt|common\\.pt|(zero_pp_rank_0_)?mp_rank_00_model_states\\.pt"

/* Results as in document.h; -EBADMSG comes with words that can follow the file's name. */
typedef int file_check(struct examination *examination, const struct save_file *file, int fd,
                       struct error *error);

void examination_find(struct examination *examination, enum verdict verdict, const char *format,
                      ...)
{
    if (verdict <= examination->verdict)
        return;
    va_list arguments;
    va_start(arguments, format);
    g_autofree char *reason = g_strdup_vprintf(format, arguments);
    va_end(arguments);
    g_free(examination->reason);
    examination->reason = text_printable(reason);
    examination->verdict = verdict;
}

static bool is_part(const struct save *save)
{
    return save->extent == EXTENT_FIRST_PART || save->extent == EXTENT_OTHER_PART;
}

void examination_miss(struct examination *examination, enum verdict verdict, const char *format,
                      ...)
{
    va_list arguments;
    va_start(arguments, format);
    g_autofree char *reason = g_strdup_vprintf(format, arguments);
    va_end(arguments);
    bool excused = is_part(examination->save) && verdict == VERDICT_UNFINISHED;
    examination->lacks_marker |= excused;
    examination_find(examination, excused ? VERDICT_UNMARKED : verdict, "%s", reason);
}

static char *beside(const struct save_file *file, const char *name)
{
    g_autofree char *directory = path_parent(file->path);
    return path_join(directory, name);
}

static int check_tensors(struct examination *examination, const struct save_file *file, int fd,
                         struct error *error)
{
    const char *name = path_name(file->path);
    if (lseek(fd, 0, SEEK_END) == 0 &&
        (name_is_tensor_file(name) || name_may_be_zipped_model(name) ||
         layouts_have_companion(name)))
        return error_set(error, -EBADMSG, "is empty");
    if (match_whole(".*\\.safetensors", name))
        return safetensors_check(fd, error);

    g_autoptr(Pickle) pickle = NULL;
    int rc = torch_zip_check(fd, &pickle, error);
    if (rc < 0)
        return rc == -ENOTSUP ? zip_file_check(fd, name, error) : rc;
    best_of_lightning(pickle, examination->best);
    ranks_read_stated(pickle, &examination->stated_ranks);
    examination->pickled_state = training_state_of_pickle(pickle);
    examination->progress = training_progress(pickle);
    return 0;
}

static int check_trainer_state(struct examination *examination, const struct save_file *file,
                               int fd, struct error *error)
{
    json_auto_t *state = NULL;
    int rc = best_of_trainer(fd, examination->best);
    if (rc == 0 && !file->inherited)
        rc = document_read_json(fd, &state);
    return rc == -EBADMSG ? error_set(error, rc, "is cut short") : rc;
}

/* Returns 1 if it is there, or 0. A symlink, or a file of another save, counts as there. */
static int check_listed_file(struct examination *examination, const char *path, uint64_t least)
{
    auto_close int fd = file_open_beneath(examination->save->directory_fd, path, O_PATH, 0);
    if (fd == -ENOENT || fd == -ENOTDIR || fd == -ENAMETOOLONG)
        return 0;
    if (fd < 0)
        return fd == -ELOOP ? 1 : fd;
    struct stat status;
    if (fstat(fd, &status) < 0)
        return -errno;
    if (S_ISREG(status.st_mode) && (uint64_t)status.st_size < least)
        examination_find(examination, VERDICT_DAMAGED, "%s has %" PRIu64 " of %" PRIu64 " bytes",
                         path, (uint64_t)status.st_size, least);
    return 1;
}

/* Whoever merges the parts checks it. */
static void pass_list_on(struct examination *examination, const struct save_file *index,
                         GHashTable *list)
{
    json_t *sizes = json_object();
    GHashTableIter at;
    void *name;
    void *least;
    for (g_hash_table_iter_init(&at, list); g_hash_table_iter_next(&at, &name, &least);) {
        g_autofree char *path = beside(index, name);
        json_object_set_new(sizes, path,
                            json_integer((json_int_t)MIN(*(uint64_t *)least, INT64_MAX)));
    }
    if (!examination->lists)
        examination->lists = json_object();
    json_object_set_new(examination->lists, index->path, sizes);
}

/* `if_any`: a list of which nothing is there says nothing. */
static int check_list(struct examination *examination, const struct save_file *index,
                      GHashTable *list, bool if_any)
{
    if (is_part(examination->save) && !(if_any && index->inherited)) {
        pass_list_on(examination, index, list);
        return 0;
    }
    g_autofree char *missing = NULL;
    bool any = false;
    GHashTableIter iterator;
    void *name = NULL;
    void *least = NULL;
    for (g_hash_table_iter_init(&iterator, list);
         g_hash_table_iter_next(&iterator, &name, &least);) {
        g_autofree char *path = beside(index, name);
        int present = check_listed_file(examination, path, *(uint64_t *)least);
        if (present < 0)
            return present;
        any |= present;
        if (!present && !missing)
            missing = g_steal_pointer(&path);
    }
    if (missing && !examination->missing_shard && g_str_has_suffix(missing, ".distcp"))
        examination->missing_shard = text_printable(missing);
    if (missing && (any || !if_any))
        examination_miss(examination, VERDICT_UNFINISHED, "waiting for %s, which %s lists", missing,
                         path_name(index->path));
    return 0;
}

/* Saving unsharded over shards leaves their index behind, and a download can bring the index of a
 * format that it skips. */
static bool has_other_weights(const struct examination *examination, const struct save_file *index)
{
    g_autofree char *directory = path_parent(index->path);
    for (size_t i = 0; i < examination->save->file_count; i++) {
        const char *path = examination->save->files[i].path;
        if (path_within(path, directory) && name_is_tensor_file(path_name(path)))
            return true;
    }
    return false;
}

static int check_index(struct examination *examination, const struct save_file *file, int fd,
                       struct error *error)
{
    g_autoptr(GHashTable) list = file_list_new();
    int rc = file_list_read_index(fd, list);
    if (rc < 0)
        return error_set(error, rc, "is cut short");
    return check_list(examination, file, list, has_other_weights(examination, file));
}

static int check_dcp_metadata(struct examination *examination, const struct save_file *file, int fd,
                              struct error *error)
{
    g_autoptr(GHashTable) list = file_list_new();
    int rc = file_list_read_dcp(fd, list);
    if (rc < 0)
        return error_set(error, rc, "is cut short");
    return check_list(examination, file, list, false);
}

/* DCP truncates its shards under the old metadata, and writes the new one last. */
static void check_dcp_shard(struct examination *examination, const struct save_file *shard,
                            const char *rank)
{
    g_autofree char *own_name = g_strconcat(rank, ".metadata", NULL);
    g_autofree char *own_path = beside(shard, own_name);
    g_autofree char *shared_path = beside(shard, ".metadata");
    const struct save_file *own = g_hash_table_lookup(examination->files, own_path);
    const struct save_file *shared = g_hash_table_lookup(examination->files, shared_path);
    if (!own && !shared)
        examination_miss(examination, VERDICT_UNFINISHED, "waiting for %s", shared_path);
    else if (shard->replaced && (!own || own->inherited) && (!shared || shared->inherited))
        examination_miss(examination, VERDICT_UNFINISHED, "waiting for a new %s",
                         own ? own_path : shared_path);
}

/* NULL if the file need not be read. */
static file_check *check_for(const struct save_file *file)
{
    const char *name = path_name(file->path);
    if (g_str_equal(name, "trainer_state.json"))
        return check_trainer_state;
    if (match_whole(".*\\.(safetensors|bin)\\.index(\\.\\w+)?\\.json", name))
        return check_index;
    if (match_whole("(__\\d+)?\\.metadata", name))
        return check_dcp_metadata;
    if (file->inherited)
        return match_whole(LIGHTNING_STATE, name) ? check_tensors : NULL;
    /* A rank with nothing to write leaves an empty one of these. */
    if (match_whole(".*\\.(distcp|data-\\d+-of-\\d+)", name))
        return NULL;
    if (layouts_have_companion(name))
        return match_whole(".*\\.(pt|pth|bin|pkl)", name) ? check_tensors : NULL;
    /* A member of any name is here because a pattern says that it is a checkpoint. */
    return name_is_tensor_file(name) || name == file->path ? check_tensors : NULL;
}

enum reading examination_reading(const char *path)
{
    file_check *check = check_for(&(struct save_file){.path = path});
    return !check ? READS_NOTHING : check == check_tensors ? READS_STRUCTURE : READS_ALL;
}

static int check_file(struct examination *examination, const struct save_file *file)
{
    g_autofree char *rank = match_group("(__\\d+)_\\d+\\.distcp", path_name(file->path));
    if (rank)
        check_dcp_shard(examination, file, rank);

    file_check *check = file->stub ? NULL : check_for(file);
    if (!check) {
        examination->proven_files += file->inherited;
        return 0;
    }
    struct error error = {0};
    auto_close int fd =
        file_open_beneath(examination->save->directory_fd, file->path, O_RDONLY | O_NONBLOCK, 0);
    int rc = fd < 0 ? fd : check(examination, file, fd, &error);
    if (rc == 0)
        examination->proven_files++;
    else if (rc == -EBADMSG)
        examination_find(examination, VERDICT_DAMAGED, "%s %s", file->path, error.message);
    else if (rc == -ENOENT || rc == -ENODATA)
        examination_find(examination, VERDICT_UNFINISHED, "%s is still changing", file->path);
    else if (rc != -ENOTSUP)
        return rc;
    return 0;
}

static void note_training_state(struct examination *examination, const struct save_file *file)
{
    enum training_state state = training_state_of_path(file->path);
    if (state == TRAINING_STATE_UNKNOWN || examination->pickled_state == TRAINING_STATE_PRESENT)
        state = examination->pickled_state;
    if (examination->training_state != TRAINING_STATE_PRESENT && state != TRAINING_STATE_ABSENT)
        examination->training_state = state;
}

int examination_check_files(struct examination *examination)
{
    examination->training_state = TRAINING_STATE_ABSENT;
    for (size_t i = 0; i < examination->save->file_count; i++) {
        const struct save_file *file = &examination->save->files[i];
        examination->pickled_state = TRAINING_STATE_UNKNOWN;
        int rc = check_file(examination, file);
        if (rc < 0)
            return rc;
        note_training_state(examination, file);
    }
    return 0;
}
