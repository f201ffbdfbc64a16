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

/* Returns LIBRARY_UNFIT to have the next library tried. */
typedef int library_user(void *library, void *context, struct ckptfs_gpu_error *error);
#define LIBRARY_UNFIT (-ENOEXEC)

/* Gives `use` the library that the environment variable `variable` names, if it is set. Otherwise
 * it goes through the NULL-terminated `names`, first those that the process has already loaded.
 * Returns what `use` last did, or -ENOENT if none loads. No library is ever unloaded. */
int library_load(const char *variable, const char *const *names, library_user *use, void *context,
                 struct ckptfs_gpu_error *error);
/* Stores a function's address at `pointer`. */
bool library_find(void *library, const char *name, void *pointer, struct ckptfs_gpu_error *error);
