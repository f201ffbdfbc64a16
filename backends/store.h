/* The object-store interface, with a directory (dir/) and S3 (s3/) behind it.
 *
 * Keys are UTF-8, relative to the archive's prefix, and satisfy path_is_plain(). Every call blocks,
 * may be made from any number of threads at once, and retries passing faults with backoff until it
 * has made no progress for `store_config.timeout`. What a call wrote is durable when it returns 0,
 * and a key changes atomically. Arguments are borrowed.
 *
 * Failures that callers tell apart:
 *   -ENOENT     no such key, or no such multipart upload
 *   -ESTALE     a condition was false; a hidden resend can cause this after a successful write
 *   -EBADMSG    a body did not match its CRC, or its file ended early; nothing is stored
 *   STORE_COLD  the object is in cold storage
 *   -ETIMEDOUT  the store or the source of its credentials cannot be reached, or keeps failing
 *   -ECANCELED  cancel was called
 *   -ENXIO      no such bucket or directory
 *   -EACCES     the credentials are wrong, or lack a permission
 *   -EOPNOTSUPP the server lacks one of the optional operations
 *   -EINVAL     a setting is wrong
 */
#pragma once

#include <errno.h>
#include <glib.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "backends/store_class.h"
#include "backends/store_quirks.h"
#include "base/error.h"

#define STORE_COLD (-ENOMEDIUM)

#define STORE_MAX_PARTS 10000
#define STORE_MAX_PART_SIZE (UINT64_C(5) << 30)
#define STORE_MAX_KMS_KEY 2048
#define STORE_MAX_TAGS 10
#define STORE_MAX_BATCH 1000

enum store_encryption {
    STORE_BUCKET_DEFAULT,
    STORE_SSE_S3,
    STORE_SSE_KMS,
};

struct store_config {
    const char *location; /* s3://bucket/prefix, or an absolute directory */
    const char *endpoint; /* these four may be NULL: the variables and files then apply */
    const char *region;
    const char *profile;
    const char *addressing;
    int64_t timeout;
    uint64_t max_bandwidth; /* bytes a second over all uploads; 0 for no limit */
    char **tags;            /* "KEY=VALUE" for every object, NULL-terminated; may be NULL */
    enum store_encryption encryption;
    char kms_key[STORE_MAX_KMS_KEY + 1]; /* implies STORE_SSE_KMS; "" for the account's own */
};

struct store_object {
    char *key;
    char *etag; /* opaque; changes whenever the object is replaced with other bytes */
    uint64_t size;
    int64_t modified;
    enum store_class storage;
    /* Only AWS puts these in its listings, and there it leaves out that Intelligent-Tiering has
     * made an object cold. Head always knows. */
    enum store_restore restore;
    bool cold;     /* cannot be read or copied until it is restored */
    char *note;    /* from head only: what the object was written with, or NULL */
    char *version; /* from head only: its id in a versioned bucket, or NULL */
};

static inline void store_object_clear(struct store_object *object)
{
    g_free(object->key);
    g_free(object->etag);
    g_free(object->note);
    g_free(object->version);
    *object = (struct store_object){0};
}

/* `auto_object struct store_object object = {0};` */
#define auto_object __attribute__((cleanup(store_object_clear)))

/* `length` bytes at `data`, or, if that is NULL, streamed from `fd` at `offset`. */
struct store_body {
    const void *data;
    int fd;
    uint64_t offset;
    uint64_t length;
    uint32_t crc32c; /* checked against the bytes really sent, whether or not the server checks */
    const atomic_bool *cancelled; /* once true, sending fails with -ECANCELED; may be NULL */
};

/* How an object is written. */
struct store_write {
    const char *note;     /* user metadata: up to 1,800 printable ASCII characters, or NULL */
    bool if_absent;       /* only if there is no such key */
    const char *if_match; /* only if the key has this ETag; a missing key is -ESTALE too */
    char **tags; /* as in store_config, whose own tags win; dropped by a store that has none */
};

struct store_part {
    char *etag;
    uint64_t length;
    uint32_t crc32c;
};

/* Receives a range in order. `position` counts from the range's start, and a retry begins again at
 * 0. It is given only the object's bytes, never an error page. A failure ends the call with it. */
typedef int store_sink(void *context, uint64_t position, const void *data, size_t length);

