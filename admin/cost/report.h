/* What an inventory costs, and what could be saved. docs/cost.md describes the JSON. */
#pragma once

#include <jansson.h>

#include "admin/cost/inventory.h"
#include "admin/cost/prices.h"

/* `subject` is what the inventory is of. The result is the caller's. */
json_t *report_new(const char *subject, const struct inventory *inventory,
                   const struct prices *prices);
/* One page that loads nothing else and runs no script. The caller frees it. */
char *report_html(const json_t *report);

/* A report's "savings", the caller's. `by_run` gains what finishing each run would save, as a
 * number under its name. */
json_t *report_savings(const struct inventory *inventory, const struct prices *prices,
                       json_t *by_run);
/* A month of its storage. */
double report_month(const struct prices *prices, const struct stored_data *stored_data);
/* What deleting it now would cost, because of its class's minimum duration. */
double report_early_fee(const struct prices *prices, const struct stored_data *stored_data,
                        int64_t now);
/* As a report names it. The caller frees it. */
char *report_run_name(const struct group *group);

static inline double report_number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}
