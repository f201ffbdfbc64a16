#include "cli/store_options.h"

#include <errno.h>
#include <string.h>

#include "fs/mounts.h"

int option_patience(const char *text, void *field, struct error *error)
{
    int rc = option_duration(text, field, error);
    if (rc == 0 && *(int64_t *)field == 0)
        return error_set(error, -EINVAL, "every request would fail at once; give more than 0");
    return rc;
}

int option_addressing(const char *text, void *field, struct error *error)
{
    return g_regex_match_simple("^(auto|path|virtual)$", text, G_REGEX_CASELESS | G_REGEX_RAW, 0)
               ? option_text(text, field, error)
               : error_set(error, -EINVAL, "'%s' is not auto, path or virtual", text);
}

int store_options_locate(struct store_config *store, const char *archive, struct error *error)
{
    static const char scheme[] = "s3://";
    if (g_ascii_strncasecmp(archive, scheme, strlen(scheme)) == 0) {
        store->location = g_strconcat(scheme, archive + strlen(scheme), NULL);
        return 0;
    }
    if (g_regex_match_simple("^[a-z][a-z0-9+]*:/", archive, G_REGEX_CASELESS, 0))
        return error_set(error, -EINVAL,
                         "the archive '%s' is neither s3://BUCKET/PREFIX nor a directory (a "
                         "server's URL goes in --endpoint)",
                         archive);
    store->location = mounts_resolve(archive);
    return 0;
}