/* What a scan tells of an object. */
struct store_item {
    const char *key; /* as another tool wrote it, so perhaps neither plain nor UTF-8 */
    uint64_t size;
    int64_t modified;
    enum store_class storage;
    unsigned writes;  /* the billed requests that it took */
    int64_t uid;      /* or -1 */
    const char *etag; /* NULL in a directory */
};

typedef void store_visitor(void *context, const struct store_item *item);

/* An unfinished multipart upload. */
struct store_upload {
    char *key;
    char *id;
    uint64_t bytes;
    int64_t active; /* when it began or last got a part; 0 if the server does not say */
    enum store_class storage;
    bool ours; /* surely begun by ckptfs, which S3 cannot tell */
};

/* What a directory knows of a name, and S3 does not. */
struct store_node {
    mode_t mode; /* with its type */
    uid_t uid;
    gid_t gid;
    int64_t modified;
    char target[]; /* the key that a symlink leads to; "" if it leads nowhere in the archive */
};

/* All rules of the bucket, whoever wrote them. */
struct store_lifecycle {
    char *xml;           /* a LifecycleConfiguration, or NULL for none */
    char *small_objects; /* AWS's setting for them, to be written back as it was read; or NULL */
};

struct store;

/* Strings returned through `char **` are the caller's. Parts count from 1. */
struct store_ops {
    /* Whether the bucket or directory exists and may be listed. Gives up within seconds. */
    int (*check)(struct store *store, struct error *error);

    /* The caller clears `object`. */
    int (*head)(struct store *store, const char *key, struct store_object *object,
                struct error *error);
    /* A whole object and its ETag, from one request. -EFBIG past `limit` bytes. */
    int (*get)(struct store *store, const char *key, size_t limit, GBytes **data, char **etag,
               struct error *error);
    /* Exactly `length` (> 0) bytes; -ESTALE if the object is shorter, or `if_match` is given and is
     * not its ETag. */
    int (*read)(struct store *store, const char *key, const char *if_match, uint64_t offset,
                uint64_t length, store_sink *sink, void *context, struct error *error);
    /* One level below `directory` ("" for the top), all pages, sorted and without repeats. Appends
     * to `objects` (store_object_array_new()) and, as bare names to be freed with g_free, to
     * `directories`. A directory exists while some key lies below it. */
    int (*list)(struct store *store, const char *directory, GPtrArray *objects,
                GPtrArray *directories, struct error *error);

    int (*put)(struct store *store, const char *key, const struct store_body *body,
               const struct store_write *write, char **etag, struct error *error);
    /* Copies an object of `size` bytes, of any size, without moving it through this node where the
     * store can. -ESTALE also if the source has another size. The copy gets `write->note`. */
    int (*copy)(struct store *store, const char *from, uint64_t size, const char *to,
                const struct store_write *write, char **etag, struct error *error);
    /* A missing key is no error. `if_match` may be NULL, and some servers ignore it. */
    int (*remove)(struct store *store, const char *key, const char *if_match, struct error *error);
    /* Asks for a cold object to be readable for `days`, and returns without waiting. For one that
     * is restored the days start again; one that is being restored, or needs none, is left alone.
     */
    int (*restore)(struct store *store, const char *key, unsigned days, enum store_tier tier,
                   struct error *error);

    /* Multipart uploads outlive the process. All parts but the last have one size, 5 MiB or more.
     * Beginning takes the note and the tags of `write`, which may be NULL.     */
    int (*upload_begin)(struct store *store, const char *key, const struct store_write *write,
                        char **upload, struct error *error);
    int (*upload_part)(struct store *store, const char *key, const char *upload, unsigned number,
                       uint64_t part_size, const struct store_body *body, char **etag,
                       struct error *error);
    /* Only the conditions of `write` apply. Repeated after a lost reply it may give -ENOENT or
     * -ESTALE, and the note then tells whose object is there. */
    int (*upload_finish)(struct store *store, const char *key, const char *upload,
                         const struct store_part *parts, unsigned count,
                         const struct store_write *write, char **etag, struct error *error);
    /* Aborts the given upload, or with NULL every unfinished upload of exactly this key. */
    int (*upload_abort)(struct store *store, const char *key, const char *upload,
                        struct error *error);
    /* Fills the empty `uploads` (store_upload_array_new()) with those of exactly `key`, or with
     * NULL of all keys. MinIO finds some only by their key. */
    int (*list_uploads)(struct store *store, const char *key, GPtrArray *uploads,
                        struct error *error);

