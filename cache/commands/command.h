/* What the commands of commands.h have in common. None of these is called locked. */
#pragma once

#include "cache/commands.h"
#include "cache/commands/access.h"
#include "cache/fetch/fetch.h"
#include "cache/job/wait.h"
#include "cache/model/unit.h"

/* A command in progress, whose watch is told of `progress` during every wait. */
struct command {
    struct cache *cache;
    const struct cache_watch *watch;
    struct cache_progress progress;
    struct fetch_patience patience;
    bool frees_space; /* so it goes on when there is no room to list what is only in the archive */
};

void command_begin(struct command *command, struct cache *cache, const struct cache_watch *watch,
                   const char *activity);
/* Tells the watch. A negative errno ends the command. */
int command_report(struct command *command);

/* Whether the client set that option. */
bool command_has_flag(const struct command *command, const char *option);

/* Tells the user something about `path`. */
void command_warn(struct command *command, const char *path, const char *format, ...)
    G_GNUC_PRINTF(3, 4);
/* Tells the user of the torn and doubtful saves under `path` that were saved after `since`, a value
 * of `order`. Returns how many there are. */
unsigned command_warn_of_flaws(struct command *command, const char *path, int64_t since);

/* Tells the user if other tools' saves lie under `path`, and returns whether they do. Call
 * command_look() first. */
bool command_warn_of_foreign(struct command *command, const char *path);

/* Fills in the directories around `path` and takes note of the latest changes. */
int command_look(struct command *command, const char *path, struct error *error);
/* The same, then waits for what is settling, and gives the whole units that `path` stands for,
 * oldest first, as far as `access` allows. The caller unrefs them, even after a failure. With
 * `saves_only`, loose files are left out. -ENOENT, saying why, if there is none. */
int command_select(struct command *command, const char *path, bool saves_only, enum access access,
                   GPtrArray **units, struct error *error);
/* Sets aside the torn saves under `path` that the caller could remove. */
int command_set_aside(struct command *command, const char *path, struct error *error);
/* -EROFS on a read-only mount. */
int command_need_writable(const struct cache *cache, struct error *error);
json_t *command_totals(size_t items, uint64_t bytes);

/* `left` may be NULL. */
int command_await(struct command *command, const char *path, enum goal goal, json_t **left,
                  struct error *error);
