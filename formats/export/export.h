/* Inference weights from a training checkpoint, as a directory that from_pretrained loads.
 *
 * Works through ordinary file calls, on any path, mounted or not, and so must not run inside the
 * daemon. Blocks, and starts threads of its own. Executes no pickle.
 *
 * Results besides those of I/O:
 *   EXPORT_UNSUPPORTED  the checkpoint may be fine, but is in a format that can't be exported
 *   EXPORT_AMBIGUOUS    it takes another `key` or a narrower path; the message lists the candidates
 *   EXPORT_DAMAGED      a file or a shard is missing, cut short or corrupt
 *   -EEXIST             the output exists, and is not an empty directory */
#pragma once

#include <errno.h>
#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/* No file call gives these. */
#define EXPORT_UNSUPPORTED (-EMEDIUMTYPE)
#define EXPORT_AMBIGUOUS (-ENOTUNIQ)
#define EXPORT_DAMAGED (-ENOEXEC)

#define EXPORT_DEFAULT_SHARD_SIZE (UINT64_C(5) << 30)

enum export_dtype {
    EXPORT_KEEP,
    EXPORT_BF16,
    EXPORT_FP16,
};

/* Zero means the default throughout. */
struct export_options {
    enum export_dtype dtype;
    const char *key; /* the dotted path of the model's tensors; "." for the top level */
    uint64_t max_shard_size;
    const char *config; /* a directory with config and tokenizer files, if not the checkpoint's */
    unsigned ranks;     /* how many must have written per-rank files, which don't record it */
    bool no_sync;       /* a crash of the machine soon after may then leave the output corrupt */
    /* EXPORT_UNSUPPORTED unless the output can replace the checkpoint: nothing is left over, and no
     * rank's files can be missing. */
    bool must_be_complete;
    /* Called about an export that goes ahead: with what the user may like to know, and with why the
     * output may not be the model that they expect. */
    void (*note)(void *context, const char *text);
    void (*warn)(void *context, const char *text);
    /* Called with bytes of tensor data, by one thread at a time but not always the caller's. A
     * negative errno ends the export with that result. */
    int (*progress)(void *context, uint64_t done, uint64_t total);
    void *context;
};

struct export_result {
    json_t *files;  /* the size of each file in the output, by its path there */
    uint64_t bytes; /* of all those files */
    unsigned tensors;
    unsigned ranks;          /* whose own files were read, or 0 */
    uint64_t weight_bytes;   /* of the model's tensors alone, as written */
    uint64_t left_out_bytes; /* of what is discarded or left over, where its size is known */
    json_t *account;         /* copied, extra, left_over and discarded, as in docs/export.md */
};

void export_result_clear(struct export_result *result);
#define auto_export_result __attribute__((cleanup(export_result_clear)))

/* The result that export_checkpoint() would give. Writes nothing, and reads tensors only to compare
 * two copies of the model, so damage inside a shard goes unseen. Both set a zeroed `result` on
 * success, and the caller clears it. */
int export_inspect(const char *checkpoint, const struct export_options *options,
                   struct export_result *result, struct error *error);

/* Creates the directory `output`, and its parents. On success it is whole and, by default, synced;
 * on failure it is absent. Until then the files are under a name that a ckptfs mount never
 * archives. */
int export_checkpoint(const char *checkpoint, const char *output,
                      const struct export_options *options, struct export_result *result,
                      struct error *error);

/* Whether a file or directory is known to hold training state and nothing else. */
bool export_is_training_state(const char *path);

/* An array of strings as "a, b, c", cut to what fits a message. The caller frees it. */
char *export_list_names(const json_t *names);

/* "keep", "bf16" or "fp16", into an `enum export_dtype`. Fits `option_parser`. */
int export_parse_dtype(const char *text, void *dtype, struct error *error);
