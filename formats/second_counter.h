/* A name such as checkpoint_1_100.pt can mean epoch 1 and step 100, or step 1 and rank 100. Only
 * the other names of its series tell which. */
#pragma once

#include "formats/names.h"

/* Whether the name allows both readings. If not, its siblings need not be listed. */
bool second_counter_is_possible(const char *name);

/* Numbers the name by its second number, if `siblings` (struct listed) show that this counts saves.
 * Otherwise returns false, and leaves `numbering` alone. */
bool second_counter_number(const char *name, const GPtrArray *siblings,
                           struct numbering *numbering);
