/* Listing a bucket. */
#include "backends/s3/internal.h"
#include "backends/store_rules.h"
#include "base/clock.h"
#include "base/scope.h"

#define CHECK_TIMEOUT (3 * SECOND)

struct listing {
    char *prefix; /* of the directory's keys in the bucket */
    const char *directory;
    GTree *objects; /* both by name: not every server sorts, and pages can overlap */
    GTree *directories;
};

char *s3_listed_key(const struct xml *page, const struct xml *entry, const char *name)
{
    g_autofree char *text = g_strdup(xml_text(entry, name));
    if (!text || g_strcmp0(xml_text(page, "EncodingType"), "url") != 0)
        return g_steal_pointer(&text);
    return g_uri_unescape_string(g_strdelimit(text, "+", ' '), NULL);
}

char *s3_key_prefix(struct store *store, const char *directory)
{
    g_autofree char *path = path_join(((struct s3_store *)store)->settings.prefix, directory);
    return g_strconcat(path, *path ? "/" : "", NULL);
}

bool s3_is_truncated(const struct xml *page)
{
    return g_strcmp0(xml_text(page, "IsTruncated"), "true") == 0;
}

bool s3_listed_size(const struct xml *entry, uint64_t *size)
{
    return g_ascii_string_to_unsigned(xml_text(entry, "Size") ?: "", 10, 0, INT64_MAX, size, NULL);
}

/* Rejects an incomplete page, which would make objects seem not to exist. */
int s3_confirm_page(struct s3_request *request)
{
    const struct xml *page = request->xml;
    bool whole = s3_is_truncated(page) ? *(xml_text(page, "NextContinuationToken") ?: "") != '\0'
                                       : g_strcmp0(xml_text(page, "IsTruncated"), "false") == 0;
    FOR_EACH (struct xml, entry, page->children) {
        uint64_t size;
        if (g_str_equal(entry->name, "Contents"))
            whole = whole && xml_text(entry, "Key") && s3_listed_size(entry, &size);
    }
    return whole ? 0
                 : error_set(&request->reason, -EAGAIN, "%s sent an incomplete listing",
                             request->server);
}

static void prepare(struct s3_request *request, const char *prefix)
{
    *request = (struct s3_request){
        .method = "GET", .root = "ListBucketResult", .confirm = s3_confirm_page};
    s3_fields_add(&request->query, "list-type", "2");
    s3_fields_add(&request->query, "encoding-type", "url");
    s3_fields_add(&request->query, "delimiter", "/");
    s3_fields_add(&request->query, "prefix", prefix);
}

/* A listing that fails must not read as a missing key. */
static int send_listing(struct store *store, struct s3_request *request, struct error *error)
{
    int rc = s3_send(store, request, error);
    if (rc == -ENOENT)
        return s3_refuse(
            store, NULL, -ENXIO,
            "the server takes the bucket for a key: leave the bucket out of the endpoint", error);
    return rc;
}

int s3_check(struct store *store, struct error *error)
{
    g_autofree char *prefix = s3_key_prefix(store, "");
    auto_request struct s3_request request;
    prepare(&request, prefix);
    s3_fields_add(&request.query, "max-keys", "1");
    request.timeout = MIN(((struct s3_store *)store)->timeout, CHECK_TIMEOUT);
    return send_listing(store, &request, error);
}

/* NULL for what no file can be named, such as a console's "folder/" marker or "a//b". */
static char *entry_name(const struct listing *listing, const char *full_key, const char *ending)
{
    if (!full_key || !g_str_has_prefix(full_key, listing->prefix))
        return NULL;
    const char *rest = full_key + strlen(listing->prefix);
    g_autofree char *name = g_strndup(rest, strcspn(rest, "/"));
    bool usable = g_str_equal(rest + strlen(name), ending) && path_is_plain(name) &&
                  g_utf8_validate(name, -1, NULL);
    return usable ? g_steal_pointer(&name) : NULL;
}

