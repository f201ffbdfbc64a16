#include "fs/control/tasks.h"

#include <poll.h>

#include "base/clock.h"
#include "base/path.h"
#include "base/scope.h"

/* A task that comes later than this after its group has joined was not started with it. */
#define LATENESS (10 * MINUTE)
#define POLL (50 * MILLISECOND)

struct group {
    bool has_joiner;
    int64_t joined_at; /* 0 until the rest is known */
    int code;
    struct error error;
    json_t *result;
};

struct task {
    struct cache *cache;
    char *run;
    const char *job;
    json_int_t depth;
    int socket;
    struct group *group; /* a reference */
    bool ended;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards these, and what they point to */
static GSList *tasks;
static bool transient;

/* Its thread may not have noticed yet that the client has gone. */
static bool is_attached(const struct task *task)
{
    return poll(&(struct pollfd){task->socket, POLLRDHUP, 0}, 1, 0) == 0;
}

static bool is_running(const struct task *task)
{
    return !task->ended && task->group->code == 0 && is_attached(task);
}

static void group_clear(void *item)
{
    json_decref(((struct group *)item)->result);
}

/* Joining would end the job of a command that is running. */
static int find_group(const struct task *task, struct group **group, struct error *error)
{
    for (const GSList *at = tasks; at; at = at->next) {
        const struct task *other = at->data;
        bool same_run = g_str_equal(other->run, task->run);
        if (!path_overlaps(other->run, task->run) || (same_run && other->depth != task->depth) ||
            !is_running(other))
            continue;
        int64_t joined_at = other->group->joined_at;
        if (!same_run || !g_str_equal(other->job, task->job) ||
            (joined_at && clock_steady() - joined_at > LATENESS))
            return error_set(error, -EBUSY,
                             "another `ckptfs run` is using /%s on this node; wait for it to end",
                             other->run);
        *group = other->group;
    }
    return 0;
}

int task_attach(struct cache *cache, const char *run, json_t *options, int socket, bool is_guest,
                struct task **task, struct error *error)
{
    struct task new = {.cache = cache, .run = (char *)run, .socket = socket};
    int mounted;
    if (json_unpack(options, "{ss sI sb}", "job", &new.job, "depth", &new.depth, "mounted",
                    &mounted) < 0)
        return error_set(error, -EPROTO, "the request is malformed");
    {
        LOCK_SCOPE(&lock);
        int rc = find_group(&new, &new.group, error);
        if (rc < 0)
            return rc;
        new.group =
            new.group ? g_atomic_rc_box_acquire(new.group) : g_atomic_rc_box_new0(struct group);
        new.run = g_strdup(run);
        *task = g_memdup2(&new, sizeof new);
        tasks = g_slist_prepend(tasks, *task);
        transient |= mounted && !is_guest;
    }
    cache_count_commands(cache, run, 1);
    return 0;
}

/* Returns 1 if this task is to join, 0 if another is joining, and -1 once one has. */
static int take_turn(struct group *group)
{
    LOCK_SCOPE(&lock);
    if (group->joined_at || group->has_joiner)
        return group->joined_at ? -1 : 0;
    group->has_joiner = true;
    return 1;
}

int task_join(struct task *task, const struct cache_watch *watch, json_t **result,
              struct error *error)
{
    struct group *group = task->group;
    int turn;
    while ((turn = take_turn(group)) == 0) {
        int rc = watch->report(watch->context, &(struct cache_progress){"joining", 0, 0});
        if (rc == -ECANCELED)
            return error_system(error, rc, "stopped joining");
        clock_sleep(POLL);
    }
    int rc = turn > 0 ? cache_join(task->cache, task->run, watch, result, error) : 0;
    LOCK_SCOPE(&lock);
    if (turn > 0) {
        *group = (struct group){false, clock_steady(), rc, *error, json_deep_copy(*result)};
    } else {
        *result = json_deep_copy(group->result);
        *error = group->error;
    }
    return group->code;
}

bool task_end(struct task *task)
{
    if (!task->ended)
        cache_count_commands(task->cache, task->run, -1);
    LOCK_SCOPE(&lock);
    task->ended = true;
    for (const GSList *at = tasks; at; at = at->next)
        if (g_str_equal(((struct task *)at->data)->run, task->run) && is_running(at->data))
            return false;
    return true;
}

void task_detach(struct task *task)
{
    task_end(task);
    LOCK_SCOPE(&lock);
    tasks = g_slist_remove(tasks, task);
    g_atomic_rc_box_release_full(task->group, group_clear);
    g_free(task->run);
    g_free(task);
}

static int count_attached(void)
{
    int count = 0;
    for (const GSList *at = tasks; at; at = at->next)
        count += is_attached(at->data);
    return count;
}

json_t *tasks_describe(void)
{
    LOCK_SCOPE(&lock);
    return json_pack("{si sb}", "count", count_attached(), "transient", transient);
}

bool tasks_own_mount(void)
{
    LOCK_SCOPE(&lock);
    return transient && count_attached() > 0;
}
