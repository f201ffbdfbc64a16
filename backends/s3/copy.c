/* Copies of objects. Where the server cannot make one, this node relays the bytes. */
#include <inttypes.h>

#include "backends/s3/internal.h"
#include "backends/store_rules.h"
#include "base/crc32c.h"
#include "base/number.h"
#include "base/parallel.h"

/* A relayed part is held in memory. */
#define RELAY_PART_SIZE (UINT64_C(16) << 20)

struct copy {
    struct store *store;
    const struct store_object *source;
    const char *to;
    const struct store_write *write;
    bool relayed;

    const char *upload;
    uint64_t part_size;
    struct store_part *parts;
};

static int send_copy(const struct copy *copy, struct s3_request *request,
                     const struct store_write *write, char **etag, struct error *error)
{
    const struct s3_settings *settings = &((struct s3_store *)copy->store)->settings;
    g_autofree char *full_key = path_join(settings->prefix, copy->source->key);
    g_autofree char *path = g_strconcat("/", settings->bucket, "/", full_key, NULL);
    g_autofree char *encoded = s3_encode_path(path);
    g_autofree char *expected = s3_etag_field(copy->source->etag, true);
    s3_fields_add(&request->headers, "x-amz-copy-source", encoded);
    s3_add_option(request, QUIRK_NO_SOURCE_CONDITION, "x-amz-copy-source-if-match", expected);
    int rc = s3_send_write(copy->store, request, write, etag, error);
    return rc < 0 && s3_feature_refused(request) ? -EOPNOTSUPP : rc;
}

static int keep(void *buffer, uint64_t position, const void *data, size_t length)
{
    memcpy((char *)buffer + position, data, length);
    return 0;
}

/* The caller frees `body->data`. */
static int download(const struct copy *copy, uint64_t offset, struct store_body *body,
                    struct error *error)
{
    char *data = g_malloc(body->length + 1);
    body->data = data;
    int rc = body->length ? s3_read(copy->store, copy->source->key, copy->source->etag, offset,
                                    body->length, keep, data, error)
                          : 0;
    body->crc32c = rc == 0 ? crc32c_extend(0, data, body->length) : 0;
    return rc;
}

static int copy_whole(const struct copy *copy, char **etag, struct error *error)
{
    if (copy->relayed) {
        struct store_body body = {.length = copy->source->size};
        int rc = download(copy, 0, &body, error)
                     ?: s3_put(copy->store, copy->to, &body, copy->write, etag, error);
        g_free((void *)body.data);
        return rc;
    }
    auto_request struct s3_request request = {
        .method = "PUT",
        .key = copy->to,
        .body = &s3_no_body,
        .root = "CopyObjectResult",
        .work = s3_work_time(copy->source->size),
    };
    s3_fields_add(&request.headers, "x-amz-metadata-directive", "REPLACE");
    if (s3_describe_object(copy->store, &request, copy->write))
        s3_add_option(&request, QUIRK_NO_TAGS, "x-amz-tagging-directive", "REPLACE");
    int rc = s3_add_note(&request, copy->write->note, error)
                 ?: send_copy(copy, &request, copy->write, etag, error);
    if (rc == 0)
        s3_mend_tags(copy->store, copy->to, copy->write);
    return rc;
}

static int copy_part(void *context, size_t index, struct error *error)
{
    const struct copy *copy = context;
    struct store_part *part = &copy->parts[index];
    uint64_t first = index * copy->part_size;
    part->length = MIN(copy->part_size, copy->source->size - first);
    if (copy->relayed) {
        struct store_body body = {.length = part->length};
        int rc = download(copy, first, &body, error)
                     ?: s3_upload_part(copy->store, copy->to, copy->upload, (unsigned)index + 1,
                                       copy->part_size, &body, &part->etag, error);
        part->crc32c = body.crc32c;
        g_free((void *)body.data);
        return rc;
    }

    auto_request struct s3_request request = {
        .method = "PUT",
        .key = copy->to,
        .body = &s3_no_body,
        .root = "CopyPartResult",
        .work = s3_work_time(part->length),
    };
    g_autofree char *range =
        g_strdup_printf("bytes=%" PRIu64 "-%" PRIu64, first, first + part->length - 1);
    /* AWS takes no range of a small source. */
    s3_fields_add(&request.headers, "x-amz-copy-source-range",
                  part->length < copy->source->size ? range : NULL);
    s3_add_part(&request, copy->upload, (unsigned)index + 1);
    return send_copy(copy, &request, NULL, &part->etag, error);
}

