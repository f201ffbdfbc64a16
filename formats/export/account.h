/* What becomes of everything in a checkpoint besides the model, for people and for JSON. */
#pragma once

#include "formats/export/catalog.h"

/* The object that `struct export_result` describes. The caller owns it. */
json_t *account_make(const struct catalog *catalog);
/* "a (why), b (why)", cut to what fits a message; NULL if nothing is. The caller frees it. */
char *account_left_over(const json_t *account);
/* Says what is copied and what is left over. */
void account_give_notes(const json_t *account, const struct export_options *options);
