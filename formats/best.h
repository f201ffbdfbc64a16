/* Which checkpoints a framework records as its best. Their names are added to `names`, a set. */
#pragma once

#include <glib.h>

#include "formats/pickle.h"

/* From trainer_state.json, of any size. Fails only if the disk does. */
int best_of_trainer(int fd, GHashTable *names);
/* From the state of Lightning's ModelCheckpoint callbacks. */
void best_of_lightning(const struct pickle *pickle, GHashTable *names);
