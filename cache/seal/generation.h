/* Turns a draft into its unit's sealed generation. */
#pragma once

#include "cache/seal/draft.h"

/* Locked, with the unit untouched since the draft was begun. Gives the generation its place in the
 * series, and makes it due if the policy says so. */
void generation_seal(struct draft *draft);
