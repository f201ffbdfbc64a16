/* Whether a save that nobody is writing is whole. Reads headers and indexes, never tensor data, and
 * executes nothing. All that it reads is untrusted. Thread-safe; blocks on the local disk. */
#pragma once

#include <glib.h>
#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

enum verdict {
    VERDICT_COMPLETE,   /* its marker is there, or it is a lone file, and every check passes */
    VERDICT_UNMARKED,   /* nothing is wrong, but only quiet time can tell that it is finished */
    VERDICT_UNFINISHED, /* a marker or a listed file is missing, or a temporary name remains */
    VERDICT_DAMAGED,    /* a file fails the check of its format */
};

struct save_file {
    const char *path; /* relative to the directory that holds the members */
    /* Unchanged since an earlier generation was sealed, and so not checked again. */
    bool inherited;
    /* The previous generation had this path with other bytes. */
    bool replaced;
    /* Its bytes are not on this disk: it exists, with its size, and must not be read. */
    bool stub;
};

/* For sorting an array of them. */
int save_file_compare(const void *left, const void *right);

/* How much of the save there is to look at. */
enum extent {
    EXTENT_WHOLE,
    EXTENT_FIRST_PART, /* what rank 0's node of a job wrote */
    EXTENT_OTHER_PART,
    EXTENT_NAMES, /* all parts, which have been inspected: no file or directory is opened */
};

struct save {
    enum extent extent;
    int directory_fd;
    const GPtrArray *members;      /* names, from classify_members() */
    const struct save_file *files; /* every regular file at or below the members, sorted by path */
    size_t file_count;
    const char *previous_layout; /* of the newest sealed save of the series, or NULL */
};

/* Whether a save holds an optimizer's state. */
enum training_state {
    TRAINING_STATE_UNKNOWN, /* some file may: it is a stub, inherited, or in a format not read */
    TRAINING_STATE_ABSENT,  /* every file is known not to */
    TRAINING_STATE_PRESENT,
};

/* As the training loop counts, which may be one off from a name. Each is -1 if it is unknown. */
struct progress {
    int64_t step, epoch;
};

struct inspection {
    enum verdict verdict;
    const char *layout; /* static name of the row in the table of layouts */
    char *reason;       /* unless complete, for people: "waiting for trainer_state.json" */
    char *marker;       /* path of the file that tells readers that the save is whole, or NULL */
    GPtrArray *best;    /* names of the entries beside this save that it records as best */
    /* For a part, what other nodes may supply is no fault. */
    bool lacks_marker;
    bool speaks_for_all; /* it is complete, by a marker that no rank writes for itself alone */
    json_t *lists;       /* for each file that lists others, their paths and least sizes; or NULL */

    /* These three never change the verdict. */
    enum training_state training_state;
    struct progress progress; /* that a save of one file records about itself */
    /* For people, why these files are plainly one part of several; or NULL. A save that was cut off
     * can look the same. Inherited files and stubs count by their names alone. */
    char *part_reason;
};

/* Fails only if the disk does. The caller clears `inspection`. */
int inspect_save(const struct save *save, struct inspection *inspection);

void inspection_clear(struct inspection *inspection);
#define auto_inspection __attribute__((cleanup(inspection_clear)))
