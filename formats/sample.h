/* Lets a save be inspected without its tensor data. A *sample* is a sparse file that has the size
 * of the real one, and only the bytes that inspect_save() reads. */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Copies a range of the real file to the same offset of `fd`. */
typedef int sample_source(void *context, int fd, uint64_t offset, uint64_t length,
                          struct error *error);

/* Makes the empty file `fd` a sample. `path` is as in struct save_file. It calls `source` at most
 * four times. */
int sample_fill(int fd, const char *path, uint64_t size, sample_source *source, void *context,
                struct error *error);
