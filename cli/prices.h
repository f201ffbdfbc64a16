/* The price file. docs/cost.md lists its keys. */
#pragma once

#include "admin/cost/prices.h"
#include "cli/command.h"

#define OPTION_PRICES                                                                 \
    {                                                                                 \
        "prices", "FILE", option_path, ARGUMENT(prices_file), NULL,                   \
            "prices to use in place of the defaults (default: $CKPTFS_PRICES)", false \
    }

/* The default prices, overridden by the file that --prices or CKPTFS_PRICES names. */
int prices_load(const struct arguments *arguments, struct prices *prices, struct error *error);
