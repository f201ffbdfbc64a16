/* The command of `ckptfs run`, and the signals that are meant for it. There is one in a process. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

/* From here on, signals no longer end this process. They are passed on while the command runs. */
void child_catch_signals(void);
/* The last signal that asked for a stop (TERM, INT, HUP or QUIT), or 0. */
int child_stop_signal(void);
/* Whether there has been one. */
bool child_is_unwanted(void);
/* Whether the user has pressed Ctrl-C since the command ended. */
bool child_was_abandoned(void);

/* A command that cannot be run says why, and exits with 126 or 127 as in a shell. It gets SIGTERM
 * if this process dies. */
int child_start(char *const *words, char *const *environment, struct error *error);
/* A shell dies of SIGTERM and leaves its trainer running. So after a stop, this sends SIGTERM to
 * the processes that the command has left, and is false until they have ended too. */
bool child_has_ended(void);
/* Call it once the command has ended, and before starting any other program. Returns whether some
 * of its processes are still running. */
bool child_release_orphans(void);
/* Blocks until the command has ended, or with `or_stop` until a stop has been asked for. */
void child_await(bool or_stop);
/* Its exit status, or 128 plus the signal that killed it. */
int child_status(void);
