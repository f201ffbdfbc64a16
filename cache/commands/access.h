/* What a guest may do to a save or a loose file, by its modes. Not called locked. */
#pragma once

#include "cache/model/unit.h"

struct command;

/* Each includes the first. */
enum access {
    ACCESS_READ,    /* every file in it */
    ACCESS_MANAGE,  /* own it, or have write permission on it */
    ACCESS_REMOVE,  /* what `rm -r` would need */
    ACCESS_RESTORE, /* manage it, and have write permission where it would go */
};

/* Always true unless the caller is a guest. */
bool access_allows(const struct command *command, const struct unit *unit, enum access access);
/* Takes the others out of `units`, and tells the watch. -EACCES if that leaves none. */
int access_filter(const struct command *command, GPtrArray *units, enum access access,
                  struct error *error);
/* Whether it allows that for every unit at or below `path`. */
bool access_allows_all(const struct command *command, const char *path, enum access access);
