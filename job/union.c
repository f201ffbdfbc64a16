#include "job/union.h"

#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"

/* A file of this size or more is assumed to be tensor data, which every save rewrites. */
#define PAYLOAD_SIZE (UINT64_C(64) << 10)

struct claim {
    const struct entry *entry;
    unsigned rank;
    bool fresh; /* written since the save's last commit */
};

struct merger {
    const struct parts *parts;
    const struct manifest *current;
    GHashTable *archived; /* entry id to its entry in the save's record */
    GHashTable *claims;   /* by path */
    GHashTable *losers;   /* entries */
};

static bool has_same_bytes(const struct entry *left, const struct entry *right)
{
    return left->size == right->size && left->block_size == right->block_size && left->crcs &&
           right->crcs && g_bytes_equal(left->crcs, right->crcs);
}

static enum sight sight_of(const struct merger *merger, const struct entry *entry, unsigned *owner)
{
    const struct parts *parts = merger->parts;
    return parts->view ? parts->view(parts->context, parts->notice->directory, entry->path, owner)
                       : SIGHT_UNKNOWN;
}

/* A newly written file wins over an older one. Otherwise the version that peers see wins, or else
 * that of the first rank to claim the path. */
static int claim_path(struct merger *merger, const struct entry *entry, unsigned rank,
                      struct error *error)
{
    bool fresh =
        entry->type == ENTRY_FILE && !g_hash_table_contains(merger->archived, entry->id.text);
    unsigned owner = 0;
    if (entry->type == ENTRY_FILE && !fresh && sight_of(merger, entry, &owner) == SIGHT_GONE)
        return 0;
    struct claim claim = {entry, rank, fresh};
    const struct claim *earlier = g_hash_table_lookup(merger->claims, entry->path);
    if (earlier && (earlier->entry->type == ENTRY_DIRECTORY) != (entry->type == ENTRY_DIRECTORY))
        return error_set(error, UNION_NOT_WHOLE, "%s is a directory on only one of ranks %u and %u",
                         entry->path, earlier->rank, rank);
    bool wins = !earlier || (fresh && !earlier->fresh);
    if (!wins && fresh && !has_same_bytes(earlier->entry, entry)) {
        wins = sight_of(merger, entry, &owner) == SIGHT_SHOWN && owner == rank;
        g_hash_table_add(merger->losers, (void *)(wins ? earlier->entry : entry));
    }
    if (wins)
        g_hash_table_replace(merger->claims, entry->path, g_memdup2(&claim, sizeof claim));
    return 0;
}

/* For a node that wrote nothing this time, keeps its files from the committed generation. */
static int claim_earlier_files(struct merger *merger, struct error *error)
{
    const struct parts *parts = merger->parts;
    bool same_job = token_equal(&merger->current->job, &parts->board->job);
    g_autoptr(GHashTable) wanted = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    int rc = 0;
    for (guint i = merger->current->entries->len; rc == 0 && i-- > 0;) {
        const struct entry *entry = merger->current->entries->pdata[i];
        unsigned rank = same_job && entry->part < parts->board->nodes ? entry->part : 0;
        enum sight sight = sight_of(merger, entry, &(unsigned){0});
        if (!g_hash_table_contains(wanted, entry->path) &&
            (sight == SIGHT_UNKNOWN ? parts->by_rank[rank] != NULL : sight == SIGHT_GONE))
            continue;
        g_hash_table_add(wanted, path_parent(entry->path));
        rc = claim_path(merger, entry, rank, error);
    }
    return rc;
}

static int claim_all(struct merger *merger, struct error *error)
{
    const struct parts *parts = merger->parts;
    int rc = 0;
    for (unsigned rank = 0; rank < parts->board->nodes; rank++)
        if (parts->by_rank[rank])
            FOR_EACH (struct entry, entry, parts->by_rank[rank]->entries)
                if (rc == 0)
                    rc = claim_path(merger, entry, rank, error);
    return rc == 0 && merger->current ? claim_earlier_files(merger, error) : rc;
}

/* Every file that an index such as DCP's metadata names must be present and long enough. */
static int check_list(const struct merger *merger, const char *list, json_t *sizes,
                      struct error *error)
{
    const char *path;
    json_t *least;
    json_object_foreach (sizes, path, least) {
        const struct claim *claim = g_hash_table_lookup(merger->claims, path);
        if (!claim)
            return error_set(error, UNION_NOT_WHOLE, "no node has %s, which %s lists", path,
                             path_name(list));
        if (claim->entry->type == ENTRY_FILE &&
            (json_int_t)claim->entry->size < json_integer_value(least))
            return error_set(error, UNION_NOT_WHOLE, "%s is shorter than %s says", path,
                             path_name(list));
    }
    return 0;
}

static int check_lists(const struct merger *merger, struct error *error)
{
    int rc = 0;
    FOR_EACH_VALUE (struct claim, claim, merger->claims) {
        const struct manifest *part = merger->parts->by_rank[claim->rank];
        if (rc == 0 && part)
            rc = check_list(merger, claim->entry->path,
                            json_object_get(part->part.lists, claim->entry->path), error);
    }
    return rc;
}

/* Saving a name again on the same number of nodes rewrites tensor data in every part. If one part
 * is unchanged, its writer stopped early, and the union would mix two saves. */
