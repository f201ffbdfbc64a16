/* Cuts ranges into pieces: aligned reads that each fit one buffer. Neighbouring ranges share a
 * read, and a long range takes several. Rows with gaps get pieces of their own. It touches no file.
 */
#pragma once

#include "support.h"

/* Ranges further apart than this are read separately. */
#define PLAN_MAX_GAP ((size_t)64 << 10)

struct copy {
    char *destination;
    size_t at; /* in the buffer */
    size_t length;
};

struct piece {
    int fd;
    size_t file;     /* numbers the descriptors from 0 */
    uint64_t offset; /* aligned */
    size_t needed;   /* up to the last byte that is copied; the read is rounded up from this */
    uint64_t bytes;  /* the copies' lengths together */
    size_t first_copy;
    size_t copy_count;
    /* If set, the buffer gets their bytes with no gaps, from `skipped` on, for one copy. */
    const struct ckptfs_gpu_rows *rows;
    uint64_t skipped;
};

struct plan {
    struct ckptfs_gpu_rows *sorted;
    struct piece *pieces; /* file by file, and in each by offset unless ranges overlap */
    size_t piece_count;
    struct copy *copies;
    size_t copy_count;
    size_t file_count;
};

/* `capacity` is a multiple of ALIGNMENT. 0 or -ENOMEM; either way the caller clears `plan`. */
int plan_make(struct plan *plan, const struct ckptfs_gpu_rows *rows, size_t count, size_t capacity);
void plan_clear(struct plan *plan);

/* The offset in the file of the byte that goes to `at` in the destination. */
static inline uint64_t rows_locate(const struct ckptfs_gpu_rows *rows, uint64_t at)
{
    return rows->offset + at / rows->length * rows->stride + at % rows->length;
}
