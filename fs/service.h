/* Reports the daemon's state to a service manager such as systemd. */
#pragma once

#include <glib.h>

/* Sends assignments such as "READY=1" to NOTIFY_SOCKET, if that is set. */
void service_notify(const char *format, ...) G_GNUC_PRINTF(1, 2);
