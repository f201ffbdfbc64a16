/* Deleting objects. */
#include "backends/s3/internal.h"
#include "backends/store_rules.h"
#include "base/clock.h"

/* The slowest that a working server is taken to delete one key of a batch. */
#define DELETE_TIME (30 * MILLISECOND)

int s3_remove(struct store *store, const char *key, const char *if_match, struct error *error)
{
    auto_request struct s3_request request = {.method = "DELETE", .key = key};
    const struct store_write write = {.if_match = if_match};
    int rc = s3_look_first(store, key, &write, error)
                 ?: s3_send_conditional(store, &request, &write, error);
    return rc == -ENOENT ? 0 : rc;
}

/* It looks first, because any deletion adds a version to a versioned bucket. */
int s3_remove_marker(struct store *store, const char *directory, struct error *error)
{
    g_autofree char *key = g_strconcat(directory, "/", NULL);
    auto_request struct s3_request look = {.method = "HEAD", .key = key, .is_marker = true};
    auto_request struct s3_request request = {.method = "DELETE", .key = key, .is_marker = true};
    uint64_t size = 1;
    int rc = store_check_key(directory, error) ?: s3_send(store, &look, error);
    if (rc == 0 && s3_content_length(&look.exchange, &size) && size == 0)
        rc = s3_send(store, &request, error);
    return rc == -ENOENT ? 0 : rc;
}

int s3_remove_version(struct store *store, const char *key, const char *version,
                      struct error *error)
{
    auto_request struct s3_request request = {.method = "DELETE", .key = key};
    s3_fields_add(&request.query, "versionId", version);
    int rc = store_has(store, QUIRK_KEEPS_VERSIONS) ? 0 : s3_send(store, &request, error);
    if (rc == -ENOENT || s3_error_is(&request, "NoSuchVersion"))
        return 0;
    if (rc != -EACCES && rc != -EINVAL)
        return rc;
    store_learn(store, QUIRK_KEEPS_VERSIONS);
    return 0;
}

/* XML cannot carry control characters, and a server may trim spaces and so delete another key. */
static bool fits_xml(const char *key)
{
    for (const char *at = key; *at; at++)
        if (g_ascii_iscntrl(*at))
            return false;
    return g_utf8_validate(key, -1, NULL) && *key != ' ' && !g_str_has_suffix(key, " ");
}

int s3_remove_batch(struct store *store, char *const *keys, size_t count, struct error *error)
{
    g_autoptr(GString) xml = g_string_new("<Delete><Quiet>true</Quiet>");
    for (size_t i = 0; i < count; i++) {
        g_autofree char *key = path_join(((struct s3_store *)store)->settings.prefix, keys[i]);
        if (!fits_xml(key) || store_check_key(keys[i], NULL) < 0)
            return -EOPNOTSUPP;
        g_autofree char *item = g_markup_printf_escaped("<Object><Key>%s</Key></Object>", key);
        g_string_append(xml, item);
    }
    g_string_append(xml, "</Delete>");
    auto_request struct s3_request request = {
        .method = "POST", .root = "DeleteResult", .work = (int64_t)count * DELETE_TIME};
    s3_fields_add(&request.query, "delete", "");
    int rc = s3_send_xml(store, &request, xml->str, error);
    /* Single deletions will name the cause of any failure, or get round it. */
    return rc == -ECANCELED || (rc == 0 && !xml_child(request.xml, "Error")) ? rc : -EOPNOTSUPP;
}
