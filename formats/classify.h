/* What an entry of a directory is, judged by names: only a pointer's contents are read, so stubs
 * count like the files they stand for. Follows no symlink. Thread-safe; blocks on the local disk.
 *
 * A *save* is what is sealed and committed whole: one or more entries of one directory (its
 * *members*), with everything below them. */
#pragma once

#include <glib.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/* The name of the save formed by a layout's files where they lie directly in a directory that is
 * not itself a save: final/, or the shards and index in a run. */
#define SAVE_IN_PLACE "."

enum role {
    ROLE_LOOSE,      /* a file or symlink that belongs to no save; also sockets and the like */
    ROLE_DIRECTORY,  /* a directory whose entries are classified one by one, such as a run */
    ROLE_CHECKPOINT, /* a member of a save whose name carries a step */
    ROLE_UNNUMBERED, /* a member of a save with no step */
    ROLE_TEMPORARY,  /* a save under the name it has until its writer renames it */
    ROLE_POINTER,    /* a regular file whose text names a checkpoint beside it */
};

struct classification {
    enum role role;
    /* The same for all members of one save, and for no other entry of the directory. For the roles
     * without members, the entry's own name. Never contains a slash. */
    char *save;
    char *series; /* checkpoints only: the same for all of one series */
    int64_t step; /* checkpoints only; -1 where the layout's names carry none */
    /* The entry may yet turn out to be something else, so it deserves the long quiet time: a
     * directory named like a checkpoint with no tensor data so far, or a loose temporary name. */
    bool provisional;
};

void classification_clear(struct classification *classification);
#define auto_classification __attribute__((cleanup(classification_clear)))

/* The built-in names plus the user's. Immutable once made. */
struct classifier;

/* `patterns` (NULL-terminated, or NULL) are regular expressions for whole names, whose first group
 * is the step. -EINVAL names the one that is wrong. */
int classifier_new(char *const *patterns, struct classifier **classifier, struct error *error);
void classifier_free(struct classifier *classifier);

/*
 * Classifies `name` in a directory that is the root or has ROLE_DIRECTORY. -ENOENT if it is gone.
 */
int classify_entry(const struct classifier *classifier, int directory_fd, const char *name,
                   struct classification *classification);

/* The entry of the directory that the file `name` would point at if it held `text`: a member of the
 * newest checkpoint that it names, by name, path or step. NULL if there is none. The caller frees
 * it. */
char *classify_pointer_target(const struct classifier *classifier, int directory_fd,
                              const char *name, GBytes *text);

/* The sorted names that classify_entry() assigns to `save`; none if it is gone. For use with the
 * three roles that have members. The caller unrefs `*members`. */
int classify_members(const struct classifier *classifier, int directory_fd, const char *save,
                     GPtrArray **members);