static int check_rewritten(const struct merger *merger, struct error *error)
{
    enum {
        HAS_PAYLOAD = 1,
        REWRITTEN = 2
    };
    unsigned nodes = merger->parts->board->nodes;
    if (!merger->current || merger->current->peers->len + 1 != nodes)
        return 0;
    g_autofree guint8 *parts = g_new0(guint8, nodes);
    bool any_rewritten = false;
    FOR_EACH (struct entry, entry, merger->current->entries) {
        if (entry->size < PAYLOAD_SIZE || entry->part >= nodes)
            continue;
        const struct claim *claim = g_hash_table_lookup(merger->claims, entry->path);
        bool kept = claim && token_equal(&claim->entry->id, &entry->id);
        parts[entry->part] |= kept ? HAS_PAYLOAD : REWRITTEN;
        any_rewritten |= claim && claim->fresh;
    }
    for (unsigned rank = 0; any_rewritten && rank < nodes; rank++)
        if (parts[rank] == HAS_PAYLOAD)
            return error_set(error, UNION_NOT_WHOLE,
                             "the files of rank %u are still the previous save's", rank);
    return 0;
}

/* The order of a walk through sorted directories, which is how a node describes its tree. */
static int compare_paths(const void *left, const void *right)
{
    return path_compare((*(struct entry *const *)left)->path,
                        (*(struct entry *const *)right)->path);
}

static void add_entries(const struct merger *merger, struct manifest *merged)
{
    FOR_EACH_VALUE (struct claim, claim, merger->claims) {
        struct entry *entry = entry_copy(claim->entry);
        const struct entry *archived = g_hash_table_lookup(merger->archived, entry->id.text);
        if (archived)
            entry_set_object(entry, archived);
        entry->part = claim->rank;
        g_ptr_array_add(merged->entries, entry);
    }
    g_ptr_array_sort(merged->entries, compare_paths);
}

static bool has_pointer(const struct manifest *manifest, const char *name)
{
    FOR_EACH (struct entry, pointer, manifest->pointers)
        if (g_str_equal(pointer->path, name))
            return true;
    return false;
}

static void add_attributes(struct manifest *merged, const struct manifest *from)
{
    merged->pinned |= from->pinned;
    FOR_EACH (struct entry, pointer, from->pointers)
        if (!has_pointer(merged, pointer->path))
            g_ptr_array_add(merged->pointers, entry_copy(pointer));
    if (merged->best->len == 0)
        FOR_EACH (char, name, from->best)
            g_ptr_array_add(merged->best, g_strdup(name));
}

static struct manifest *make_manifest(const struct merger *merger)
{
    const struct parts *parts = merger->parts;
    const struct notice *notice = parts->notice;
    struct manifest *merged = manifest_new(notice_kind(notice));
    merged->state = MANIFEST_CURRENT;
    merged->job = parts->board->job;
    merged->round = merged->writer = notice->token;
    merged->series = g_strdup(notice->series);
    merged->step = notice->step;
    merged->order = parts->by_rank[0] ? parts->by_rank[0]->order
                    : merger->current ? merger->current->order
                                      : notice->order;
    for (unsigned rank = 0; rank < parts->board->nodes; rank++) {
        const struct manifest *part = parts->by_rank[rank];
        const char *node = part && part->node         ? part->node
                           : rank < parts->names->len ? parts->names->pdata[rank]
                                                      : "";
        if (rank == 0)
            merged->node = g_strdup(node);
        else
            g_ptr_array_add(merged->peers, g_strdup(node));
        if (part)
            add_attributes(merged, part);
    }
    if (merger->current && !parts->by_rank[0])
        add_attributes(merged, merger->current);
    add_entries(merger, merged);
    /* What rank 0 read in its files holds for the union if no other node added any. */
    if (parts->by_rank[0] && manifest_matches(merged, parts->by_rank[0], MATCH_ID)) {
        const struct save_facts *facts = &parts->by_rank[0]->facts;
        merged->facts.training_state = facts->training_state;
        merged->facts.step = facts->step;
        merged->facts.epoch = facts->epoch;
    }
    return merged;
}

static void add_rival(const struct merger *merger, const struct manifest *part, GPtrArray *rivals)
{
    auto_manifest struct manifest *rival = manifest_copy(part);
    bool any = false;
    for (guint i = part->entries->len; i-- > 0;) {
        const struct entry *entry = part->entries->pdata[i];
        if (g_hash_table_contains(merger->losers, entry))
            any = true;
        else if (entry->type != ENTRY_DIRECTORY)
            g_ptr_array_remove_index(rival->entries, i);
    }
    rival->id = token_new();
    rival->writer = rival->round;
    rival->state = MANIFEST_CONFLICT;
    rival->partial = false;
    if (any)
        g_ptr_array_add(rivals, g_steal_pointer(&rival));
}

int union_make(const struct parts *parts, struct manifest **merged, GPtrArray *rivals,
               struct error *error)
{
    g_autoptr(GHashTable) archived = record_files(parts->save);
    g_autoptr(GHashTable) claims = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, g_free);
    g_autoptr(GHashTable) losers = g_hash_table_new(NULL, NULL);
    struct merger merger = {parts, record_find(parts->save, MANIFEST_CURRENT), archived, claims,
                            losers};
    int rc = claim_all(&merger, error);
    if (rc == 0 && g_hash_table_size(claims) == 0)
        rc = error_set(error, UNION_NOT_WHOLE, "no node has any of it");
    if (rc == 0)
        rc = check_lists(&merger, error);
    if (rc == 0)
        rc = check_rewritten(&merger, error);
    if (rc < 0)
        return rc;
    *merged = make_manifest(&merger);
    for (unsigned rank = 0; g_hash_table_size(losers) > 0 && rank < parts->board->nodes; rank++)
        if (parts->by_rank[rank])
            add_rival(&merger, parts->by_rank[rank], rivals);
    return 0;
}
