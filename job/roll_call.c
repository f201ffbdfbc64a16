#include "job/roll_call.h"

#include "backends/archive/object.h"
#include "base/parallel.h"
#include "base/path.h"
#include "base/scope.h"

void enrolment_clear(struct enrolment *enrolment)
{
    g_free(enrolment->node);
    g_free(enrolment->etag);
    json_decref(enrolment->peer);
    statement_free(enrolment->replicas);
    if (enrolment->past_saves)
        g_ptr_array_unref(enrolment->past_saves);
    *enrolment = (struct enrolment){0};
}

void roll_call_clear(struct roll_call *roll_call)
{
    for (unsigned rank = 0; roll_call->roll && rank < roll_call->own.nodes; rank++)
        enrolment_clear(&roll_call->roll[rank]);
    g_free(roll_call->roll);
    enrolment_clear(&roll_call->own);
    g_free(roll_call->call_etag);
    g_free(roll_call->old_ranks);
    g_free(roll_call->resume);
    json_decref(roll_call->peers);
    json_decref(roll_call->carried);
}

static char *job_folder(const struct roll_call *roll_call, const char *separator)
{
    g_autofree char *topic = g_strconcat(roll_call->run, separator, roll_call->id, NULL);
    return record_hashed_key(roll_call->reading ? JOB_READERS : JOB_ROLLS, topic, "");
}

static char *roll_folder(const struct roll_call *roll_call)
{
    return job_folder(roll_call, "//");
}

/* A run has one job that writes, and any number that read. */
static char *call_key(const struct roll_call *roll_call)
{
    g_autofree char *folder =
        roll_call->reading ? job_folder(roll_call, "///") : message_run_folder(roll_call->run);
    return path_join(folder, "call.json");
}

static const char *text_field(const json_t *json, const char *name)
{
    const char *text = json_string_value(json_object_get(json, name));
    return text ? text : "";
}

static int enrol(struct roll_call *roll_call, struct error *error)
{
    const struct enrolment *own = &roll_call->own;
    if (roll_call->enrolled && roll_call->enrolled_ready == own->ready)
        return 0;
    json_t *saves = json_array();
    FOR_EACH (struct notice, save, own->past_saves)
        json_array_append_new(saves, notice_to_json(save));
    g_autofree char *folder = roll_folder(roll_call);
    g_autofree char *key = message_rank_key(folder, roll_call->rank, "json");
    json_t *message = json_pack(
        "{ss ss ss si sb ss si so sO* so*}", "attempt", own->attempt.text, "writer",
        own->writer.text, "node", own->node, "nodes", (int)own->nodes, "ready", own->ready,
        "past_job", own->past_job.text, "past_rank", (int)own->past_rank, "past_saves", saves,
        "peer", own->peer, "replicas", own->replicas ? statement_to_json(own->replicas) : NULL);
    int rc = message_write(roll_call->store, key, message, error);
    roll_call->enrolled = rc == 0;
    roll_call->enrolled_ready = own->ready;
    return rc;
}

struct reading {
    struct roll_call *roll_call;
    GPtrArray *listed;
};

static int read_enrolment(void *context, size_t index, struct error *error)
{
    const struct reading *reading = context;
    struct roll_call *roll_call = reading->roll_call;
    const struct store_object *object = reading->listed->pdata[index];
    unsigned rank;
    if (!message_parse_rank(object->key, roll_call->own.nodes, &rank) ||
        g_strcmp0(roll_call->roll[rank].etag, object->etag) == 0)
        return 0;
    json_auto_t *message = NULL;
    char *etag = NULL;
    int rc = message_read(roll_call->store, object->key, &message, &etag, error);
    if (rc < 0)
        return rc == -ENOENT ? 0 : rc;

    struct enrolment *enrolment = &roll_call->roll[rank];
    enrolment_clear(enrolment);
    *enrolment = (struct enrolment){
        .node = g_strdup(text_field(message, "node")),
        .ready = json_is_true(json_object_get(message, "ready")),
        .past_rank = (unsigned)json_integer_value(json_object_get(message, "past_rank")),
        .past_saves = notice_array_new(),
        .peer = json_incref(json_object_get(message, "peer")),
        .replicas = statement_from_json(json_object_get(message, "replicas"), roll_call->run),
        .predates_replicas = !json_object_get(message, "replicas"),
        .etag = etag,
    };
    token_parse(text_field(message, "attempt"), &enrolment->attempt);
    token_parse(text_field(message, "writer"), &enrolment->writer);
    token_parse(text_field(message, "past_job"), &enrolment->past_job);
    const json_t *saves = json_object_get(message, "past_saves");
    for (size_t i = 0; i < json_array_size(saves); i++) {
        struct notice *save = notice_from_json(json_array_get(saves, i), roll_call->run);
        if (save)
            g_ptr_array_add(enrolment->past_saves, save);
    }
    return 0;
}

