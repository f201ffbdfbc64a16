#include "backends/archive/record.h"

#include <errno.h>
#include <malloc.h>

#include "base/crc32c.h"
#include "base/json.h"
#include "base/path.h"
#include "base/scope.h"

#define PART_INFIX "/part/"
#define UPDATE_ATTEMPTS 16
/* A record that is made and deleted meanwhile also looks unchanged. */
#define REFUSALS 3
#define HEAVY_WEIGHT 100000

static void free_garbage(void *item)
{
    struct garbage *garbage = item;
    g_free(garbage->key);
    g_free(garbage->etag);
    g_free(garbage->owner);
    g_free(garbage);
}

void reference_free(void *reference)
{
    g_free(((struct reference *)reference)->key);
    g_free(((struct reference *)reference)->etag);
    g_free(reference);
}

struct record *record_new(const char *directory, const char *name)
{
    struct record *record = g_atomic_rc_box_new0(struct record);
    record->directory = g_strdup(directory);
    record->name = g_strdup(name);
    record->manifests = manifest_array_new();
    record->garbage = g_ptr_array_new_with_free_func(free_garbage);
    record->references = g_ptr_array_new_with_free_func(reference_free);
    return record;
}

struct record *record_copy(const struct record *record)
{
    struct record *copy = record_copy_bare(record);
    FOR_EACH (struct manifest, manifest, record->manifests)
        g_ptr_array_add(copy->manifests, manifest_copy(manifest));
    return copy;
}

struct record *record_copy_bare(const struct record *record)
{
    struct record *copy = record_new(record->directory, record->name);
    copy->etag = g_strdup(record->etag);
    copy->sequence = record->sequence;
    copy->bundled = record->bundled;
    FOR_EACH (struct garbage, garbage, record->garbage)
        record_add_garbage(copy, garbage->key, &garbage->id, garbage->etag)->owner =
            g_strdup(garbage->owner);
    FOR_EACH (struct reference, reference, record->references)
        record_add_reference(copy, reference);
    return copy;
}

struct record *record_ref(struct record *record)
{
    return g_atomic_rc_box_acquire(record);
}

static void clear_record(void *box)
{
    struct record *record = box;
    g_free(record->directory);
    g_free(record->name);
    g_free(record->etag);
    g_ptr_array_unref(record->manifests);
    g_ptr_array_unref(record->garbage);
    g_ptr_array_unref(record->references);
}

void record_unref(struct record *record)
{
    if (record)
        box_release(record, clear_record);
}

struct manifest *record_find(const struct record *record, enum manifest_state state)
{
    struct manifest *found = NULL;
    if (record)
        FOR_EACH (struct manifest, manifest, record->manifests)
            if (manifest->state == state)
                found = manifest;
    return found;
}

struct manifest *record_find_id(const struct record *record, const struct token *id)
{
    if (record)
        FOR_EACH (struct manifest, manifest, record->manifests)
            if (token_equal(&manifest->id, id))
                return manifest;
    return NULL;
}

struct manifest *record_find_round(const struct record *record, const struct token *round)
{
    struct manifest *found = NULL;
    if (record)
        FOR_EACH (struct manifest, manifest, record->manifests)
            if (manifest->job.text[0] && token_equal(&manifest->round, round) &&
                manifest->state != MANIFEST_INTENT)
                found = manifest;
    return found;
}

GHashTable *record_files(const struct record *record)
{
    GHashTable *files = g_hash_table_new(g_str_hash, g_str_equal);
    if (record)
        FOR_EACH (struct manifest, manifest, record->manifests)
            FOR_EACH (struct entry, entry, manifest->entries)
                if (entry->type == ENTRY_FILE && entry->etag && manifest->state != MANIFEST_INTENT)
                    g_hash_table_insert(files, entry->id.text, entry);
    return files;
}

GHashTable *record_index_files(const struct record *record, bool only_current)
{
    GHashTable *files = g_hash_table_new(g_str_hash, g_str_equal);
    FOR_EACH (struct manifest, manifest, record->manifests)
        FOR_EACH (struct entry, entry, manifest->entries)
            if (entry->type == ENTRY_FILE && (!only_current || manifest->state == MANIFEST_CURRENT))
                g_hash_table_insert(files, entry->id.text, entry);
    return files;
}

