/* Accounts for the files of a checkpoint directory that are not the model's weights or config. */
#pragma once

#include "formats/export/catalog.h"

/* Fills `catalog->side_files`, and appends to `companions` those that are copied. With
 * `has_other_config`, the checkpoint's own config and tokenizer files are discarded. */
int side_files_find(struct catalog *catalog, bool has_other_config, GPtrArray *companions,
                    struct error *error);
