/* Finds out whether a manifest's objects still exist, and in which storage class. Lifecycle rules
 * move and delete objects without updating the record. */
#pragma once

#include "backends/archive/archive.h"

struct whereabouts {
    bool present;
    bool cold;
    enum store_class storage;
    enum store_restore restore;
};

enum object_query_depth {
    /* Lists each directory that has objects. Of the objects whose state the listing leaves unclear,
     * the largest gets a head request. The others get one only if that reply contradicts the
     * listing. */
    QUERY_QUICK,
    QUERY_THOROUGH, /* a request for each object */
};

struct object_query {
    const char *directory; /* of the record */
    const struct manifest *manifest;
    const struct listing *listing; /* of that directory, to save requests; may be NULL */
    enum object_query_depth depth;
};

/* Blocks on the store. `*found` has an item for each entry, and the caller frees it. */
int object_status_find(struct store *store, const struct object_query *query,
                       struct whereabouts **found, struct error *error);

enum object_status_signs {
    SIGN_COLD = 1,
    SIGN_GONE = 2,
};

/* Returns the signs that `query->listing` shows, without any request. The listing
 * may be older than the manifest, so they are only hints. */
unsigned object_status_signs(const struct object_query *query);
