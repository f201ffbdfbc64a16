/* Element types, and conversion between the floating-point ones. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct dtype {
    const char *torch;       /* as in torch.float32 */
    const char *storage;     /* its storage class in torch.save, or NULL */
    const char *safetensors; /* NULL if that format has none */
    unsigned size;
    bool converts;   /* floating point, of 16 bits or more */
    unsigned packed; /* for a type of under a byte, how many values `size` holds; otherwise 0 */
};

extern const struct dtype *const dtype_bf16, *const dtype_fp16;

/* By any of its three names. NULL for NULL or an unknown one. */
const struct dtype *dtype_named(const char *name);

/* Converts `count` elements in place to dtype_bf16 or dtype_fp16, as Tensor.to() does: through
 * float32, to nearest with ties to even. `from->converts` must hold. */
void dtype_convert(const struct dtype *from, const struct dtype *to, void *data, size_t count);
