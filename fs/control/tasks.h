/* A *task* is one `ckptfs run`, for as long as its connection lasts. The tasks that a launcher
 * starts together on a node form a *group*, which joins the job once. The exchange is:
 *
 *   1. The client sends CONTROL_TASK, with the options of `join` and {depth, mounted}. `depth`
 * counts the tasks of this run that enclose it. `mounted` makes the mount *transient*: the last
 * task to leave will unmount it. The reply comes at once.
 *   2. A second reply has the outcome of joining.
 *   3. The client sends {} when its command has ended. The reply is {last}: whether no other
 * command is running in the run on this node.
 *   4. The client hangs up.
 *
 * There is one mount in a process, so the state is static. Any thread may call, holding no lock. */
#pragma once

#include "cache/commands.h"

struct task;

/* `socket` and `options` must last until task_detach(). */
int task_attach(struct cache *cache, const char *run, json_t *options, int socket, bool is_guest,
                struct task **task, struct error *error);
/* Blocks, as cache_join() does. */
int task_join(struct task *task, const struct cache_watch *watch, json_t **result,
              struct error *error);
/* Returns `last`. */
bool task_end(struct task *task);
void task_detach(struct task *task);

/* For `status`: {count, transient}. */
json_t *tasks_describe(void);
/* Whether a task is still to unmount. */
bool tasks_own_mount(void);
