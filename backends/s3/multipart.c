/* Multipart uploads, and copies of objects too large for one request. */
#include <inttypes.h>
#include <stdatomic.h>

#include "backends/s3/internal.h"
#include "backends/store_rules.h"
#include "base/crc32c.h"
#include "base/log.h"
#include "base/number.h"
#include "base/parallel.h"
#include "base/scope.h"

/* Prefixes the id of an upload that was begun without checksums, so that a process that resumes the
 * upload knows to leave them out. */
#define UNCHECKED "unchecked:"
#define COPY_WIDTH 8

static bool is_checked(const char *upload)
{
    return !g_str_has_prefix(upload, UNCHECKED);
}

static void add_upload_id(struct s3_request *request, const char *upload)
{
    s3_fields_add(&request->query, "uploadId",
                  upload + (is_checked(upload) ? 0 : strlen(UNCHECKED)));
}

static void add_part_number(struct s3_request *request, size_t number)
{
    g_autofree char *text = g_strdup_printf("%zu", number);
    s3_fields_add(&request->query, "partNumber", text);
}

static int confirm_upload_id(struct s3_request *request)
{
    if (*(xml_text(request->xml, "UploadId") ?: ""))
        return 0;
    return error_set(&request->reason, -EAGAIN, "%s began an upload without an id",
                     request->server);
}

/* -EOPNOTSUPP if the server may have refused only the checksums. */
static int begin(struct store *store, const char *key, const struct store_write *write,
                 bool checked, char **upload, struct error *error)
{
    g_autofree char *tagging = s3_tagging(store, write);
    auto_request struct s3_request request = {
        .method = "POST",
        .key = key,
        .body = &s3_no_body,
        .tagged = true,
        .tagging = tagging,
        .root = "InitiateMultipartUploadResult",
        .confirm = confirm_upload_id,
    };
    s3_fields_add(&request.query, "uploads", "");
    if (checked) {
        s3_fields_add(&request.headers, "x-amz-checksum-algorithm", "CRC32C");
        s3_fields_add(&request.headers, "x-amz-checksum-type", "FULL_OBJECT");
    }
    int rc = s3_add_note(&request, write ? write->note : NULL, error);
    if (rc < 0 || (rc = s3_send(store, &request, error)) < 0)
        return checked && s3_feature_refused(&request) ? -EOPNOTSUPP : rc;
    *upload = g_strconcat(checked ? "" : UNCHECKED, xml_text(request.xml, "UploadId"), NULL);
    return 0;
}

int s3_upload_begin(struct store *store, const char *key, const struct store_write *write,
                    char **upload, struct error *error)
{
    struct s3_store *s3 = (struct s3_store *)store;
    int rc = begin(store, key, write, !s3->checksums_refused, upload, error);
    if (rc != -EOPNOTSUPP)
        return rc;
    rc = begin(store, key, write, false, upload, error);
    if (rc == 0 && !atomic_exchange(&s3->checksums_refused, true))
        log_warning("%s refuses CRC32C on multipart uploads, so they are checked only as they are "
                    "sent and when they are read back",
                    store->location);
    return rc;
}

int s3_upload_part(struct store *store, const char *key, const char *upload, unsigned number,
                   uint64_t part_size, const struct store_body *body, char **etag,
                   struct error *error)
{
    auto_request struct s3_request request = {.method = "PUT", .key = key, .body = body};
    add_upload_id(&request, upload);
    add_part_number(&request, number);
    g_autofree char *crc = is_checked(upload) ? s3_encode_crc(body->crc32c) : NULL;
    s3_fields_add(&request.headers, "x-amz-checksum-crc32c", crc);
    int rc = store_check_part(number, part_size, body->length, error);
    return rc < 0 ? rc : s3_send_write(store, &request, NULL, etag, error);
}

static GString *list_parts(const struct store_part *parts, unsigned count, bool checked)
{
    GString *xml = g_string_new("<CompleteMultipartUpload xmlns=\"" S3_NAMESPACE "\">");
    for (unsigned i = 0; i < count; i++) {
        g_autofree char *etag = g_markup_escape_text(parts[i].etag, -1);
        g_autofree char *crc = s3_encode_crc(parts[i].crc32c);
        g_string_append_printf(xml, "<Part><PartNumber>%u</PartNumber><ETag>\"%s\"</ETag>", i + 1,
                               etag);
        if (checked)
            g_string_append_printf(xml, "<ChecksumCRC32C>%s</ChecksumCRC32C>", crc);
        g_string_append(xml, "</Part>");
    }
    return g_string_append(xml, "</CompleteMultipartUpload>");
}

