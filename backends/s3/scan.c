/* Listings of all that is billed: objects at any depth, old versions and unfinished uploads. */
#include "backends/s3/internal.h"
#include "backends/store_rules.h"
#include "base/clock.h"
#include "base/parallel.h"
#include "base/scope.h"

#define PARTS_WIDTH 8
#define PARTS_TIMEOUT (10 * SECOND)

/* One of S3's paged listings. */
struct paging {
    const char *element;
    const char *permission;
    const char *subresource[2]; /* the query's name and value that select it */
    struct {
        const char *query;
        const char *element;
        bool is_key;
    } markers[2];
    int (*confirm)(struct s3_request *request);
    int64_t timeout;
    bool encoded; /* not for uploads: Ceph encodes them and does not say so, and SeaweedFS the
                     reverse */
};

struct walk {
    struct store *store;
    const char *key;    /* NULL for a listing of the bucket */
    const char *prefix; /* of the bucket's keys */
    void (*take)(struct walk *walk, const struct xml *page, const struct xml *entry);
    store_visitor *visit;
    void *context;
};

/* Servers differ in the names of the roots of these replies. */
static int confirm_listing(struct s3_request *request)
{
    if (xml_child(request->xml, "IsTruncated"))
        return 0;
    return error_set(&request->reason, -EAGAIN, "%s sent something other than a listing",
                     request->server);
}

static int walk_pages(const struct paging *paging, struct walk *walk, struct error *error)
{
    g_autoptr(GHashTable) seen = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    auto_fields struct s3_fields markers = {0};
    for (;;) {
        auto_request struct s3_request request = {.method = "GET",
                                                  .key = walk->key,
                                                  .query = markers,
                                                  .permission = paging->permission,
                                                  .confirm = paging->confirm ?: confirm_listing,
                                                  .timeout = paging->timeout};
        markers = (struct s3_fields){0};
        s3_fields_add(&request.query, paging->subresource[0], paging->subresource[1]);
        s3_fields_add(&request.query, "encoding-type", paging->encoded ? "url" : NULL);
        s3_fields_add(&request.query, "prefix", walk->prefix);
        int rc = s3_send_optional(walk->store, &request, NULL, error);
        if (rc < 0)
            return rc;
        const struct xml *page = request.xml;
        FOR_EACH (struct xml, entry, page->children)
            if (g_str_equal(entry->name, paging->element))
                walk->take(walk, page, entry);
        if (!s3_is_truncated(page))
            return 0;

        for (size_t i = 0; i < G_N_ELEMENTS(paging->markers) && paging->markers[i].query; i++) {
            const char *name = paging->markers[i].element;
            g_autofree char *next = paging->markers[i].is_key ? s3_listed_key(page, page, name)
                                                              : g_strdup(xml_text(page, name));
            s3_fields_add(&markers, paging->markers[i].query, next && *next ? next : NULL);
        }
        if (markers.count == 0 || !g_hash_table_add(seen, s3_encode_query(&markers)))
            return s3_refuse(walk->store, walk->key, -ETIMEDOUT,
                             "the server's listing goes in circles", error);
    }
}

/* The entry's key in the archive, or NULL if it lies outside. */
static char *relative_key(struct store *store, const struct xml *page, const struct xml *entry)
{
    g_autofree char *prefix = s3_key_prefix(store, "");
    g_autofree char *key = s3_listed_key(page, entry, "Key");
    return key && g_str_has_prefix(key, prefix) ? g_strdup(key + strlen(prefix)) : NULL;
}

/* The ETag of a multipart object ends in its number of parts. */
static unsigned count_writes(const char *etag)
{
    const char *dash = etag ? strrchr(etag, '-') : NULL;
    guint64 parts;
    if (dash && g_ascii_string_to_unsigned(dash + 1, 10, 1, STORE_MAX_PARTS, &parts, NULL))
        return (unsigned)parts + 2;
    return 1;
}

static void take_object(struct walk *walk, const struct xml *page, const struct xml *entry)
{
    g_autofree char *key = relative_key(walk->store, page, entry);
    g_autofree char *etag = s3_bare_etag(xml_text(entry, "ETag"));
    struct store_item item = {
        .key = key,
        .etag = etag,
        .modified = s3_listed_time(entry, "LastModified"),
        .storage = store_class_named(xml_text(entry, "StorageClass")),
        .writes = count_writes(etag),
        .uid = -1,
    };
    if (key && s3_listed_size(entry, &item.size) &&
        g_strcmp0(xml_text(entry, "IsLatest"), "true") != 0)
        walk->visit(walk->context, &item);
}

int s3_scan(struct store *store, const char *directory, store_visitor *visit, void *context,
            struct error *error)
{
    static const struct paging objects = {
        .element = "Contents",
        .permission = "s3:ListBucket",
        .subresource = {"list-type", "2"},
        .markers = {{"continuation-token", "NextContinuationToken", false}},
        .confirm = s3_confirm_page,
        .encoded = true,
    };
    g_autofree char *prefix = s3_key_prefix(store, directory);
    return walk_pages(&objects, &(struct walk){store, NULL, prefix, take_object, visit, context},
                      error);
}