int64_t s3_listed_time(const struct xml *entry, const char *name)
{
    const char *text = xml_text(entry, name);
    g_autoptr(GDateTime) time = text ? g_date_time_new_from_iso8601(text, NULL) : NULL;
    /* Whole seconds, as HEAD gives them. */
    return time ? clock_from_timespec((struct timespec){.tv_sec = g_date_time_to_unix(time)}) : 0;
}

static void add_object(struct listing *listing, const struct xml *page, const struct xml *entry)
{
    g_autofree char *full_key = s3_listed_key(page, entry, "Key");
    g_autofree char *name = entry_name(listing, full_key, "");
    if (!name || g_tree_lookup(listing->objects, name))
        return;
    struct store_object *object = g_new(struct store_object, 1);
    *object = (struct store_object){
        .key = path_join(listing->directory, name),
        .etag = s3_bare_etag(xml_text(entry, "ETag")) ?: g_strdup(""),
        .modified = s3_listed_time(entry, "LastModified"),
    };
    s3_class_from_listing(entry, object);
    s3_listed_size(entry, &object->size);
    g_tree_insert(listing->objects, (char *)path_name(object->key), object);
}

static void add_directory(struct listing *listing, const struct xml *page, const struct xml *entry)
{
    g_autofree char *prefix = s3_listed_key(page, entry, "Prefix");
    char *name = entry_name(listing, prefix, "/");
    if (name && !g_tree_lookup(listing->directories, name))
        g_tree_insert(listing->directories, name, name);
    else
        g_free(name);
}

static int read_pages(struct store *store, struct listing *listing, struct error *error)
{
    g_autoptr(GHashTable) tokens = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    for (const char *token = NULL;;) {
        auto_request struct s3_request request;
        prepare(&request, listing->prefix);
        s3_fields_add(&request.query, "continuation-token", token);
        s3_fields_add(&request.headers, "x-amz-optional-object-attributes", "RestoreStatus");
        int rc = send_listing(store, &request, error);
        if (rc < 0)
            return rc;

        FOR_EACH (struct xml, entry, request.xml->children)
            if (g_str_equal(entry->name, "Contents"))
                add_object(listing, request.xml, entry);
            else if (g_str_equal(entry->name, "CommonPrefixes"))
                add_directory(listing, request.xml, entry);
        if (!s3_is_truncated(request.xml))
            return 0;
        char *next = g_strdup(xml_text(request.xml, "NextContinuationToken"));
        if (!g_hash_table_add(tokens, next))
            return s3_refuse(store, listing->directory, -ETIMEDOUT,
                             "the server's listing goes in circles", error);
        token = next;
    }
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(left, right);
}

static gboolean hand_over(void *name G_GNUC_UNUSED, void *item, void *array)
{
    g_ptr_array_add(array, item);
    return FALSE;
}

int s3_list(struct store *store, const char *directory, GPtrArray *objects, GPtrArray *directories,
            struct error *error)
{
    int rc = *directory ? store_check_key(directory, error) : 0;
    if (rc < 0)
        return rc;
    g_autofree char *prefix = s3_key_prefix(store, directory);
    g_autoptr(GTree) object_tree = g_tree_new(compare_names);
    g_autoptr(GTree) directory_tree = g_tree_new(compare_names);
    struct listing listing = {prefix, directory, object_tree, directory_tree};
    rc = strlen(prefix) < S3_MAX_KEY ? read_pages(store, &listing, error) : 0;

    /* The arrays own the items, so after a failure they also free them. */
    unsigned object_count = objects->len;
    g_tree_foreach(object_tree, hand_over, objects);
    g_autoptr(GPtrArray) discarded = g_ptr_array_new_with_free_func(g_free);
    g_tree_foreach(directory_tree, hand_over, rc < 0 ? discarded : directories);
    if (rc < 0)
        g_ptr_array_set_size(objects, (int)object_count);
    return rc;
}