/* Takes `outcome`. With `force` it replaces any stored call, and otherwise only this attempt's. */
static int publish(struct roll_call *roll_call, json_t *outcome, bool force, struct error *error)
{
    json_auto_t *message = outcome;
    json_object_update_new(message, json_pack("{ss ss si si}", "id", roll_call->id, "attempt",
                                              roll_call->own.attempt.text, "nodes",
                                              (int)roll_call->own.nodes, "replicas",
                                              (int)roll_call->replicas));
    g_autofree char *key = call_key(roll_call);
    json_auto_t *stored = NULL;
    int rc = message_read(roll_call->store, key, &stored, &roll_call->call_etag, error);
    if (rc < 0 && rc != -ENOENT)
        return rc;
    if (!force && !g_str_equal(text_field(stored, "attempt"), roll_call->own.attempt.text))
        return error_set(error, -ECONNABORTED, "another job, '%s', is joining this run",
                         text_field(stored, "id"));
    rc = message_replace(roll_call->store, key, json_incref(message), &roll_call->call_etag, error);
    return rc == -ESTALE ? -EAGAIN : rc;
}

static bool has_enrolled(const struct roll_call *roll_call, unsigned rank)
{
    return token_equal(&roll_call->roll[rank].attempt, &roll_call->own.attempt);
}

/* Either all nodes are peers, or none is. */
static int gather_peers(struct roll_call *roll_call, struct error *error)
{
    json_auto_t *peers = json_array();
    g_autoptr(GArray) others = g_array_new(false, false, sizeof(unsigned));
    for (unsigned rank = 0; rank < roll_call->own.nodes; rank++) {
        json_array_append(peers, roll_call->roll[rank].peer);
        if (!roll_call->roll[rank].peer)
            g_array_append_val(others, rank);
    }
    json_decref(roll_call->peers);
    roll_call->peers = others->len == 0 ? json_incref(peers) : NULL;
    if (others->len == 0 || others->len == roll_call->own.nodes)
        return 0;
    g_autoptr(GPtrArray) names = roll_call_names(roll_call);
    g_autofree char *ranks = message_name_ranks(others, names);
    return error_set(error, -EINVAL,
                     "%s joined without --peers, or with a ckptfs that lacks it; give it to every "
                     "node or to none",
                     ranks);
}

/* A job keeps replicas only if all its nodes can. */
static void find_old_peers(struct roll_call *roll_call)
{
    g_autoptr(GArray) old = g_array_new(false, false, sizeof(unsigned));
    for (unsigned rank = 0; rank < roll_call->own.nodes; rank++)
        if (roll_call->roll[rank].predates_replicas)
            g_array_append_val(old, rank);
    if (old->len == 0 || !roll_call->peers || roll_call->reading)
        return;
    g_autoptr(GPtrArray) names = roll_call_names(roll_call);
    g_free(roll_call->old_ranks);
    roll_call->old_ranks = message_name_ranks(old, names);
    roll_call->replicas = 0;
}

