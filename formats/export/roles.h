/* Which of a checkpoint's tensors are the model's, judged by their keys. */
#pragma once

#include "formats/export/catalog.h"

#define AVERAGE_WORD "ema|swa|shadow|averaged?"

/* Whether a key or a file is named as a running average of a model's weights. */
bool names_average(const char *name);
/* What a key, or a file's name without its extension, says of all that is under it. TENSOR_WEIGHTS
 * if it says nothing. */
enum tensor_role role_of_key(const char *key);
const char *role_name(enum tensor_role role);

/* Gives every tensor its role and fate, and the weights their exported names. `*key` is then the
 * one that was used, which the caller frees. `has_config` says that a transformers config goes with
 * them. After EXPORT_AMBIGUOUS the other roles are still set. */
int roles_assign(struct catalog *catalog, const struct export_options *options, bool has_config,
                 char **key, struct error *error);

/* "a, b, c", cut to what fits a message. The caller frees it. */
char *list_candidates(const GPtrArray *names);
