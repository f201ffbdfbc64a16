/* Multipart uploads. */
#include <inttypes.h>

#include "backends/s3/internal.h"
#include "backends/store_rules.h"
#include "base/crc32c.h"
#include "base/scope.h"

/* Prefixes the id of an upload that was begun without checksums, so that a process that resumes the
 * upload knows to leave them out. */
#define UNCHECKED "unchecked:"

static bool is_checked(const char *upload)
{
    return !g_str_has_prefix(upload, UNCHECKED);
}

static void add_upload_id(struct s3_request *request, const char *upload)
{
    s3_fields_add(&request->query, "uploadId",
                  upload + (is_checked(upload) ? 0 : strlen(UNCHECKED)));
}

void s3_add_part(struct s3_request *request, const char *upload, unsigned number)
{
    g_autofree char *text = g_strdup_printf("%u", number);
    add_upload_id(request, upload);
    s3_fields_add(&request->query, "partNumber", text);
}

static int confirm_upload_id(struct s3_request *request)
{
    if (*(xml_text(request->xml, "UploadId") ?: ""))
        return 0;
    return error_set(&request->reason, -EAGAIN, "%s began an upload without an id",
                     request->server);
}

int s3_begin(struct store *store, const char *key, const struct store_write *write, bool checked,
             char **upload, struct error *error)
{
    auto_request struct s3_request request = {
        .method = "POST",
        .key = key,
        .body = &s3_no_body,
        .root = "InitiateMultipartUploadResult",
        .confirm = confirm_upload_id,
    };
    s3_fields_add(&request.query, "uploads", "");
    s3_describe_object(store, &request, write);
    checked &= !store_has(store, QUIRK_NO_CHECKSUMS) && !store_has(store, QUIRK_NO_PART_CHECKSUMS);
    if (checked) {
        s3_add_option(&request, QUIRK_NO_PART_CHECKSUMS, "x-amz-checksum-algorithm", "CRC32C");
        s3_add_option(&request, QUIRK_NO_WHOLE_CHECKSUM, "x-amz-checksum-type", "FULL_OBJECT");
    }
    int rc =
        s3_add_note(&request, write ? write->note : NULL, error) ?: s3_send(store, &request, error);
    if (rc < 0)
        return rc;
    checked &= !(request.dropped & 1U << QUIRK_NO_PART_CHECKSUMS);
    *upload = g_strconcat(checked ? "" : UNCHECKED, xml_text(request.xml, "UploadId"), NULL);
    return 0;
}

int s3_upload_begin(struct store *store, const char *key, const struct store_write *write,
                    char **upload, struct error *error)
{
    return s3_begin(store, key, write, true, upload, error);
}

int s3_upload_part(struct store *store, const char *key, const char *upload, unsigned number,
                   uint64_t part_size, const struct store_body *body, char **etag,
                   struct error *error)
{
    auto_request struct s3_request request = {.method = "PUT", .key = key, .body = body};
    s3_add_part(&request, upload, number);
    g_autofree char *crc = is_checked(upload) ? s3_encode_crc(body->crc32c) : NULL;
    s3_add_option(&request, QUIRK_NO_PART_CHECKSUMS, "x-amz-checksum-crc32c", crc);
    int rc = store_check_part(number, part_size, body->length, error);
    if (rc == 0 && (!crc || store_has(store, QUIRK_NO_PART_CHECKSUMS) ||
                    store_has(store, QUIRK_IGNORES_CHECKSUMS)))
        rc = s3_add_md5(store, &request, error);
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

/* Ceph 16 leaves the ETag out of its reply to the end of an upload. */
static int look_up_etag(struct store *store, const char *key, uint64_t size,
                        const struct store_write *write, char **etag, struct error *error)
{
    auto_object struct store_object object = {0};
    int rc = s3_head(store, key, &object, error);
    if (rc == 0 &&
        (object.size != size || (write && write->note && g_strcmp0(object.note, write->note) != 0)))
        return s3_refuse(store, key, -ESTALE, "has been replaced", error);
    *etag = g_steal_pointer(&object.etag);
    return rc;
}

/* -EOPNOTSUPP if the server may have refused only the parts' checksums. */
static int finish(struct store *store, const char *key, const char *upload, bool checked,
                  const struct store_part *parts, unsigned count, const struct store_write *write,
                  char **etag, struct error *error)
{
    uint64_t size = 0;
    uint32_t crc32c = 0;
    for (unsigned i = 0; i < count; i++) {
        size += parts[i].length;
        crc32c = crc32c_join(crc32c, parts[i].crc32c, parts[i].length);
    }

    g_autoptr(GString) xml = list_parts(parts, count, checked);
    struct store_body body = {xml->str, .length = xml->len,
                              .crc32c = crc32c_extend(0, xml->str, xml->len)};
    auto_request struct s3_request request = {
        .method = "POST",
        .key = key,
        .body = &body,
        .body_is_xml = true,
        .root = "CompleteMultipartUploadResult",
        .root_alias = "CompleteMultipartUploadResponse",
        .work = s3_work_time(size) / S3_COPY_WIDTH,
    };
    add_upload_id(&request, upload);
    s3_fields_add(&request.headers, "content-type", "application/xml");
    if (checked) {
        g_autofree char *crc = s3_encode_crc(crc32c);
        g_autofree char *size_text = g_strdup_printf("%" PRIu64, size);
        s3_add_option(&request, QUIRK_NO_WHOLE_CHECKSUM, "x-amz-checksum-crc32c", crc);
        s3_add_option(&request, QUIRK_NO_WHOLE_CHECKSUM, "x-amz-checksum-type", "FULL_OBJECT");
        s3_add_option(&request, QUIRK_NO_WHOLE_CHECKSUM, "x-amz-mp-object-size", size_text);
    }
    int rc = s3_send_write(store, &request, write, etag, error);
    if (rc == 0 && etag && !*etag)
        return look_up_etag(store, key, size, write, etag, error);
    return rc < 0 && checked &&
                   (s3_feature_refused(&request) || s3_error_is(&request, "MalformedXML"))
               ? -EOPNOTSUPP
               : rc;
}

int s3_upload_finish(struct store *store, const char *key, const char *upload,
                     const struct store_part *parts, unsigned count,
                     const struct store_write *write, char **etag, struct error *error)
{
    bool checked = is_checked(upload) && !store_has(store, QUIRK_NO_PART_CHECKSUMS);
    int rc = store_check_part(count, 0, 0, error)
                 ?: finish(store, key, upload, checked, parts, count, write, etag, error);
    if (rc == -EOPNOTSUPP &&
        (rc = finish(store, key, upload, false, parts, count, write, etag, error)) == 0)
        store_learn(store, QUIRK_NO_PART_CHECKSUMS);
    if (rc == 0)
        s3_mend_tags(store, key, write);
    return rc;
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
    s3_fields_add(&request.query, "prefix", full_key);
    int rc = s3_send(store, &request, error);
    if (rc < 0)
        return rc;

    int count = 0;
    FOR_EACH (struct xml, entry, request.xml->children) {
        const char *upload = xml_text(entry, "UploadId");
        if (!upload || g_strcmp0(xml_text(entry, "Key"), full_key) != 0 ||
            !g_hash_table_add(seen, g_strdup(upload)))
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
