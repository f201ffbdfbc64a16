/* Checks that an archive supports a mount, by trying each kind of request. */
#include "admin/lifecycle/apply.h"
#include "backends/archive/archive.h"
#include "backends/archive/trial.h"
#include "base/clock.h"
#include "base/crc32c.h"
#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"
#include "cli/doctor.h"

/* The order of saves and the expiry of the trash depend on the nodes' clocks. */
#define CLOCK_TOLERANCE MINUTE
#define GRANT "grant what the message names; the manual's page on stores lists all that is needed"

struct trial {
    json_t *findings;
    struct store *store;
    char *key;
    char *other_key;
    char *etag;
    struct store_body body;
    int64_t skew; /* of the store's clock from ours */
};

static int try_write(struct trial *trial, struct error *error)
{
    struct store *store = trial->store;
    struct store_write write = {.tags = (char *[]){"ckptfs=keep", NULL}};
    int64_t before = clock_wall();
    int rc = store->ops->put(store, trial->key, &trial->body, &write, &trial->etag, error);
    int64_t after = clock_wall();
    auto_object struct store_object object = {0};
    if (rc == 0)
        rc = store->ops->head(store, trial->key, &object, error);
    trial->skew = object.modified - CLAMP(object.modified, before, after);
    return rc;
}

static int try_read(struct trial *trial, struct error *error)
{
    g_autoptr(GBytes) data = NULL;
    g_autofree char *etag = NULL;
    int rc =
        trial->store->ops->get(trial->store, trial->key, trial->body.length, &data, &etag, error);
    g_autoptr(GBytes) written = g_bytes_new_static(trial->body.data, trial->body.length);
    return rc < 0 || g_bytes_equal(data, written)
               ? rc
               : error_set(error, -EBADMSG, "it gave back other bytes");
}

static int try_copy(struct trial *trial, struct error *error)
{
    g_autofree char *etag = NULL;
    return trial->store->ops->copy(trial->store, trial->key, trial->body.length, trial->other_key,
                                   &(struct store_write){0}, &etag, error);
}

static int try_multipart(struct trial *trial, struct error *error)
{
    struct store *store = trial->store;
    g_autofree char *upload = NULL;
    g_autofree char *etag = NULL;
    int rc = store->ops->upload_begin(store, trial->other_key, NULL, &upload, error);
    if (rc < 0)
        return rc;
    rc = store->ops->upload_part(store, trial->other_key, upload, 1, trial->body.length,
                                 &trial->body, &etag, error);
    int aborted = store->ops->upload_abort(store, trial->other_key, NULL, rc < 0 ? NULL : error);
    return rc < 0 ? rc : aborted;
}

static int try_delete(struct trial *trial, struct error *error)
{
    int rc = trial->store->ops->remove(trial->store, trial->key, NULL, error);
    return rc < 0 ? rc : trial->store->ops->remove(trial->store, trial->other_key, NULL, error);
}

static const struct {
    const char *topic;
    const char *usual; /* NULL for nothing to say */
    const char *remedy;
} topics[] = {
    {"conditional writes", "a write whose condition is false is refused",
     "let only one node write to it, without `join`, or use a store that has them; Ceph 16 has "
     "them only on buckets that are not versioned"},
    {"copies", "the server makes them", "give each save a name of its own, and rename few"},
    {"tags", "objects keep them",
     "set lifecycle rules by size, with `ckptfs lifecycle --include-foreign`"},
    {"checksums", "the server checks each upload", NULL},
    {"billing", NULL, "give each save a name of its own"},
    {"listings", NULL, NULL},
};

static void report_quirks(json_t *findings, const struct store *store)
{
    /* A directory has no quirks, and the other topics are about servers. */
    for (size_t i = 0; i < (store->ops->probe ? G_N_ELEMENTS(topics) : 1); i++) {
        g_autoptr(GString) effects = g_string_new("");
        bool warns = false;
        for (enum store_quirk quirk = 0; quirk < QUIRK_COUNT; quirk++)
            if (store_has(store, quirk) && g_str_equal(quirk_texts[quirk].topic, topics[i].topic)) {
                g_string_append_printf(effects, "%s %s", effects->len ? "; it" : "the store",
                                       quirk_texts[quirk].effect);
                warns |= quirk_texts[quirk].warns;
            }
        if (effects->len || topics[i].usual)
            doctor_find(findings, topics[i].topic, warns ? FINDING_WARNING : FINDING_OK,
                        warns ? topics[i].remedy : NULL, "%s",
                        effects->len ? effects->str : topics[i].usual);
    }
}

static void check_saving(json_t *findings, struct store *store)
{
    struct error error;
    struct token prober = token_new();
    int probed = archive_probe(store, &prober, true, &error);
    if ((probed ?: archive_try(store, &error)) < 0)
        doctor_find(findings, "checkpoint", FINDING_FAILED,
                    "keep no archive here until this passes; the manual's page on stores has the "
                    "settings for each provider",
                    "%s", error.message);
    else
        doctor_find(findings, "checkpoint", FINDING_OK, NULL,
                    "a small one was committed, overwritten, renamed, read and removed");
    if (probed == 0)
        report_quirks(findings, store);
}

