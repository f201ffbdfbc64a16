#include "backends/store.h"

#include <errno.h>
#include <string.h>

#include "backends/dir/dir.h"
#include "backends/s3/s3.h"
#include "base/clock.h"
#include "base/parallel.h"
#include "base/text.h"

#define THROTTLE_MEMORY (10 * MINUTE)
#define REMOVAL_WIDTH 16

static void free_object(void *object)
{
    store_object_clear(object);
    g_free(object);
}

GPtrArray *store_object_array_new(void)
{
    return g_ptr_array_new_with_free_func(free_object);
}

static void free_upload(void *item)
{
    struct store_upload *upload = item;
    g_free(upload->key);
    g_free(upload->id);
    g_free(upload);
}

GPtrArray *store_upload_array_new(void)
{
    return g_ptr_array_new_with_free_func(free_upload);
}

int store_open(const struct store_config *config, struct store **store, struct error *error)
{
    if (config->location[0] == '/' && (config->encryption || *config->kms_key))
        return error_set(
            error, -EINVAL,
            "a directory cannot be encrypted: --sse and --sse-kms-key need an S3 archive");
    if (config->location[0] == '/')
        return dir_store_open(config, store, error);
    if (g_ascii_strncasecmp(config->location, S3_SCHEME, strlen(S3_SCHEME)) == 0)
        return s3_store_open(config, store, error);

    g_autofree char *shown = text_printable(config->location);
    return error_set(error, -EINVAL,
                     "'%s' is not an archive: give s3://BUCKET/PREFIX or a directory's full path",
                     shown);
}

int store_list_objects(struct store *store, const char *directory, GPtrArray *objects,
                       struct error *error)
{
    g_autoptr(GPtrArray) unused = g_ptr_array_new_with_free_func(g_free);
    return store->ops->list(store, directory, objects, unused, error);
}

int store_list_nodes(struct store *store, const char *directory, GHashTable **nodes,
                     struct error *error)
{
    *nodes = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    return store->ops->list_nodes ? store->ops->list_nodes(store, directory, *nodes, error) : 0;
}

bool store_is_throttling(const struct store *store)
{
    int64_t throttled_at = store->throttled_at;
    return throttled_at && clock_steady() - throttled_at < THROTTLE_MEMORY;
}

struct removal {
    struct store *store;
    char *const *keys;
};

static int remove_one(void *context, size_t index, struct error *error)
{
    const struct removal *removal = context;
    return removal->store->ops->remove(removal->store, removal->keys[index], NULL, error);
}

int store_remove_all(struct store *store, const GPtrArray *keys, struct error *error)
{
    int rc = 0;
    for (size_t at = 0; rc == 0 && at < keys->len; at += STORE_MAX_BATCH) {
        struct removal removal = {store, (char **)keys->pdata + at};
        size_t count = MIN(STORE_MAX_BATCH, keys->len - at);
        rc = store->ops->remove_batch && count > REMOVAL_WIDTH
                 ? store->ops->remove_batch(store, removal.keys, count, error)
                 : -EOPNOTSUPP;
        if (rc == -EOPNOTSUPP)
            rc = parallel_run(count, REMOVAL_WIDTH, remove_one, &removal, error);
    }
    return rc;
}
