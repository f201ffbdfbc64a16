#include "job/round.h"

#include "backends/archive/object.h"
#include "base/clock.h"
#include "base/parallel.h"
#include "base/scope.h"
#include "base/text.h"
#include "job/part_record.h"

/* How long a failed round's files stay hidden, in case a node that was cut off is still
 * uploading. */
#define COVER_TIME DAY

struct round *round_new(const struct token *id, unsigned nodes, int64_t now)
{
    struct round round = {.id = *id, .nodes = nodes, .answers = g_new0(struct answer, nodes)};
    for (unsigned rank = 0; rank < nodes; rank++)
        round.answers[rank].heard_at = now;
    return g_memdup2(&round, sizeof round);
}

void round_free(struct round *round)
{
    for (unsigned rank = 0; rank < round->nodes; rank++) {
        record_unref(round->answers[rank].part);
        g_free(round->answers[rank].beat);
    }
    g_free(round->answers);
    g_free(round->incomplete);
    g_free(round);
}

struct manifest *answer_part(const struct answer *answer)
{
    struct manifest *delivered = record_find(answer->part, MANIFEST_CURRENT);
    return delivered ? delivered : record_find(answer->part, MANIFEST_INTENT);
}

static void add_cover(struct manifest *intent, const char *name)
{
    g_ptr_array_add(intent->entries,
                    entry_copy(&(struct entry){.path = (char *)name, .type = ENTRY_DIRECTORY}));
}

static int add_intent(struct record *record, void *context, struct error *error G_GNUC_UNUSED)
{
    const struct notice *notice = context;
    if (record_find_id(record, &notice->token))
        return 0;
    struct manifest *intent = manifest_new(notice_kind(notice));
    intent->id = intent->writer = intent->round = notice->token;
    intent->series = g_strdup(notice->series);
    intent->step = notice->step;
    intent->order = notice->order;
    FOR_EACH (char, name, notice->covers)
        add_cover(intent, name);
    /* A manifest cannot be empty. */
    if (intent->entries->len == 0)
        add_cover(intent, notice->token.text);
    g_ptr_array_add(record->manifests, intent);
    return 1;
}

int round_open(struct store *store, const struct notice *notice, struct error *error)
{
    auto_record struct record *save = NULL;
    int rc = record_load(store, notice->directory, notice->name, &save, error);
    return rc < 0 ? rc : record_update(store, &save, add_intent, (void *)notice, error);
}

struct tally {
    struct store *store;
    const struct notice *notice;
    struct round *round;
    int64_t now;
    GPtrArray *changed;        /* part records, as listed */
    const struct record *save; /* when closing */
};

static int read_part(void *context, size_t index, struct error *error)
{
    const struct tally *tally = context;
    const struct store_object *object = tally->changed->pdata[index];
    unsigned rank;
    message_parse_rank(object->key, tally->round->nodes, &rank);
    auto_record struct record *part = NULL;
    int rc = record_read(tally->store, object->key, &part, error);
    if (rc < 0)
        return rc == -ENOENT ? 0 : rc;
    if (!g_str_equal(part->directory, tally->notice->directory))
        return error_set(error, -EBADMSG, "%s is a part of another save", object->key);
    struct answer *answer = &tally->round->answers[rank];
    record_unref(answer->part);
    answer->part = g_steal_pointer(&part);
    answer->heard_at = tally->now;
    return 0;
}

static void note_message(const struct tally *tally, struct answer *answer, const char *ending,
                         const char *etag)
{
    static const char *const words[] = {"none", "lost", "sure", "stale", NULL};
    bool *const said[] = {&answer->none, &answer->lost, &answer->sure, &answer->stale};
    int word = text_index(words, ending);
    if (word >= 0 ? *said[word] : g_strcmp0(answer->beat, etag) == 0)
        return;
    answer->heard_at = tally->now;
    if (word >= 0) {
        *said[word] = true;
    } else {
        g_free(answer->beat);
        answer->beat = g_strdup(etag);
    }
}

/* Reads the answers. `*messages`, which the caller unrefs, gets every object in the folder except
 * the part records. */