static void check_clock(const struct trial *trial)
{
    g_autofree char *skew = text_duration(ABS(trial->skew));
    if (ABS(trial->skew) < CLOCK_TOLERANCE)
        doctor_find(trial->findings, "clock", FINDING_OK, NULL, "within a minute of the archive's");
    else
        doctor_find(trial->findings, "clock", FINDING_WARNING,
                    "keep it in step, with chrony or systemd-timesyncd", "%s %s the archive's",
                    skew, trial->skew > 0 ? "behind" : "ahead of");
}

static bool try_step(struct trial *trial, const char *verb,
                     int (*step)(struct trial *, struct error *))
{
    struct error error;
    int rc = step(trial, &error);
    if (rc < 0)
        doctor_find(trial->findings, "permissions", FINDING_FAILED,
                    rc == -ESTALE ? "the store answers HTTP 412 to a request with no condition; "
                                    "check any proxy in front of it"
                                  : GRANT,
                    "cannot %s: %s", verb, error.message);
    return rc == 0;
}

static bool check_writing(json_t *findings, struct store *store)
{
    static const char text[] = "A trial by `ckptfs doctor`, which may be deleted.\n";
    struct token name = token_new();
    g_autofree char *key = path_join(TRIAL_FOLDER, name.text);
    g_autofree char *other_key = g_strconcat(key, "-copy", NULL);
    struct trial trial = {.findings = findings,
                          .store = store,
                          .key = key,
                          .other_key = other_key,
                          .body = {.data = text,
                                   .length = sizeof text - 1,
                                   .crc32c = crc32c_extend(0, text, sizeof text - 1)}};
    bool written = try_step(&trial, "write", try_write);
    bool permitted = written;
    if (written) {
        permitted &= try_step(&trial, "read", try_read);
        permitted &= try_step(&trial, "copy", try_copy);
        permitted &= try_step(&trial, "upload in parts", try_multipart);
        check_clock(&trial);
    }
    permitted &= trial.etag && try_step(&trial, "delete", try_delete);
    if (permitted)
        doctor_find(findings, "permissions", FINDING_OK, NULL,
                    "list, write, read, copy, upload in parts and delete");
    g_free(trial.etag);
    return permitted;
}

static void check_rules(json_t *findings, struct store *store)
{
    auto_schedule struct schedule schedule = {0};
    auto_bucket_rules struct bucket_rules rules = {0};
    struct error error;
    bool versioned = false;
    int rc = store->ops->get_versioning(store, &versioned, &error);
    if (rc == 0 || rc == -EOPNOTSUPP)
        rc = schedule_make(store->location, "", &(struct actions){0}, false, &schedule, &error);
    if (rc == 0)
        rc = lifecycle_read(store, &schedule, &rules, &error);
    if (rc < 0 && rc != -EOPNOTSUPP) {
        doctor_find(findings, "versioning", FINDING_SKIPPED, NULL, "%s", error.message);
        return;
    }
    if (versioned && !rules.expires_versions)
        doctor_find(findings, "versioning", FINDING_WARNING,
                    "run `ckptfs lifecycle ARCHIVE --apply`",
                    "old versions never expire, so whatever is deleted is still billed");
    else if (versioned && !rules.expires_records)
        doctor_find(findings, "versioning", FINDING_WARNING,
                    "run `ckptfs lifecycle ARCHIVE --apply`",
                    "old versions of the records never expire, and slow down listings");
    else
        doctor_find(findings, "versioning", FINDING_OK, NULL,
                    versioned ? "old versions expire" : "it is off");
    if (rules.hazards)
        FOR_EACH (char, id, rules.hazards)
            doctor_find(
                findings, "lifecycle", FINDING_FAILED,
                "give that rule a filter that leaves out " ARCHIVE_OWN "/",
                "the bucket's rule '%s' would delete the archive's records, or make them cold", id);
}

void doctor_check_archive(json_t *findings, struct store *store, bool read_only)
{
    struct error error;
    store->quiet = true;
    int rc = archive_prepare(store, &(struct preparation){0}, &error);
    if (rc < 0) {
        doctor_find(
            findings, rc == -EACCES ? "credentials" : "archive", FINDING_FAILED,
            rc == -EACCES
                ? "check the AWS_* variables or --profile, and that they may list the bucket"
                : "check ARCHIVE, --endpoint and --region, and that this machine can reach it",
            "%s", error.message);
        return;
    }
    doctor_find(findings, "credentials", FINDING_OK, NULL, "%s can be listed", store->location);
    if (read_only)
        doctor_find(findings, "permissions", FINDING_SKIPPED, NULL,
                    "nothing is written with --read-only");
    else if (check_writing(findings, store))
        check_saving(findings, store);
    if (store->ops->get_versioning)
        check_rules(findings, store);
}
