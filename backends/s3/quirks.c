/* Only an S3 server has any. */
#include "backends/store.h"
#include "base/log.h"

#define ONE_WRITER " conditional writes, so only one node at a time may write to it"
#define BY_MD5 "carry an MD5, which takes more CPU"

const struct quirk_text quirk_texts[QUIRK_COUNT] = {
    [QUIRK_REFUSES_CONDITIONS] = {"conditional writes", "refuses" ONE_WRITER, true},
    [QUIRK_IGNORES_CONDITIONS] = {"conditional writes", "ignores" ONE_WRITER, true},
    [QUIRK_BARE_ETAGS] = {"conditional writes", "wants ETags without quotes", false},
    [QUIRK_CONDITIONS_ON_PUT_ONLY] = {"conditional writes",
                                      "refuses conditions on copies, deletions or multipart "
                                      "uploads, so ckptfs looks before it makes those",
                                      false},
    [QUIRK_NO_COPIES] = {"copies",
                         "cannot copy, so renamed and overwritten saves pass through this node",
                         true},
    [QUIRK_NO_PART_COPIES] =
        {"copies",
         "cannot copy in parts, so renamed and overwritten files over 5 GB pass "
         "through this node",
         true},
    [QUIRK_NO_SOURCE_CONDITION] = {"copies",
                                   "refuses a condition on a copy's source, so ckptfs checks the "
                                   "source before and after",
                                   false},
    [QUIRK_NO_TAGS] = {"tags",
                       "refuses tags, so objects are stored without them and lifecycle rules miss "
                       "them; on AWS, allow s3:PutObjectTagging",
                       true},
    [QUIRK_NO_CHECKSUMS] = {"checksums", "refuses CRC32C, so uploads " BY_MD5, false},
    [QUIRK_NO_PART_CHECKSUMS] = {"checksums",
                                 "refuses CRC32C on multipart uploads, so they " BY_MD5, false},
    [QUIRK_NO_WHOLE_CHECKSUM] = {"checksums", "checks the parts of an upload, but not the whole",
                                 false},
    [QUIRK_IGNORES_CHECKSUMS] = {"checksums", "ignores CRC32C, so uploads " BY_MD5, false},
    [QUIRK_NEEDS_MD5] = {"checksums", "needs an MD5 to notice an upload that is cut off", false},
    [QUIRK_KEEPS_VERSIONS] = {"billing",
                              "keeps old versions and refuses to delete one, so a save that "
                              "overwrites another is billed twice until they expire; on AWS, allow "
                              "s3:DeleteObjectVersion",
                              true},
    [QUIRK_BILLS_DELETED] = {"billing",
                             "bills deleted objects for a minimum time, so a save that overwrites "
                             "another is billed twice; give each save a name of its own",
                             true},
    [QUIRK_LISTS_EMPTIED] = {"listings",
                             "lists directories whose objects have gone, so ckptfs looks into "
                             "each one that has no record",
                             false},
};

bool store_has(const struct store *store, enum store_quirk quirk)
{
    return store->quirks & 1U << quirk;
}

void store_learn(struct store *store, enum store_quirk quirk)
{
    if (atomic_fetch_or(&store->quirks, 1U << quirk) & 1U << quirk || store->quiet)
        return;
    log_line(quirk_texts[quirk].warns ? "warning" : "info", "%s %s", store->location,
             quirk_texts[quirk].effect);
}

bool store_has_conditions(const struct store *store)
{
    return !store_has(store, QUIRK_REFUSES_CONDITIONS) &&
           !store_has(store, QUIRK_IGNORES_CONDITIONS);
}

bool store_relays_copies(const struct store *store)
{
    return store_has(store, QUIRK_NO_COPIES) || store_has(store, QUIRK_NO_PART_COPIES);
}

bool store_moves_are_dear(const struct store *store)
{
    return store_relays_copies(store) || store_has(store, QUIRK_KEEPS_VERSIONS) ||
           store_has(store, QUIRK_BILLS_DELETED);
}