int roll_call_lead(struct roll_call *roll_call, bool all_ready, struct error *error)
{
    if (!roll_call->own.attempt.text[0])
        roll_call->own.attempt = token_new();
    int rc = roll_call->roll
                 ? 0
                 : publish(roll_call, json_pack("{ss}", "state", "calling"), true, error);
    if (rc < 0)
        return rc;
    if (!roll_call->roll)
        roll_call->roll = g_new0(struct enrolment, roll_call->own.nodes);

    g_autofree char *folder = roll_folder(roll_call);
    g_autoptr(GPtrArray) listed = NULL;
    rc = enrol(roll_call, error);
    if (rc == 0)
        rc = message_list(roll_call->store, folder, &listed, error);
    if (rc == 0)
        rc = parallel_run(listed->len, ARCHIVE_WIDTH, read_enrolment,
                          &(struct reading){roll_call, listed}, error);
    for (unsigned rank = 0; rc == 0 && rank < roll_call->own.nodes; rank++)
        if (!has_enrolled(roll_call, rank) || (all_ready && !roll_call->roll[rank].ready))
            return 0;
    if (rc == 0)
        rc = gather_peers(roll_call, error);
    if (rc == 0)
        find_old_peers(roll_call);
    /* Only the newest roll call may take over the previous job. This fails if there is a newer. */
    if (rc == 0 && !all_ready)
        rc = publish(roll_call, json_pack("{ss}", "state", "recovering"), false, error);
    roll_call->complete |= rc == 0;
    return rc < 0 ? rc : 1;
}

static int start_board(struct roll_call *roll_call, struct error *error)
{
    auto_board struct board *last = NULL;
    int rc = board_load(roll_call->store, roll_call->run, &last, error);
    if (rc < 0 && rc != -ENOENT)
        return rc;
    if (last && token_equal(&last->job, &roll_call->own.attempt))
        return 0;
    if (last && last->state != BOARD_ENDED && !token_equal(&last->leader, &roll_call->own.attempt))
        return error_set(error, -ECONNABORTED, "another job has joined this run meanwhile");
    auto_board struct board *board =
        board_new(roll_call->run, &roll_call->own.attempt, roll_call->own.nodes);
    board->state = board->nodes > 1 ? BOARD_RUNNING : BOARD_ENDED;
    for (size_t i = 0; i < json_array_size(roll_call->carried); i++)
        g_ptr_array_add(board->carried,
                        g_strdup(text_field(
                            json_object_get(json_array_get(roll_call->carried, i), "set"), "id")));
    board->etag = last ? g_strdup(last->etag) : NULL;
    rc = board_store(roll_call->store, board, error);
    return rc == -ESTALE ? -EAGAIN : rc;
}

int roll_call_conclude(struct roll_call *roll_call, struct error *error)
{
    int rc = roll_call->reading ? 0 : start_board(roll_call, error);
    if (rc < 0)
        return rc;
    /* Delete the enrolments before publishing the outcome. Afterwards, a quick next attempt may
     * already have written new ones. */
    g_autofree char *folder = roll_folder(roll_call);
    g_autoptr(GPtrArray) listed = NULL;
    rc = message_list(roll_call->store, folder, &listed, error);
    if (rc == 0)
        rc = message_remove_all(roll_call->store, listed, error);
    if (rc < 0)
        return rc;
    json_t *writers = json_array();
    for (unsigned rank = 0; rank < roll_call->own.nodes; rank++)
        json_array_append_new(writers, json_string(roll_call->roll[rank].writer.text));
    return publish(roll_call,
                   json_pack("{ss ss* so sO* sO*}", "state", "started", "resume", roll_call->resume,
                             "writers", writers, "peers", roll_call->peers, "carried",
                             roll_call->carried),
                   false, error);
}

static int read_outcome(struct roll_call *roll_call, const json_t *call, struct error *error)
{
    const char *state = text_field(call, "state");
    if (g_str_equal(state, "failed"))
        return error_set(error, -ECONNABORTED, "rank 0 gave up: %s", text_field(call, "why"));
    roll_call->complete = !g_str_equal(state, "calling");
    if (!g_str_equal(state, "started"))
        return 0;
    const char *writer =
        json_string_value(json_array_get(json_object_get(call, "writers"), roll_call->rank));
    if (g_strcmp0(writer, roll_call->own.writer.text) != 0)
        return error_set(error, -ECONNABORTED, "another node joined as rank %u", roll_call->rank);
    const char *resume = text_field(call, "resume");
    if (*resume && !(path_is_plain(resume) && path_within(resume, roll_call->run)))
        return error_set(error, -EBADMSG, "rank 0 chose '%s', which is not in the run", resume);
    roll_call->resume = *resume ? g_strdup(resume) : NULL;
    roll_call->peers = json_incref(json_object_get(call, "peers"));
    roll_call->replicas =
        (unsigned)CLAMP(json_integer_value(json_object_get(call, "replicas")), 0, REPLICAS_MAX);
    roll_call->carried = json_incref(json_object_get(call, "carried"));
    return 1;
}

