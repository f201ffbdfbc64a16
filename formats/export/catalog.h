/* The tensors of a checkpoint and where their bytes lie, whatever its format. */
#pragma once

#include "formats/export/dtype.h"
#include "formats/export/source.h"

#define CATALOG_MAX_TENSORS 1000000
#define TENSOR_MAX_RANK 16
#define TENSOR_MAX_NAME 1024
/* Also bounds every extent, offset and stride, so that sums of them cannot overflow. */
#define TENSOR_MAX_BYTES (UINT64_C(1) << 50)

/* Finding a piece's first element takes reads beside it, so only those of weights are found. */
enum piece_place {
    PIECE_FOUND,    /* `start` is its first element */
    PIECE_IN_ENTRY, /* `start` is the header of a zip entry, and it lies `span` bytes into that */
    PIECE_IN_ZIP,   /* it is all of a torch.save at `start`, `span` bytes long; no strides yet */
};

/* A box within a tensor. */
struct piece {
    struct source *source; /* NULL if the checkpoint doesn't say where it is */
    uint64_t start;
    uint64_t span;
    enum piece_place place;
    unsigned rank;
    uint64_t numbers[]; /* offsets, sizes and strides, in elements */
};

#define PIECE_OFFSETS(piece) ((piece)->numbers)
#define PIECE_SIZES(piece) ((piece)->numbers + (piece)->rank)
#define PIECE_STRIDES(piece) ((piece)->numbers + 2 * (size_t)(piece)->rank)

struct shape {
    unsigned rank;
    uint64_t sizes[TENSOR_MAX_RANK];
};

enum tensor_role {
    TENSOR_WEIGHTS,
    TENSOR_OPTIMIZER,
    TENSOR_SCHEDULER,
    TENSOR_RNG,
    TENSOR_OTHER,
};

/* What an export does with a tensor or a file. */
enum fate {
    FATE_DISCARDED, /* it is known to be training state, or a duplicate */
    FATE_EXPORTED,  /* as part of the model */
    FATE_COPIED,    /* unchanged: a file to its own path, and a tensor to EXTRA_FILE */
    FATE_LEFT_OVER, /* it may be weights, but has an obstacle */
};

static inline bool fate_is_kept(enum fate fate)
{
    return fate == FATE_EXPORTED || fate == FATE_COPIED;
}

/* In a folder, since some loaders take every safetensors file beside the config for the model's. */
#define EXTRA_FILE "extra/weights.safetensors"

/* Where verl keeps the config and the tokenizer, and perhaps a copy of the model. */
#define VERL_FOLDER "huggingface"

struct tensor {
    char *name; /* the keys that lead to it, joined by dots */
    /* How much of `name` is the keys of the dictionaries around it. This tells {"model": {"w": _}}
     * from {"model.w": _}, which is how a whole Llama begins. */
    size_t nesting;
    const struct dtype *dtype; /* NULL only with an obstacle */
    struct shape shape;
    /* A packed type's `shape` counts groups of values, as in PyTorch. This is the shape in a
     * safetensors file whose rows are not whole groups, and otherwise NULL. */
    struct shape *ragged;
    GPtrArray *pieces;    /* none is empty */
    const char *obstacle; /* why it can't be exported, in words that follow its name; or NULL */
    bool is_opaque;       /* a pickled object that holds arrays, and so has an obstacle */
    enum tensor_role role;
    enum fate fate;
    size_t group;        /* how much of `name` stands for all that shares its fate, such as "ema" */
    char *exported_name; /* for the model's */
};

/* A file or directory of the checkpoint, other than the model's weights, config and tokenizer. */
struct side_file {
    char *name;
    enum tensor_role role;
    enum fate fate;
    const char *obstacle; /* why it is left over */
    uint64_t bytes;
};

/* An entry of a directory that could be the model as well as the one that was chosen. */
struct rival {
    char *path;
    char *chosen;
};

struct catalog {
    GPtrArray *tensors; /* in the checkpoint's order */
    GHashTable *by_name;
    GHashTable *sources; /* by path */
    GPtrArray *side_files;
    GPtrArray *settings; /* top-level keys of a torch.save that hold no tensor */
    GPtrArray *folders;  /* the paths from the checkpoint down to `directory`; none for a file */
    GPtrArray *rivals;
    /* Further copies of some of `tensors`, under the same names: other ranks', or in DeepSpeed the
     * model's own beside the optimizer's. */
    GPtrArray *twins;
    GHashTable *duplicates; /* paths of files that only repeat the model */
    char *directory;        /* that holds the weights' files */
    const char *stem;       /* of the output's files: "model", unless its loader wants another */
    unsigned ranks;      /* how many wrote files of their own; 0 where one file lists everything */
    bool ranks_unproven; /* nothing would show that the last of them is missing */
    bool is_flat;        /* the format doesn't record `nesting` */
    bool is_pretrained;  /* the file is named as one that holds a model and nothing else */
    bool is_dcp;
    bool is_deepspeed;
    bool lacks_frozen; /* any frozen parameters were left out of the save */
};

struct catalog *catalog_new(void);
void catalog_free(struct catalog *catalog);
typedef struct catalog Catalog;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Catalog, catalog_free)

/* The one source for this path, not yet opened. The catalog owns it. */
struct source *catalog_source(struct catalog *catalog, const char *path);
/* Takes `tensor`, even on failure. Its pieces join those of an earlier one of the same name. */
int catalog_add(struct catalog *catalog, struct tensor *tensor, struct error *error);

/* Whether any tensor goes to EXTRA_FILE. */
bool catalog_has_extra(const struct catalog *catalog);

struct tensor *tensor_new(void);
void tensor_free(struct tensor *tensor);
typedef struct tensor Tensor;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Tensor, tensor_free)
/* Sets both if it can, and says so; and an obstacle if there is one. `dtype` and `shape` may be
 * NULL. */
bool tensor_describe(struct tensor *tensor, const struct dtype *dtype, const struct shape *shape);
uint64_t tensor_bytes(const struct tensor *tensor);
/* A piece with row-major strides, or NULL for an empty box. `offsets` may be NULL for zeros. */
struct piece *tensor_add_piece(struct tensor *tensor, const uint64_t *offsets,
                               const uint64_t *sizes);

/* UINT64_MAX if there are more than TENSOR_MAX_BYTES. */
uint64_t count_elements(unsigned rank, const uint64_t *sizes);
bool shape_equal(const struct shape *shape, unsigned rank, const uint64_t *sizes);
