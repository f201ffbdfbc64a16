#include "cli/run_environment.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/output.h"
#include "cli/self.h"

#define LIBRARY "libckptfs-preload.so"

/* Beside the program in a build, and otherwise where it is installed. NULL if it is missing. */
static char *find_library(void)
{
    static const char *const places[] = {".", "../lib/ckptfs"};
    g_autofree char *self = self_path();
    g_autofree char *directory = g_path_get_dirname(self);
    for (size_t i = 0; i < G_N_ELEMENTS(places); i++) {
        g_autofree char *path = g_build_filename(directory, places[i], LIBRARY, NULL);
        if (access(path, R_OK) == 0)
            return g_canonicalize_filename(path, NULL);
    }
    return NULL;
}

/* It goes last, because sanitizers and allocators want to be first. */
static char **add_library(char **environment)
{
    g_autofree char *library = find_library();
    const char *others = g_environ_getenv(environment, "LD_PRELOAD");
    if (!library || strpbrk(library, " :")) {
        print_warning("files go through the daemon, which is slower: %s",
                      library ? "LD_PRELOAD cannot name a path with a space or a colon, and ckptfs "
                                "is installed in one"
                              : LIBRARY " is not installed with this program");
        return environment;
    }
    if (others && strstr(others, LIBRARY))
        return environment;
    g_autofree char *all = others && *others ? g_strjoin(":", others, library, NULL) : NULL;
    return g_environ_setenv(environment, "LD_PRELOAD", all ? all : library, true);
}

static bool restarts_workers(char *const *command)
{
    for (; *command; command++)
        if (g_regex_match_simple("--max[-_]restarts", *command, G_REGEX_RAW, 0))
            return true;
    return g_getenv("PET_MAX_RESTARTS") != NULL;
}

/* A restarted worker would inherit the CKPTFS_RESUME of the job's start. So torchrun is made to
 * start each worker through this program, which joins again. */
static char **come_between(char **environment)
{
    g_autofree char *self = self_path();
    const char *python = g_getenv("PYTHON_EXEC");
    if (python && !g_str_equal(python, self))
        environment = g_environ_setenv(environment, "CKPTFS_PYTHON_EXEC", python, true);
    return g_environ_setenv(environment, "PYTHON_EXEC", self, true);
}

char **run_environment(const struct run_facts *facts, char *const *command)
{
    g_autofree char *job = json_dumps(facts->job, JSON_COMPACT);
    char **environment = g_environ_setenv(g_get_environ(), "CKPTFS_RESUME", facts->resume, true);
    environment = g_environ_setenv(environment, "CKPTFS_RUN", facts->run, true);
    environment = g_environ_setenv(environment, "CKPTFS_JOB", job, true);
    if (facts->preload)
        environment = add_library(environment);
    return restarts_workers(command) ? come_between(environment) : environment;
}

json_t *run_enclosing_job(const char *run)
{
    const char *job = g_getenv("CKPTFS_JOB");
    return job && g_strcmp0(g_getenv("CKPTFS_RUN"), run) == 0 ? json_loads(job, 0, NULL) : NULL;
}

char **run_as_worker(char *const *words)
{
    const char *run = g_getenv("CKPTFS_RUN");
    if (!run || !g_str_equal(words[0], "-u"))
        return NULL;
    /* The first word of torchrun's own command line is the Python that it would have used. */
    g_autofree char *file = g_strdup_printf("/proc/%d/cmdline", getppid());
    g_autofree char *python = g_strdup(g_getenv("CKPTFS_PYTHON_EXEC"));
    if (!python && !g_file_get_contents(file, &python, NULL, NULL))
        return NULL;
    GPtrArray *line = g_ptr_array_new();
    for (const char *const *word = (const char *[]){"run", run, "--", python, NULL}; *word; word++)
        g_ptr_array_add(line, g_strdup(*word));
    for (; *words; words++)
        g_ptr_array_add(line, g_strdup(*words));
    g_ptr_array_add(line, NULL);
    return (char **)g_ptr_array_free(line, false);
}
