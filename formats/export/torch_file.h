/* A torch.save file, for the readers of checkpoints that are made of several. */
#pragma once

#include "formats/export/catalog.h"
#include "formats/pickle.h"

struct torch_file {
    struct source *source; /* the catalog's */
    GHashTable *entries;
    struct pickle *pickle;
};

/* Given its source. Different files may be opened at once. The caller clears it either way. */
int torch_file_open(struct torch_file *file, struct error *error);
void torch_file_clear(struct torch_file *file);
#define auto_torch_file __attribute__((cleanup(torch_file_clear)))

/* Fills in all of `tensor` but its name, which must be set. Returns 1 if `value` is a tensor, even
 * one with an obstacle, and 0 if it is not or is NULL. */
int torch_describe(const struct torch_file *file, const struct pickle_value *value,
                   struct tensor *tensor, struct error *error);

/* Fails if the file records another training step than `*step`, which it sets if that is 0. Files
 * that record none pass. */
int torch_check_step(const struct torch_file *file, _Atomic uint64_t *step, struct error *error);

/* Adds `value` to the catalog's twins, if it is a tensor that can be read. */
int torch_add_twin(struct catalog *catalog, const struct torch_file *file,
                   const struct pickle_value *value, const char *name, struct error *error);

/* Lets a reader put something else in place of a value. */
struct torch_hook {
    /* `tensor` has only its name and nesting. Returns 1 if it has filled that in, TORCH_SKIP if the
     * value is to be left out, and 0 to have it read as usual. */
    int (*visit)(void *context, const struct torch_file *file, const struct pickle_value *value,
                 struct tensor *tensor, struct error *error);
    void *context;
    bool adds_pieces; /* a name that the catalog has already is another rank's part of it */
};
#define TORCH_SKIP 2

/* Adds the file's tensors to the catalog. `hook` may be NULL. */
int torch_walk(struct catalog *catalog, const struct torch_file *file,
               const struct torch_hook *hook, struct error *error);
