#pragma once

#include "cache/model/unit.h"

/* Not locked. Puts an archived save in the trash until `expires`, then takes it out of the tree. If
 * that is cut short, the next listing finishes it. -EBUSY if it has been changed or pinned. */
int trash_save(struct cache *cache, struct unit *unit, int64_t expires, struct error *error);
