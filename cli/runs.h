/* Groups the rows of `ls` into runs. */
#pragma once

#include <jansson.h>

/* An array, by path, of {run, checkpoints, step (or null), saved_at, safety, bytes, local_bytes}.
 * docs/commands.md describes the fields. The caller owns it. */
json_t *runs_from_saves(const json_t *saves);
