/* An object is a plain file at its own path. All else lies under .ckptfs/store/:
 *
 *   lock                  byte-range locks, one byte for each key
 *   labels/HH/HASH        a key's ETag and note, valid for a file of one size and mtime
 *   uploads/HASH-TOKEN/   a multipart upload: its key, data and note, and a receipt for each part
 *   tmp/TOKEN             files being written
 *
 * HASH is the SHA-256 of the key. Writers hold the key's lock, and readers take none.
 */
#pragma once

#include <sys/stat.h>

#include "backends/store.h"
#include "base/pace.h"
#include "base/token.h"

#define DIR_PRIVATE ".ckptfs/store"
#define DIR_CHUNK ((size_t)512 << 10)
/* The most times that a step is retried after a race with another writer. */
#define DIR_RACE_LIMIT 100

struct dir_store {
    struct store store;
    int64_t timeout;
    struct pace pace;
    ino_t root_inode;
    _Atomic bool marked; /* DIR_PRIVATE was seen, so a root without it is the wrong directory */
    _Atomic bool swept;
    _Atomic bool in_doubt; /* a directory could not be synced; see dir_sync() */
};

/* The state of one store operation. Each opens the root again, to notice an unmount. */
struct dir_call {
    struct dir_store *dir;
    const char *key;
    char hash[65];
    int root;
    mode_t directory_mode;
    mode_t file_mode;
    struct error *error;
};

/* tree.c. A failure leaves a message in `call->error`. A function marked "bare errno" only returns
 * the negative errno, and leaves no message. */

void dir_call_end(struct dir_call *call);
#define auto_call __attribute__((cleanup(dir_call_end)))
/* Always leaves `call` fit for dir_call_end(). A NULL `key` stands for the root. */
int dir_call_begin(struct dir_call *call, struct store *store, const char *key,
                   struct error *error);
/* Makes the call refer to another key. */
void dir_call_aim(struct dir_call *call, const char *key);
/* Reports a system call's failure, never with a code to which store.h gives another meaning. */
int dir_fail(const struct dir_call *call, int code, const char *action);
/* Reports a failure with one of the codes that store.h defines. */
int dir_refuse(const struct dir_call *call, int code, const char *reason);

/* Begins a call on `directory`, opens it and lists it. One that is missing has no names. Whatever
 * the result, the caller closes `*fd` and unrefs `*names`, which it has set to -1 and NULL. */
int dir_call_list(struct dir_call *call, struct store *store, const char *directory, int *fd,
                  GPtrArray **names, struct error *error);

/* These return a descriptor or a bare errno, and follow no symlink. */
int dir_open_directory(const struct dir_call *call, const char *path);
/* Creates what is missing; the whole path is durable on return. */
int dir_make_directory(const struct dir_call *call, const char *path);
/* Syncs a directory; bare errno. After a failure, a name can be visible although it is not durable,
 * and a retry would take it for done. So every call fails until the filesystem proves to work. */
int dir_sync(const struct dir_call *call, int directory);
/* Small bookkeeping files; bare errno. The written file is synced, but not its directory. */
int dir_read_text(int directory, const char *name, char **text);
int dir_write_text(const struct dir_call *call, int directory, const char *name, const char *text);
/* Returns a descriptor that holds the key's lock until it is closed. */
int dir_lock_key(const struct dir_call *call);

/* A file that is not an object yet. */
struct dir_draft {
    int directory;
    struct token name;
    int fd;
    bool linked; /* shares its inode with another object, whose mtime must stay */
};

#define DIR_NO_DRAFT              \
    {                             \
        .directory = -1, .fd = -1 \
    }
void dir_draft_discard(struct dir_draft *draft);
#define auto_draft __attribute__((cleanup(dir_draft_discard)))
/* Picks a name under tmp/ and leaves creating the file to the caller; bare errno. */
int dir_draft_name(const struct dir_call *call, struct dir_draft *draft);

/* label.c; bare errno. */

/* Fills in `object`, except its key, for the file with `status` at the call's key. */
int dir_label_read(const struct dir_call *call, const struct stat *status,
                   struct store_object *object);
/* Durably labels `next`, and keeps the label of `current` (NULL if none) until it is replaced. */
int dir_label_write(const struct dir_call *call, const struct stat *current,
                    const struct stat *next, const char *etag, const char *note);
int dir_label_remove(const struct dir_call *call);
/* Whether the two have the same size and mtime, so that one label would match both. */
bool dir_same_stamp(const struct stat *left, const struct stat *right);

/* read.c */

struct dir_object {
    int fd;
    struct stat status;
    struct store_object facts;
};

#define DIR_NO_OBJECT \
    {                 \
        .fd = -1      \
    }
void dir_object_close(struct dir_object *object);
#define auto_dir_object __attribute__((cleanup(dir_object_close)))
/* Opens the call's key, together with the label of that very file. */
int dir_object_open(const struct dir_call *call, struct dir_object *object);
/* -ESTALE if another tool has written to the file since it was opened. */
int dir_object_confirm(const struct dir_call *call, const struct dir_object *object);

int dir_head(struct store *store, const char *key, struct store_object *object,
             struct error *error);
int dir_get(struct store *store, const char *key, size_t limit, GBytes **data, char **etag,
            struct error *error);
int dir_read(struct store *store, const char *key, const char *if_match, uint64_t offset,
             uint64_t length, store_sink *sink, void *context, struct error *error);
int dir_list(struct store *store, const char *directory, GPtrArray *objects, GPtrArray *directories,
             struct error *error);

/* scan.c */

int dir_scan(struct store *store, const char *directory, store_visitor *visit, void *context,
             struct error *error);
int dir_list_nodes(struct store *store, const char *directory, GHashTable *nodes,
                   struct error *error);

/* write.c */

/* Writes `body` at `offset`, under the bandwidth limit, and checks its CRC. Does not sync. */
int dir_write_body(const struct dir_call *call, const struct store_body *body, int fd,
                   uint64_t offset);
/* Makes `draft` the object at the call's key. -EEXIST if a linked draft cannot be labelled. */
int dir_commit(const struct dir_call *call, const struct dir_draft *draft,
               const struct store_write *write, char **etag);

int dir_put(struct store *store, const char *key, const struct store_body *body,
            const struct store_write *write, char **etag, struct error *error);
int dir_copy(struct store *store, const char *from, uint64_t size, const char *to,
             const struct store_write *write, char **etag, struct error *error);
int dir_remove(struct store *store, const char *key, const char *if_match, struct error *error);

/* upload.c */

int dir_upload_begin(struct store *store, const char *key, const struct store_write *write,
                     char **upload, struct error *error);
int dir_upload_part(struct store *store, const char *key, const char *upload, unsigned number,
                    uint64_t part_size, const struct store_body *body, char **etag,
                    struct error *error);
int dir_upload_finish(struct store *store, const char *key, const char *upload,
                      const struct store_part *parts, unsigned count,
                      const struct store_write *write, char **etag, struct error *error);
int dir_upload_abort(struct store *store, const char *key, const char *upload, struct error *error);
int dir_list_uploads(struct store *store, const char *key, GPtrArray *uploads, struct error *error);