void record_retire(struct record *record, struct manifest *manifest, enum manifest_state state,
                   int64_t expires)
{
    FOR_EACH (struct manifest, rival, record->manifests)
        if (manifest->state == MANIFEST_CURRENT && rival->state == MANIFEST_CONFLICT &&
            manifest->round.text[0] && token_equal(&rival->writer, &manifest->round)) {
            rival->state = MANIFEST_TRASH;
            rival->expires = expires;
        }
    manifest->state = state;
    manifest->expires = expires;
}

struct garbage *record_add_garbage(struct record *record, const char *key, const struct token *id,
                                   const char *etag)
{
    struct garbage *garbage = g_new(struct garbage, 1);
    *garbage = (struct garbage){g_strdup(key), *id, g_strdup(etag), NULL};
    g_ptr_array_add(record->garbage, garbage);
    return garbage;
}

void record_add_reference(struct record *record, const struct reference *reference)
{
    struct reference copy = {reference->referrer, g_strdup(reference->key), reference->id,
                             g_strdup(reference->etag)};
    g_ptr_array_add(record->references, g_memdup2(&copy, sizeof copy));
}

GHashTable *record_referred_keys(const struct record *record)
{
    GHashTable *keys = g_hash_table_new(g_str_hash, g_str_equal);
    FOR_EACH (struct reference, reference, record->references)
        g_hash_table_add(keys, reference->key);
    return keys;
}

char *record_hashed_key(const char *folder, const char *name, const char *ending)
{
    g_autofree char *digest = g_compute_checksum_for_string(G_CHECKSUM_SHA256, name, -1);
    return g_strdup_printf("%s/%.32s%s", folder, digest, ending);
}

char *record_part_name(const char *name, const struct token *round, unsigned rank)
{
    return g_strdup_printf("%s" PART_INFIX "%s/%u", name, round->text, rank);
}

char *record_folder(const char *directory)
{
    return record_hashed_key(RECORD_FOLDER, directory, "");
}

char *record_key(const char *directory, const char *name)
{
    const char *part = strstr(name, PART_INFIX);
    if (part)
        return g_strconcat(JOB_ROUNDS "/", part + strlen(PART_INFIX), ".json", NULL);
    g_autofree char *folder = record_folder(directory);
    return record_hashed_key(folder, name, ".json");
}

char *record_own_key(const struct record *record, const struct entry *entry)
{
    return path_join(record->directory, entry->path);
}

char *record_spare_key(const struct entry *entry)
{
    return path_join(DATA_FOLDER, entry->id.text);
}

static int version_of(const struct record *record)
{
    bool newer = record->references->len > 0 || g_str_has_suffix(record->name, RECORD_LOOSE_SUFFIX);
    FOR_EACH (struct manifest, manifest, record->manifests)
        FOR_EACH (struct entry, entry, manifest->entries)
            newer |= entry->owner || manifest->adopted;
    FOR_EACH (struct garbage, garbage, record->garbage)
        newer |= garbage->owner != NULL;
    return newer ? RECORD_VERSION : ARCHIVE_VERSION;
}

json_t *record_to_json(const struct record *record, enum json_form form)
{
    json_t *manifests = json_array();
    FOR_EACH (struct manifest, manifest, record->manifests)
        json_array_append_new(manifests, manifest_to_json(manifest, form));
    json_t *garbage = json_array();
    FOR_EACH (struct garbage, item, record->garbage)
        json_array_append_new(garbage,
                              json_pack("{ss ss ss* ss*}", "key", item->key, "id", item->id.text,
                                        "etag", item->etag, "owner", item->owner));
    json_t *references = record->references->len ? json_array() : NULL;
    FOR_EACH (struct reference, item, record->references)
        json_array_append_new(references,
                              json_pack("{ss ss ss ss}", "referrer", item->referrer.text, "key",
                                        item->key, "id", item->id.text, "etag", item->etag));
    return json_pack("{si ss ss sI so so so* ss*}", "version", version_of(record), "directory",
                     record->directory, "name", record->name, "sequence",
                     (json_int_t)record->sequence, "manifests", manifests, "garbage", garbage,
                     "references", references, "etag", form == FORM_LOCAL ? record->etag : NULL);
}

/* A record may only own, and so only ever delete, objects of its own directory. */
static bool may_name(const struct record *record, const char *key, const char *owner)
{
    if (!key || !path_is_plain(key) ||
        (owner && !(path_is_plain(owner) && path_within(owner, RECORD_FOLDER))))
        return false;
    return path_within(key, ARCHIVE_OWN) ? path_within(key, DATA_FOLDER)
                                         : owner || path_within(key, record->directory);
}

