/* What `ckptfs finish` prints. docs/retention.md describes the JSON. */
#pragma once

#include "admin/cost/prices.h"
#include "cli/finish_plan.h"

/*
 * `new_bytes` are those of weights that the survey does not have yet. The caller owns the result.
 */
json_t *finish_report(const struct finish_plan *plan, uint64_t new_bytes,
                      const struct prices *prices);
void finish_print(const json_t *report);

/* `runs` has a report for each run, or else {run, refused} or {run, skipped}. The result adds their
 * totals, and is the caller's. */
json_t *finish_summary(json_t *runs, bool dry_run);
void finish_print_summary(const json_t *summary);
