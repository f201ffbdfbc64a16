/* What sealing adds for a save that is one node's part. Both are called locked. */
#pragma once

#include "cache/seal/draft.h"

/* What the draft is of its save. `before` is the generation that it stems from, or NULL. */
enum extent part_extent(const struct draft *draft, const struct manifest *before);
/* Notes in the draft's manifest which job and which ranks wrote its files. */
void part_stamp(struct draft *draft, const struct manifest *before);
/* Locked. Whether the draft is a part, and this entry of it is another node's file. */
bool part_leaves_out(const struct draft *draft, const struct entry *entry);
