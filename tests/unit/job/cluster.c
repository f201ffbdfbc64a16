#include "tests/unit/job/cluster.h"

#include "tests/unit/unit.h"

#include <sys/mman.h>

#include "backends/archive/blocks.h"
#include "base/file.h"
#include "base/scope.h"
#include "job/part_record.h"
#include "tests/unit/job/partners.h"

#define SETTLE (2 * SECOND)
#define TICK (250 * MILLISECOND)
#define LIMIT (3 * HOUR)

static void save_free(void *pointer)
{
    struct save *save = pointer;
    g_free(save->name);
    g_array_unref(save->shards);
    manifest_unref(save->submitted);
    g_free(save);
}

static int64_t up_to(struct cluster *cluster, int seconds)
{
    return g_rand_int_range(cluster->dice, 0, seconds * 1000) * MILLISECOND;
}

static int judge(void *context G_GNUC_UNUSED, const struct notice *save G_GNUC_UNUSED,
                 struct manifest *merged G_GNUC_UNUSED,
                 const struct manifest *current G_GNUC_UNUSED, struct error *error G_GNUC_UNUSED)
{
    return 0;
}

static void closed(void *context G_GNUC_UNUSED, const struct notice *save G_GNUC_UNUSED,
                   const struct record *record G_GNUC_UNUSED)
{
}

/* It accepts any union, so that only the protocol stands between a partial one and a commit. */
static const struct leader_host host = {NULL, judge, closed, MINUTE, DAY, NULL};

struct notice *cluster_describe(const struct save *save)
{
    g_autoptr(GPtrArray) covers = g_ptr_array_new();
    g_ptr_array_add(covers, save->name);
    return notice_copy(&(struct notice){.directory = CLUSTER_RUN,
                                        .name = save->name,
                                        .series = "step-#",
                                        .step = save->step,
                                        .order = save->step,
                                        .covers = covers,
                                        .series_key = "",
                                        .state = save->due ? NOTICE_DUE : NOTICE_HELD});
}

/* A file's mtime is the attempt, and its uid the rank that wrote it. */
static char *text_of(const struct entry *entry, int step)
{
    return g_strdup_printf("attempt %d, step %d: rank %u", (int)entry->mtime, step, entry->uid);
}

/* An upload expects each open of a file to give the same one. */
struct opener {
    int step;
    GHashTable *fds; /* by the rank that wrote the file */
};

static void close_fd(void *fd)
{
    close(GPOINTER_TO_INT(fd));
}

static int open_text(void *context, const struct entry *entry)
{
    const struct opener *opener = context;
    void *key = GUINT_TO_POINTER(entry->uid);
    if (!g_hash_table_contains(opener->fds, key)) {
        g_autofree char *text = text_of(entry, opener->step);
        int fd = memfd_create("part", MFD_CLOEXEC);
        assert_int_equal(file_write_exactly(fd, text, strlen(text), 0), 0);
        g_hash_table_insert(opener->fds, key, GINT_TO_POINTER(fd));
    }
    return dup(GPOINTER_TO_INT(g_hash_table_lookup(opener->fds, key)));
}

static char *recall(void *context G_GNUC_UNUSED, const char *name G_GNUC_UNUSED)
{
    return NULL;
}
static void remember(void *context G_GNUC_UNUSED, const char *name G_GNUC_UNUSED,
                     const char *value G_GNUC_UNUSED)
{
}
static void forget(void *context G_GNUC_UNUSED, const char *prefix G_GNUC_UNUSED)
{
}
static void advance(void *context G_GNUC_UNUSED, uint64_t bytes G_GNUC_UNUSED)
{
}

struct manifest *cluster_make_part(const struct node *node, const struct save *save)
{
    struct manifest *part = manifest_new(KIND_CHECKPOINT);
    part->series = g_strdup("step-#");
    part->step = part->order = save->step;
    part->job = node->member.job;
    part->partial = true;
    part->part.rank = node->member.rank;
    g_ptr_array_add(part->entries,
                    entry_copy(&(struct entry){.path = save->name, .type = ENTRY_DIRECTORY}));
    for (guint i = 0; i < save->shards->len; i++) {
        unsigned shard = g_array_index(save->shards, unsigned, i);
        g_autofree char *path = g_strdup_printf("%s/shard-%u", save->name, shard);
        struct entry file = {.path = path,
                             .uid = shard,
                             .mtime = save->attempt,
                             .id = token_new(),
                             .part = node->member.rank,
                             .block_size = BLOCK_BYTES};
        g_autofree char *text = text_of(&file, save->step);
        g_autofree char *digest = g_compute_checksum_for_string(G_CHECKSUM_MD5, text, -1);
        file.size = strlen(text);
        token_parse(digest, &file.content);
        g_ptr_array_add(part->entries, entry_copy(&file));
    }
    return part;
}

