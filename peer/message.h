/* What peers say to one another. docs/formats.md lists the messages. All JSON here is untrusted:
 * a parser fails unless every path lies in the run and every number is in range. Pure. */
#pragma once

#include <glib.h>
#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

#include "base/token.h"

/* The version of the protocol is the path of its URL. */
#define PEER_URL_PATH "/v1"
#define PEER_MAX_REQUEST ((size_t)8 << 20)
#define PEER_MAX_REPLY ((size_t)64 << 20)
#define PEER_MAX_PATH 800
/* Of the files in one report, or the changes in one reply. */
#define PEER_MAX_ITEMS 1024
/* A file of up to this size travels with its name. */
#define PEER_MAX_TEXT 8192
#define PEER_MAX_READ (UINT64_C(16) << 20)

/* NULL unless the text is an object that is small enough to parse. */
json_t *peer_parse(const char *text, size_t length);
/* The field of `json`, borrowed, if it is a plain path that is `run` or lies below it; or NULL. */
const char *peer_path(const json_t *json, const char *field, const char *run);

/* A file, directory or symlink on some node. It is reference counted, and never changes once it
 * has been shared. */
struct peer_file {
    char *path;
    mode_t mode; /* with its type; a regular file is never setuid or setgid */
    uid_t uid;
    gid_t gid;
    int64_t mtime;
    uint64_t size;
    uint64_t inode;
    char *target;   /* symlinks */
    json_t *xattrs; /* name to base64 value, or NULL */

    unsigned owner; /* the rank that has it */
    int64_t stamp;  /* tells apart the versions of a file; 0 if no peer wrote it */
    bool archived;  /* it is in a committed save */
    GBytes *text;   /* all its bytes, or NULL */
};

/* Zeroed. */
struct peer_file *peer_file_new(const char *path);
/* A copy that can be changed. */
struct peer_file *peer_file_copy(const struct peer_file *file, const char *path);
struct peer_file *peer_file_ref(struct peer_file *file);
/* Accepts NULL. */
void peer_file_unref(struct peer_file *file);
typedef struct peer_file peer_file;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(peer_file, peer_file_unref)

json_t *peer_file_to_json(const struct peer_file *file);
struct peer_file *peer_file_from_json(json_t *json, const char *run, unsigned nodes);
/* The same for an array, of at most PEER_MAX_ITEMS. */
json_t *peer_files_to_json(const GPtrArray *files);
GPtrArray *peer_files_from_json(const json_t *json, const char *run, unsigned nodes);
GPtrArray *peer_file_array_new(void);

enum peer_change_type {
    PEER_UNLINK,
    PEER_RMDIR,
    PEER_RENAME,
    PEER_SUPERSEDE, /* the origin has written a new version of the file */
    PEER_SET_ATTRIBUTES,
};

/* In the numbers of a change, this means "as it is". */
#define PEER_UNCHANGED INT64_MIN

/* A change that nodes other than its origin may have to make too. Its pointers are borrowed. */
struct peer_change {
    enum peer_change_type type;
    struct token id;
    unsigned origin;
    const char *path;

    /* Rank 0 adds these three: whose version of `path` it was, whether its own tree has the
     * committed files of the save at `path`, and which round committed them. */
    unsigned owner;
    bool absorbed;
    struct token round;

    const char *to;
    bool no_replace;
    json_t *parents; /* the directories above `to`, as peer_files_to_json(); or NULL */

    int64_t mode;
    int64_t uid;
    int64_t gid;
    int64_t mtime;
    const char *xattr;
    json_t *value; /* base64, or NULL to remove the attribute */
};

/* With a new id, and no attribute to change. */
struct peer_change peer_change_new(enum peer_change_type type, unsigned origin, const char *path);
json_t *peer_change_to_json(const struct peer_change *change);
/* `change` borrows from `json`. No change concerns the run's own directory. */
bool peer_change_from_json(json_t *json, const char *run, struct peer_change *change);
/* Whether it moves or removes something at, above or below `path`. */
bool peer_change_moves(const struct peer_change *change, const char *path);
/* The change as it may be made to `file`: only a directory can become set-user-ID or set-group-ID.
 * The result borrows from `change`. */
struct peer_change peer_change_restrict(const struct peer_change *change,
                                        const struct peer_file *file);
