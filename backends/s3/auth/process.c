/* credential_process: a program, run without a shell, that prints credentials. */
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>

#include "backends/s3/auth/chain.h"
#include "base/clock.h"
#include "base/scope.h"
#include "base/text.h"

#define POLL_MILLISECONDS 20

enum {
    OUTPUT,
    ERRORS,
    STREAMS
};

struct child {
    GPid pid;
    int status;
    struct pollfd pipes[STREAMS];
    GString *text[STREAMS];
};

/* Starts the program in its own process group, so that its children can be killed with it. It does
 * not inherit the daemon's blocked and ignored signals. */
static void prepare_child(void *context G_GNUC_UNUSED)
{
    setpgid(0, 0);
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

/* Whether there was anything to read. */
static bool read_some(struct child *child, int milliseconds)
{
    if (poll(child->pipes, STREAMS, milliseconds) <= 0)
        return false;
    for (int i = 0; i < STREAMS; i++) {
        if (!child->pipes[i].revents)
            continue;
        char buffer[4096];
        ssize_t count = read(child->pipes[i].fd, buffer, sizeof buffer);
        if (count > 0)
            g_string_append_len(child->text[i], buffer, count);
        else if (count == 0)
            child->pipes[i].fd = -1;
    }
    return true;
}

/* Waits for the program to exit rather than for its pipes to close, because an agent that it
 * started may keep them open. */
static int await_exit(struct child *child, const struct s3_asker *asker)
{
    int64_t deadline = clock_steady() + asker->timeout;
    bool exited = false;
    int rc = 0;
    while (rc == 0) {
        exited = exited || waitpid(child->pid, &child->status, WNOHANG) != 0;
        if (!read_some(child, exited ? 0 : POLL_MILLISECONDS) && exited)
            return 0;
        if (child->text[OUTPUT]->len + child->text[ERRORS]->len > S3_MAX_ANSWER)
            rc = -EFBIG;
        else if (asker->pace->cancelled)
            rc = -ECANCELED;
        else if (clock_steady() > deadline)
            rc = -EAGAIN;
    }
    if (!exited) {
        kill(-child->pid, SIGKILL);
        TEMP_FAILURE_RETRY(waitpid(child->pid, NULL, 0));
    }
    return rc;
}

static int report_failure(const struct child *child, const char *origin, struct error *error)
{
    char *errors = g_strstrip(child->text[ERRORS]->str);
    const char *last_break = strrchr(errors, '\n');
    g_autofree char *shown = text_printable(last_break ? last_break + 1 : errors);
    bool exited = WIFEXITED(child->status);
    return error_set(
        error, -EACCES, "%s %s %d%s%.300s", origin, exited ? "exited with" : "was killed by signal",
        exited ? WEXITSTATUS(child->status) : WTERMSIG(child->status), *shown ? ": " : "", shown);
}

int s3_process_ask(const struct s3_source *source, const struct s3_asker *asker,
                   struct s3_credentials **credentials, struct error *error)
{
    GPid pid;
    auto_close int output_fd = -1;
    auto_close int errors_fd = -1;
    g_autoptr(GError) failure = NULL;
    if (!g_spawn_async_with_pipes(
            "/", source->command, NULL,
            G_SPAWN_SEARCH_PATH | G_SPAWN_DO_NOT_REAP_CHILD | G_SPAWN_CLOEXEC_PIPES, prepare_child,
            NULL, &pid, NULL, &output_fd, &errors_fd, &failure)) {
        g_autofree char *shown = text_printable(failure->message);
        return error_set(error, failure->code == G_SPAWN_ERROR_FORK ? -EAGAIN : -EACCES,
                         "cannot run %s: %s", source->origin, shown);
    }

    g_autoptr(GString) output = g_string_new("");
    g_autoptr(GString) errors = g_string_new("");
    struct child child = {
        pid, 0, {{output_fd, POLLIN, 0}, {errors_fd, POLLIN, 0}}, {output, errors}};
    int rc = await_exit(&child, asker);
    if (rc == -EFBIG)
        return error_set(error, -EACCES, "%s printed more than 64 KiB", source->origin);
    if (rc < 0)
        return error_set(error, rc, "%s did not finish within --archive-timeout", source->origin);
    if (child.status != 0)
        return report_failure(&child, source->origin, error);
    return s3_credentials_parse(output, true, source->origin, credentials, error);
}
