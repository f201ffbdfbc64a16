/* A node's key for one job. No authority signs it: other nodes know it by its fingerprint. */
#pragma once

#include <stddef.h>

#include "base/error.h"

struct peer_key {
    char *secret;      /* PEM; never logged or sent */
    char *certificate; /* PEM, self-signed */
    char *fingerprint;
};

/* The caller clears the key, even after a failure. */
int peer_key_make(struct peer_key *key, struct error *error);
void peer_key_clear(struct peer_key *key);

/* The SHA-256 of the public key in a DER certificate, in base64, which the caller frees. NULL if
 * the certificate cannot be parsed. */
char *peer_fingerprint(const void *certificate, size_t length);
