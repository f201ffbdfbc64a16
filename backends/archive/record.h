/* A record is the one small object that says what the archive holds under one name. Every change
 * to it is conditional on the version that it replaces. Each data object belongs to exactly one
 * record, which names it before it is written and until after it is deleted.
 *
 * Records are reference counted, and never changed once shared. */
#pragma once

#include "backends/archive/manifest.h"
#include "backends/store.h"

/* Results, beside those of store.h. */
#define OBJECT_GONE (-ENOLINK) /* an object that a record names is missing, or is another one */
#define SOURCE_SPOILED \
    (-ENODATA) /* a local file could not be read for upload, or changed meanwhile */

#define ARCHIVE_VERSION 1
/* Of a record that has to do with references or adoption, which an older ckptfs must leave
 * alone. */
#define RECORD_VERSION 2
#define ARCHIVE_OWN ".ckptfs"
#define RECORD_FOLDER ARCHIVE_OWN "/records"
#define DATA_FOLDER ARCHIVE_OWN "/data"
#define RECORD_LOOSE_SUFFIX "/file"
#define CONFLICT_FOLDER ARCHIVE_OWN "/conflicts"
#define TRIAL_FOLDER ARCHIVE_OWN "/doctor"
#define JOB_FOLDER ARCHIVE_OWN "/jobs"
#define JOB_ROUNDS JOB_FOLDER "/rounds"
#define JOB_ROLLS JOB_FOLDER "/rolls"
/* Apart from the rest, so that a policy can let readers write here alone. */
#define JOB_READERS JOB_FOLDER "/readers"
#define RECORD_MAX_SIZE ((size_t)64 << 20)
/* By json_weight(): room for two generations of the largest save. */
#define RECORD_MAX_WEIGHT 6000000

/* An object to delete, unless another object has replaced it at that key. */
struct garbage {
    char *key;
    struct token id;
    char *etag;  /* NULL if it may never have been written */
    char *owner; /* as in an entry; if set, only the reference is to go */
};

/* An entry, usually of another record, that refers to an object of this one. */
struct reference {
    struct token referrer;
    char *key; /* these three are the object's */
    struct token id;
    char *etag;
};

void reference_free(void *reference);

struct record {
    char *directory;
    char *name;       /* of the save or symlink; a directory's ends in a slash */
    char *etag;       /* NULL if it is not in the store */
    int64_t sequence; /* counts changes, so that no two versions are alike */
    bool bundled;     /* this version came from a bundle */
    GPtrArray *manifests;
    GPtrArray *garbage;
    GPtrArray *references;
};

struct record *record_new(const char *directory, const char *name);
struct record *record_copy(const struct record *record);
/* Without its manifests. */
struct record *record_copy_bare(const struct record *record);
struct record *record_ref(struct record *record);
/* Accepts NULL. */
void record_unref(struct record *record);

static inline void record_release(struct record *const *record)
{
    record_unref(*record);
}
#define auto_record __attribute__((cleanup(record_release)))

/* Borrowed, or NULL. `record` may be NULL. Of several in one state, the last added. */
struct manifest *record_find(const struct record *record, enum manifest_state state);
struct manifest *record_find_id(const struct record *record, const struct token *id);
/* What that round of a job committed, in whatever state it is now. */
struct manifest *record_find_round(const struct record *record, const struct token *round);
/* The files that have been committed, by id. The caller unrefs the table. */
GHashTable *record_files(const struct record *record);
/* The same for the files of all manifests, committed or not, or of the current one alone. */
GHashTable *record_index_files(const struct record *record, bool only_current);
/* Moves a manifest to another state. If it was current, the conflicting files that other nodes
 * wrote in the same round go to the trash. */
void record_retire(struct record *record, struct manifest *manifest, enum manifest_state state,
                   int64_t expires);
/* The result is borrowed. */
struct garbage *record_add_garbage(struct record *record, const char *key, const struct token *id,
                                   const char *etag);
void record_add_reference(struct record *record, const struct reference *reference);
/* The set of the keys that are referred to. The caller unrefs it. */
GHashTable *record_referred_keys(const struct record *record);

/* Keys, which the caller frees: the folder of a directory's records, one record, an entry's own
 * path, and its spare key. An object is kept at its spare key while its own path is taken, or while
 * it is in the trash or a conflict. */
char *record_folder(const char *directory);
char *record_key(const char *directory, const char *name);
char *record_own_key(const struct record *record, const struct entry *entry);
char *record_spare_key(const struct entry *entry);
/* Names are hashed so that no path is too long for a key, or clashes with another's. */
char *record_hashed_key(const char *folder, const char *name, const char *ending);
/* The name of the record of one node's part of a save, which is kept under JOB_ROUNDS. */
char *record_part_name(const char *name, const struct token *round, unsigned rank);

json_t *record_to_json(const struct record *record, enum json_form form);
/* `json` is untrusted. -EPROTONOSUPPORT for a newer version, -EBADMSG for damage. */
int record_from_json(json_t *json, enum json_form form, struct record **record,
                     struct error *error);

/* The same for the text of the object at `key`. The result has no ETag. */
int record_parse(const char *key, const char *text, size_t length, struct record **record,
                 struct error *error);

/* These block on the store. -ENOENT if there is nothing at `key`. */
int record_read(struct store *store, const char *key, struct record **record, struct error *error);
/* Gives an empty record if there is none. */
int record_load(struct store *store, const char *directory, const char *name,
                struct record **record, struct error *error);

/* Changes a private copy of the record. Returns 1 if it did, 0 if there is nothing to do, or an
 * errno. It is called again whenever another writer got in first, or a reply was lost, so it must
 * recognise its own earlier work. */
typedef int record_edit(struct record *record, void *context, struct error *error);

/* Applies `edit` to `*record` and stores the result, or deletes a record left empty. On return,
 * even after a failure, `*record` is the latest version seen in the store. */
int record_update(struct store *store, struct record **record, record_edit *edit, void *context,
                  struct error *error);
