/* Tells processes apart, even once an id has been used again. Thread-safe. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* The same number for all threads of one process, and for no other process since the boot. 0 if it
 * cannot be told, as for a thread in a PID namespace that this one cannot see. */
uint64_t process_of_thread(pid_t thread);
/* 0 if it has none, or has ended. */
uint64_t process_parent(uint64_t process);
/* The thread's supplementary groups, separated by spaces; empty if they cannot be told. The caller
 * frees them. */
char *process_groups(pid_t thread);
bool process_is_running(uint64_t process);
/* For a thread that is blocked in a system call: false if that call cannot create a name. It is
 * true where this process may not inspect the thread. */
bool process_may_be_creating(pid_t thread);
