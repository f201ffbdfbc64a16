/* Tells rank 0 which files this node has. These block, and no lock may be held. */
#pragma once

#include "cache/peers/run.h"

/* Reports the files that have been closed. If rank 0 cannot be reached, it returns false once this
 * node's lease has run out, and report_run() goes on trying. */
bool report_now(struct shared_run *run);
/* The thread that reports what no call is waiting for, until the run is stopping. */
void *report_run(void *context);
