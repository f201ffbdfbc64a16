/* How a store differs from what store.h asks of it, as found out from its replies. The store makes
 * up for each quirk as far as it can. Any thread may call, and a quirk is never unlearned. */
#pragma once

#include <stdbool.h>

enum store_quirk {
    /* Options that a request can do without. They are dropped in this order. */
    QUIRK_NO_WHOLE_CHECKSUM,
    QUIRK_NO_PART_CHECKSUMS,
    QUIRK_NO_CHECKSUMS,
    QUIRK_NO_SOURCE_CONDITION,
    QUIRK_NO_TAGS,
    QUIRK_CONDITIONS_ON_PUT_ONLY,

    QUIRK_REFUSES_CONDITIONS,
    QUIRK_IGNORES_CONDITIONS,
    QUIRK_BARE_ETAGS,
    QUIRK_IGNORES_CHECKSUMS,
    QUIRK_NEEDS_MD5,
    QUIRK_NO_COPIES,
    QUIRK_NO_PART_COPIES,
    QUIRK_KEEPS_VERSIONS,
    QUIRK_BILLS_DELETED,
    QUIRK_LISTS_EMPTIED,
    QUIRK_COUNT,
};

struct quirk_text {
    const char *topic;  /* a check of `doctor` */
    const char *effect; /* follows the store's name */
    bool warns;         /* the user loses something by it */
};

extern const struct quirk_text quirk_texts[QUIRK_COUNT];

struct store;

bool store_has(const struct store *store, enum store_quirk quirk);
/* Logs it, the first time. */
void store_learn(struct store *store, enum store_quirk quirk);

/* Whether several nodes may write to it at once. */
bool store_has_conditions(const struct store *store);
/* Whether a copy may have to pass through this node. */
bool store_relays_copies(const struct store *store);
/* Whether copying an object and deleting the original costs more than its requests. */
bool store_moves_are_dear(const struct store *store);