static int copy_in_parts(struct copy *copy, char **etag, struct error *error)
{
    struct store *store = copy->store;
    g_autofree char *upload = NULL;
    int rc = s3_begin(store, copy->to, copy->write, copy->relayed, &upload, error);
    if (rc < 0)
        return rc;

    uint64_t usual = copy->relayed ? RELAY_PART_SIZE : ((struct s3_store *)store)->copy_part_size;
    copy->part_size = MAX(usual, copy->source->size / STORE_MAX_PARTS + 1);
    unsigned count = (unsigned)divide_up(copy->source->size, copy->part_size);
    g_autofree struct store_part *parts = g_new0(struct store_part, count);
    copy->upload = upload;
    copy->parts = parts;
    rc = parallel_run(count, copy->relayed ? 2 : S3_COPY_WIDTH, copy_part, copy, error);
    if (rc == 0)
        rc = s3_upload_finish(store, copy->to, upload, parts, count, copy->write, etag, error);
    /* An earlier try that was cut short has left its parts, and can no longer finish. */
    if (rc == 0 && copy->write->if_absent)
        (void)s3_upload_abort(store, copy->to, NULL, NULL);
    if (rc < 0 && rc != -ETIMEDOUT)
        (void)s3_upload_abort(store, copy->to, upload, NULL);
    for (unsigned i = 0; i < count; i++)
        g_free(parts[i].etag);
    return rc;
}

static int copy_somehow(struct copy *copy, bool in_parts, char **etag, struct error *error)
{
    enum store_quirk lack = in_parts ? QUIRK_NO_PART_COPIES : QUIRK_NO_COPIES;
    int rc = store_has(copy->store, lack) ? -EOPNOTSUPP
             : in_parts                   ? copy_in_parts(copy, etag, error)
                                          : copy_whole(copy, etag, error);
    if (rc != -EOPNOTSUPP)
        return rc;
    copy->relayed = true;
    rc = copy->source->size > RELAY_PART_SIZE ? copy_in_parts(copy, etag, error)
                                              : copy_whole(copy, etag, error);
    if (rc == 0)
        store_learn(copy->store, lack);
    return rc;
}

int s3_copy_object(struct store *store, const struct store_object *source, const char *to,
                   const struct store_write *write, bool in_parts, char **etag, struct error *error)
{
    /* So as not to copy the parts in vain. */
    int rc = in_parts && write->if_absent ? s3_look_first(store, to, write, error) : 0;
    if (rc < 0)
        return rc;
    g_autofree char *written = NULL;
    rc = copy_somehow(&(struct copy){store, source, to, write, .relayed = false}, in_parts,
                      &written, error);

    /* Some servers find the condition false although the source is unchanged. */
    const struct store_write unchanged = {.if_match = source->etag};
    const struct store_object unpinned = {.key = source->key, .size = source->size};
    bool pinned = !store_has(store, QUIRK_NO_SOURCE_CONDITION);
    if (rc == -ESTALE && pinned && ((struct s3_store *)store)->settings.host) {
        pinned = false;
        rc = s3_look_first(store, source->key, &unchanged, error)
                 ?: s3_look_first(store, to, write, error)
                 ?: copy_somehow(&(struct copy){store, &unpinned, to, write, .relayed = false}, in_parts, &written, error);
        rc = rc == -ENOENT && write->if_match ? -ESTALE : rc;
        if (rc == 0)
            store_learn(store, QUIRK_NO_SOURCE_CONDITION);
    }
    if (rc == 0 && !pinned && !g_str_equal(source->key, to))
        rc = s3_look_first(store, source->key, &unchanged, error);
    if (rc == 0 && etag)
        *etag = g_steal_pointer(&written);
    return rc;
}

int s3_copy(struct store *store, const char *from, uint64_t size, const char *to,
            const struct store_write *write, char **etag, struct error *error)
{
    auto_object struct store_object source = {0};
    int rc = s3_head(store, from, &source, error);
    if (rc < 0)
        return rc;
    if (source.size != size)
        return s3_refuse(store, from, -ESTALE, "does not have the expected size", error);
    return s3_copy_object(store, &source, to, write ?: &store_plain_write,
                          size > ((struct s3_store *)store)->max_single_copy, etag, error);
}
