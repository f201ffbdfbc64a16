/* AWS Signature Version 4. libcurl's own signer gets several of S3's cases wrong. Returned strings
 * are the caller's. */
#pragma once

#include <glib.h>

/* Headers or query parameters, as plain text. */
struct s3_fields {
    unsigned count;
    struct s3_field {
        const char *name; /* borrowed; lower case for a header */
        char *value;
    } items[20];
};

/* Keeps the fields sorted by name, and copies `value`. A NULL value adds nothing. */
void s3_fields_add(struct s3_fields *fields, const char *name, const char *value);
void s3_fields_clear(struct s3_fields *fields);
#define auto_fields __attribute__((cleanup(s3_fields_clear)))

/* The result of each is used both in the request and in its signature. */
char *s3_encode_path(const char *path);
char *s3_encode_query(const struct s3_fields *query);

struct s3_signing {
    const char *method;
    const char *path; /* this and the query are encoded already */
    const char *query;
    const struct s3_fields *headers; /* all are signed */
    const char *payload_hash;
    const char *timestamp; /* 20260101T000000Z */
    const char *region;
    const char *service;
    const char *key_id;
    const char *secret;
};

/* The value of the Authorization header. */
char *s3_sign(const struct s3_signing *signing);
/* A wall time in the form that is signed. */
char *s3_timestamp(int64_t time);
/* SHA-256 in hex. */
char *s3_hash(const void *data, size_t length);
