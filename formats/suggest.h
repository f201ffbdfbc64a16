/* A --pattern for names that look like a series. Pure and thread-safe. */
#pragma once

#include <glib.h>

/* `names` are entries of one directory that are not recognised as checkpoints. If two or more
 * differ only in numbers, and one of those may be a step, gives a pattern that matches the largest
 * such group, with the step as its first group. Otherwise NULL.
 *
 * It is a guess for a person to confirm: model_0.pt and model_1.pt may be an ensemble. It is
 * printable ASCII with no quote, so it can stand in single quotes. The caller frees it. */
char *names_suggest_pattern(const GPtrArray *names);
