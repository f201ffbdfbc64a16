/* The little that this library needs in place of base/, since it links against libc alone. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <sys/param.h>

#include "ckptfs_gpu.h"

/* Of the offsets, lengths and buffers of every read, as O_DIRECT and cuFile want. */
#define ALIGNMENT ((size_t)4096)

/* Both return `code`, and accept a NULL `error`. The second begins with the path of `fd`. */
int fail(struct ckptfs_gpu_error *error, int code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
int fail_on(struct ckptfs_gpu_error *error, int code, int fd, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* Opens the file behind `fd` again, with its own offset and flags. -1 with errno set on failure. */
int reopen(int fd, int flags);

/* Loads the library that the environment variable `variable` names, if it is set. Otherwise it
 * picks from the NULL-terminated `names`: one that the process has already loaded, or else the
 * first that loads. The library is never unloaded. */
void *library_load(const char *variable, const char *const *names, struct ckptfs_gpu_error *error);
/* Stores a function's address at `pointer`. */
bool library_find(void *library, const char *name, void *pointer, struct ckptfs_gpu_error *error);
