/* The tags of objects. */
#include "backends/s3/internal.h"
#include "base/scope.h"
#include "base/text.h"

static bool has_key(const GPtrArray *tags, const char *tag)
{
    FOR_EACH (char, other, tags)
        if (strncmp(other, tag, strcspn(tag, "=") + 1) == 0)
            return true;
    return false;
}

/* The mount's tags, and those of the write that they leave room for. It ends in NULL. */
static GPtrArray *tags_for(struct store *store, const struct store_write *write)
{
    GPtrArray *tags = g_ptr_array_new();
    char **lists[] = {((struct s3_store *)store)->settings.tags, write ? write->tags : NULL};
    for (size_t i = 0; i < G_N_ELEMENTS(lists); i++)
        for (char **tag = lists[i]; tag && *tag; tag++)
            if (tags->len < STORE_MAX_TAGS && !has_key(tags, *tag))
                g_ptr_array_add(tags, *tag);
    g_ptr_array_add(tags, NULL);
    return tags;
}

bool s3_describe_object(struct store *store, struct s3_request *request,
                        const struct store_write *write)
{
    g_autoptr(GPtrArray) tags = tags_for(store, write);
    g_autoptr(GString) header = g_string_new("");
    for (char **tag = (char **)tags->pdata; *tag; tag++) {
        g_auto(GStrv) pair = g_strsplit(*tag, "=", 2);
        g_string_append_uri_escaped(g_string_append(header, header->len ? "&" : ""), pair[0], NULL,
                                    FALSE);
        g_string_append_uri_escaped(g_string_append_c(header, '='), pair[1], NULL, FALSE);
    }
    s3_add_option(request, QUIRK_NO_TAGS, "x-amz-tagging", header->len ? header->str : NULL);
    request->creates = true;
    return header->len > 0;
}

void s3_mend_tags(struct store *store, const char *key, const struct store_write *write)
{
    g_autoptr(GPtrArray) wanted = tags_for(store, write);
    g_auto(GStrv) found = NULL;
    if (!((struct s3_store *)store)->settings.host || !wanted->pdata[0] ||
        s3_get_tags(store, key, &found, NULL) < 0)
        return;
    char **tag = (char **)wanted->pdata;
    while (*tag && g_strv_contains((const char *const *)found, *tag))
        tag++;
    if (*tag)
        (void)s3_set_tags(store, key, (char **)wanted->pdata, NULL);
}

/* Ceph sends nothing for an object that has no tags. */
static int confirm_tagging(struct s3_request *request)
{
    if (request->text->len == 0 || (request->xml && g_str_equal(request->xml->name, "Tagging")))
        return 0;
    return error_set(&request->reason, -EAGAIN, "%s sent something other than tags",
                     request->server);
}

int s3_get_tags(struct store *store, const char *key, char ***tags, struct error *error)
{
    if (store_has(store, QUIRK_NO_TAGS))
        return s3_refuse(store, key, -EOPNOTSUPP, "has no tags", error);
    auto_request struct s3_request request = {.method = "GET",
                                              .key = key,
                                              .confirm = confirm_tagging,
                                              .permission = "s3:GetObjectTagging"};
    s3_fields_add(&request.query, "tagging", "");
    int rc = s3_send_optional(store, &request, NULL, error);
    /* A server that does not know the query may also refuse it as malformed. */
    if (rc == -EINVAL && request.exchange.status == 400)
        rc = -EOPNOTSUPP;
    if (rc == -EOPNOTSUPP)
        store_learn(store, QUIRK_NO_TAGS);
    if (rc < 0)
        return rc;
    g_autoptr(GStrvBuilder) found = g_strv_builder_new();
    const struct xml *set = xml_child(request.xml, "TagSet");
    if (set)
        FOR_EACH (struct xml, tag, set->children) {
            g_autofree char *pair =
                g_strconcat(xml_text(tag, "Key") ?: "", "=", xml_text(tag, "Value"), NULL);
            g_strv_builder_add(found, pair);
        }
    *tags = g_strv_builder_end(found);
    return 0;
}

int s3_set_tags(struct store *store, const char *key, char **tags, struct error *error)
{
    g_autoptr(GString) xml = g_string_new("<Tagging xmlns=\"" S3_NAMESPACE "\"><TagSet>");
    for (; *tags; tags++) {
        g_auto(GStrv) pair = g_strsplit(*tags, "=", 2);
        g_autofree char *tag =
            g_markup_printf_escaped("<Tag><Key>%s</Key><Value>%s</Value></Tag>", pair[0], pair[1]);
        g_string_append(xml, tag);
    }
    g_string_append(xml, "</TagSet></Tagging>");
    auto_request struct s3_request request = {
        .method = "PUT", .key = key, .permission = "s3:PutObjectTagging"};
    s3_fields_add(&request.query, "tagging", "");
    return s3_send_optional(store, &request, xml->str, error);
}

int store_check_tag(const char *tag, char *const *earlier, struct error *error)
{
    g_autofree char *shown = text_printable(tag);
    if (!g_utf8_validate(tag, -1, NULL) ||
        !g_regex_match_simple("^[^=]{1,128}=.{0,256}$", tag,
                              G_REGEX_DOTALL | G_REGEX_DOLLAR_ENDONLY, 0))
        return error_set(error, -EINVAL, "'%s' is not KEY=VALUE, of up to 128 and 256 characters",
                         shown);
    if (g_regex_match_simple("[^\\p{L}\\p{Z}\\p{N}_.:/=+@-]|^aws:", tag, G_REGEX_CASELESS, 0))
        return error_set(error, -EINVAL,
                         "S3 refuses the tag '%s': use only letters, digits, spaces and _.:/=+-@, "
                         "and do not begin with aws:",
                         shown);
    size_t count = 0;
    for (; earlier && earlier[count]; count++)
        if (strncmp(earlier[count], tag, strcspn(tag, "=") + 1) == 0)
            return error_set(error, -EINVAL, "the key of '%s' is given twice", shown);
    return count < STORE_MAX_TAGS
               ? 0
               : error_set(error, -EINVAL, "S3 takes at most %d tags", STORE_MAX_TAGS);
}
