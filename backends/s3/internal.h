/* The S3 store, from the top down: object.c, copy.c, list.c and multipart.c turn operations into
 * requests; request.c signs and repeats them; reply.c says what each reply means; http.c moves the
 * bytes.
 */
#pragma once

#include "backends/s3/auth/keyring.h"
#include "backends/s3/http.h"
#include "backends/s3/settings.h"
#include "backends/s3/sign.h"
#include "backends/store.h"
#include "base/xml.h"

struct s3_store {
    struct store store;

    /* These never change once the store is open. */
    struct s3_settings settings;
    struct s3_profile_source profile_source;
    int64_t timeout;
    uint64_t max_single_copy;
    uint64_t copy_part_size;

    struct pace pace;
    struct http_pool pool;
    struct s3_keyring keyring;

    /* What replies have taught us. The mutex is never held across a request. */
    pthread_mutex_t mutex;
    char region[S3_REGION_SIZE]; /* under `mutex` */
    _Atomic int64_t clock_offset;
    _Atomic int64_t answer_time; /* the usual wait for the reply to an `urgent` request, or 0 */
};

/* request.c */

/* For a PUT or POST, which must state a length. */
static const struct store_body s3_no_body = {.data = ""};

/* A header that is left out for a server with this quirk. One that refuses it is found to have it.
 */
struct s3_option {
    enum store_quirk quirk;
    const char *name;
    char *value;
};

struct s3_request {
    bool is_marker; /* so the key ends in a slash, and the caller has checked the rest */
    /* Set by the caller. */
    const char *method;
    const char *key; /* NULL for the bucket */
    struct s3_fields query;
    struct s3_fields headers;
    struct s3_option options[8];
    const struct store_body *body;
    const struct store_write *conditions; /* to check again if it is throttled; may be NULL */
    bool body_is_xml;                     /* in memory, signed, and not counted as object bytes */
    bool creates;                         /* an object, which gets the encryption */
    bool blind;                           /* only the server judges its conditions */
    bool urgent;             /* a reader waits, so it is sent again as soon as its reply is late */
    bool bare_404;           /* a 404 without a body means -ENOENT */
    bool needs_etag;         /* a reply without one did not come from the store */
    const char *permission;  /* the IAM action to name if denied, unless mounts need it too */
    const char *root;        /* the element that the reply must be, or NULL */
    const char *root_alias;  /* moto's name for it, where that differs */
    http_receiver *receiver; /* takes the reply's body if there is no `root`; may be NULL */
    void *context;           /* the receiver's; it finds the request in `exchange->context` */
    int (*confirm)(
        struct s3_request *request); /* a last test of the reply, failing as a receiver does */
    int64_t timeout;                 /* 0 for the store's */
    int64_t work; /* extra time that the server may be silent, as during a copy */

    /* Of the latest attempt. */
    unsigned dropped; /* a bit for each quirk whose options were left out */
    struct http_exchange exchange;
    struct s3_store *s3;
    struct s3_credentials *credentials;
    char region[S3_REGION_SIZE];
    char *server; /* scheme and host */
    GString *text;
    struct xml *xml;
    struct error reason; /* a receiver that fails says why here, and returns -EAGAIN for a retry */
};

/*
 * Repeats the request until it succeeds, fails for good, or has made no progress for the timeout.
 */
int s3_send(struct store *store, struct s3_request *request, struct error *error);
/* Copies `value`. NULL adds nothing. */
void s3_add_option(struct s3_request *request, enum store_quirk quirk, const char *name,
                   const char *value);
void s3_request_clear(struct s3_request *request);
#define auto_request __attribute__((cleanup(s3_request_clear)))

/* Fails with "s3://BUCKET/KEY: REASON". `key` may be NULL. */
int s3_refuse(const struct store *store, const char *key, int code, const char *reason,
              struct error *error);

/* reply.c */

/* 0, or -EAGAIN if the same request may yet succeed, or a failure of store.h. Parses the reply into
 * `xml` and explains a failure in `reason`. */
int s3_judge(struct s3_request *request);
/* The same for `rc`, a failure to read the body or to keep the reply. */
int s3_judge_local_failure(struct s3_request *request, int rc);
/* Whether the latest reply was an error with this <Code>. */
bool s3_error_is(const struct s3_request *request, const char *code);
/* Whether it asks for fewer requests. */
bool s3_is_throttled(const struct s3_request *request);
/* Whether it says that the server lacks something that the request used. */
bool s3_feature_unknown(const struct s3_request *request);
/* Whether it may mean only that. */
bool s3_feature_refused(const struct s3_request *request);
/* A bit for each quirk that could explain it. */
unsigned s3_suspect_quirks(const struct s3_request *request);
/* Whether other credentials might be accepted. */
bool s3_credentials_refused(const struct s3_request *request);

/* object.c. Returned strings are the caller's. */

/* Without its quotes; NULL if `text` is NULL or empty. */
char *s3_bare_etag(const char *text);
/* Sets `*etag`, unless `etag` is NULL, from the header or the XML of a reply that `needs_etag`. */
void s3_take_etag(const struct s3_request *request, char **etag);
char *s3_encode_crc(uint32_t crc32c);
/* For a header. NULL gives NULL. */
char *s3_etag_field(const char *etag, bool quoted);
/* NULL unless the bucket is versioned. */
char *s3_version_of(const struct http_exchange *reply);
bool s3_content_length(const struct http_exchange *exchange, uint64_t *length);
int s3_add_note(struct s3_request *request, const char *note, struct error *error);
/* Looks before writing, for conditions that a server may overlook. This is not atomic, so the write
 * still carries them. -ENOENT if `if_match` finds no key. */
