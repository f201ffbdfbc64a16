/* One inspection under way. For inspect.c and its checks alone. */
#pragma once

#include <stdint.h>

#include "formats/inspect.h"
#include "formats/ranks.h"

struct examination {
    const struct save *save;
    GHashTable *files;   /* path to struct save_file */
    GHashTable *best;    /* a set of names */
    size_t proven_files; /* passed the check of a known format, now or when they were sealed */
    enum verdict verdict;
    char *reason;
    bool lacks_marker;
    json_t *lists;
    enum training_state training_state; /* of the files so far */
    enum training_state pickled_state;  /* of the file being checked */
    struct progress progress;           /* of the last pickle */
    struct stated_ranks stated_ranks;
    char *missing_shard; /* one that DCP's .metadata lists */
};

/* Keeps the worst verdict, with the first reason given for it. */
void examination_find(struct examination *examination, enum verdict verdict, const char *format,
                      ...) G_GNUC_PRINTF(3, 4);

/* The same for something missing that, in a part, another node may have. */
void examination_miss(struct examination *examination, enum verdict verdict, const char *format,
                      ...) G_GNUC_PRINTF(3, 4);

/* Checks every file by its own format, and the lists of files that some hold, at any depth.
 * Fails only if the disk does. */
int examination_check_files(struct examination *examination);

enum reading {
    READS_NOTHING,
    READS_STRUCTURE, /* the header of a safetensors file, or the directory and pickle of a zip */
    READS_ALL,
};

/* How much of a new file that reads. */
enum reading examination_reading(const char *path);
