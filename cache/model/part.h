/* The life of a unit that holds this node's part of a save. It is sealed like any save, submitted
 * to a round as its `sending`, and once the round has committed, replaced by the union of all
 * parts. All are called locked. */
#pragma once

#include "cache/model/membership.h"

/* A key that is equal for all saves that the same nodes write. The caller frees it. */
char *part_series_key(const struct unit *unit);
/* The save as this node would tell others of it. The caller frees it. */
struct notice *part_notice(const struct unit *unit, enum notice_state state);

/* Queues the sealed part for upload in this round. */
void part_submit(struct cache *cache, struct unit *unit, const struct token *round);
/* Whether it has sealed other files since it submitted. */
bool part_has_changed(const struct unit *unit);
/* Whether its part is in the unit's record, so that the tree should show the union instead. */
bool part_has_landed(const struct unit *unit);
/* Ends the submission if `record`, read after it was made, shows that its round is over. A part
 * that has landed stays submitted until part_absorb(). */
void part_learn(struct cache *cache, struct unit *unit, const struct record *record);
/* The union has taken the place of `part`, whose later pin and pointers are carried over. */
void part_absorb(struct cache *cache, struct unit *unit, const struct manifest *part,
                 enum reason reason);

/* Whether a directory that holds no tensor data here is a save on the board. Without peers, it
 * must also be `provisional`. Borrowed. */
const struct notice *part_expected(struct cache *cache, const char *directory, const char *name,
                                   bool provisional);
