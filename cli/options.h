/* Command-line options, described by tables that also give the help and the config file's keys. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>

#include "base/error.h"

/* Parses `text` into the field. An error describes only the text, and the caller adds the option's
 * name. */
typedef int option_parser(const char *text, void *field, struct error *error);

option_parser option_flag;     /* bool */
option_parser option_count;    /* unsigned, 1 or more */
option_parser option_size;     /* uint64_t */
option_parser option_rate;     /* uint64_t: a size, with or without "/s" */
option_parser option_duration; /* int64_t */
option_parser option_text;     /* char *, not empty */
option_parser option_path;     /* the same; in a config file, relative to that file */
option_parser option_list;     /* char **, appended to */

/* A table ends with an entry that has no name. */
struct option_spec {
    const char *name;
    const char *value; /* what the help calls it; NULL for a flag */
    option_parser *parse;
    size_t offset;       /* of the field in the target */
    const char *initial; /* the default, as one would type it, or NULL */
    const char *help;
    bool repeats;
};

struct command_line {
    GPtrArray *operands; /* borrowed from `words` */
    char *const *rest;   /* the words after "--", which are also the last operands; or NULL */
    GHashTable *given;   /* the names of the options that appeared */
    GPtrArray *settings; /* those options in order, each as "--NAME=VALUE" */
    bool wants_help;
};

void command_line_clear(struct command_line *line);
#define auto_command_line __attribute__((cleanup(command_line_clear)))

/* Sets the defaults in `target`, then what the NULL-terminated `words` say. Options and operands
 * may mix until "--". An option takes "=VALUE" or the next word. */
int options_parse(const struct option_spec *options, char *const *words, void *target,
                  struct command_line *line, struct error *error);

/* Finds an option, or fails with a suggestion. `prefix` is how names are written: "--" or "". */
int options_find(const struct option_spec *options, const char *name, const char *prefix,
                 const struct option_spec **found, struct error *error);
int options_set(const struct option_spec *option, const char *text, void *target,
                struct error *error);

/* Frees the texts, paths and lists that `options` describe in `target`. */
void options_clear(const struct option_spec *options, void *target);

void options_print(const struct option_spec *options, FILE *out);
