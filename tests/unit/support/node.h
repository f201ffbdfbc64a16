/* A real cache in a temporary directory, with no mount and no background thread. All nodes of a
 * test share one archive in memory and the fake clock.
 *
 * A node works only when a test steps it, or while a call or command of that node waits. A helper
 * that returns no errno fails the test if it goes wrong. */
#pragma once

#include "cache/commands.h"
#include "cache/model/unit.h"
#include "tests/unit/support/fake_clock.h"
#include "tests/unit/support/memory_store.h"
#include "tests/unit/unit.h"

#define SETTLE SECOND
#define LONG_QUIET (10 * SETTLE)
#define TRASH_TIME DAY
/* The time between two rounds of steps. */
#define ROUND (100 * MILLISECOND)

struct node {
    struct cache *cache; /* NULL while it is down */
    /* `rules` may be changed at any time. At first, two saves are kept and all are mirrored. */
    struct cache_config config;
    struct memory_view view;
    int64_t room_at;
};

/* The test's `*state` is its first node, which is open. */
#define NODE_TEST(test) cmocka_unit_test_setup_teardown(test, node_setup, node_teardown)
int node_setup(void **state);
int node_teardown(void **state);

/* Opens a new, empty cache on the same archive. */
struct node *node_add(void);
/* The first three stop a node, and the last starts it again. A power cut loses no bytes here, but
 * the cache has to assume that it did. */
void node_close(struct node *node);
void node_crash(struct node *node);
void node_cut_power(struct node *node);
void node_open(struct node *node);
/* Deletes an entry of the cache's directory, such as "index", while the node is down. */
void node_lose(struct node *node, const char *name);

/* Every request to the archive after the next `requests` fails, until it is reconnected. */
void node_disconnect(struct node *node, unsigned requests);
void node_reconnect(struct node *node);

/* One pass of the sealer, and one of the scheduler. */
void node_seal(struct node *node);
void node_schedule(struct node *node);
/* Runs one queued task, listing or fetch, or returns false if there is none. */
bool node_work(struct node *node);
/* Does all of those, then again after each ROUND until `duration` has passed. */
void node_run(struct node *node, int64_t duration);
/* Lists a directory of the archive again. */
void node_list(struct node *node, const char *directory);

/* Makes this the node that works while the next call or command waits. */
struct cache *node_use(struct node *node);
/* Gives -ETIMEDOUT after a minute on the fake clock. */
int node_command(struct node *node, cache_command *command, const char *path);

/* The unit that has `path` as a member, or NULL. Borrowed. */
struct unit *node_unit(struct node *node, const char *path);

/* These describe the saves in a directory, sorted and separated by spaces, and change nothing. The
 * text lasts until the next call.
 *
 * On a node each is NAME:STATE. The state of a whole save is its tier (local, both or archive) or
 * conflict. That of any other is changed, open, blocked, torn, orphan or aside. */
const char *node_saves(struct node *node, const char *directory);
/* In the archive a current manifest is NAME, and any other NAME:STATE, such as step-1:trash. */
const char *archive_saves(const char *directory);

/* Where objects are kept that are in the trash, in a conflict, or waiting for their own key. */
#define SPARE_OBJECTS ARCHIVE_OWN "/data/"

/* The number of the archive's objects whose keys start with `prefix`. */
unsigned archive_count(const char *prefix);
/* Deletes an object without telling any node. */
void archive_lose(const char *key);
