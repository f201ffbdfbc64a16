/* The folder RUN/weights: what an earlier finish left there, and putting new weights in place. */
#pragma once

#include "cli/finish_plan.h"
#include "formats/export/export.h"

/* Where a role is exported until the receipt is written. The caller frees it. */
char *finish_staged_path(const struct finish_plan *plan, const struct role *role);
int finish_clear_staging(int run_fd, struct error *error);

/* As export_checkpoint(), but the weights get the checkpoint's owner, and are kept from whoever
 * could not read it. */
int finish_export(const char *source, const char *staged, const struct export_options *options,
                  struct export_result *result, struct error *error);

/* 1 if the role has yet to be exported, and 0 if its weights are in place. Fails if something else
 * is in their place. */
int finish_check_output(const struct finish_plan *plan, struct role *role, struct error *error);
/* Writes the receipt, and then renames the roles that are staged. All of it is durable on the local
 * disk on return. */
int finish_publish(const struct finish_plan *plan, int run_fd, struct error *error);
