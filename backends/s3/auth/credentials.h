/* One set of keys. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/* Never changes once it is handed out, and is shared by reference counting. */
typedef struct s3_credentials {
    char *key_id;
    char *secret;
    char *token;    /* or NULL */
    char *origin;   /* where they came from, for messages */
    bool issued;    /* by a service or a program, which can be asked for others */
    int64_t expiry; /* wall time, or 0 for never */
} S3Credentials;

/* Keys as a source gave them. Any field may be NULL. */
struct s3_keys {
    const char *key_id;
    const char *secret;
    const char *token;
    const char *expiration; /* ISO 8601 */
    bool issued;
};

/* -EACCES if they are incomplete or malformed. */
int s3_credentials_new(const struct s3_keys *keys, const char *origin,
                       struct s3_credentials **credentials, struct error *error);
/* From the JSON of a metadata service or, with `versioned`, of a credential_process. */
int s3_credentials_parse(const GString *text, bool versioned, const char *origin,
                         struct s3_credentials **credentials, struct error *error);
bool s3_credentials_equal(const struct s3_credentials *left, const struct s3_credentials *right);

struct s3_credentials *s3_credentials_ref(struct s3_credentials *credentials);
void s3_credentials_unref(struct s3_credentials *credentials);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(S3Credentials, s3_credentials_unref)
