/* What a command is. main.c lists them. */
#pragma once

#include <stdint.h>

#include "cli/options.h"
#include "fs/daemon.h"

enum {
    EXIT_DONE,
    EXIT_FAILED,
    EXIT_USAGE
};

/* The struct that a command's options are parsed into. A command with more options has its own
 * struct, with this one as its first member. */
struct arguments {
    struct daemon_config mount;
    char *archive; /* as it was given */
    char *config_file;
    char *prices_file;
    int64_t timeout; /* CONTROL_NO_TIMEOUT unless given */
    bool json;
    bool archived;
    bool replicated;
};

struct invocation {
    const struct command *command;
    struct arguments *arguments;
    struct command_line line;
};

struct command {
    const char *name;
    const char *operands[3];    /* their names */
    unsigned optional_operands; /* how many of the last may be left out */
    bool repeats_operand;       /* the last may be given any number of times */
    const char *summary;        /* for the list of commands */
    const char *description;    /* for --help, in lines that fit a terminal */
    bool takes_command;         /* "-- COMMAND..." follows the operands */
    const struct option_spec *options;
    /* It takes their options too. Their structs must be the start of its own. */
    const struct command *borrows_from[2];
    size_t arguments_size; /* of its own struct, or 0 */
    /* Returns an exit status. Unless that is EXIT_DONE, `error` says why, or is empty if the
     * status is another program's. */
    int (*run)(struct invocation *invocation, struct error *error);
};

#define ARGUMENT(field) offsetof(struct arguments, field)
#define OPTION_JSON                                                          \
    {                                                                        \
        "json", NULL, option_flag, ARGUMENT(json), NULL, "print JSON", false \
    }
#define OPTION_TIMEOUT                                               \
    {                                                                \
        "timeout", "TIME", option_duration, ARGUMENT(timeout), NULL, \
            "give up after this long, such as 90 or 10m", false      \
    }

/* NULL for an optional one that was left out. */
static inline const char *operand(const struct invocation *invocation, unsigned index)
{
    const GPtrArray *operands = invocation->line.operands;
    return index < operands->len ? operands->pdata[index] : NULL;
}

static inline int exit_status(int rc)
{
    return rc < 0 ? EXIT_FAILED : EXIT_DONE;
}

extern const struct command command_mount, command_unmount, command_wait, command_mirror,
    command_ls, command_status, command_latest, command_fetch, command_evict, command_pin,
    command_unpin, command_verify, command_rm, command_undelete, command_restore, command_join,
    command_run, command_adopt, command_export, command_finish, command_cost, command_gc,
    command_lifecycle, command_doctor;

/* Frees the strings in the common part, whether options or the command set them. */
void arguments_clear(struct arguments *arguments);