int s3_scan_old_versions(struct store *store, store_visitor *visit, void *context,
                         struct error *error)
{
    static const struct paging versions = {
        .element = "Version",
        .permission = "s3:ListBucketVersions",
        .subresource = {"versions", ""},
        .markers = {{"key-marker", "NextKeyMarker", true},
                    {"version-id-marker", "NextVersionIdMarker", false}},
        .encoded = true,
    };
    /* A bucket that never had versions is not listed a second time. */
    auto_request struct s3_request request = {.method = "GET"};
    s3_fields_add(&request.query, "versioning", "");
    int rc = s3_send_optional(store, &request, NULL, error);
    if (rc == -EOPNOTSUPP || (rc == 0 && !*(xml_text(request.xml, "Status") ?: "")))
        return 0;
    if (rc < 0 && rc != -EACCES)
        return rc;
    g_autofree char *prefix = s3_key_prefix(store, "");
    return walk_pages(&versions, &(struct walk){store, NULL, prefix, take_object, visit, context},
                      error);
}

struct upload_search {
    struct store *store;
    const char *key; /* or NULL */
    GPtrArray *uploads;
};

static void take_upload(struct walk *walk, const struct xml *page, const struct xml *entry)
{
    const struct upload_search *search = walk->context;
    const char *id = xml_text(entry, "UploadId");
    g_autofree char *key = relative_key(walk->store, page, entry);
    if (!id || !*id || !key || (search->key && !g_str_equal(key, search->key)))
        return;
    struct store_upload upload = {
        .key = g_steal_pointer(&key),
        .id = g_strdup(id),
        .active = s3_listed_time(entry, "Initiated"),
        .storage = store_class_named(xml_text(entry, "StorageClass")),
    };
    g_ptr_array_add(search->uploads, g_memdup2(&upload, sizeof upload));
}

struct measure {
    struct store_upload *upload;
    guint64 last_part;
};

static void take_part(struct walk *walk, const struct xml *page G_GNUC_UNUSED,
                      const struct xml *entry)
{
    struct measure *measure = walk->context;
    guint64 number = g_ascii_strtoull(xml_text(entry, "PartNumber") ?: "", NULL, 10);
    uint64_t size;
    /* SeaweedFS begins a page with the last part of the one before. */
    if (number == measure->last_part || !s3_listed_size(entry, &size))
        return;
    measure->last_part = number;
    measure->upload->bytes += size;
    measure->upload->active = MAX(measure->upload->active, s3_listed_time(entry, "LastModified"));
}

static int measure_upload(void *context, size_t index, struct error *error)
{
    const struct upload_search *search = context;
    struct store_upload *upload = search->uploads->pdata[index];
    const struct paging parts = {
        .element = "Part",
        .permission = "s3:ListMultipartUploadParts",
        .subresource = {"uploadId", upload->id},
        .markers = {{"part-number-marker", "NextPartNumberMarker", false}},
        .timeout = PARTS_TIMEOUT,
    };
    if (store_check_key(upload->key, NULL) < 0)
        return 0;
    struct measure measure = {upload, 0};
    int rc = walk_pages(
        &parts, &(struct walk){search->store, upload->key, NULL, take_part, NULL, &measure}, error);
    /* It has been finished or aborted since it was listed. */
    if (rc == -ENOENT)
        g_clear_pointer(&upload->id, g_free);
    /* MinIO does not answer while a part is arriving. */
    if (rc == -ETIMEDOUT)
        upload->active = clock_wall();
    return rc == -ENOENT || rc == -ETIMEDOUT ? 0 : rc;
}

int s3_list_uploads(struct store *store, const char *key, GPtrArray *uploads, struct error *error)
{
    static const struct paging listing = {
        .element = "Upload",
        .permission = "s3:ListBucketMultipartUploads",
        .subresource = {"uploads", ""},
        .markers = {{"key-marker", "NextKeyMarker", true},
                    {"upload-id-marker", "NextUploadIdMarker", false}},
    };
    const struct s3_settings *settings = &((struct s3_store *)store)->settings;
    g_autofree char *prefix = key ? path_join(settings->prefix, key) : s3_key_prefix(store, "");
    struct upload_search search = {store, key, uploads};
    struct walk walk = {store, NULL, prefix, take_upload, NULL, &search};
    int rc = walk_pages(&listing, &walk, error);
    /* MinIO treats the prefix as an exact key and finds nothing, so try listing the uploads of the
     * whole bucket. */
    walk.prefix = NULL;
    if (rc == 0 && !key && settings->host && *prefix && uploads->len == 0)
        (void)walk_pages(&listing, &walk, NULL);
    if (rc == 0)
        rc = parallel_run(uploads->len, PARTS_WIDTH, measure_upload, &search, error);
    for (guint i = uploads->len; i-- > 0;)
        if (!((struct store_upload *)uploads->pdata[i])->id)
            g_ptr_array_remove_index(uploads, i);
    return rc;
}