int s3_look_first(struct store *store, const char *key, const struct store_write *write,
                  struct error *error);
/* The same, whatever the server. */
int s3_check_conditions(struct store *store, const char *key, const struct store_write *write,
                        struct error *error);
/* The request has its key and its body. */
int s3_send_put(struct store *store, struct s3_request *request, const struct store_write *write,
                char **etag, struct error *error);
/* Of the request's body. */
int s3_add_md5(struct store *store, struct s3_request *request, struct error *error);
/* Sends a request with the conditions of `write`, as far as the server takes any. */
int s3_send_conditional(struct store *store, struct s3_request *request,
                        const struct store_write *write, struct error *error);
/* Sends a request that writes a key, under the conditions of `write`, which may be NULL. */
int s3_send_write(struct store *store, struct s3_request *request, const struct store_write *write,
                  char **etag, struct error *error);
/* Sends a request that has `xml` as its body. */
int s3_send_xml(struct store *store, struct s3_request *request, const char *xml,
                struct error *error);
/* The same, or with NULL a request without a body, for a feature that the server may lack. */
int s3_send_optional(struct store *store, struct s3_request *request, const char *xml,
                     struct error *error);
/* How long a server may take to copy or join so many bytes. */
int64_t s3_work_time(uint64_t bytes);

int s3_head(struct store *store, const char *key, struct store_object *object, struct error *error);
int s3_get(struct store *store, const char *key, size_t limit, GBytes **data, char **etag,
           struct error *error);
int s3_read(struct store *store, const char *key, const char *if_match, uint64_t offset,
            uint64_t length, store_sink *sink, void *context, struct error *error);
int s3_put(struct store *store, const char *key, const struct store_body *body,
           const struct store_write *write, char **etag, struct error *error);

/* remove.c */

int s3_remove(struct store *store, const char *key, const char *if_match, struct error *error);
int s3_remove_batch(struct store *store, char *const *keys, size_t count, struct error *error);
int s3_remove_marker(struct store *store, const char *directory, struct error *error);
int s3_remove_version(struct store *store, const char *key, const char *version,
                      struct error *error);

/* copy.c */

#define S3_COPY_WIDTH 8

int s3_copy(struct store *store, const char *from, uint64_t size, const char *to,
            const struct store_write *write, char **etag, struct error *error);
int s3_copy_object(struct store *store, const struct store_object *source, const char *to,
                   const struct store_write *write, bool in_parts, char **etag,
                   struct error *error);

/* probe.c */

int s3_probe(struct store *store, const char *key, bool thorough, struct error *error);

/* restore.c */

/* Both set `storage`, `restore` and `cold`. */
void s3_class_from_head(const struct http_exchange *reply, struct store_object *object);
void s3_class_from_listing(const struct xml *entry, struct store_object *object);
int s3_restore(struct store *store, const char *key, unsigned days, enum store_tier tier,
               struct error *error);

/* list.c */

/* The child `name` of `entry` in a listing `page`, decoded; NULL if missing or malformed. */
char *s3_listed_key(const struct xml *page, const struct xml *entry, const char *name);
bool s3_listed_size(const struct xml *entry, uint64_t *size);
/* 0 if it is missing. */
int64_t s3_listed_time(const struct xml *entry, const char *name);
bool s3_is_truncated(const struct xml *page);
int s3_confirm_page(struct s3_request *request);
/* What the bucket's keys below a directory of the archive begin with. */
char *s3_key_prefix(struct store *store, const char *directory);
int s3_check(struct store *store, struct error *error);
int s3_list(struct store *store, const char *directory, GPtrArray *objects, GPtrArray *directories,
            struct error *error);

/* scan.c */

int s3_scan(struct store *store, const char *directory, store_visitor *visit, void *context,
            struct error *error);
int s3_scan_old_versions(struct store *store, store_visitor *visit, void *context,
                         struct error *error);
int s3_list_uploads(struct store *store, const char *key, GPtrArray *uploads, struct error *error);

/* tags.c */

/* For a request that creates an object. `write` may be NULL. Returns whether it has tags. */
bool s3_describe_object(struct store *store, struct s3_request *request,
                        const struct store_write *write);
/* Sets the tags of a write that has been made, if the server has dropped them, as Ceph does for
 * copies and multipart uploads. A failure is ignored, since the object is stored. */
void s3_mend_tags(struct store *store, const char *key, const struct store_write *write);
int s3_get_tags(struct store *store, const char *key, char ***tags, struct error *error);
int s3_set_tags(struct store *store, const char *key, char **tags, struct error *error);

/* lifecycle.c */

int s3_get_versioning(struct store *store, bool *versioned, struct error *error);
int s3_get_lifecycle(struct store *store, struct store_lifecycle *lifecycle, struct error *error);
int s3_set_lifecycle(struct store *store, const struct store_lifecycle *lifecycle,
                     struct error *error);

/* multipart.c */

void s3_add_part(struct s3_request *request, const char *upload, unsigned number);
/* Without `checked`, its parts need no checksums. */
int s3_begin(struct store *store, const char *key, const struct store_write *write, bool checked,
             char **upload, struct error *error);
int s3_upload_begin(struct store *store, const char *key, const struct store_write *write,
                    char **upload, struct error *error);
int s3_upload_part(struct store *store, const char *key, const char *upload, unsigned number,
                   uint64_t part_size, const struct store_body *body, char **etag,
                   struct error *error);
int s3_upload_finish(struct store *store, const char *key, const char *upload,
                     const struct store_part *parts, unsigned count,
                     const struct store_write *write, char **etag, struct error *error);
int s3_upload_abort(struct store *store, const char *key, const char *upload, struct error *error);
