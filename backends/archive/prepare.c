/* First contact with an archive. */
#include <errno.h>

#include "backends/archive/archive.h"
#include "base/crc32c.h"
#include "base/path.h"

#define FORMAT_KEY ARCHIVE_OWN "/format.json"
#define FORMAT_TEXT "{\"version\":" G_STRINGIFY(ARCHIVE_VERSION) "}"

/* -ESTALE if the archive is marked already. */
static int mark(struct store *store, struct error *error)
{
    static const char text[] = FORMAT_TEXT "\n";
    struct store_body body = {.data = text, .length = sizeof text - 1};
    body.crc32c = crc32c_extend(0, text, body.length);
    g_autofree char *etag = NULL;
    return store->ops->put(store, FORMAT_KEY, &body, &(struct store_write){.if_absent = true},
                           &etag, error);
}

static int check_version(struct store *store, struct error *error)
{
    g_autoptr(GBytes) data = NULL;
    g_autofree char *etag = NULL;
    int rc = store->ops->get(store, FORMAT_KEY, 65536, &data, &etag, error);
    if (rc < 0)
        return rc;
    json_auto_t *json = json_loadb(g_bytes_get_data(data, NULL), g_bytes_get_size(data), 0, NULL);
    json_int_t version = json_integer_value(json_object_get(json, "version"));
    if (version < 1)
        return error_set(error, -EBADMSG,
                         "%s/" FORMAT_KEY " is damaged; it should read " FORMAT_TEXT,
                         store->location);
    if (version > ARCHIVE_VERSION)
        return error_set(error, -EPROTONOSUPPORT,
                         "%s has format version %lld, newer than this ckptfs reads (%d); upgrade "
                         "ckptfs",
                         store->location, version, ARCHIVE_VERSION);
    return 0;
}

int archive_probe(struct store *store, const struct token *prober, bool thorough,
                  struct error *error)
{
    g_autofree char *key = path_join(TRIAL_FOLDER, prober->text);
    return store->ops->probe ? store->ops->probe(store, key, thorough, error) : 0;
}

int archive_prepare(struct store *store, const struct preparation *preparation, struct error *error)
{
    int rc = store->ops->check(store, error);
    if (rc < 0)
        return rc;
    rc = check_version(store, error);
    if (rc == -ENOENT && preparation->used_before)
        return error_set(error, -ENXIO,
                         "%s no longer holds this cache's archive; check the endpoint or mount its "
                         "filesystem, or to start it anew write " FORMAT_TEXT " to " FORMAT_KEY
                         " there",
                         store->location);
    if (!preparation->writer)
        return rc == -ENOENT ? 0 : rc;
    bool marked = rc == 0;
    if (marked || rc == -ENOENT)
        rc = archive_probe(store, preparation->writer, false, error);
    /* Without a probe, marking again shows that the store can be written to. */
    if (rc == 0 && !(marked && store->ops->probe))
        rc = mark(store, error);
    if (rc == -EACCES || rc == -EROFS)
        return error_prefix(error, rc, "cannot write to the archive (--read-only only reads)");
    return rc == -ESTALE ? 0 : rc;
}
