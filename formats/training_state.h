/* Whether a save can be resumed from, or holds weights alone. For examination.c. */
#pragma once

#include "formats/inspect.h"
#include "formats/pickle.h"

/* What a file's path says, from the save's member down. TRAINING_STATE_ABSENT also for files that
 * are too small a thing to hold an optimizer, such as a config. */
enum training_state training_state_of_path(const char *path);
/* What the pickle of a torch.save says. */
enum training_state training_state_of_pickle(const struct pickle *pickle);
/* The counters that a training loop saved beside its weights. */
struct progress training_progress(const struct pickle *pickle);
