/* A scratch directory for each test, and saves described in one line.
 *
 * A description is paths separated by spaces, made in that order, each later than the one before.
 * "NAME/" is a directory and "NAME->TARGET" a symlink. A file gets valid contents for its name,
 * unless it is followed by "=TEXT" or by "<FILE" for a file in real/. Before a path, "~" makes it
 * inherited, "!" replaced and "?" a stub. */
#pragma once

#include "formats/classify.h"
#include "formats/inspect.h"
#include "tests/unit/unit.h"

#define SCENE_TEST(test) cmocka_unit_test_setup_teardown(test, scene_setup, scene_teardown)

int scene_setup(void **state);
int scene_teardown(void **state);

int scene_fd(void);
/* Empties the directory first. */
void scene_make(const char *description);
void scene_write(const char *path, const void *data, size_t length);
void scene_truncate(const char *path, int64_t length);
GBytes *scene_real_file(const char *name);
/* `entries` are names separated by spaces, which all get these contents, uncompressed. */
void scene_write_zip(const char *path, const char *entries, GBytes *contents);
/* A torch.save zip that holds this pickle and no storage. */
void scene_write_torch_zip(const char *path, const void *pickle, size_t length);

/* Of the save that the entry `name` belongs to. */
void scene_inspect(const char *name, const char *previous_layout, struct inspection *inspection);

/* Joined by spaces. */
char *scene_join(const GPtrArray *names);
