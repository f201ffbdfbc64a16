/* The AWS variables, and one profile of the AWS config and credentials files. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

/* Where a profile is. Paths are absolute, so that they outlast a change of directory. */
struct s3_profile_source {
    char *name;
    bool by_option;   /* chosen with --profile, which outranks keys in the environment */
    bool by_variable; /* chosen with AWS_PROFILE */
    char *config_path;
    char *credentials_path;
    char *directory; /* the working directory at the start */
};

void s3_profile_source_init(struct s3_profile_source *source, const char *option);
void s3_profile_source_clear(struct s3_profile_source *source);

/* Tables from lower-case names to values that are not empty. A setting nested under `s3 =` is named
 * "s3.NAME". */
struct s3_profile {
    GHashTable *credentials;
    GHashTable *config;
    GHashTable *services; /* the [services] section that the profile refers to */
};

/* Missing files are no error, unless the profile was chosen by name and is in neither. The caller
 * clears `profile`, even after a failure. */
int s3_profile_read(const struct s3_profile_source *source, struct s3_profile *profile,
                    struct error *error);
void s3_profile_clear(struct s3_profile *profile);
#define auto_profile __attribute__((cleanup(s3_profile_clear)))

/* A setting from either file, or NULL. */
const char *s3_profile_get(const struct s3_profile *profile, const char *name);
/* NULL if the variable is unset or empty. */
const char *s3_variable(const char *name);
/* An absolute path, with "~/" expanded as the AWS tools do. The caller frees both. */
char *s3_profile_path(const struct s3_profile_source *source, const char *path);
char *s3_expand_path(const char *path);
