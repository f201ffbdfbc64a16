/* Which bucket, on which server: from the options, the AWS variables and the profile. */
#pragma once

#include "backends/s3/auth/profile.h"
#include "backends/s3/aws.h"
#include "backends/store.h"

#define S3_MAX_PREFIX 200
#define S3_MAX_KEY 1024
#define S3_REGION_SIZE 64

struct s3_settings {
    char *bucket;
    char *prefix; /* "" or a plain path */
    char region[S3_REGION_SIZE];
    bool tls;
    char *host;             /* of a custom endpoint, with any port; NULL for AWS */
    char *base_path;        /* of a custom endpoint: "" or "/PATH", encoded */
    char *ca_bundle;        /* or NULL for the system's */
    char **tags;            /* KEY=VALUE, for every object */
    const char *encryption; /* the x-amz-server-side-encryption header, or NULL */
    char *kms_key;          /* or NULL */
    bool bucket_in_host;
    struct aws_variant variant;
};

/* The caller clears `settings`, even after a failure. */
int s3_settings_read(const struct store_config *config, const struct s3_profile *profile,
                     struct s3_settings *settings, struct error *error);
void s3_settings_clear(struct s3_settings *settings);

/* An http or https URL without a user name, still encoded; NULL for anything else. */
GUri *s3_parse_url(const char *text);
/* As in a Host header. The caller frees it. */
char *s3_url_authority(GUri *url);

/* Whether `text` is safe in a host name and a signature. It may be NULL. */
bool s3_is_region(const char *text);

/* The host, and the encoded path, of a key that includes the prefix, or for NULL of the bucket. The
 * caller frees both. */
char *s3_settings_host(const struct s3_settings *settings, const char *region);
char *s3_settings_path(const struct s3_settings *settings, const char *full_key);
