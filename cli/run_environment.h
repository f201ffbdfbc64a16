/* The variables that `ckptfs run` gives its command, and reads back when it runs inside another. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

struct run_facts {
    const char *run;    /* absolute */
    const char *resume; /* absolute, or "" */
    const json_t *job;  /* the options that it joined with */
    bool preload;
};

/* The caller frees it with g_strfreev(). */
char **run_environment(const struct run_facts *facts, char *const *command);
/* The options that the enclosing `ckptfs run` of `run` joined with, the caller's; or NULL. */
json_t *run_enclosing_job(const char *run);

/* torchrun starts each worker as `$PYTHON_EXEC -u SCRIPT...`. If that is how this program was
 * started, returns the words of a `ckptfs run` for the worker, which the caller frees. Otherwise
 * NULL. */
char **run_as_worker(char *const *words);
