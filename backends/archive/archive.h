/* Checkpoints, loose files and directories on top of an object store. Every call blocks on the
 * store. Calls about different names may run at once, but a node must not make two calls about the
 * same name at once. */
#pragma once

#include "backends/archive/record.h"
#include "backends/archive/upload.h"

struct preparation {
    const struct token *writer; /* NULL if it will only read */
    bool used_before;           /* if so, an empty store is an error: wrong, or not mounted */
};

/* Checks that the store can be reached and that its format can be read. For a writer, it also
 * probes the store, and marks a new archive. */
int archive_prepare(struct store *store, const struct preparation *preparation,
                    struct error *error);
/* The store's probe, under a key that is the prober's own. */
int archive_probe(struct store *store, const struct token *prober, bool thorough,
                  struct error *error);

/* What one directory holds. A loose file is given as a record with one current manifest. */
struct listing {
    GPtrArray *records;
    GPtrArray *directories; /* names of subdirectories with no record, made by other tools */

    GPtrArray *deferred; /* names of subdirectories whose record has not been read */

    /* The store's raw listing of the directory, including hidden objects and other tools'. */
    GHashTable *objects;  /* struct store_object, by key */
    GHashTable *prefixes; /* a set of names */
    GHashTable *nodes;    /* struct store_node, by name */
};

/* `known` (may be NULL) maps archive_source_key() to records seen before, which are given again
 * without being read if they have not changed. The caller clears `listing`, even after a failure.
 */
int archive_list(struct store *store, const char *directory, GHashTable *known,
                 struct listing *listing, struct error *error);
/* The same, but if there are many new directories, such as the runs of a whole team, their records
 * are left unread. */
int archive_list_sparingly(struct store *store, const char *directory, GHashTable *known,
                           struct listing *listing, struct error *error);
/* An empty table for `known`. */
GHashTable *listing_records_new(void);
void listing_clear(struct listing *listing);
/* Gives another tool's file or directory the owner and mode that it has in a directory archive. */
void listing_take_owner(const struct listing *listing, struct entry *entry);
/* The first makes an empty table like a listing's `objects`. The second moves the items of a
 * store's array into such a table, and frees the array. */
GHashTable *listing_objects_new(void);
void listing_take_objects(GHashTable *table, GPtrArray *objects);
/* The key of the object that a record was read from. The caller frees it. */
char *archive_source_key(const struct record *record);

/* An archived file that has the bytes of one that is to be committed. */
struct origin {
    struct record *record;     /* a reference */
    const struct entry *entry; /* in that */
};

/* An empty table like a commit's `origins`. */
GHashTable *origins_new(void);
void origins_add(GHashTable *origins, const struct token *id, struct record *record,
                 const struct entry *entry);

struct commit {
    const char *directory;
    const char *name;
    const struct manifest *manifest;
    /* The manifest that this node last saw as current under the name, or NULL. If another node has
     * made a different one current since, that one stays current, and `manifest` is kept as a
     * conflict. */
    const struct manifest *base;
    bool overrule;       /* become current even in a conflict, and trash the other manifest */
    bool trash_replaced; /* what it replaces goes to the trash, rather than being deleted */
    int64_t trash_expires;
    /* Entry ids to origins, to copy or refer to instead of sending. */
    GHashTable *origins;
    const struct upload_source *source;
    char **tags; /* for its objects; may be NULL */
    /* When committing one node's part: the record of the whole save. The part reuses that record's
     * objects and does not overwrite them. */
    const struct record *whole;
    bool defers; /* for a directory: skip the commit if only its mtime differs */
};

/* Makes a manifest current: records it as an intent, uploads its objects, then marks it current.
 * Calling it again resumes it. `*record` is set to the latest version seen, possibly even after a
 * failure, and the caller unrefs it. OBJECT_GONE if an object that the manifest shares with an
 * earlier generation is gone. */
int archive_commit(struct store *store, const struct commit *commit, struct record **record,
                   struct error *error);

/* Moves one manifest of `*record` to another state: current to trash or replaced, or trash back to
 * current. Nothing happens if it is no longer in `from`; -EEXIST if two would be current. */
int archive_shift(struct store *store, struct record **record, const struct token *id,
                  enum manifest_state from, enum manifest_state to, int64_t expires,
                  struct error *error);

/* Deletes the empty `folder/` object that another tool may have made for a directory. Shifting a
 * current manifest does that for its directories. */
int archive_remove_marker(struct store *store, const char *directory, const char *path,
                          struct error *error);

struct tidying {
    struct token writer; /* this writer's intents count as abandoned */
    int64_t now;
    GHashTable *needed; /* ids of entries whose objects must not be deleted yet; may be NULL */
    GHashTable *copied; /* ids of entries whose bytes another object has; may be NULL */
    bool vacates;       /* something else now has the save's name, so no object may stay there */
};

/* Deletes what `*record` no longer needs, then moves current objects to their own paths and all
 * others to spare keys. -EBUSY if some object could not be moved; the rest of the work is still
 * done. */
int archive_tidy(struct store *store, struct record **record, const struct tidying *tidying,
                 struct error *error);
/* Whether archive_tidy() has anything to do. */
bool archive_is_untidy(const struct store *store, const struct record *record,
                       const struct tidying *tidying);

/* A loose file is one object whose note holds its attributes and checksums, unless it needs a
 * record for a reference. Committing one gives -EBUSY while a save's object is still at its key. A
 * conflict is stored under the archive's own folder, and `*record` then holds only that. */
int archive_commit_loose(struct store *store, const struct commit *commit, struct record **record,
                         struct error *error);
/* Deletes the object of a loose file, unless something else has replaced it. */
int archive_remove_loose(struct store *store, const char *directory, const struct entry *entry,
                         struct error *error);
/* As a listing gives it, from the record that it is stored with. NULL if none is current. */
struct record *archive_view_loose(const struct record *stored);
/* Builds the record of a loose file from `object`, the result of a head request. */
int archive_describe_loose(const struct store_object *object, struct record **record,
                           struct error *error);