static void pledge(struct cluster *cluster, const struct node *node, struct save *save,
                   const struct token *round)
{
    save->submitted = cluster_make_part(node, save);
    save->submitted->round = *round;
    save->delivered = false;
    save->sent_at = cluster->now + up_to(cluster, 30);
}

static struct save *find_save(const struct node *node, const char *name)
{
    FOR_EACH (struct save, save, node->saves)
        if (g_str_equal(save->name, name))
            return save;
    return NULL;
}

static enum part_status hold(struct cluster *cluster, struct node *node,
                             const struct notice *notice)
{
    struct save *save = find_save(node, notice->name);
    if (!save)
        return PART_STATUS_LOST;
    if (save->written_at > cluster->now)
        return PART_STATUS_WRITING;
    if (!save->submitted)
        pledge(cluster, node, save, &notice->token);
    if (!token_equal(&save->submitted->round, &notice->token))
        return PART_STATUS_UNSURE;
    if (!save->delivered && save->sent_at <= cluster->now) {
        g_autoptr(GHashTable) origins = origins_new();
        g_autoptr(GHashTable) fds = g_hash_table_new_full(NULL, NULL, NULL, close_fd);
        struct opener opener = {save->step, fds};
        FOR_EACH (struct entry, entry, save->submitted->entries)
            if (entry->type == ENTRY_FILE)
                close(open_text(&opener, entry));
        struct upload_source source = {.context = &opener,
                                       .open = open_text,
                                       .recall = recall,
                                       .remember = remember,
                                       .forget = forget,
                                       .advance = advance};
        struct commit commit = {.directory = CLUSTER_RUN,
                                .name = save->name,
                                .manifest = save->submitted,
                                .origins = origins,
                                .source = &source};
        struct error error;
        save->delivered = part_deliver(&node->view.store, &commit, &error) == 0;
    }
    return save->delivered ? PART_STATUS_SENT : PART_STATUS_SENDING;
}

/* Returns whether the save is done with. A mount reads the record to show the union; parsing it on
 * every node would only make the test slow. */
static bool learn_outcome(struct node *node, struct save *save, const struct board *board)
{
    struct store *store = &node->view.store;
    const struct notice *notice = notice_find(board->notices, CLUSTER_RUN, save->name);
    struct error error;
    if (notice && notice->state == NOTICE_COMMITTED) {
        g_autofree char *key = record_key(CLUSTER_RUN, save->name);
        g_autoptr(GBytes) data = NULL;
        g_autofree char *etag = NULL;
        return store->ops->get(store, key, RECORD_MAX_SIZE, &data, &etag, &error) == 0;
    }
    if (save->submitted && notice && !token_equal(&notice->token, &save->submitted->round) &&
        part_withdraw(store, CLUSTER_RUN, save->name, save->submitted, &error) == 0)
        g_clear_pointer(&save->submitted, manifest_unref);
    return !save->submitted && notice && notice_is_settled(notice);
}

static void leave_job(struct node *node)
{
    g_clear_pointer(&node->leader, leader_free);
    member_clear(&node->member);
    g_ptr_array_set_size(node->saves, 0);
    node->sequence = 0;
    partners_leave(node);
}

static int read_board(struct cluster *cluster, struct node *node, struct board **board)
{
    struct error error;
    if (!node->leader)
        return member_read(&node->member, board, &error);
    FOR_EACH (struct save, save, node->saves) {
        const struct board *own = node->leader->board;
        const struct notice *posted =
            own ? notice_find(own->notices, CLUSTER_RUN, save->name) : NULL;
        struct notice *notice = cluster_describe(save);
        if (save->written_at <= cluster->now && !(posted && notice_is_settled(posted)))
            leader_report(node->leader, notice);
        notice_free(notice);
    }
    int rc = leader_step(node->leader, cluster->now, &error);
    if (rc == -ESTALE)
        g_clear_pointer(&node->leader, leader_free);
    else if (node->leader->board && !node->leader->changed)
        *board = board_copy(node->leader->board);
    return 0;
}

/* Returns whether anything is pending. */
static bool serve(struct cluster *cluster, struct node *node)
{
    auto_board struct board *board = NULL;
    if (read_board(cluster, node, &board) == -ESTALE)
        leave_job(node);
    if (!board)
        return true;
    for (guint i = node->saves->len; i-- > 0;)
        if (learn_outcome(node, node->saves->pdata[i], board))
            g_ptr_array_remove_index(node->saves, i);
    FOR_EACH (struct notice, notice, board->notices) {
        struct error error;
        if (notice->sequence > node->sequence) {
            node->sequence = notice->sequence;
            node->news_at = cluster->now;
        }
        if (notice_has_round(notice))
            (void)member_answer(&node->member, notice, hold(cluster, node, notice), cluster->now,
                                &error);
    }
    bool pending = board_has_round(board);
    FOR_EACH (struct save, save, node->saves)
        pending |= !notice_find(board->notices, CLUSTER_RUN, save->name);
    return pending;
}