static int check_manifest(const struct record *record, const struct manifest *manifest,
                          enum json_form form, struct error *error)
{
    bool loose = manifest->kind == KIND_LOOSE;
    if (form == FORM_ARCHIVE && loose != g_str_has_suffix(record->name, RECORD_LOOSE_SUFFIX))
        return error_set(error, -EBADMSG, "its kind does not fit its name");
    if (manifest->partial && !strstr(record->name, PART_INFIX))
        return error_set(error, -EBADMSG, "it holds only one node's part of a save");
    FOR_EACH (struct entry, entry, manifest->entries) {
        g_autofree char *own = record_own_key(record, entry);
        if (path_within(own, ARCHIVE_OWN))
            return error_set(error, -EBADMSG, "'%s' is a reserved name", own);
        if (entry->type == ENTRY_FILE && !(loose && form == FORM_LOCAL) &&
            !may_name(record, entry->key, entry->owner))
            return error_set(error, -EBADMSG, "'%s' has no key that is its own", entry->path);
    }
    return 0;
}

static int lists_from_json(json_t *json, enum json_form form, struct record *record,
                           struct error *error)
{
    size_t i;
    json_t *item;
    json_array_foreach (json_object_get(json, "manifests"), i, item) {
        struct manifest *manifest;
        int rc = manifest_from_json(item, form, &manifest, error);
        if (rc < 0)
            return rc;
        g_ptr_array_add(record->manifests, manifest);
        rc = check_manifest(record, manifest, form, error);
        if (rc < 0)
            return rc;
    }
    json_array_foreach (json_object_get(json, "garbage"), i, item) {
        const char *key = json_string_value(json_object_get(item, "key"));
        struct token id;
        const char *owner = json_get_text(item, "owner");
        if (!may_name(record, key, owner) ||
            !token_parse(json_string_value(json_object_get(item, "id")), &id))
            return error_set(error, -EBADMSG, "it would delete an object that is not its own");
        record_add_garbage(record, key, &id, json_get_text(item, "etag"))->owner = g_strdup(owner);
    }
    json_array_foreach (json_object_get(json, "references"), i, item) {
        struct reference reference = {.key = (char *)json_get_text(item, "key"),
                                      .etag = (char *)json_get_text(item, "etag")};
        if (!may_name(record, reference.key, NULL) || !reference.etag ||
            !token_parse(json_get_text(item, "id"), &reference.id) ||
            !token_parse(json_get_text(item, "referrer"), &reference.referrer))
            return error_set(error, -EBADMSG, "it would keep an object that is not its own");
        record_add_reference(record, &reference);
    }
    return 0;
}

int record_from_json(json_t *json, enum json_form form, struct record **record, struct error *error)
{
    json_int_t version = json_integer_value(json_object_get(json, "version"));
    if (version > RECORD_VERSION)
        return error_set(error, -EPROTONOSUPPORT,
                         "it has format version %lld, newer than this ckptfs reads (%d); upgrade "
                         "ckptfs",
                         version, RECORD_VERSION);

    const char *directory;
    const char *name;
    const char *etag = NULL;
    json_int_t sequence;
    json_error_t problem;
    if (json_unpack_ex(json, &problem, 0, "{sI ss ss sI s[] s?s}", "version", &version, "directory",
                       &directory, "name", &name, "sequence", &sequence, "manifests", "etag",
                       &etag) < 0)
        return error_set(error, -EBADMSG, "%s", problem.text);
    if (sequence < 0 || sequence == INT64_MAX)
        return error_set(error, -EBADMSG, "its sequence number is out of range");
    auto_record struct record *parsed = record_new(directory, name);
    parsed->sequence = sequence;
    parsed->etag = form == FORM_LOCAL ? g_strdup(etag) : NULL;
    int rc = lists_from_json(json, form, parsed, error);
    if (rc == 0)
        *record = g_steal_pointer(&parsed);
    return rc;
}

static int parse_text(const char *key, const char *text, size_t length, struct record **record,
                      struct error *error)
{
    json_error_t problem;
    json_auto_t *json = json_loadb(text, length, 0, &problem);
    if (!json)
        return error_set(error, -EBADMSG, "%s", problem.text);
    auto_record struct record *parsed = NULL;
    int rc = record_from_json(json, FORM_ARCHIVE, &parsed, error);
    if (rc < 0)
        return rc;
    g_autofree char *expected = record_key(parsed->directory, parsed->name);
    if (!g_str_equal(key, expected))
        return error_set(error, -EBADMSG, "it belongs under another key");
    *record = g_steal_pointer(&parsed);
    return 0;
}

