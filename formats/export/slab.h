/* Copies a tensor to the output a slab at a time. A slab is a box of the tensor that is contiguous
 * in the output and fits a buffer, so memory does not depend on the tensor's size or sharding. */
#pragma once

#include "formats/export/catalog.h"

#define SLAB_BYTES ((size_t)4 << 20)
#define SLAB_SCRATCH_BYTES ((size_t)512 << 10)

/* One thread's. Zero it to begin. */
struct slab_buffers {
    char *slab;
    char *scratch;
    bool no_copy_range; /* the kernel has refused that for these filesystems */
    /* Whether each read is followed by source_check_unchanged(), and how. */
    bool checks, afresh;
};

void slab_buffers_clear(struct slab_buffers *buffers);

/* Where a tensor goes. Its pieces are PIECE_FOUND, and tile it. */
struct placement {
    const struct tensor *tensor;
    const struct dtype *dtype;
    int fd;
    uint64_t start;
    bool will_sync;
};

uint64_t slab_count(const struct tensor *tensor);
/* Writes one, and says how many bytes that was. Different slabs may be written at once. */
int slab_write(const struct placement *placement, uint64_t index, struct slab_buffers *buffers,
               uint64_t *bytes, struct error *error);
/* Gives a range of the tensor's bytes, as they are once converted to `dtype`. Its pieces are as for
 * a placement. With no `out`, it needs no buffers, and only has a mount fetch the range.
 * -EBUSY if a source has been written since it was opened. */
int slab_read(const struct tensor *tensor, const struct dtype *dtype, uint64_t offset,
              uint64_t length, char *out, struct slab_buffers *buffers, struct error *error);
/* 1 if two tensors of one shape are equal once both are converted to `dtype`, and 0 if not. Their
 * pieces are as for a placement. */
int slab_compare(const struct tensor *left, const struct tensor *right, const struct dtype *dtype,
                 struct slab_buffers buffers[2], struct error *error);
