/* Comparing the files of two saves of one series. Pure and thread-safe. Paths start at a save's
 * member, as in checkpoint-500/optimizer.pt. */
#pragma once

#include <glib.h>
#include <stdint.h>

/* The path with NAME_MASK for what differs from save to save: counters, scores, times, hashes and
 * random ids. Ranks and other numbers stay, unless they are unlabelled and equal `step`, which may
 * be -1. Many files can have one shape, as Orbax's blobs do. The caller frees it. */
char *name_shape(const char *path, int64_t step);

struct save_paths {
    const GPtrArray *paths;
    int64_t step; /* or -1 */
};

/* The paths of `usual` that have no counterpart in `found`, in their order, and one for each shape.
 * Unlike a comparison of shapes, this is not misled where a rank happens to equal a step. The
 * caller unrefs the array, whose strings stay those of `usual`. */
GPtrArray *shape_find_missing(struct save_paths usual, struct save_paths found);