/* A listing reads many records at once. To bound memory, large ones are parsed one at a time, and
 * the freed memory is returned to the system after each. */
int record_parse(const char *key, const char *text, size_t length, struct record **record,
                 struct error *error)
{
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    size_t weight = json_weight(text, length);
    if (weight > RECORD_MAX_WEIGHT)
        return error_set(error, -EBADMSG, "it holds more values than a record may");
    if (weight < HEAVY_WEIGHT)
        return parse_text(key, text, length, record, error);
    LOCK_SCOPE(&turn);
    int rc = parse_text(key, text, length, record, error);
    malloc_trim(0);
    return rc;
}

int record_read(struct store *store, const char *key, struct record **record, struct error *error)
{
    g_autoptr(GBytes) data = NULL;
    g_autofree char *etag = NULL;
    int rc = store->ops->get(store, key, RECORD_MAX_SIZE, &data, &etag, error);
    if (rc < 0)
        return rc;
    rc = record_parse(key, g_bytes_get_data(data, NULL), g_bytes_get_size(data), record, error);
    if (rc < 0)
        return error_prefix(error, rc, "cannot use the record %s/%s", store->location, key);
    (*record)->etag = g_steal_pointer(&etag);
    return 0;
}

int record_load(struct store *store, const char *directory, const char *name,
                struct record **record, struct error *error)
{
    g_autofree char *key = record_key(directory, name);
    int rc = record_read(store, key, record, error);
    if (rc == -ENOENT)
        *record = record_new(directory, name);
    return rc == -ENOENT ? 0 : rc;
}

static int write_record(struct store *store, struct record *record, struct error *error)
{
    g_autofree char *key = record_key(record->directory, record->name);
    g_autofree char *replaced = g_steal_pointer(&record->etag);
    if (record->manifests->len + record->garbage->len + record->references->len == 0)
        return store->ops->remove(store, key, replaced, error);

    record->sequence++;
    record->bundled = false;
    json_auto_t *json = record_to_json(record, FORM_ARCHIVE);
    g_autofree char *text = json_dumps(json, JSON_COMPACT);
    if (!text)
        return error_set(error, -EILSEQ, "a name in it is not UTF-8; rename that file");
    struct store_body body = {.data = text, .length = strlen(text)};
    if (body.length > RECORD_MAX_SIZE || json_weight(text, body.length) > RECORD_MAX_WEIGHT)
        return error_set(error, -EFBIG, "it has too many files for a record of %zu MiB",
                         RECORD_MAX_SIZE >> 20);
    body.crc32c = crc32c_extend(0, text, body.length);
    struct store_write write = {.if_absent = !replaced, .if_match = replaced};
    return store->ops->put(store, key, &body, &write, &record->etag, error);
}

static void replace(struct record **record, struct record *newer)
{
    record_unref(*record);
    *record = newer;
}

static bool same_content(const struct record *left, const struct record *right)
{
    json_auto_t *left_json = record_to_json(left, FORM_ARCHIVE);
    json_auto_t *right_json = record_to_json(right, FORM_ARCHIVE);
    return json_equal(left_json, right_json);
}

int record_update(struct store *store, struct record **record, record_edit *edit, void *context,
                  struct error *error)
{
    int refusals = 0;
    for (int attempt = 0; attempt < UPDATE_ATTEMPTS; attempt++) {
        auto_record struct record *edited = record_copy(*record);
        int rc = edit(edited, context, error);
        if (rc <= 0)
            return rc;
        rc = write_record(store, edited, error);
        if (rc == 0)
            replace(record, g_steal_pointer(&edited));
        if (rc != -ESTALE)
            return rc;

        struct record *latest;
        rc = record_load(store, edited->directory, edited->name, &latest, error);
        if (rc < 0)
            return rc;
        bool unchanged = g_strcmp0(latest->etag, (*record)->etag) == 0;
        replace(record, latest);
        /* If a write's reply was lost, its retry is refused because the first attempt succeeded. */
        if (same_content(latest, edited))
            return 0;
        if (unchanged && ++refusals == REFUSALS)
            return error_set(
                error, -EPROTO,
                "%s refuses a write of its record (HTTP 412), although the condition is "
                "true; see `ckptfs doctor`",
                store->location);
    }
    return error_set(error, -EAGAIN, "other nodes keep changing its record");
}
