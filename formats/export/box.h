/* Boxes within a tensor. */
#pragma once

#include "formats/export/catalog.h"

struct box {
    uint64_t offsets[TENSOR_MAX_RANK], sizes[TENSOR_MAX_RANK];
};

/* The largest box that begins at element `first`, in row-major order, has at most `count` elements,
 * and skips none. Returns how many it has. `count` is 1 or more, and stays within the shape. */
uint64_t box_of_range(const struct shape *shape, uint64_t first, uint64_t count, struct box *box);
