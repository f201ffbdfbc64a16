#pragma once

#include <stdbool.h>
#include <stdint.h>

#define MAX_WRITERS 64

/* The processes that made a save's files, as base/process.h numbers them. 0 stands for one that
 * could not be told. */
struct writers {
    uint64_t processes[MAX_WRITERS];
    unsigned count;
};

/* Makes the set if it is NULL; free it with g_free(). Those past MAX_WRITERS are left out. */
void writers_add(struct writers **writers, uint64_t process);
/* These accept NULL. */
bool writers_have(const struct writers *writers, uint64_t process);
/* Whether one known process is in both. */
bool writers_overlap(const struct writers *left, const struct writers *right);
