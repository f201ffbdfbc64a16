/* A node's requests to rank 0. Every reply brings the changes that the node has yet to make, and it
 * has made them when the call returns. They block, and no lock but `reporting` may be held. */
#pragma once

#include "cache/peers/run.h"

/* Takes `request`, and sends it once. Returns the errno of the reply, or PEER_UNREACHABLE with no
 * reply. The caller owns `*reply`, which is untrusted, even after a failure. */
int contact_ask(struct shared_run *run, json_t *request, json_t **reply, struct error *error);

/* The attempts of one call. Zero it. */
struct attempts {
    unsigned count;
    int64_t began;
};

/* Call before each attempt, with the result of the last in `*rc`. It pauses and returns true while
 * a node is out of touch but may be back soon. Otherwise `*rc` is the call's result, which is
 * PEER_UNREACHABLE if time has run out. */
bool contact_should_try(struct shared_run *run, struct attempts *attempts, int *rc);
/* contact_ask(), for as long as that. `request` is borrowed. */
int contact_insist(struct shared_run *run, const json_t *request, json_t **reply);

/* For people: which node is out of touch, or NULL. The caller frees it. It does not block, and may
 * be called locked. */
char *contact_trouble(struct shared_run *run);

/* Call before going on without rank 0. Returns once rank 0 can no longer count on this node. */
void contact_fall_behind(struct shared_run *run);
/* The thread that waits for news, and so renews the lease, until the run is stopping. */
void *contact_listen(void *context);
