/* Storage classes, and the way back from the cold ones. A directory has only STORE_STANDARD. */
#pragma once

#include <glib.h>
#include <stdbool.h>

enum store_class {
    STORE_STANDARD,
    STORE_INTELLIGENT_TIERING,
    STORE_STANDARD_IA,
    STORE_ONEZONE_IA,
    STORE_GLACIER_IR,
    STORE_GLACIER,
    STORE_DEEP_ARCHIVE,
    STORE_OTHER_CLASS,
    STORE_CLASS_COUNT,
};

enum store_restore {
    STORE_NOT_RESTORED,
    STORE_RESTORING,
    STORE_RESTORED, /* a copy can be read for some days */
};

/* How fast a restore is, and so what it costs. */
enum store_tier {
    STORE_TIER_STANDARD,
    STORE_TIER_BULK,
    STORE_TIER_EXPEDITED, /* not from Deep Archive, nor Intelligent-Tiering's deep tier */
    STORE_TIER_COUNT,
};

/* As S3 writes it. */
static inline const char *store_class_name(enum store_class storage)
{
    static const char *const names[STORE_CLASS_COUNT] = {
        "STANDARD", "INTELLIGENT_TIERING", "STANDARD_IA", "ONEZONE_IA", "GLACIER_IR",
        "GLACIER",  "DEEP_ARCHIVE",        "OTHER",
    };
    return names[storage];
}

/* S3 leaves out the name of the standard class, so `name` may be NULL. */
static inline enum store_class store_class_named(const char *name)
{
    enum store_class storage = STORE_STANDARD;
    while (name && *name && storage < STORE_OTHER_CLASS &&
           !g_str_equal(name, store_class_name(storage)))
        storage++;
    return storage;
}

static inline bool store_class_needs_restore(enum store_class storage)
{
    return storage == STORE_GLACIER || storage == STORE_DEEP_ARCHIVE;
}

/* As S3 writes it. */
static inline const char *store_tier_name(enum store_tier tier)
{
    static const char *const names[STORE_TIER_COUNT] = {"Standard", "Bulk", "Expedited"};
    return names[tier];
}