static int lead_join(struct cluster *cluster, struct node *node, struct error *error)
{
    struct roll_call *roll_call = node->roll_call;
    int rc = roll_call->complete ? 1 : roll_call_lead(roll_call, false, error);
    if (rc > 0 && !node->taken_over)
        rc = takeover_step(&node->takeover, roll_call, &host, cluster->now, error);
    if (rc <= 0)
        return rc;
    node->taken_over = true;
    int step = partners_choose(node, cluster_visible(cluster));
    g_free(roll_call->resume);
    roll_call->resume = step ? g_strdup_printf(CLUSTER_RUN "/step-%d", step) : NULL;
    rc = roll_call_conclude(roll_call, error);
    return rc < 0 ? rc : 1;
}

static void end_join(struct node *node)
{
    if (node->roll_call)
        roll_call_clear(node->roll_call);
    g_clear_pointer(&node->roll_call, g_free);
    takeover_clear(&node->takeover);
    node->takeover = (struct takeover){0};
    node->taken_over = false;
}

static void join(struct cluster *cluster, struct node *node)
{
    struct roll_call *roll_call = node->roll_call;
    struct error error;
    int rc = roll_call->rank == 0 ? lead_join(cluster, node, &error)
                                  : roll_call_attend(roll_call, &error);
    if (rc < 0 && rc != -ETIMEDOUT && rc != -EAGAIN)
        fail_msg("rank %u cannot join: %s", roll_call->rank, error.message);
    if (rc <= 0)
        return;
    leave_job(node);
    member_init(&node->member, &node->view.store, CLUSTER_RUN, &roll_call->own.attempt,
                roll_call->rank);
    g_autoptr(GPtrArray) names = roll_call->rank == 0 ? roll_call_names(roll_call) : NULL;
    node->leader =
        names ? leader_new(&node->view.store, CLUSTER_RUN, &roll_call->own.attempt, names, &host)
              : NULL;
    partners_join(cluster, node);
    g_free(node->resume);
    node->resume = g_steal_pointer(&roll_call->resume);
    node->news_at = cluster->now;
    end_join(node);
}

static void tick(struct cluster *cluster)
{
    cluster->now += TICK;
    for (struct node *node = cluster->nodes; node < cluster->nodes + cluster->size; node++) {
        if (node->plan && !node->roll_call && node->cut_off_until <= cluster->now)
            partners_serve(cluster, node);
        if (MAX(node->wakes_at, node->cut_off_until) > cluster->now)
            continue;
        bool pending = node->member.said && serve(cluster, node);
        if (node->roll_call)
            join(cluster, node);
        node->wakes_at = cluster->now + member_pause(pending || node->roll_call,
                                                     cluster->now - node->news_at, SETTLE);
    }
}

static void start_node(struct cluster *cluster, unsigned index)
{
    struct node *node = &cluster->nodes[index];
    *node = (struct node){.index = index,
                          .saves = g_ptr_array_new_with_free_func(save_free),
                          .kept = partners_new_kept()};
    memory_view_init(&node->view, &cluster->memory, index);
}

static void stop_node(struct node *node)
{
    leave_job(node);
    end_join(node);
    g_free(node->resume);
    g_ptr_array_unref(node->saves);
    g_ptr_array_unref(node->kept);
}

struct cluster *cluster_new(unsigned size, uint32_t seed, unsigned failure_percent)
{
    struct cluster *cluster = g_new0(struct cluster, 1);
    memory_init(&cluster->memory, seed);
    cluster->memory.failure_percent = failure_percent;
    memory_view_init(&cluster->observer, &cluster->memory, size);
    cluster->observer.reliable = true;
    cluster->dice = g_rand_new_with_seed(seed);
    cluster->size = size;
    cluster->nodes = g_new(struct node, size);
    for (unsigned i = 0; i < size; i++)
        start_node(cluster, i);
    return cluster;
}

void cluster_free(struct cluster *cluster)
{
    for (unsigned i = 0; i < cluster->size; i++)
        stop_node(&cluster->nodes[i]);
    g_free(cluster->nodes);
    g_rand_free(cluster->dice);
    memory_clear(&cluster->memory);
    g_free(cluster);
}

void cluster_replace(struct cluster *cluster, unsigned index)
{
    stop_node(&cluster->nodes[index]);
    start_node(cluster, index);
}

void cluster_run_for(struct cluster *cluster, int64_t duration)
{
    for (int64_t until = cluster->now + duration; cluster->now < until;)
        tick(cluster);
}

