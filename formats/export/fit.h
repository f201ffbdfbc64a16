/* Whether the exported names fit a transformers config. from_pretrained does not fail where they
 * don't: it leaves the model's weights random. */
#pragma once

#include "formats/export/companions.h"

/* A warning with the --key to try, which the caller frees; or NULL if the names seem to fit. */
char *fit_check(const struct catalog *catalog, const struct companion *config);
