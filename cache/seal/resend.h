/* A store cannot append, so a loose file that changes is sent whole again. These limit how often.
 * Both are called locked, for a unit that has a sealed generation, with the size that its file has
 * now. */
#pragma once

#include "cache/model/unit.h"

/* When its next generation may be sealed, on the steady clock. */
int64_t resend_time(const struct unit *unit, uint64_t size);
/* Call just before that generation replaces `sealed`. */
void resend_note(struct unit *unit, uint64_t size);
