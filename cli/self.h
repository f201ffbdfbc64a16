/* This program, for commands that run it again. */
#pragma once

#include "base/error.h"

/* Its absolute path, which the caller frees. */
char *self_path(void);
/* Runs it with the NULL-terminated `words`. On success `*output`, if that is not NULL, is its
 * stdout, which the caller frees. On failure `error` has what it said. */
int self_run(const char *const *words, char **output, struct error *error);
