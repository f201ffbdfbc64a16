/* Multipart uploads. Parts are written at their offsets into one file, so finishing is a rename. A
 * part has a receipt only while its bytes are on disk, so a hole can never pass for data. */
#include <fcntl.h>
#include <inttypes.h>

#include "backends/dir/internal.h"
#include "backends/store_rules.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/scope.h"

#define UPLOADS DIR_PRIVATE "/uploads"
#define DATA "data"
#define KEY "key"
#define NOTE "note"

static char *upload_path(const struct dir_call *call, const char *upload)
{
    return g_strdup_printf(UPLOADS "/%s-%s", call->hash, upload);
}

static char *receipt_text(uint64_t offset, uint64_t length, uint32_t crc32c)
{
    return g_strdup_printf("%" PRIx64 "-%" PRIx64 "-%08" PRIx32, offset, length, crc32c);
}

static int upload_failure(const struct dir_call *call, int code, const char *action)
{
    if (file_is_missing(code))
        return dir_refuse(call, -ENOENT, "no such upload");
    return dir_fail(call, code, action);
}

/* The caller closes both descriptors, even after a failure. */
static int open_upload(const struct dir_call *call, const char *upload, int *directory, int *data)
{
    struct token token;
    if (!token_parse(upload, &token))
        return dir_refuse(call, -ENOENT, "no such upload");
    g_autofree char *path = upload_path(call, upload);
    int rc = *directory = dir_open_directory(call, path);
    if (rc >= 0)
        rc = *data =
            or_errno(openat(*directory, DATA, O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    return rc < 0 ? upload_failure(call, rc, "open its upload") : 0;
}

int dir_upload_begin(struct store *store, const char *key, const struct store_write *write,
                     char **upload, struct error *error)
{
    const char *note = write ? write->note : NULL;
    auto_call struct dir_call call;
    int rc = dir_call_begin(&call, store, key, error);
    if (rc < 0 || (rc = store_check_note(note, error)) < 0)
        return rc;

    struct token token = token_new();
    g_autofree char *path = upload_path(&call, token.text);
    auto_close int directory = dir_make_directory(&call, path);
    rc = directory < 0 ? directory : dir_write_text(&call, directory, KEY, key);
    if (rc == 0)
        rc = dir_write_text(&call, directory, DATA, "");
    if (rc == 0 && note)
        rc = dir_write_text(&call, directory, NOTE, note);
    if (rc == 0)
        rc = dir_sync(&call, directory);
    if (rc < 0)
        return dir_fail(&call, rc, "begin an upload");
    *upload = g_strdup(token.text);
    return 0;
}

int dir_upload_part(struct store *store, const char *key, const char *upload, unsigned number,
                    uint64_t part_size, const struct store_body *body, char **etag,
                    struct error *error)
{
    auto_call struct dir_call call;
    auto_close int directory = -1;
    auto_close int data = -1;
    int rc = dir_call_begin(&call, store, key, error);
    if (rc == 0)
        rc = store_check_part(number, part_size, body->length, error);
    if (rc < 0 || (rc = open_upload(&call, upload, &directory, &data)) < 0)
        return rc;

    g_autofree char *name = g_strdup_printf("%u", number);
    if (unlinkat(directory, name, 0) == 0 ? fsync(directory) < 0 : errno != ENOENT)
        return dir_fail(&call, -errno, "replace a part");
    uint64_t offset = (number - 1) * part_size;
    rc = dir_write_body(&call, body, data, offset);
    if (rc < 0)
        return rc;

    g_autofree char *receipt = receipt_text(offset, body->length, body->crc32c);
    rc = or_errno(fdatasync(data));
    if (rc == 0)
        rc = dir_write_text(&call, directory, name, receipt);
    if (rc == 0)
        rc = dir_sync(&call, directory);
    if (rc < 0)
        return upload_failure(&call, rc, "sync a part");
    *etag = g_steal_pointer(&receipt);
    return 0;
}

static int check_receipts(const struct dir_call *call, int directory,
                          const struct store_part *parts, unsigned count, uint64_t *size)
{
    *size = 0;
    for (unsigned i = 0; i < count; i++) {
        g_autofree char *name = g_strdup_printf("%u", i + 1);
        g_autofree char *expected = receipt_text(*size, parts[i].length, parts[i].crc32c);
        g_autofree char *found = NULL;
        int rc = dir_read_text(directory, name, &found);
        if (rc < 0 && rc != -ENOENT)
            return dir_fail(call, rc, "read its upload");
        if (rc < 0 || !g_str_equal(found, expected))
            return dir_refuse(call, -ENOENT, "its upload lacks a part");
        *size += parts[i].length;
    }
    return 0;
}

static int remove_upload(const struct dir_call *call, const char *prefix)
{
    g_autoptr(GPtrArray) names = NULL;
    auto_close int uploads = dir_open_directory(call, UPLOADS);
    int rc = uploads < 0 ? uploads : file_list(uploads, "", &names);
    if (rc < 0)
        return file_is_missing(rc) ? 0 : rc;
    FOR_EACH (char, name, names)
        if (g_str_has_prefix(name, prefix) && (rc = file_remove_tree(uploads, name)) < 0 &&
            rc != -ENOENT)
            return rc;
    return dir_sync(call, uploads);
}

int dir_upload_finish(struct store *store, const char *key, const char *upload,
                      const struct store_part *parts, unsigned count,
                      const struct store_write *write, char **etag, struct error *error)
{
    auto_call struct dir_call call;
    auto_close int directory = -1;
    auto_close int data = -1;
    uint64_t size = 0;
    int rc = dir_call_begin(&call, store, key, error);
    if (rc == 0)
        rc = store_check_part(count, 0, 0, error);
    if (rc == 0)
        rc = open_upload(&call, upload, &directory, &data);
    if (rc < 0 || (rc = check_receipts(&call, directory, parts, count, &size)) < 0)
        return rc;

    g_autofree char *note = NULL;
    rc = dir_read_text(directory, NOTE, &note);
    if (rc == 0 || rc == -ENOENT)
        rc = or_errno(ftruncate(data, (off_t)size));
    if (rc < 0)
        return dir_fail(&call, rc, "finish its upload");

    struct store_write labelled = write ? *write : store_plain_write;
    labelled.note = note;
    struct dir_draft draft = {.directory = directory, .name = {DATA}, .fd = data};
    rc = dir_commit(&call, &draft, &labelled, etag);
    if (rc < 0)
        return rc;
    /* The object is safe. After a retry, callers abort what is left of the key's uploads. */
    g_autofree char *path = upload_path(&call, upload);
    store->retries += remove_upload(&call, path_name(path)) < 0;
    return 0;
}

int dir_upload_abort(struct store *store, const char *key, const char *upload, struct error *error)
{
    auto_call struct dir_call call;
    int rc = dir_call_begin(&call, store, key, error);
    struct token token = {0};
    if (rc < 0 || (upload && !token_parse(upload, &token)))
        return rc;
    g_autofree char *path = upload_path(&call, token.text);
    rc = remove_upload(&call, path + strlen(UPLOADS "/"));
    return rc < 0 ? dir_fail(&call, rc, "abort its upload") : 0;
}

/* Bare errno. */
static int describe_upload(const struct dir_call *call, const char *name, GPtrArray *uploads)
{
    g_autofree char *path = path_join(UPLOADS, name);
    g_autofree char *key = NULL;
    struct stat status;
    struct stat data = {0};
    auto_close int directory = dir_open_directory(call, path);
    int rc = directory < 0 ? directory : dir_read_text(directory, KEY, &key);
    if (rc < 0 || (rc = or_errno(fstat(directory, &status))) < 0)
        return file_is_missing(rc) ? 0 : rc;
    if (fstatat(directory, DATA, &data, AT_SYMLINK_NOFOLLOW) < 0 && errno != ENOENT)
        return -errno;
    if (!strchr(name, '-') || store_check_key(key, NULL) < 0)
        return 0;
    struct store_upload upload = {
        .key = g_steal_pointer(&key),
        .id = g_strdup(strchr(name, '-') + 1),
        .bytes = (uint64_t)MIN(data.st_size, data.st_blocks * 512),
        .active = MAX(clock_from_timespec(status.st_mtim), clock_from_timespec(data.st_mtim)),
        .ours = true,
    };
    g_ptr_array_add(uploads, g_memdup2(&upload, sizeof upload));
    return 0;
}

int dir_list_uploads(struct store *store, const char *key, GPtrArray *uploads, struct error *error)
{
    auto_call struct dir_call call;
    int rc = dir_call_begin(&call, store, key, error);
    if (rc < 0)
        return rc;
    g_autoptr(GPtrArray) names = NULL;
    auto_close int directory = dir_open_directory(&call, UPLOADS);
    rc = directory < 0 ? directory : file_list(directory, "", &names);
    if (rc < 0)
        return file_is_missing(rc) ? 0 : dir_fail(&call, rc, "list uploads");
    FOR_EACH (char, name, names)
        if ((!key || g_str_has_prefix(name, call.hash)) &&
            (rc = describe_upload(&call, name, uploads)) < 0)
            return dir_fail(&call, rc, "list uploads");
    return 0;
}
