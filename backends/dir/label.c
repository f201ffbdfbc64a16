/* A label gives a file its ETag and note. It is tied to the file's size and mtime, which survive
 * `cp -a` and rsync but not a rewrite by another tool. A file and its label cannot change together,
 * so a key's label file has a line for the new file and one for the file that it replaces:
 *
 *   SIZE MTIME WRITTEN ETAG[ NOTE]
 */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

#include "backends/dir/internal.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/scope.h"

enum field {
    FIELD_SIZE,
    FIELD_MTIME,
    FIELD_WRITTEN,
    FIELD_ETAG,
    FIELD_NOTE,
    FIELD_COUNT,
};

static char *label_directory(const struct dir_call *call)
{
    return g_strdup_printf(DIR_PRIVATE "/labels/%.2s", call->hash);
}

bool dir_same_stamp(const struct stat *left, const struct stat *right)
{
    return left->st_size == right->st_size &&
           clock_from_timespec(left->st_mtim) == clock_from_timespec(right->st_mtim);
}

static bool describes(const char *line, const struct stat *status, int64_t resolution)
{
    g_auto(GStrv) fields = g_strsplit(line, " ", FIELD_COUNT);
    if (g_strv_length(fields) <= FIELD_ETAG)
        return false;
    int64_t mtime = g_ascii_strtoll(fields[FIELD_MTIME], NULL, 10);
    return g_ascii_strtoll(fields[FIELD_SIZE], NULL, 10) == status->st_size &&
           mtime - mtime % resolution == clock_from_timespec(status->st_mtim);
}

/* Leaves `*line` NULL if the file has no label. */
static int find_line(const struct dir_call *call, const struct stat *status, char **line)
{
    g_autofree char *path = label_directory(call);
    g_autofree char *text = NULL;
    auto_close int directory = dir_open_directory(call, path);
    int rc = directory < 0 ? directory : dir_read_text(directory, call->hash, &text);
    if (rc < 0)
        return file_is_missing(rc) ? 0 : rc;
    if (!g_str_is_ascii(text))
        return 0;

    /* A copy by tar, or to a filesystem such as Lustre, truncates the mtime. Both lines may then
     * match, and the first one, which is the newer, is used. */
    g_auto(GStrv) lines = g_strsplit(text, "\n", 3);
    for (int64_t coarsest = 1; coarsest <= SECOND; coarsest *= SECOND)
        for (char **each = lines; *each; each++)
            for (int64_t resolution = 1; resolution <= coarsest; resolution *= 10)
                if (describes(*each, status, resolution)) {
                    *line = g_strdup(*each);
                    return 0;
                }
    return 0;
}

int dir_label_read(const struct dir_call *call, const struct stat *status,
                   struct store_object *object)
{
    g_autofree char *line = NULL;
    int rc = find_line(call, status, &line);
    if (rc < 0)
        return rc;

    *object = (struct store_object){.size = (uint64_t)status->st_size};
    if (line) {
        g_auto(GStrv) fields = g_strsplit(line, " ", FIELD_COUNT);
        object->modified = g_ascii_strtoll(fields[FIELD_WRITTEN], NULL, 10);
        object->etag = g_strdup(fields[FIELD_ETAG]);
        object->note = g_strdup(fields[FIELD_NOTE]);
    } else {
        object->modified = clock_from_timespec(status->st_mtim);
        object->etag = g_strdup_printf("%" PRIx64 "-%" PRIx64 "-%" PRIx64, object->size,
                                       (uint64_t)object->modified, (uint64_t)status->st_ino);
    }
    return 0;
}

static int replace_label(const struct dir_call *call, const char *text)
{
    auto_draft struct dir_draft draft = DIR_NO_DRAFT;
    int rc = dir_draft_name(call, &draft);
    if (rc == 0)
        rc = dir_write_text(call, draft.directory, draft.name.text, text);
    if (rc < 0)
        return rc;

    g_autofree char *path = label_directory(call);
    auto_close int directory = dir_make_directory(call, path);
    if (directory < 0)
        return directory;
    rc = or_errno(renameat(draft.directory, draft.name.text, directory, call->hash));
    return rc < 0 ? rc : dir_sync(call, directory);
}

int dir_label_write(const struct dir_call *call, const struct stat *current,
                    const struct stat *next, const char *etag, const char *note)
{
    g_autofree char *kept = NULL;
    int rc = current ? find_line(call, current, &kept) : 0;
    if (rc < 0)
        return rc;
    g_autofree char *text =
        g_strdup_printf("%" PRId64 " %" PRId64 " %" PRId64 " %s%s%s\n%s\n", (int64_t)next->st_size,
                        clock_from_timespec(next->st_mtim), clock_wall(), etag, note ? " " : "",
                        note ? note : "", kept ? kept : "");
    return replace_label(call, text);
}

int dir_label_remove(const struct dir_call *call)
{
    g_autofree char *path = label_directory(call);
    auto_close int directory = dir_open_directory(call, path);
    int rc = directory < 0 ? directory : or_errno(unlinkat(directory, call->hash, 0));
    return file_is_missing(rc) ? 0 : rc;
}
