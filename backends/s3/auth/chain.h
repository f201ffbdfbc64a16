/* Where credentials come from. chain.c picks a source, in the order of the AWS tools; issuers.c and
 * process.c ask it for keys. */
#pragma once

#include "backends/s3/auth/credentials.h"
#include "backends/s3/auth/profile.h"
#include "backends/s3/http.h"

#define S3_MAX_ROLES 8
/* The size limit for a token file, and for the answer of a service or a program. */
#define S3_MAX_ANSWER (64 << 10)

enum s3_source_kind {
    S3_SOURCE_KEYS,
    S3_SOURCE_ROLE,
    S3_SOURCE_WEB_IDENTITY,
    S3_SOURCE_PROCESS,
    S3_SOURCE_CONTAINER,
    S3_SOURCE_INSTANCE,
};

/* Owns its fields. Those that a kind does not use are NULL. */
typedef struct s3_source {
    enum s3_source_kind kind;
    char *origin; /* for messages */
    struct s3_credentials *keys;
    char **command;
    GUri *url; /* of STS or a metadata service */
    char *token;
    char *token_file;
    char *role_arn;
    char *session_name;
    char *external_id;
    char *duration;
    struct s3_source *parent; /* whose credentials assume the role */
    char *otherwise;          /* for the last source tried: the error if it has no keys */
    bool guessed;             /* no setting names the service, so it may not exist here */
} S3Source;

/* Reads variables and profile files, but makes no request and runs no program. */
int s3_source_find(const struct s3_profile_source *where, const char *region,
                   struct s3_source **source, struct error *error);
void s3_source_free(struct s3_source *source);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(S3Source, s3_source_free)

/* What s3_source_ask() needs from the store. All fields are borrowed. */
struct s3_asker {
    struct http_pool *pool;
    struct pace *pace;
    const char *region;
    int64_t timeout;
    _Atomic int64_t *clock_offset;
};

/* One try, which blocks. -EAGAIN if another may succeed, -ECANCELED, or else -EACCES or -EINVAL. */
int s3_source_ask(const struct s3_source *source, const struct s3_asker *asker,
                  struct s3_credentials **credentials, struct error *error);
/* The same, for S3_SOURCE_PROCESS alone. */
int s3_process_ask(const struct s3_source *source, const struct s3_asker *asker,
                   struct s3_credentials **credentials, struct error *error);
