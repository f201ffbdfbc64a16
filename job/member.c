#include "job/member.h"

#include "base/path.h"
#include "base/scope.h"
#include "job/part_record.h"

/* ckptfs is not told when training finishes, and a node may be in many finished jobs. So a job that
 * has been idle for long is polled rarely. */
#define DORMANT_AFTER (12 * HOUR)
#define DORMANT_PERIOD (5 * MINUTE)

const char *const job_request_names[REQUEST_COUNT + 1] = {"flush", "close", "leave", NULL};

struct said {
    const char *word; /* the last answer that was sent, or NULL */
    int64_t at;
};

void member_init(struct member *member, struct store *store, const char *run,
                 const struct token *job, unsigned rank)
{
    *member = (struct member){
        store, run, *job, rank, g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free), 0};
}

void member_clear(struct member *member)
{
    g_clear_pointer(&member->said, g_hash_table_unref);
}

int member_read(struct member *member, struct board **board, struct error *error)
{
    auto_board struct board *read = NULL;
    int rc = board_load(member->store, member->run, &read, error);
    if (rc < 0 && rc != -ENOENT)
        return rc;
    if (rc < 0 || read->state == BOARD_ENDED || !token_equal(&read->job, &member->job))
        return error_set(error, -ESTALE, "the job is over");
    if (!board_has_round(read))
        g_hash_table_remove_all(member->said);
    *board = g_steal_pointer(&read);
    return 0;
}

/* NULL if there is nothing new to say. */
static const char *choose_word(const struct notice *notice, enum part_status part_status,
                               const char *last)
{
    if (last)
        return g_str_equal(last, "none") && part_status != PART_STATUS_NONE &&
                       part_status != PART_STATUS_UNSURE
                   ? "stale"
                   : NULL;
    switch (part_status) {
    case PART_STATUS_NONE:
        return "none";
    case PART_STATUS_LOST:
        return "lost";
    case PART_STATUS_CHANGED:
        return "stale";
    case PART_STATUS_SENDING:
    case PART_STATUS_SENT:
        return notice->state == NOTICE_CONFIRM ? "sure" : NULL;
    default:
        return NULL;
    }
}

int member_answer(struct member *member, const struct notice *notice, enum part_status part_status,
                  int64_t now, struct error *error)
{
    struct said *said = g_hash_table_lookup(member->said, notice->token.text);
    if (!said) {
        said = g_memdup2(&(struct said){NULL, now}, sizeof *said);
        g_hash_table_insert(member->said, g_strdup(notice->token.text), said);
    }
    const char *word = choose_word(notice, part_status, said->word);
    bool working = part_status == PART_STATUS_UNSURE || part_status == PART_STATUS_WRITING ||
                   part_status == PART_STATUS_SENDING || part_status == PART_STATUS_CHANGED;
    if (!word && !(working && now - said->at >= JOB_PERIOD))
        return 0;

    g_autofree char *folder = part_folder(&notice->token);
    g_autofree char *key = message_rank_key(folder, member->rank, word ? word : "busy");
    int rc = message_write(member->store, key, json_pack("{sI}", "at", (json_int_t)now), error);
    if (rc == 0)
        *said = (struct said){word ? word : said->word, now};
    member->sent += rc == 0 && word;
    return rc;
}

/* Some stores allow each key one write a second, so each node has keys of its own. Equal requests
 * have the same name up to the first dot, so that the leader need read only one. */
static int ask(struct member *member, const char *topic, json_t *message, struct error *error)
{
    g_autofree char *folder = message_run_folder(member->run);
    g_autofree char *subject = g_strconcat(member->job.text, topic, NULL);
    g_autofree char *ending = g_strdup_printf(".%u.ask", member->rank);
    g_autofree char *key = record_hashed_key(folder, subject, ending);
    json_object_set_new(message, "job", json_string(member->job.text));
    member->sent++;
    return message_write(member->store, key, message, error);
}

int member_request_round(struct member *member, const struct notice *save, struct error *error)
{
    g_autofree char *topic = g_strconcat(save->directory, "//", save->name, NULL);
    return ask(member, topic, json_pack("{so}", "save", notice_to_json(save)), error);
}

int member_request(struct member *member, enum job_request request, struct error *error)
{
    return ask(member, job_request_names[request],
               json_pack("{ss}", "plea", job_request_names[request]), error);
}

int64_t member_pause(bool pending, int64_t quiet, int64_t settle)
{
    int64_t shortest = CLAMP(settle / 2, 50 * MILLISECOND, SECOND);
    if (pending)
        return CLAMP(quiet / 4, shortest, JOB_PERIOD);
    return quiet > DORMANT_AFTER ? DORMANT_PERIOD : CLAMP(quiet / 2, 4 * shortest, JOB_PERIOD);
}
