#include "cli/child.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/scope.h"
#include "base/text.h"

/* Helpers such as a logger's service end soon after the program that started them. */
#define LINGER (2 * SECOND)
#define POLL (10 * MILLISECOND)

static const int passed_on[] = {SIGTERM, SIGINT,  SIGHUP,  SIGQUIT,
                                SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU};

static volatile sig_atomic_t child; /* 0 before it starts, and once it has been reaped */
static volatile sig_atomic_t status = -1;
static volatile sig_atomic_t stop_signal;
static volatile sig_atomic_t abandoned;
static sigset_t caught;
static volatile sig_atomic_t adopting; /* orphans, which it then reaps */

static void on_signal(int number, siginfo_t *info, G_GNUC_UNUSED void *context)
{
    int saved = errno;
    int how;
    for (pid_t ended; number == SIGCHLD && adopting && (ended = waitpid(-1, &how, WNOHANG)) > 0;) {
        if (ended != child)
            continue;
        child = 0;
        status = WIFSIGNALED(how) ? 128 + WTERMSIG(how) : WEXITSTATUS(how);
    }
    bool from_key = number == SIGINT || number == SIGQUIT;
    if (from_key || number == SIGTERM || number == SIGHUP)
        stop_signal = number;
    abandoned |= from_key && status >= 0;
    /* A terminal sends its keys' signals to the command too. */
    if (number != SIGCHLD && child && !(from_key && info->si_code == SI_KERNEL))
        kill(child, number);
    errno = saved;
}

void child_catch_signals(void)
{
    sigemptyset(&caught);
    sigaddset(&caught, SIGCHLD);
    /* One that is ignored, as under nohup, stays so for the command. */
    for (size_t i = 0; i < G_N_ELEMENTS(passed_on); i++) {
        struct sigaction before;
        if (sigaction(passed_on[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
            sigaddset(&caught, passed_on[i]);
    }
    struct sigaction action = {
        .sa_sigaction = on_signal, .sa_mask = caught, .sa_flags = SA_SIGINFO | SA_RESTART};
    for (int number = 1; number < SIGRTMIN; number++)
        if (sigismember(&caught, number) == 1)
            sigaction(number, &action, NULL);
}

int child_stop_signal(void)
{
    return stop_signal;
}

bool child_is_unwanted(void)
{
    return stop_signal != 0;
}

bool child_was_abandoned(void)
{
    return abandoned;
}

G_GNUC_NORETURN static void become_command(char *const *words, char *const *environment,
                                           const sigset_t *mask, pid_t parent)
{
    for (int number = 1; number < SIGRTMIN; number++)
        if (sigismember(&caught, number) == 1)
            (void)signal(number, SIG_DFL);
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && getppid() != parent)
        _exit(128 + SIGTERM);
    sigprocmask(SIG_SETMASK, mask, NULL);
    execvpe(words[0], words, environment);
    int failure = errno;
    (void)fprintf(stderr, "ckptfs: cannot run %s: %s\n", text_printable(words[0]),
                  g_strerror(failure));
    _exit(failure == ENOENT ? 127 : 126);
}

int child_start(char *const *words, char *const *environment, struct error *error)
{
    sigset_t usual;
    sigprocmask(SIG_BLOCK, &caught, &usual);
    pid_t parent = getpid();
    (void)prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t forked = stop_signal ? -EINTR : or_errno(fork());
    if (forked == 0)
        become_command(words, environment, &usual, parent);
    child = MAX(forked, 0);
    adopting = forked > 0;
    sigprocmask(SIG_SETMASK, &usual, NULL);
    return forked < 0 ? error_system(error, forked, "cannot start %s", words[0]) : 0;
}

/* Returns how many orphans there are. With `stop`, each gets SIGTERM once. */
static unsigned visit_orphans(bool stop)
{
    static GHashTable *told;
    told = told ?: g_hash_table_new(NULL, NULL);
    g_autofree char *path = g_strdup_printf("/proc/self/task/%d/children", getpid());
    g_autofree char *text = NULL;
    sigset_t usual;
    /* None is reaped meanwhile, so no other process can have its id. */
    sigprocmask(SIG_BLOCK, &caught, &usual);
    unsigned count = 0;
    char *next = g_file_get_contents(path, &text, NULL, NULL) ? text : "";
    for (long pid; (pid = strtol(next, &next, 10)) > 0; count++)
        if (stop && g_hash_table_add(told, GINT_TO_POINTER(pid)))
            kill((pid_t)pid, SIGTERM);
    sigprocmask(SIG_SETMASK, &usual, NULL);
    return count;
}

bool child_has_ended(void)
{
    return status >= 0 && (!stop_signal || abandoned || visit_orphans(true) == 0);
}

bool child_release_orphans(void)
{
    for (int64_t waited = 0; visit_orphans(false) > 0 && waited < LINGER; waited += POLL)
        clock_sleep(POLL);
    bool any = visit_orphans(false) > 0;
    adopting = false;
    return any;
}

void child_await(bool or_stop)
{
    sigset_t usual;
    sigprocmask(SIG_BLOCK, &caught, &usual);
    sigset_t waiting = usual;
    sigdelset(&waiting, SIGCHLD);
    while (status < 0 && !(or_stop && stop_signal))
        sigsuspend(&waiting);
    sigprocmask(SIG_SETMASK, &usual, NULL);
}

int child_status(void)
{
    return status;
}
