/* Files such as `latest`, whose text names checkpoints beside them. classify_pointer_target()
 * finds which of those is there. */
#pragma once

#include <glib.h>
#include <stdbool.h>
#include <stdint.h>

/* Larger files are never pointers. */
#define POINTER_MAX_SIZE (256 * 1024)

/* Whether a file of this name can be one: latest, last_checkpoint, best_step.txt and the like. */
bool pointer_has_name(const char *name);

/* The names of the siblings that the file `name` may refer to, newest or likeliest first; none if
 * `text` makes no sense. A name is a member of the checkpoint meant. The caller unrefs it. */
GPtrArray *pointer_targets(const char *name, GBytes *text);
/* The step that the text consists of, or -1. */
int64_t pointer_step(const char *name, GBytes *text);

/* The text of the file, or NULL unless it has a pointer's name and size and can be read. */
GBytes *pointer_read(int directory_fd, const char *name);
