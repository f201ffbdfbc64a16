#pragma once

#include "cli/client.h"

/* A mount that is in use, and so stays as it was. */
#define UNMOUNT_IN_USE (-ETXTBSY)

/* Drains, unmounts, and waits for the daemon to exit. `client` is located at the mountpoint. It
 * leaves the working directory first. */
int unmount(const struct client *client, int64_t timeout, struct error *error);
