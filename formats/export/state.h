/* What is known to be training state, and so may be discarded. The rest is kept. */
#pragma once

#include "formats/export/catalog.h"

/* Gives each tensor that is not the model's its fate and its `group`. */
void state_judge_tensors(struct catalog *catalog);

/* The role of a file or directory that is known to be training state, or else TENSOR_WEIGHTS. Where
 * the name leaves a doubt, it reads the file's metadata. `above` is what the names of the
 * directories around it say. */
enum tensor_role state_judge_path(const char *path, enum tensor_role above);
/* What the name of a file or directory says, which proves nothing. TENSOR_WEIGHTS if nothing. */
enum tensor_role state_role_of_name(const char *name);
