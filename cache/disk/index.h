/* The index: text values under text keys, in LMDB. Changes collect in memory, where index_get()
 * sees them at once. index_flush() writes them together, so that nobody waits for a sync while
 * holding a lock. Thread-safe. Keys are at most 500 bytes. */
#pragma once

#include <glib.h>
#include <stdbool.h>

#include "base/error.h"

struct index;

/* Whether every entry can be read and matches its checksum, or there is no index yet. LMDB trusts
 * its file and may crash on a damaged one, so this forks: call it before there are threads. */
bool index_is_sound(const char *directory);

int index_open(const char *directory, struct index **index, struct error *error);
/* Discards what was not flushed. */
void index_close(struct index *index);

/* Copies both. A NULL value deletes. */
void index_put(struct index *index, const char *key, const char *value);
/* NULL, or a string that the caller frees. */
char *index_get(struct index *index, const char *key);
void index_delete_prefix(struct index *index, const char *prefix);

/* Visits flushed entries until `visit` fails. */
typedef int index_visitor(void *context, const char *key, const char *value, struct error *error);
int index_visit(struct index *index, const char *prefix, index_visitor *visit, void *context,
                struct error *error);

/* Blocks until every earlier change is durable. After a failure they stay queued, and the next
 * call writes them all again. Only one thread at a time may flush. */
G_GNUC_WARN_UNUSED_RESULT int index_flush(struct index *index, struct error *error);
