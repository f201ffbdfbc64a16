/* A bundle is one object with copies of many records of a directory, so that a new node can list a
 * long run in a few requests. It is only a cache: a copy counts only while the listing shows its
 * record with the same ETag and size. So a bundle may be stale, lost or written by several nodes.
 * All of these block on the store. */
#pragma once

#include "backends/archive/record.h"

/* The subfolder of a directory's records that holds its bundles. */
#define BUNDLE_FOLDER "bundles"
/* Fewer records than this are read one by one, and are not worth a new bundle. */
#define BUNDLE_FROM 8

/* `wanted` maps the keys of records to their listed objects. Adds those that the bundles have to
 * `found`, which owns its keys and records. Fails only if the store cannot be reached. */
int bundle_read(struct store *store, const char *directory, GHashTable *wanted, GHashTable *found,
                struct error *error);
/* Stores `records`, which are as the store has them, and merges small bundles. */
int bundle_add(struct store *store, const char *directory, const GPtrArray *records,
               struct error *error);
int bundle_remove_all(struct store *store, const char *directory, struct error *error);
