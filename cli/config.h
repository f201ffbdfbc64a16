/* The config file: INI, with the names of options as its keys. */
#pragma once

#include "cli/options.h"

#define CONFIG_MAX_SIZE 65536

/* Sections of the form [WORD NAME], each with options of its own. */
struct config_sections {
    const char *word;
    const struct option_spec *options;
    /* Returns the struct that the named section's options are parsed into. */
    void *(*open)(void *target, const char *name);
};

struct config_kind {
    const char *name;    /* for messages */
    const char *section; /* the optional section for its keys */
    const char *example;
    const struct config_sections *named; /* or NULL */
};

/* Sets the file's options in `target`, except those named in `given`, which the command line has
 * set. `given` may be NULL. An error names the file and the line. */
int config_load(const struct config_kind *kind, const char *path, const struct option_spec *options,
                GHashTable *given, void *target, struct error *error);
