#include "backends/s3/auth/credentials.h"

#include <errno.h>
#include <jansson.h>

#include "base/clock.h"

static void clear_credentials(void *memory)
{
    struct s3_credentials *credentials = memory;
    g_free(credentials->key_id);
    g_free(credentials->secret);
    g_free(credentials->token);
    g_free(credentials->origin);
}

struct s3_credentials *s3_credentials_ref(struct s3_credentials *credentials)
{
    return g_atomic_rc_box_acquire(credentials);
}

void s3_credentials_unref(struct s3_credentials *credentials)
{
    g_atomic_rc_box_release_full(credentials, clear_credentials);
}

bool s3_credentials_equal(const struct s3_credentials *left, const struct s3_credentials *right)
{
    return g_str_equal(left->key_id, right->key_id) && g_str_equal(left->secret, right->secret) &&
           g_strcmp0(left->token, right->token) == 0;
}

/* A variable that was set from a file often ends in a newline. */
static char *trimmed(const char *text)
{
    return text ? g_strstrip(g_strdup(text)) : NULL;
}

static bool fits_header(const char *text)
{
    for (; text && *text; text++)
        if (!g_ascii_isgraph(*text) || *text == '"' || *text == '\'')
            return false;
    return true;
}

static bool read_expiry(const char *text, int64_t *expiry)
{
    g_autoptr(GTimeZone) utc = g_time_zone_new_utc();
    g_autoptr(GDateTime) time = g_date_time_new_from_iso8601(text, utc);
    if (time)
        *expiry = CLAMP(g_date_time_to_unix(time), 1, INT64_MAX / SECOND / 2) * SECOND;
    return time != NULL;
}

int s3_credentials_new(const struct s3_keys *keys, const char *origin,
                       struct s3_credentials **credentials, struct error *error)
{
    if (keys->issued && !(keys->key_id && *keys->key_id && keys->secret && *keys->secret))
        return error_set(error, -EACCES, "%s gave no AccessKeyId and SecretAccessKey", origin);
    if (!keys->key_id || !keys->secret)
        return error_set(error, -EACCES, "%s has no %s: set both the key id and the secret", origin,
                         keys->key_id ? "AWS_SECRET_ACCESS_KEY" : "AWS_ACCESS_KEY_ID");
    g_autoptr(S3Credentials) made = g_atomic_rc_box_new(struct s3_credentials);
    *made = (struct s3_credentials){
        .key_id = trimmed(keys->key_id),
        .secret = trimmed(keys->secret),
        .token = keys->token && *keys->token ? trimmed(keys->token) : NULL,
        .origin = g_strdup(origin),
        .issued = keys->issued,
    };
    if (!fits_header(made->key_id) || !fits_header(made->token))
        return error_set(error, -EACCES,
                         "the key id or session token in %s has quotes, spaces or other stray "
                         "characters: remove them",
                         origin);
    if (keys->expiration && !read_expiry(keys->expiration, &made->expiry))
        return error_set(error, -EACCES,
                         "%s gave an Expiration that is not a time such as 2030-01-31T12:00:00Z",
                         origin);
    *credentials = g_steal_pointer(&made);
    return 0;
}

static const char *member(const json_t *json, const char *name)
{
    return json_string_value(json_object_get(json, name));
}

int s3_credentials_parse(const GString *text, bool versioned, const char *origin,
                         struct s3_credentials **credentials, struct error *error)
{
    /* Jansson's own message would quote the text, and with it a secret. */
    json_auto_t *json = json_loadb(text->str, text->len, 0, NULL);
    if (!json_is_object(json))
        return error_set(error, -EACCES, "%s gave something other than a JSON object", origin);
    if (versioned && json_integer_value(json_object_get(json, "Version")) != 1)
        return error_set(error, -EACCES, "%s must give \"Version\": 1", origin);
    const json_t *expiration = json_object_get(json, "Expiration");
    struct s3_keys keys = {
        .key_id = member(json, "AccessKeyId"),
        .secret = member(json, "SecretAccessKey"),
        .token = member(json, versioned ? "SessionToken" : "Token"),
        .expiration = json_is_number(expiration) ? "" : json_string_value(expiration),
        .issued = true,
    };
    return s3_credentials_new(&keys, origin, credentials, error);
}
