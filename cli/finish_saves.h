/* The saves in the daemon's survey of a run, and what their names suggest. */
#pragma once

#include "cli/finish_plan.h"

#define FOR_EACH_SAVE(save, plan)                                                        \
    for (size_t save##_at = 0;                                                           \
         ((save) = json_array_get(json_object_get((plan)->survey, "saves"), save##_at)); \
         save##_at++)

/* Points into the save. */
const char *save_name_in_run(const struct finish_plan *plan, const json_t *save);
uint64_t save_bytes(const json_t *save);

/* One of the run's own checkpoints, and not removed. */
bool save_is_checkpoint(const json_t *save);
/* A save directly in the run that is overwritten each time, such as last.pt. */
bool save_has_fixed_name(const struct finish_plan *plan, const json_t *save);
/* For an optimizer, a scheduler or the like. */
bool save_is_named_as_state(const json_t *save);
bool save_is_named_as_best(const json_t *save);

/* The save whose text field `key` is `value`, or NULL. */
const json_t *saves_find(const struct finish_plan *plan, const char *key, const char *value);
/* The newest checkpoint that `accept`s, or NULL. `series` and `accept` may be NULL for any. */
const json_t *saves_newest(const struct finish_plan *plan, const char *series,
                           bool (*accept)(const json_t *save));
