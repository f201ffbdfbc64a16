#include "backends/s3/s3.h"

#include "backends/s3/internal.h"
#include "base/path.h"

#define MAX_SINGLE_COPY UINT64_C(5000000000)
#define COPY_PART_SIZE (UINT64_C(256) << 20)

static void s3_cancel(struct store *store)
{
    pace_cancel(&((struct s3_store *)store)->pace);
}

static void free_settings(struct s3_store *s3)
{
    s3_settings_clear(&s3->settings);
    s3_profile_source_clear(&s3->profile_source);
}

static void s3_close(struct store *store)
{
    struct s3_store *s3 = (struct s3_store *)store;
    s3_keyring_destroy(&s3->keyring);
    http_pool_destroy(&s3->pool);
    pace_destroy(&s3->pace);
    pthread_mutex_destroy(&s3->mutex);
    free_settings(s3);
    g_free(store->location);
    g_free(store->endpoint);
    g_free(s3);
}

static const struct store_ops s3_ops = {
    .check = s3_check,
    .head = s3_head,
    .get = s3_get,
    .read = s3_read,
    .list = s3_list,
    .put = s3_put,
    .copy = s3_copy,
    .remove = s3_remove,
    .restore = s3_restore,
    .upload_begin = s3_upload_begin,
    .upload_part = s3_upload_part,
    .upload_finish = s3_upload_finish,
    .upload_abort = s3_upload_abort,
    .list_uploads = s3_list_uploads,
    .scan = s3_scan,
    .probe = s3_probe,
    .remove_marker = s3_remove_marker,
    .remove_batch = s3_remove_batch,
    .remove_version = s3_remove_version,
    .scan_old_versions = s3_scan_old_versions,
    .get_tags = s3_get_tags,
    .set_tags = s3_set_tags,
    .get_versioning = s3_get_versioning,
    .get_lifecycle = s3_get_lifecycle,
    .set_lifecycle = s3_set_lifecycle,
    .cancel = s3_cancel,
    .close = s3_close,
};

static int read_settings(struct s3_store *s3, const struct store_config *config,
                         struct error *error)
{
    s3_profile_source_init(&s3->profile_source, config->profile);
    auto_profile struct s3_profile profile = {0};
    int rc = s3_profile_read(&s3->profile_source, &profile, error);
    return rc < 0 ? rc : s3_settings_read(config, &profile, &s3->settings, error);
}

int s3_store_open(const struct store_config *config, struct store **store, struct error *error)
{
    g_autofree struct s3_store *s3 = g_new0(struct s3_store, 1);
    int rc = read_settings(s3, config, error);
    if (rc < 0) {
        free_settings(s3);
        return rc;
    }

    g_autofree char *path = path_join(s3->settings.bucket, s3->settings.prefix);
    s3->store.ops = &s3_ops;
    s3->store.location = g_strconcat(S3_SCHEME, path, NULL);
    if (s3->settings.host)
        s3->store.endpoint = g_strconcat(s3->settings.tls ? "https://" : "http://",
                                         s3->settings.host, s3->settings.base_path, NULL);
    s3->store.max_bandwidth = config->max_bandwidth;
    s3->timeout = config->timeout;
    s3->max_single_copy = MAX_SINGLE_COPY;
    s3->copy_part_size = COPY_PART_SIZE;
    g_strlcpy(s3->region, s3->settings.region, sizeof s3->region);
    pthread_mutex_init(&s3->mutex, NULL);
    pace_init(&s3->pace, config->max_bandwidth);
    http_pool_init(&s3->pool, s3->settings.ca_bundle);
    struct s3_asker asker = {&s3->pool, &s3->pace, s3->settings.region, s3->timeout,
                             &s3->clock_offset};
    rc = s3_keyring_init(&s3->keyring, &s3->profile_source, &asker, error);
    struct store *opened = (struct store *)g_steal_pointer(&s3);
    if (rc < 0)
        s3_close(opened);
    else
        *store = opened;
    return rc;
}
