#include "formats/export/box.h"

uint64_t box_of_range(const struct shape *shape, uint64_t first, uint64_t count, struct box *box)
{
    uint64_t elements = 1;
    bool whole = true; /* in every later dimension */
    for (unsigned i = shape->rank; i-- > 0; first /= shape->sizes[i]) {
        box->offsets[i] = first % shape->sizes[i];
        box->sizes[i] = whole ? MIN(shape->sizes[i] - box->offsets[i], count / elements) : 1;
        whole &= box->sizes[i] == shape->sizes[i];
        elements *= box->sizes[i];
    }
    return elements;
}
