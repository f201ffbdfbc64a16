/*
 * A store's current credentials. There is no thread: the request that finds them due renews them.
 */
#pragma once

#include "backends/s3/auth/chain.h"

struct s3_keyring {
    /* These never change. */
    const struct s3_profile_source *where; /* borrowed */
    struct s3_asker asker;
    enum s3_source_kind first_kind;

    /* The mutex guards the rest, and is not held while a source is asked. */
    pthread_mutex_t mutex;
    pthread_cond_t renewed;
    struct s3_credentials *current; /* NULL until a source has issued some */
    int64_t lifetime;               /* the time that `current` had left when it was issued */
    bool rejected;                  /* by the server */
    bool renewing;
    int64_t next_try; /* steady time */
    int failure;      /* of the latest renewal */
    struct error reason;
};

/* Finds the source, but does not ask it. Destroy the keyring even after a failure. */
int s3_keyring_init(struct s3_keyring *keyring, const struct s3_profile_source *where,
                    const struct s3_asker *asker, struct error *error);
void s3_keyring_destroy(struct s3_keyring *keyring);

/* A reference for the caller. Fails, as s3_source_ask() does, only if there are no valid ones. */
int s3_keyring_get(struct s3_keyring *keyring, struct s3_credentials **credentials,
                   struct error *error);
/* Reports that the server refused these credentials, and renews them. Returns false if that gave
 * the same ones, so that a retry would be pointless. */
bool s3_keyring_reject(struct s3_keyring *keyring, const struct s3_credentials *refused);

enum s3_urgency {
    S3_FRESH,
    S3_DUE,    /* one request renews them while the others go on */
    S3_URGENT, /* all wait for it */
};

enum s3_urgency s3_urgency(int64_t lifetime, int64_t left);