static void run_until(struct cluster *cluster, bool (*is_done)(const struct node *))
{
    int64_t deadline = cluster->now + LIMIT;
    for (unsigned i = 0; i < cluster->size; i++)
        while (!is_done(&cluster->nodes[i])) {
            assert_true(cluster->now < deadline);
            tick(cluster);
        }
}

static bool has_joined(const struct node *node)
{
    return !node->roll_call;
}

static void begin_join(struct cluster *cluster, struct node *node, unsigned rank)
{
    struct roll_call roll_call = {
        .store = &node->view.store,
        .run = CLUSTER_RUN,
        .id = "job",
        .rank = rank,
        .own = {.writer = token_new(),
                .node = g_strdup_printf("node%u", node->index),
                .nodes = cluster->size,
                .ready = true,
                .past_job = node->member.job,
                .past_rank = node->member.rank,
                .past_saves = notice_array_new()},
    };
    /* What was being written when the job stopped is torn. */
    for (guint i = node->saves->len; i-- > 0;)
        if (((struct save *)node->saves->pdata[i])->written_at > cluster->now)
            g_ptr_array_remove_index(node->saves, i);
    FOR_EACH (struct save, save, node->saves)
        g_ptr_array_add(roll_call.own.past_saves, cluster_describe(save));
    partners_enrol(cluster, node, &roll_call);
    node->roll_call = g_memdup2(&roll_call, sizeof roll_call);
    node->wakes_at = node->news_at = cluster->now + up_to(cluster, 10);
}

int cluster_join(struct cluster *cluster, unsigned rank_0)
{
    cluster->attempt++;
    cluster->rank_0 = rank_0;
    for (unsigned rank = 0; rank < cluster->size; rank++)
        begin_join(cluster, &cluster->nodes[(rank_0 + rank) % cluster->size], rank);
    run_until(cluster, has_joined);
    const char *resume = cluster->nodes[0].resume;
    for (unsigned i = 0; i < cluster->size; i++)
        assert_int_equal(g_strcmp0(cluster->nodes[i].resume, resume), 0);
    return resume ? (int)g_ascii_strtoll(strchr(resume, '-') + 1, NULL, 10) : 0;
}

struct save *cluster_add_save(struct node *node, int step, unsigned attempt)
{
    struct save *save = g_new(struct save, 1);
    *save = (struct save){step, attempt, g_strdup_printf("step-%d", step),
                          .shards = g_array_new(false, false, sizeof(unsigned))};
    g_ptr_array_add(node->saves, save);
    return save;
}

void cluster_save(struct cluster *cluster, int step, bool due)
{
    for (struct node *node = cluster->nodes; node < cluster->nodes + cluster->size; node++) {
        struct save *save = cluster_add_save(node, step, cluster->attempt);
        g_array_append_val(save->shards, node->member.rank);
        save->written_at = cluster->now + up_to(cluster, 10);
        save->due = due && node->member.rank == 0;
        node->wakes_at = node->news_at = cluster->now;
    }
}

static bool has_settled(const struct node *node)
{
    FOR_EACH (struct save, save, node->saves)
        if (save->due || save->submitted)
            return false;
    return true;
}

void cluster_settle(struct cluster *cluster)
{
    /* The second time for the nodes that submitted while rank 0 was awaited. */
    run_until(cluster, has_settled);
    run_until(cluster, has_settled);
}

static void check_whole(struct cluster *cluster, const struct manifest *manifest)
{
    struct store *store = &cluster->observer.store;
    g_autofree char *origin = NULL;
    assert_int_equal(manifest->entries->len, cluster->size + 1);
    FOR_EACH (struct entry, entry, manifest->entries) {
        if (entry->type != ENTRY_FILE)
            continue;
        g_autoptr(GBytes) data = NULL;
        g_autofree char *etag = NULL;
        assert_int_equal(store->ops->get(store, entry->key, entry->size, &data, &etag, NULL), 0);
        g_autofree char *text = g_strndup(g_bytes_get_data(data, NULL), g_bytes_get_size(data));
        origin = origin ? origin : g_strndup(text, strcspn(text, ","));
        g_autofree char *expected = g_strdup_printf(
            "%s, step %d: rank %s", origin, (int)manifest->step, strrchr(entry->path, '-') + 1);
        assert_string_equal(text, expected);
    }
}

int cluster_visible(struct cluster *cluster)
{
    uint64_t requests = cluster->memory.requests;
    struct listing listing;
    assert_int_equal(archive_list(&cluster->observer.store, CLUSTER_RUN, NULL, &listing, NULL), 0);
    assert_int_equal(listing.directories->len, 0);
    int newest = 0;
    FOR_EACH (struct record, record, listing.records) {
        const struct manifest *current = record_find(record, MANIFEST_CURRENT);
        if (!current)
            continue;
        check_whole(cluster, current);
        newest = MAX(newest, (int)current->step);
    }
    listing_clear(&listing);
    cluster->memory.requests = requests;
    return newest;
}
