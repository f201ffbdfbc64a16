/* Replaces the clocks of base/clock.h at link time. They move only when they are told to, or when
 * the code under test sleeps or waits. */
#pragma once

#include "base/clock.h"

/* Sets both clocks to their starting values. `while_waiting` is called in every sleep or wait, with
 * the wait's mutex released, to do what other threads would have done meanwhile. */
void fake_clock_reset(void (*while_waiting)(void));
void fake_clock_advance(int64_t duration);
