/* Which saves `ckptfs finish` leaves in the run. These hold once each role's receipt says whether
 * it has weights. */
#pragma once

#include "cli/finish_plan.h"

/* Whether a checkpoint of the survey is, or belongs with, a best or final one that stays whole. */
bool finish_keeps_whole(const struct finish_plan *plan, const json_t *save);
/* Gives each save of the survey that stays a field `stays`, which says why. May read the metadata
 * of saves. */
void finish_choose_kept(const struct finish_plan *plan);
