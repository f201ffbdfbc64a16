/* What holds for all of AWS's services. */
#pragma once

#include "backends/s3/auth/profile.h"

struct aws_variant {
    bool fips;
    bool dual_stack;
};

/* From the variables, or else the profile. */
int aws_read_variant(const struct s3_profile *profile, struct aws_variant *variant,
                     struct error *error);
/* The host of "s3" or "sts". The caller frees it. */
char *aws_host(const char *service, const char *region, struct aws_variant variant);

/* Whether an error's <Code> asks for fewer requests, and whether it says that the same request may
 * succeed later. It may be NULL. */
bool aws_error_is_throttling(const char *code);
bool aws_error_may_pass(const char *code);
