/* One generation of something archived: its files with their objects and checksums, and all the
 * attributes that a plain object cannot carry. docs/formats.md describes the JSON.
 *
 * Manifests are reference counted. One that has been shared is never changed: change a copy. */
#pragma once

#include <glib.h>
#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/token.h"

enum entry_type {
    ENTRY_FILE,
    ENTRY_DIRECTORY,
    ENTRY_SYMLINK
};

/* A value of `entry.part` in a node's part of a save: the file was written before this job. */
#define PART_INHERITED 0x7fffffffU

struct entry {
    char *path; /* relative to the directory that the record is in */
    enum entry_type type;
    mode_t mode; /* permission bits only */
    uid_t uid;
    gid_t gid;
    int64_t mtime;
    json_t *xattrs; /* name to base64 value, or NULL */
    char *target;   /* symlinks */
    GBytes *text;   /* pointer files, which need no object */

    /* Files only. The id stays the same as long as the bytes and the path do, even if the object
     * moves to another key. */
    uint64_t size;
    struct token id;
    unsigned part; /* the rank of the node that wrote it */
    char *key;     /* NULL until an intent picks one */
    char *etag;
    uint64_t block_size;
    GBytes *crcs; /* a big-endian CRC32C for each block; NULL if they are not known */
    bool cold;
    bool stays;  /* tidying leaves the object at `key` */
    char *owner; /* the key of the record that owns the object, if this only refers to it */

    struct token
        note_id; /* if an adopted object has a note, which is then a copy's, the id in it */

    /* The local tier's name for the bytes. Kept in the index, never in the archive. */
    struct token content;
};

enum manifest_kind {
    KIND_CHECKPOINT,
    KIND_UNNUMBERED,
    KIND_LOOSE,
    KIND_DIRECTORY,
    KIND_SYMLINK,
};

enum manifest_state {
    MANIFEST_INTENT,   /* its objects are being written */
    MANIFEST_CURRENT,  /* what other nodes see; at most one in a record */
    MANIFEST_REPLACED, /* to be deleted */
    MANIFEST_TRASH,    /* to be deleted once it `expires` */
    MANIFEST_CONFLICT, /* lost the race to be current, and is kept */
};

/* What one node of a job can tell about its part of a save. */
struct part_facts {
    unsigned rank;
    bool proven;   /* it has its marker file, if its layout needs one */
    bool marked;   /* its marker shows that every node's writers have finished */
    bool resaved;  /* the job has saved this name before */
    json_t *lists; /* index file to {listed path: minimum size}; or NULL */
};

/* What was learned about a save when it was sealed, since its files may be stubs later. All of it
 * is optional in the stored form. */
struct save_facts {
    char *lacks; /* for people: what an earlier save of its series had, and it has not; or NULL */
    char *part_reason;  /* for people: why it is plainly one part of several; or NULL */
    bool vouched;       /* it is whole all the same */
    int training_state; /* an enum training_state of formats/inspect.h */
    int64_t step;       /* as the save itself records them, or -1 */
    int64_t epoch;
};

struct manifest {
    struct token id;
    struct token writer; /* the cache that made it */
    char *node;
    enum manifest_kind kind;
    enum manifest_state state;
    int64_t expires; /* of the trash, and of the intent of a round that failed */

    char *series;  /* checkpoints only */
    int64_t step;  /* -1 for none */
    int64_t order; /* when it was first saved; later saves have larger values on any clock */
    char *layout;
    char *marker; /* the path that is uploaded last, or NULL */
    bool pinned;
    bool adopted; /* another tool wrote its first generation, under this name */
    struct save_facts facts;

    GPtrArray *entries;  /* struct entry, parents before their children */
    GPtrArray *pointers; /* struct entry: the links and pointer files beside it that name it */
    GPtrArray *best;     /* names of the checkpoints beside it that it records as best */

    /* For a save that a job of many nodes wrote. `node` is then the name of rank 0, or in a part,
     * of the node that wrote the part. */
    struct token job;
    struct token round;
    GPtrArray *peers; /* the names of the nodes from rank 1 on */
    bool partial;     /* it is only one node's part */
    struct part_facts part;
};

struct entry *entry_copy(const struct entry *entry);
void entry_free(struct entry *entry);
/* Takes over the object of `from`: its key, ETag and checksums. */
void entry_set_object(struct entry *entry, const struct entry *from);
/* The id that the object's note has, if it has one. */
static inline const struct token *entry_note_id(const struct entry *entry)
{
    return entry->note_id.text[0] ? &entry->note_id : &entry->id;
}
/* Whether a reader of the tree could tell the two apart. Files are compared by `content`. */
bool entry_same(const struct entry *left, const struct entry *right);

/* The same for the path and the bytes alone. */
bool entry_same_file(const struct entry *left, const struct entry *right);

/* Empty, with a new id. */
struct manifest *manifest_new(enum manifest_kind kind);
/* Deep, with the same id. */
struct manifest *manifest_copy(const struct manifest *manifest);
struct manifest *manifest_ref(struct manifest *manifest);
/* Accepts NULL. */
void manifest_unref(struct manifest *manifest);

static inline void manifest_release(struct manifest *const *manifest)
{
    manifest_unref(*manifest);
}
#define auto_manifest __attribute__((cleanup(manifest_release)))

/* An array that owns references to manifests. */
GPtrArray *manifest_array_new(void);

enum entry_match {
    MATCH_ALL,        /* as entry_same() */
    MATCH_FILE,       /* as entry_same_file() */
    MATCH_ID,         /* so both have the same objects */
    MATCH_KEY,        /* so the objects are in the same places */
    MATCH_INNER_PATH, /* the path below the save's own name */
};

/* Whether both exist, and have entries that match one for one. */
bool manifest_matches(const struct manifest *left, const struct manifest *right,
                      enum entry_match match);

/* Replaces the manifest's facts with a copy. */
void manifest_set_facts(struct manifest *manifest, const struct save_facts *facts);

/* Why a save may be incomplete, for people; or NULL. Borrowed. */
static inline const char *manifest_doubt(const struct manifest *manifest)
{
    const struct save_facts *facts = &manifest->facts;
    return facts->vouched ? NULL : facts->part_reason ? facts->part_reason : facts->lacks;
}

/* When it was last written. A save under a fixed name keeps the `order` of its first generation. */
int64_t manifest_saved_at(const struct manifest *manifest);
uint64_t manifest_bytes(const struct manifest *manifest);
/*
 * Its entries by path. `manifest` may be NULL, and must outlive the table, which the caller unrefs.
 */
GHashTable *manifest_paths(const struct manifest *manifest);

/* Whether it is the intent that begins a job's round. Such an intent has no objects: its entries
 * are the names that listings must hide until the round commits. */
static inline bool manifest_is_round(const struct manifest *manifest)
{
    return manifest->state == MANIFEST_INTENT && manifest->round.text[0] && !manifest->job.text[0];
}

/* The first entry, borrowed. It is the only entry, unless the manifest is a save's. */
static inline struct entry *manifest_first(const struct manifest *manifest)
{
    return manifest->entries->pdata[0];
}

/* The local form adds each entry's `content`. */
enum json_form {
    FORM_ARCHIVE,
    FORM_LOCAL
};

json_t *manifest_to_json(const struct manifest *manifest, enum json_form form);
/* `json` is untrusted: -EBADMSG unless every path is plain and every number in range. Setuid and
 * setgid bits of files are dropped. */
int manifest_from_json(json_t *json, enum json_form form, struct manifest **manifest,
                       struct error *error);