int s3_upload_finish(struct store *store, const char *key, const char *upload,
                     const struct store_part *parts, unsigned count,
                     const struct store_write *write, char **etag, struct error *error)
{
    int rc = store_check_part(count, 0, 0, error);
    if (rc < 0)
        return rc;
    uint64_t size = 0;
    uint32_t crc32c = 0;
    for (unsigned i = 0; i < count; i++) {
        size += parts[i].length;
        crc32c = crc32c_join(crc32c, parts[i].crc32c, parts[i].length);
    }

    g_autoptr(GString) xml = list_parts(parts, count, is_checked(upload));
    struct store_body body = {xml->str, .length = xml->len,
                              .crc32c = crc32c_extend(0, xml->str, xml->len)};
    auto_request struct s3_request request = {
        .method = "POST",
        .key = key,
        .body = &body,
        .body_is_xml = true,
        .root = "CompleteMultipartUploadResult",
        .root_alias = "CompleteMultipartUploadResponse",
        .work = s3_work_time(size) / COPY_WIDTH,
    };
    add_upload_id(&request, upload);
    s3_fields_add(&request.headers, "content-type", "application/xml");
    if (is_checked(upload)) {
        g_autofree char *crc = s3_encode_crc(crc32c);
        g_autofree char *size_text = g_strdup_printf("%" PRIu64, size);
        s3_fields_add(&request.headers, "x-amz-checksum-crc32c", crc);
        s3_fields_add(&request.headers, "x-amz-checksum-type", "FULL_OBJECT");
        s3_fields_add(&request.headers, "x-amz-mp-object-size", size_text);
    }
    return s3_send_write(store, &request, write, etag, error);
}

static int abort_one(struct store *store, const char *key, const char *upload, struct error *error)
{
    /* Without an id, this request would delete the object. */
    if (!*upload || g_str_equal(upload, UNCHECKED))
        return 0;
    auto_request struct s3_request request = {.method = "DELETE", .key = key};
    add_upload_id(&request, upload);
    int rc = s3_send(store, &request, error);
    return rc == -ENOENT ? 0 : rc;
}

/* Aborts the key's uploads on the first page of the listing, except those in `seen`. Returns how
 * many it aborted if there are more pages, and otherwise 0. */
static int abort_page(struct store *store, const char *key, GHashTable *seen, struct error *error)
{
    g_autofree char *full_key = path_join(((struct s3_store *)store)->settings.prefix, key);
    auto_request struct s3_request request = {.method = "GET",
                                              .root = "ListMultipartUploadsResult"};
    s3_fields_add(&request.query, "uploads", "");
    s3_fields_add(&request.query, "encoding-type", "url");
    s3_fields_add(&request.query, "prefix", full_key);
    int rc = s3_send(store, &request, error);
    if (rc < 0)
        return rc;

    int count = 0;
    FOR_EACH (struct xml, entry, request.xml->children) {
        g_autofree char *listed = s3_listed_key(request.xml, entry, "Key");
        const char *upload = xml_text(entry, "UploadId");
        /* SeaweedFS says that it has encoded the keys, but has not. */
        bool ours =
            g_strcmp0(listed, full_key) == 0 || g_strcmp0(xml_text(entry, "Key"), full_key) == 0;
        if (!upload || !ours || !g_hash_table_add(seen, g_strdup(upload)))
            continue;
        rc = abort_one(store, key, upload, error);
        if (rc < 0)
            return rc;
        count++;
    }
    return s3_is_truncated(request.xml) ? count : 0;
}

int s3_upload_abort(struct store *store, const char *key, const char *upload, struct error *error)
{
    if (upload)
        return abort_one(store, key, upload, error);
    /* A key sorts before all longer keys that start with it, so its own uploads always come first
     * in the listing. */
    g_autoptr(GHashTable) seen = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    int rc = store_check_key(key, error);
    if (rc == 0)
        do
            rc = abort_page(store, key, seen, error);
        while (rc > 0);
    return rc;
}

struct copy {
    struct store *store;
    const struct store_object *source;
    const char *to;
    const char *upload;
    uint64_t part_size;
    struct store_part *parts;
};

static int copy_part(void *context, size_t index, struct error *error)
{
    const struct copy *copy = context;
    struct store_part *part = &copy->parts[index];
    uint64_t first = index * copy->part_size;
    part->length = MIN(copy->part_size, copy->source->size - first);

    auto_request struct s3_request request = {
        .method = "PUT",
        .key = copy->to,
        .body = &s3_no_body,
        .root = "CopyPartResult",
        .work = s3_work_time(part->length),
    };
    g_autofree char *range =
        g_strdup_printf("bytes=%" PRIu64 "-%" PRIu64, first, first + part->length - 1);
    s3_fields_add(&request.headers, "x-amz-copy-source-range", range);
    s3_add_copy_source(copy->store, &request, copy->source);
    add_upload_id(&request, copy->upload);
    add_part_number(&request, index + 1);
    return s3_send_write(copy->store, &request, NULL, &part->etag, error);
}

int s3_copy_in_parts(struct store *store, const struct store_object *source, const char *to,
                     const struct store_write *write, char **etag, struct error *error)
{
    g_autofree char *upload = NULL;
    int rc = begin(store, to, write, false, &upload, error);
    if (rc < 0)
        return rc;

    uint64_t part_size =
        MAX(((struct s3_store *)store)->copy_part_size, source->size / STORE_MAX_PARTS + 1);
    unsigned count = (unsigned)divide_up(source->size, part_size);
    g_autofree struct store_part *parts = g_new0(struct store_part, count);
    struct copy copy = {store, source, to, upload, part_size, parts};
    rc = parallel_run(count, COPY_WIDTH, copy_part, &copy, error);
    if (rc == 0)
        rc = s3_upload_finish(store, to, upload, parts, count, write, etag, error);
    /* An earlier try that was cut short has left its parts, and can no longer finish. */
    if (rc == 0 && write->if_absent)
        (void)s3_upload_abort(store, to, NULL, NULL);
    if (rc < 0 && rc != -ETIMEDOUT)
        (void)abort_one(store, to, upload, NULL);
    for (unsigned i = 0; i < count; i++)
        g_free(parts[i].etag);
    return rc;
}
