/* Conversion is branch-free on the compiler's vector types, which are SSE2 on x86-64 and NEON on
 * ARM, so every machine gives the same bits. */
#include "formats/export/dtype.h"

#include <glib.h>
#include <stdint.h>
#include <string.h>

G_STATIC_ASSERT(G_BYTE_ORDER == G_LITTLE_ENDIAN);

enum {
    FP64,
    FP32,
    FP16,
    BF16
};

static const struct dtype dtypes[] = {
    [FP64] = {"float64", "DoubleStorage", "F64", 8, true, 0},
    [FP32] = {"float32", "FloatStorage", "F32", 4, true, 0},
    [FP16] = {"float16", "HalfStorage", "F16", 2, true, 0},
    [BF16] = {"bfloat16", "BFloat16Storage", "BF16", 2, true, 0},
    {"float8_e4m3fn", NULL, "F8_E4M3", 1, false, 0},
    {"float8_e4m3fnuz", NULL, "F8_E4M3FNUZ", 1, false, 0},
    {"float8_e5m2", NULL, "F8_E5M2", 1, false, 0},
    {"float8_e5m2fnuz", NULL, "F8_E5M2FNUZ", 1, false, 0},
    {"float8_e8m0fnu", NULL, "F8_E8M0", 1, false, 0},
    {"float4_e2m1fn_x2", NULL, "F4", 1, false, 2},
    {"float6_e2m3", NULL, "F6_E2M3", 3, false, 4},
    {"float6_e3m2", NULL, "F6_E3M2", 3, false, 4},
    {"int64", "LongStorage", "I64", 8, false, 0},
    {"int32", "IntStorage", "I32", 4, false, 0},
    {"int16", "ShortStorage", "I16", 2, false, 0},
    {"int8", "CharStorage", "I8", 1, false, 0},
    {"uint64", NULL, "U64", 8, false, 0},
    {"uint32", NULL, "U32", 4, false, 0},
    {"uint16", NULL, "U16", 2, false, 0},
    {"uint8", "ByteStorage", "U8", 1, false, 0},
    {"bool", "BoolStorage", "BOOL", 1, false, 0},
    {"complex64", "ComplexFloatStorage", "C64", 8, false, 0},
    {"complex128", "ComplexDoubleStorage", NULL, 16, false, 0},
};

const struct dtype *const dtype_bf16 = &dtypes[BF16];
const struct dtype *const dtype_fp16 = &dtypes[FP16];

const struct dtype *dtype_named(const char *name)
{
    for (const struct dtype *dtype = dtypes; name && dtype < dtypes + G_N_ELEMENTS(dtypes); dtype++)
        if (g_str_equal(name, dtype->torch) || g_strcmp0(name, dtype->storage) == 0 ||
            g_strcmp0(name, dtype->safetensors) == 0)
            return dtype;
    return NULL;
}

#define LANES 4
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef double doubles __attribute__((vector_size(8 * LANES)));
#define INLINE static inline __attribute__((always_inline))

#define FP32_INFINITY 0x7f800000
#define FP16_INFINITY 0x7c00
/* The bits of float32 numbers, and the difference between the two formats' exponents. */
#define FP16_LEAST_NORMAL (113 << 23)
#define FP16_PAST_GREATEST (143 << 23)
#define FP16_REBIAS (112 << 23)

INLINE words choose(integers condition, words yes, words no)
{
    return ((words)condition & yes) | (~(words)condition & no);
}

/* Every NaN becomes 0xffff, as in PyTorch's vector code. */
INLINE words round_to_bf16(words bits)
{
    integers is_nan = (integers)(bits & 0x7fffffff) > FP32_INFINITY;
    return ((bits + 0x7fff + (bits >> 16 & 1)) | (words)is_nan) >> 16;
}

INLINE words round_to_fp16(words bits)
{
    words size = bits & 0x7fffffff;
    words normal = (size - FP16_REBIAS + 0xfff + (size >> 13 & 1)) >> 13;
    /* Floats beside 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds. */
    words subnormal = (words)((floats)size + 0.5F) & 0x7ff;
    words payload = (words)((integers)size > FP32_INFINITY) & (0x200 | (size >> 13 & 0x1ff));
    words finite = choose((integers)size < FP16_LEAST_NORMAL, subnormal, normal);
    return (bits >> 16 & 0x8000) |
           choose((integers)size < FP16_PAST_GREATEST, finite, FP16_INFINITY | payload);
}

INLINE words widen_fp16(words bits)
{
    integers size = (integers)(bits & 0x7fff);
    words subnormal = (words)(__builtin_convertvector(size, floats) * 0x1p-24F);
    words normal =
        (((words)size << 13) + FP16_REBIAS) | ((words)(size >= FP16_INFINITY) & FP32_INFINITY);
    return (bits & 0x8000) << 16 | choose(size < 0x400, subnormal, normal);
}

/* Up to LANES elements. */
INLINE void convert_vector(int from, int to, const char *in, char *out, size_t count)
{
    union {
        doubles doubles;
        words words;
        halves halves;
    } input = {0};
    memcpy(&input, in, count * dtypes[from].size);
    words bits = input.words;
    if (from == FP64)
        bits = (words) __builtin_convertvector(input.doubles, floats);
    else if (from == FP16)
        bits = widen_fp16(__builtin_convertvector(input.halves, words));
    else if (from == BF16)
        bits = __builtin_convertvector(input.halves, words) << 16;
    halves output =
        __builtin_convertvector(to == BF16 ? round_to_bf16(bits) : round_to_fp16(bits), halves);
    memcpy(out, &output, count * sizeof(uint16_t));
}

/* Inlined with constant types, which leaves a loop without branches for each pair. */
INLINE void convert_all(int from, int to, char *data, size_t count)
{
    size_t done = 0;
    for (; count - done >= LANES; done += LANES)
        convert_vector(from, to, data + done * dtypes[from].size, data + done * 2, LANES);
    convert_vector(from, to, data + done * dtypes[from].size, data + done * 2, count % LANES);
}

void dtype_convert(const struct dtype *from, const struct dtype *to, void *data, size_t count)
{
    if (from == to)
        return;
    if (from == dtype_fp16)
        convert_all(FP16, BF16, data, count);
    else if (from == dtype_bf16)
        convert_all(BF16, FP16, data, count);
    else if (from == &dtypes[FP32] && to == dtype_bf16)
        convert_all(FP32, BF16, data, count);
    else if (from == &dtypes[FP32])
        convert_all(FP32, FP16, data, count);
    else if (to == dtype_bf16)
        convert_all(FP64, BF16, data, count);
    else
        convert_all(FP64, FP16, data, count);
}
