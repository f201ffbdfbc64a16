/* The table of what frameworks write. Every pattern is a regular expression for a whole path
 * relative to the save's directory, or for the names of a save's files if it has no directory. */
#pragma once

#include <glib.h>
#include <stdbool.h>

#define LAYOUT_ORBAX_MARKER "_CHECKPOINT_METADATA"

/* Holds when all of its patterns that are set find a match. */
struct clue {
    const char *file;
    const char *other_file;
    const char *directory; /* the name of the save's directory */
};

struct layout {
    const char *name;
    struct clue clues[2]; /* either one identifies the layout */

    /* Entries, with a slash after a directory's name. Outside a checkpoint directory, weights form
     * the save SAVE_IN_PLACE, and the companions beside them join it. */
    const char *weights;
    const char *companions;

    /* Written last, and by every save: without it, or with an earlier save's, this is unfinished.
     */
    const char *marker;
    const char *marker_name; /* for people */
    /* The framework also writes these weights without it, outside its checkpoint directories. */
    bool marker_is_optional_in_place;
    /* More files can follow the marker, so it doesn't shorten the quiet time. */
    bool marker_is_early;
    /* Written first, if at all. While it is unchanged, new weights are a person's edit. */
    const char *opener;

    /* Every save has such a file from rank 0, so one without is another node's part. */
    const char *first_rank;

    /* The name of a pointer file that, by naming the save, marks it as whole. */
    const char *pointer;
    /* Every save updates it, so one that it has not reached yet is unfinished. */
    bool pointer_is_required;
    /* In a job, rank 0's node need not be the one that writes it. */
    bool pointer_is_from_any_node;
};

/* The outermost layout of the save that has these paths. `directory` is "" if it has none. */
const struct layout *layout_recognise(const char *directory, const GPtrArray *paths);
/* NULL if there is none of that name. `name` may be NULL. */
const struct layout *layout_named(const char *name);

/* These take an entry's name, with a slash after a directory's. */
bool layout_has_entry(const struct layout *layout, const char *entry);
bool layouts_have_weights(const char *entry);
bool layouts_have_companion(const char *entry);
/* Whether some layout has both. */
bool layouts_pair(const char *weights, const char *companion);

/* Whether the file is named as save_pretrained names weights. */
bool layouts_have_pretrained_weights(const char *name);
/* Whether the file is one that frameworks write beside the tensors, and is of no use alone. */
bool layouts_have_accessory(const char *name);