static int read_folder(struct tally *tally, GPtrArray **messages, struct error *error)
{
    g_autofree char *folder = part_folder(&tally->round->id);
    g_autoptr(GPtrArray) records = store_object_array_new();
    g_autoptr(GPtrArray) changed = g_ptr_array_new();
    int rc = message_list(tally->store, folder, messages, error);
    for (guint i = (*messages)->len; rc == 0 && i-- > 0;) {
        struct store_object *object = (*messages)->pdata[i];
        unsigned rank;
        const char *ending = message_parse_rank(object->key, tally->round->nodes, &rank);
        if (!ending)
            continue;
        struct answer *answer = &tally->round->answers[rank];
        if (!g_str_equal(ending, "json")) {
            note_message(tally, answer, ending, object->etag);
            continue;
        }
        g_ptr_array_add(records, g_ptr_array_steal_index_fast(*messages, i));
        if (!answer->part || g_strcmp0(answer->part->etag, object->etag) != 0)
            g_ptr_array_add(changed, object);
    }
    tally->changed = changed;
    return rc < 0 ? rc : parallel_run(changed->len, ARCHIVE_WIDTH, read_part, tally, error);
}

int round_tally(struct store *store, const struct notice *notice, struct round *round, int64_t now,
                struct error *error)
{
    g_autoptr(GPtrArray) messages = NULL;
    return read_folder(&(struct tally){store, notice, round, now, NULL, NULL}, &messages, error);
}

struct publication {
    const char *etag;
    struct manifest *merged;
    const GPtrArray *rivals;
    int64_t trash_expires;
};

static bool rewrites_all(const struct manifest *merged, const struct manifest *current)
{
    g_autoptr(GHashTable) paths = manifest_paths(merged);
    FOR_EACH (struct entry, entry, current->entries)
        if (!g_hash_table_contains(paths, entry->path))
            return false;
    return token_equal(&merged->job, &current->job);
}

static int publish(struct record *record, void *context, struct error *error)
{
    const struct publication *publication = context;
    if (record_find_round(record, &publication->merged->round))
        return 0;
    if (g_strcmp0(record->etag, publication->etag) != 0)
        return error_set(error, -EAGAIN, "another node changed its record");
    struct manifest *current = record_find(record, MANIFEST_CURRENT);
    if (current)
        record_retire(record, current,
                      rewrites_all(publication->merged, current) ? MANIFEST_REPLACED
                                                                 : MANIFEST_TRASH,
                      publication->trash_expires);
    for (guint i = record->manifests->len; i-- > 0;) {
        struct manifest *manifest = record->manifests->pdata[i];
        if (manifest_is_round(manifest))
            g_ptr_array_remove_index(record->manifests, i);
        else if (manifest->state == MANIFEST_INTENT)
            manifest->state = MANIFEST_REPLACED;
    }
    FOR_EACH (struct manifest, rival, publication->rivals)
        g_ptr_array_add(record->manifests, manifest_copy(rival));
    g_ptr_array_add(record->manifests, manifest_copy(publication->merged));
    return 1;
}

int round_publish(struct store *store, struct record **save, struct manifest *merged,
                  const GPtrArray *rivals, int64_t trash_expires, struct error *error)
{
    g_autofree char *etag = g_strdup((*save)->etag);
    int rc = object_confirm_all(store, merged, error);
    struct publication publication = {etag, merged, rivals, trash_expires};
    return rc < 0 ? rc : record_update(store, save, publish, &publication, error);
}

static int end_intent(struct record *record, void *round, struct error *error G_GNUC_UNUSED)
{
    if (!part_round_is_open(record, round))
        return 0;
    struct manifest *intent = record_find_id(record, round);
    intent->id = token_new();
    intent->expires = clock_wall() + COVER_TIME;
    return 1;
}

static int dissolve(void *context, size_t rank, struct error *error)
{
    const struct tally *tally = context;
    struct record **part = &tally->round->answers[rank].part;
    return *part ? part_dissolve(tally->store, part, tally->save, error) : 0;
}

int round_close(struct store *store, const struct notice *notice, struct round *round,
                struct record **save, struct error *error)
{
    int rc = record_load(store, notice->directory, notice->name, save, error);
    if (rc == 0)
        rc = record_update(store, save, end_intent, &round->id, error);
    struct tally tally = {.store = store, .notice = notice, .round = round, .save = *save};
    g_autoptr(GPtrArray) messages = NULL;
    if (rc == 0)
        rc = read_folder(&tally, &messages, error);
    if (rc == 0)
        rc = parallel_run(round->nodes, ARCHIVE_WIDTH, dissolve, &tally, error);
    return rc < 0 ? rc : message_remove_all(store, messages, error);
}
