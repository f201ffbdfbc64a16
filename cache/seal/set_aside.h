/* Torn saves are moved to held/, because frameworks resume from the highest number unchecked. */
#pragma once

#include "cache/model/unit.h"

/* Whether whoever asked may take `path` out of the tree. It is asked with no lock held. */
struct removal_check {
    bool (*allows)(void *context, const char *path); /* NULL allows all */
    void *context;
};

/* Not locked. Sets aside every torn save under `path`. Where one overwrote a sealed generation,
 * that comes back in its place. */
int aside_torn(struct cache *cache, const char *path, struct removal_check check,
               struct error *error);
/* Not locked. The same for a part of a save, or a save that lost a conflict; it does nothing to
 * others. The archive's version takes its place. UNIT_CHANGED while it is being written or sent. */
int aside_own(struct cache *cache, struct unit *unit, const char *why, struct error *error);
/* Not locked. Sets aside only the torn saves that overwrote a sealed generation. */
void aside_torn_overwrites(struct cache *cache);
/* Locked. If `folder` in held/ is a save that was set aside and the index lacks it, adds it. */
void aside_adopt(struct cache *cache, const char *folder);
/* Not locked. Moves one back. -EEXIST if its name is taken. */
int aside_restore(struct cache *cache, struct unit *unit);
