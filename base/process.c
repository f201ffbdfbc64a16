#include "base/process.h"

#include <fcntl.h>
#include <glib.h>
#include <string.h>
#include <sys/syscall.h>

#include "base/clock.h"
#include "base/scope.h"

/* A process is its id, and above that the tick at which it started. */
#define ID_BITS 22
/* In /proc/PID/stat, counted from the field after the command's name. */
#define PARENT_FIELD 1
#define START_FIELD 19

/* One thread often makes thousands of calls in a row, and no id is reused this fast. */
#define REMEMBERED 16
#define REMEMBERED_FOR SECOND

/* How often to look at a thread that has yet to fall asleep. */
#define GLANCES 100

static char *read_about(pid_t id, const char *name)
{
    g_autofree char *path = g_strdup_printf("/proc/%d/%s", id, name);
    char *text = NULL;
    return id > 0 && g_file_get_contents(path, &text, NULL, NULL) ? text : NULL;
}

/* 0 if it cannot be read. */
static uint64_t read_field(pid_t id, unsigned field)
{
    g_autofree char *text = read_about(id, "stat");
    const char *after_name = text ? strrchr(text, ')') : NULL;
    g_auto(GStrv) fields = g_strsplit(after_name ? after_name + 2 : "", " ", -1);
    return g_strv_length(fields) > field ? g_ascii_strtoull(fields[field], NULL, 10) : 0;
}

static uint64_t identify(pid_t id)
{
    uint64_t start = read_field(id, START_FIELD);
    return start ? start << ID_BITS | (uint64_t)id : 0;
}

static pid_t id_of(uint64_t process)
{
    return (pid_t)(process & ((1U << ID_BITS) - 1));
}

uint64_t process_of_thread(pid_t thread)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct known {
        pid_t thread;
        uint64_t process;
        int64_t until;
    } remembered[REMEMBERED];
    struct known *known = &remembered[(unsigned)thread % REMEMBERED];
    int64_t now = clock_steady();
    {
        LOCK_SCOPE(&lock);
        if (known->thread == thread && now < known->until)
            return known->process;
    }
    g_autofree char *status = read_about(thread, "status");
    const char *line = status ? strstr(status, "\nTgid:") : NULL;
    uint64_t process =
        line ? identify((pid_t)g_ascii_strtoll(line + strlen("\nTgid:"), NULL, 10)) : 0;
    LOCK_SCOPE(&lock);
    *known = (struct known){thread, process, now + REMEMBERED_FOR};
    return process;
}

uint64_t process_parent(uint64_t process)
{
    return identify((pid_t)read_field(id_of(process), PARENT_FIELD));
}

bool process_is_running(uint64_t process)
{
    return process && identify(id_of(process)) == process;
}

static bool may_create(long call, char **arguments)
{
    switch (call) {
    case SYS_openat:
        return g_ascii_strtoull(arguments[2], NULL, 16) & O_CREAT;
#ifdef SYS_open
    case SYS_open:
        return g_ascii_strtoull(arguments[1], NULL, 16) & O_CREAT;
    case SYS_creat:
    case SYS_link:
    case SYS_mkdir:
    case SYS_mknod:
    case SYS_rename:
    case SYS_symlink:
#endif
    case SYS_linkat:
    case SYS_mkdirat:
    case SYS_mknodat:
    case SYS_openat2:
    case SYS_renameat:
    case SYS_renameat2:
    case SYS_symlinkat:
        return true;
    default:
        return false;
    }
}

bool process_may_be_creating(pid_t thread)
{
    for (unsigned glance = 0; glance < GLANCES; glance++) {
        g_autofree char *text = read_about(thread, "syscall");
        if (!text)
            break;
        g_auto(GStrv) words = g_strsplit(text, " ", -1);
        if (g_strv_length(words) > 3)
            return may_create(g_ascii_strtoll(words[0], NULL, 10), words + 1);
        clock_sleep(MILLISECOND);
    }
    return true;
}

char *process_groups(pid_t thread)
{
    g_autofree char *path = g_strdup_printf("/proc/%d/status", thread);
    g_autofree char *status = NULL;
    const char *line =
        g_file_get_contents(path, &status, NULL, NULL) ? strstr(status, "\nGroups:") : NULL;
    line = line ? line + strlen("\nGroups:") : "";
    return g_strstrip(g_strndup(line, strcspn(line, "\n")));
}
