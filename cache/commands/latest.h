/* The checkpoint that a job should resume from. Neither is called locked. */
#pragma once

#include "cache/commands/command.h"

/* The first by resume_rank() that can be read whole, and with `archived` by any node. `*found` is
 * the caller's, and NULL if the run has no checkpoint. A run that has only cold or damaged ones is
 * an error. */
int latest_find(struct command *command, const char *run, bool archived, const GPtrArray *carried,
                char **found, struct error *error);
/* Tells the user of the torn and doubtful saves that are newer than `chosen`, which may be NULL.
 * Returns how many there are. */
unsigned latest_explain(struct command *command, const char *run, const char *chosen,
                        const GPtrArray *carried);