/* A rank 0 that predates replicas would start without them, and they would then be deleted. */
static int check_replicas_known(const struct roll_call *roll_call, const json_t *call,
                                struct error *error)
{
    if (json_object_get(call, "replicas") || !roll_call->own.replicas)
        return 0;
    FOR_EACH (struct holding, holding, roll_call->own.replicas->holdings) {
        g_autofree char *path = replica_set_path(holding->set);
        if (!holding->own)
            return error_set(error, -EPROTO,
                             "this node has a replica of %s, which rank 0's ckptfs is too old to "
                             "resume from; upgrade that, and join again",
                             path);
    }
    return 0;
}

int roll_call_attend(struct roll_call *roll_call, struct error *error)
{
    g_autofree char *key = call_key(roll_call);
    json_auto_t *call = NULL;
    int rc = message_read(roll_call->store, key, &call, NULL, error);
    if (rc < 0 && rc != -ENOENT)
        return rc;
    struct token attempt;
    if (g_str_equal(text_field(call, "id"), roll_call->id) &&
        token_parse(text_field(call, "attempt"), &attempt)) {
        if (token_equal(&attempt, &roll_call->own.attempt)) {
            rc = read_outcome(roll_call, call, error);
            if (rc != 0)
                return rc;
        } else if (g_str_equal(text_field(call, "state"), "calling")) {
            if ((rc = check_replicas_known(roll_call, call, error)) < 0)
                return rc;
            json_int_t nodes = json_integer_value(json_object_get(call, "nodes"));
            /* A different number of nodes is not an error yet, since the call may be left over from
             * a rank 0 that died. */
            roll_call->called_nodes = nodes == roll_call->own.nodes ? 0 : nodes;
            roll_call->own.attempt = roll_call->called_nodes ? (struct token){""} : attempt;
            roll_call->enrolled &= roll_call->called_nodes != 0;
        }
    }
    return enrol(roll_call, error);
}

void roll_call_abandon(struct roll_call *roll_call, const char *why)
{
    struct error ignored;
    g_autofree char *folder = roll_folder(roll_call);
    g_autofree char *key = message_rank_key(folder, roll_call->rank, "json");
    g_autofree char *valid = g_utf8_make_valid(why, -1);
    if (roll_call->roll)
        (void)publish(roll_call, json_pack("{ss ss}", "state", "failed", "why", valid), false,
                      &ignored);
    if (roll_call->enrolled)
        (void)roll_call->store->ops->remove(roll_call->store, key, NULL, &ignored);
}

char *roll_call_missing(struct roll_call *roll_call)
{
    if (roll_call->called_nodes)
        return g_strdup_printf("a rank 0 that expects %u nodes, not %lld", roll_call->own.nodes,
                               roll_call->called_nodes);
    g_autofree bool *enrolled = g_new0(bool, roll_call->own.nodes);
    g_autofree char *folder = roll_folder(roll_call);
    g_autoptr(GPtrArray) listed = NULL;
    struct error ignored;
    if (!roll_call->roll && message_list(roll_call->store, folder, &listed, &ignored) < 0)
        return NULL;
    unsigned rank;
    if (listed)
        FOR_EACH (struct store_object, object, listed)
            if (message_parse_rank(object->key, roll_call->own.nodes, &rank))
                enrolled[rank] = true;

    g_autoptr(GArray) missing = g_array_new(false, false, sizeof(unsigned));
    for (rank = 0; rank < roll_call->own.nodes; rank++)
        if (roll_call->roll ? !has_enrolled(roll_call, rank) : !enrolled[rank])
            g_array_append_val(missing, rank);
    return missing->len > 0 ? message_name_ranks(missing, NULL) : NULL;
}

GPtrArray *roll_call_names(const struct roll_call *roll_call)
{
    GPtrArray *names = g_ptr_array_new_with_free_func(g_free);
    for (unsigned rank = 0; rank < roll_call->own.nodes; rank++)
        g_ptr_array_add(names, g_strdup(roll_call->roll[rank].node));
    return names;
}