    /* Visits every object below `directory`, at any depth, in any order and perhaps twice. */
    int (*scan)(struct store *store, const char *directory, store_visitor *visit, void *context,
                struct error *error);

    /* NULL except in a directory. Adds every name one level below `directory` to `nodes`, which
     * maps names to store_nodes and frees both with g_free. */
    int (*list_nodes)(struct store *store, const char *directory, GHashTable *nodes,
                      struct error *error);

    /* The optional operations, which are NULL in a directory. */

    /* Learns the store's quirks, by writing `key` and deleting it. Unless `thorough`, only those
     * that must be known before the first write. */
    int (*probe)(struct store *store, const char *key, bool thorough, struct error *error);
    /* Deletes up to STORE_MAX_BATCH keys with one request. -EOPNOTSUPP if the server will not, or
     * not all of them. */
    int (*remove_batch)(struct store *store, char *const *keys, size_t count, struct error *error);
    /* Deletes one version for good, if the store allows that. Remove the key first, or an older
     * version would take its place. */
    int (*remove_version)(struct store *store, const char *key, const char *version,
                          struct error *error);
    /* Deletes the empty object `directory`/, with which some tools mark a folder, if there is one.
     */
    int (*remove_marker)(struct store *store, const char *directory, struct error *error);
    /* Visits the versions that a versioned bucket keeps of replaced and deleted objects. */
    int (*scan_old_versions)(struct store *store, store_visitor *visit, void *context,
                             struct error *error);
    /* All tags of an object, as in store_config. The caller frees `*tags`. */
    int (*get_tags)(struct store *store, const char *key, char ***tags, struct error *error);
    int (*set_tags)(struct store *store, const char *key, char **tags, struct error *error);
    /* Whether replaced and deleted objects are kept as old versions. */
    int (*get_versioning)(struct store *store, bool *versioned, struct error *error);
    /* Setting replaces every rule, with no condition, and may take a while to show. */
    int (*get_lifecycle)(struct store *store, struct store_lifecycle *lifecycle,
                         struct error *error);
    int (*set_lifecycle)(struct store *store, const struct store_lifecycle *lifecycle,
                         struct error *error);

    /* Makes calls in progress, and all later ones, fail promptly with -ECANCELED. */
    void (*cancel)(struct store *store);
    /* No call may be in progress. */
    void (*close)(struct store *store);
};

/* Told of every fault that is about to be retried, on the thread that met it. */
typedef void store_fault_observer(void *context, const char *message);

struct store {
    const struct store_ops *ops;
    char *location; /* normalised, without credentials: for messages, and to bind a cache */
    char *endpoint; /* the server in use, from whichever setting; NULL for AWS and a directory */
    uint64_t max_bandwidth; /* as configured */

    /* Object bytes moved so far, counted as they flow, and requests made and repeated. */
    _Atomic uint64_t bytes_sent;
    _Atomic uint64_t bytes_received;
    _Atomic uint64_t requests;
    _Atomic uint64_t retries;
    _Atomic int64_t
        throttled_at; /* when the server last asked for fewer, on the steady clock; or 0 */

    atomic_uint quirks; /* a bit for each enum store_quirk */

    /* Set, if at all, before the first call. */
    bool quiet; /* quirks are not logged */
    store_fault_observer *on_fault;
    void *on_fault_context;
};

/* Reads settings and keys, but makes no request and starts no thread or program. A directory is
 * created if its parent exists. Release with `ops->close`. */
int store_open(const struct store_config *config, struct store **store, struct error *error);

/* Whether the server has asked for fewer requests in the last few minutes. */
bool store_is_throttling(const struct store *store);

/* Whether every store takes `tag`, a KEY=VALUE, after the tags in `earlier`, which may be NULL. */
int store_check_tag(const char *tag, char *const *earlier, struct error *error);

/* As list, for a caller that has no use for the directories. */
int store_list_objects(struct store *store, const char *directory, GPtrArray *objects,
                       struct error *error);

/* Deletes these keys, with no condition, and in batches where the store takes them. */
int store_remove_all(struct store *store, const GPtrArray *keys, struct error *error);

/* As list_nodes, into a new table, which is empty for S3. The caller unrefs it even on failure. */
int store_list_nodes(struct store *store, const char *directory, GHashTable **nodes,
                     struct error *error);

/* An array that owns `struct store_object` items. */
GPtrArray *store_object_array_new(void);
/* An array that owns `struct store_upload` items. */
GPtrArray *store_upload_array_new(void);
