/* Finds the quirks that no ordinary request would show, because the server says nothing of them. */
#include "backends/s3/internal.h"
#include "base/crc32c.h"
#include "base/scope.h"

#define WRONG_ETAG "00000000000000000000000000000000"

static const char text[] = "A trial by ckptfs, which may be deleted.\n";

struct probe {
    struct store *store;
    const char *key;
    struct store_body body;
    char *etag;
    GPtrArray *versions; /* those that it has made */
    struct error *error;
};

/* Only the server judges the conditions. -EOPNOTSUPP if it may have refused them. */
static int put(struct probe *probe, struct store_write write)
{
    auto_request struct s3_request request = {
        .key = probe->key, .body = &probe->body, .blind = true};
    g_autofree char *etag = NULL;
    int rc = s3_send_put(probe->store, &request, &write, &etag, probe->error);
    if (rc < 0)
        return (write.if_absent || write.if_match) && s3_feature_refused(&request) ? -EOPNOTSUPP
                                                                                   : rc;
    char *version = s3_version_of(&request.exchange);
    if (version)
        g_ptr_array_add(probe->versions, version);
    g_free(probe->etag);
    probe->etag = g_steal_pointer(&etag);
    return 0;
}

static int try_true(struct probe *probe, struct store_write write)
{
    int rc = put(probe, write);
    if (rc != -ESTALE)
        return rc;
    /* It is left from an earlier probe, or a reply was lost and the write was sent again. */
    auto_object struct store_object object = {0};
    rc = s3_head(probe->store, probe->key, &object, probe->error);
    if (rc == -ENOENT || (rc == 0 && g_strcmp0(object.etag, write.if_match) == 0))
        return -EOPNOTSUPP;
    g_free(probe->etag);
    probe->etag = g_steal_pointer(&object.etag);
    return rc;
}

static int try_false(struct probe *probe, struct store_write write)
{
    int rc = put(probe, write);
    if (rc == 0)
        store_learn(probe->store, QUIRK_IGNORES_CONDITIONS);
    return rc == -ESTALE ? 0 : rc;
}

static int try_conditions(struct probe *probe)
{
    int rc = try_true(probe, (struct store_write){.if_absent = true})
                 ?: try_false(probe, (struct store_write){.if_absent = true});
    if (store_has(probe->store, QUIRK_IGNORES_CONDITIONS))
        return rc;
    g_autofree char *etag = g_strdup(probe->etag);
    rc = rc ?: try_true(probe, (struct store_write){.if_match = etag})
                ?: try_false(probe, (struct store_write){.if_match = WRONG_ETAG});
    if (rc == -EOPNOTSUPP && (rc = put(probe, (struct store_write){0})) == 0)
        store_learn(probe->store, QUIRK_REFUSES_CONDITIONS);
    return rc;
}

static int try_parts(struct probe *probe, const char *key)
{
    g_autofree char *upload = NULL;
    g_autofree char *etag = NULL;
    struct store *store = probe->store;
    uint64_t length = probe->body.length;
    int rc = s3_upload_begin(store, key, NULL, &upload, probe->error);
    if (rc < 0)
        return rc;
    rc = s3_upload_part(store, key, upload, 1, length, &probe->body, &etag, probe->error)
             ?: s3_upload_finish(store, key, upload,
                                 &(struct store_part){etag, length, probe->body.crc32c}, 1,
                                 &(struct store_write){.if_absent = true}, NULL, probe->error);
    int aborted = s3_upload_abort(store, key, NULL, rc < 0 ? NULL : probe->error);
    return rc ?: aborted;
}

/* The rest would be learned at their first use. */
static int try_the_rest(struct probe *probe)
{
    struct store *store = probe->store;
    g_autofree char *key = g_strconcat(probe->key, "-copy", NULL);
    struct store_object source = {(char *)probe->key, probe->etag, .size = probe->body.length};
    struct store_write write = {.if_absent = true, .tags = (char *[]){"ckptfs=keep", NULL}};
    int rc = 0;
    for (int step = 0; rc == 0 && step < 3; step++) {
        auto_object struct store_object made = {0};
        rc = step == 0 ? try_parts(probe, key)
                       : s3_copy_object(store, &source, key, &write, step == 2, NULL, probe->error);
        rc = rc ?: s3_head(store, key, &made, probe->error)
                    ?: s3_remove(store, key, made.etag, probe->error);
        if (rc == 0 && made.version)
            rc = s3_remove_version(store, key, made.version, probe->error);
    }
    return rc;
}

int s3_probe(struct store *store, const char *key, bool thorough, struct error *error)
{
    g_autoptr(GPtrArray) versions = g_ptr_array_new_with_free_func(g_free);
    struct probe probe = {store, key, {text, .length = sizeof text - 1}, NULL, versions, error};
    probe.body.crc32c = crc32c_extend(0, text, probe.body.length);
    int rc = try_conditions(&probe);
    g_auto(GStrv) tags = NULL;
    /* Some servers take the tags of a write and drop them. */
    if (rc == 0)
        (void)s3_get_tags(store, key, &tags, NULL);
    if (rc == 0 && thorough)
        rc = try_the_rest(&probe);

    if (probe.etag && rc != -ETIMEDOUT) {
        int removed = s3_remove(store, key, NULL, rc < 0 ? NULL : error);
        rc = rc == 0 && thorough ? removed : rc;
        FOR_EACH (char, version, versions)
            (void)s3_remove_version(store, key, version, NULL);
    }
    g_free(probe.etag);
    return rc;
}
