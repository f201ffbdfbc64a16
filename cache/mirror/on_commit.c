#include "cache/mirror/on_commit.h"

#include <signal.h>
#include <sys/wait.h>

#include "base/log.h"
#include "cache/mirror/mirror.h"

#define MAX_WAITING 1000
#define POLL (100 * MILLISECOND)

void hook_note_commit(struct cache *cache, const struct unit *unit)
{
    if (!cache->config->on_commit || unit_is_removed(unit))
        return;
    g_autofree char *path = unit_path(cache, unit);
    if (cache->mirror->commits.length < MAX_WAITING)
        g_queue_push_tail(&cache->mirror->commits,
                          g_build_filename(cache->config->mountpoint, path, NULL));
    else
        log_warning("--on-commit is not run for %s: %d others are waiting", path, MAX_WAITING);
}

/* Resets the umask and the signals that the daemon changed for itself. */
static void prepare_child(void *unused G_GNUC_UNUSED)
{
    setsid();
    umask(022);
    (void)signal(SIGIO, SIG_DFL);
    (void)signal(SIGPIPE, SIG_DFL);
    (void)signal(SIGHUP, SIG_DFL);
    dup2(STDERR_FILENO, STDOUT_FILENO);
}

static void run(struct cache *cache, char *path)
{
    g_autoptr(GPtrArray) words = g_ptr_array_new();
    for (char **word = cache->config->on_commit; *word; word++)
        g_ptr_array_add(words, *word);
    g_ptr_array_add(words, path);
    g_ptr_array_add(words, NULL);
    g_auto(GStrv) environment = g_environ_unsetenv(g_get_environ(), "NOTIFY_SOCKET");

    g_autoptr(GError) failure = NULL;
    GPid child;
    int status = 0;
    if (g_spawn_async("/", (char **)words->pdata, environment,
                      G_SPAWN_SEARCH_PATH | G_SPAWN_DO_NOT_REAP_CHILD, prepare_child, NULL, &child,
                      &failure))
        while (!cache->cancelled && waitpid(child, &status, WNOHANG) == 0)
            clock_sleep(POLL);
    if (failure)
        state_report(cache, "cannot run --on-commit for %s: %s", path, failure->message);
    else if (status != 0)
        state_report(cache, "--on-commit for %s %s %d", path,
                     WIFEXITED(status) ? "exited with" : "died of signal",
                     WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status));
}

static char *take_commit(struct cache *cache)
{
    LOCK_SCOPE(&cache->lock);
    while (!cache->cancelled &&
           (!cache->mirror->mounted || g_queue_is_empty(&cache->mirror->commits)))
        pthread_cond_wait(&cache->progress, &cache->lock);
    return g_queue_pop_head(&cache->mirror->commits);
}

void *hook_run(void *context)
{
    struct cache *cache = context;
    for (char *path; (path = take_commit(cache)); g_free(path)) {
        if (cache->cancelled)
            log_warning("--on-commit is not run for %s: the mount has stopped", path);
        else
            run(cache, path);
    }
    return NULL;
}
