/* mount(8) calls `mount.ckptfs ARCHIVE MOUNTPOINT [-sfnv] [-o OPTIONS] [-t TYPE]`. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

/* What mount(8) expects. */
enum {
    HELPER_EXIT_USAGE = 1,
    HELPER_EXIT_FAILED = 32
};

bool mount_helper_is_name(const char *program);
/* Translates the arguments into those of a `ckptfs` command, which the caller frees. With -f, which
 * asks for no real mount, the result is empty. */
int mount_helper_translate(char *const *words, char ***translated, struct error *error);
