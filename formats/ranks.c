#include "formats/ranks.h"

#include <inttypes.h>

#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"
#include "formats/match.h"

#define RANK "(?<rank>\\d{1,9})(?!\\d)"
#define TOTAL "(?<total>\\d{1,9})(?!\\d)"
#define ZERO_LABEL "zero_pp_rank"

/* Ways to number files. Those with the same `label` are counted together, and a `total` says how
 * many there are. DCP's own shards are left to its .metadata, which lists them. */
static const struct numbering_style {
    const char *pattern;
    unsigned first; /* the highest number that counting may start at */
} styles[] = {
    {"(?<label>.*world_size_" TOTAL "_rank)_" RANK, 0},
    {"(?<![a-z])(?<label>(?:zero_pp_|[a-z]?[tpdem]p_)?rank)[-_=]?" RANK, 0},
    {"(?<label>mp_rank)_\\d\\d_" RANK "/", 0}, /* Megatron-LM's pipeline stages */
    {"(?<label>rng_state|random_states|ocdbt\\.process)_" RANK, 0},
    {"(?<![^/])(?<label>__)" RANK "\\.metadata\\z", 0},
    {"(?<![a-z])(?<label>shard)[-_]?" RANK, 1},
    {"(?<label>[a-z_]*)[-_]" RANK "-of-" TOTAL, 1},
};

struct tally {
    char *label;
    const char *example; /* the path with the lowest number */
    GHashTable *numbers;
    uint64_t lowest, highest, total;
};

static void tally_free(void *item)
{
    struct tally *tally = item;
    g_free(tally->label);
    g_hash_table_unref(tally->numbers);
    g_free(tally);
}

static uint64_t fetch_number(const GMatchInfo *match, const char *group)
{
    g_autofree char *digits = g_match_info_fetch_named(match, group);
    return digits ? g_ascii_strtoull(digits, NULL, 10) : 0;
}

static void count_match(const GMatchInfo *match, const char *path, GHashTable *tallies)
{
    g_autofree char *label = g_match_info_fetch_named(match, "label");
    uint64_t number = fetch_number(match, "rank");
    uint64_t total = fetch_number(match, "total");
    g_autofree char *directory = total ? path_parent(path) : g_strdup("");
    g_autofree char *key = g_strdup_printf("%s/%s/%" PRIu64, directory, label, total);
    struct tally *tally = g_hash_table_lookup(tallies, key);
    if (!tally) {
        struct tally first = {
            g_steal_pointer(&label), path, g_hash_table_new(NULL, NULL), number, number, total};
        tally = g_memdup2(&first, sizeof first);
        g_hash_table_insert(tallies, g_steal_pointer(&key), tally);
    }
    g_hash_table_add(tally->numbers, GUINT_TO_POINTER(number));
    tally->example = number < tally->lowest ? path : tally->example;
    tally->lowest = MIN(tally->lowest, number);
    tally->highest = MAX(tally->highest, number);
}

/* The rank of a low-rank adapter is a setting. Alone, rank16 is more likely that than a process. */
static bool is_adapter_rank(const struct tally *tally)
{
    bool usual_size = tally->lowest >= 4 && (tally->lowest & (tally->lowest - 1)) == 0;
    return g_ascii_strcasecmp(tally->label, "rank") == 0 && tally->lowest == tally->highest &&
           (usual_size || match_whole(".*(lora|low).?rank.*", tally->example));
}

static char *judge_tally(const struct tally *tally, unsigned first,
                         const struct stated_ranks *stated)
{
    uint64_t count = g_hash_table_size(tally->numbers);
    uint64_t total = g_str_equal(tally->label, ZERO_LABEL) ? stated->zero_partitions : tally->total;
    if (count < total)
        return g_strdup_printf("it has %" PRIu64 " of the %" PRIu64 " files like %s", count, total,
                               tally->example);
    if (tally->lowest > first && !is_adapter_rank(tally))
        return g_strdup_printf("it has none of the files that come before %s", tally->example);
    if (count <= tally->highest - tally->lowest)
        return g_strdup_printf("it lacks %" PRIu64 " of the files that come after %s",
                               tally->highest - tally->lowest + 1 - count, tally->example);
    return NULL;
}

static char *judge_style(const struct save *save, const struct numbering_style *style,
                         const struct stated_ranks *stated)
{
    g_autoptr(GHashTable) tallies =
        g_hash_table_new_full(g_str_hash, g_str_equal, g_free, tally_free);
    const GRegex *regex = match_regex(style->pattern);
    for (size_t i = 0; i < save->file_count; i++) {
        g_autoptr(GMatchInfo) match = NULL;
        for (g_regex_match(regex, save->files[i].path, 0, &match); g_match_info_matches(match);
             g_match_info_next(match, NULL))
            count_match(match, save->files[i].path, tallies);
    }
    g_autoptr(GList) keys = g_list_sort(g_hash_table_get_keys(tallies), (GCompareFunc)g_strcmp0);
    char *reason = NULL;
    for (const GList *key = keys; key && !reason; key = key->next)
        reason = judge_tally(g_hash_table_lookup(tallies, key->data), style->first, stated);
    return reason;
}

static char *judge_model_parts(const struct save *save, uint64_t total)
{
    g_autoptr(GHashTable) folders = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    for (size_t i = 0; total && i < save->file_count; i++) {
        char *folder = match_group("(?:.*/)?(mp_rank_[\\d_]+)/.*", save->files[i].path);
        if (folder)
            g_hash_table_add(folders, folder);
    }
    unsigned count = g_hash_table_size(folders);
    return count > 0 && count < total
               ? g_strdup_printf("it has %u of the %" PRIu64 " mp_rank folders", count, total)
               : NULL;
}

char *ranks_find_missing(const struct save *save, const struct stated_ranks *stated)
{
    g_autofree char *reason = judge_model_parts(save, stated->model_parts);
    for (size_t i = 0; !reason && i < G_N_ELEMENTS(styles); i++)
        reason = judge_style(save, &styles[i], stated);
    return reason ? text_printable(reason) : NULL;
}

static uint64_t read_count(const struct pickle_value *value)
{
    uint64_t count = 0;
    return pickle_size(value, &count) && count <= UINT32_MAX ? count : 0;
}

void ranks_read_stated(const struct pickle *pickle, struct stated_ranks *stated)
{
    const struct pickle_value *root = pickle_root(pickle);
    /* One number, or one for each group of parameters. */
    const struct pickle_value *counts =
        pickle_lookup(pickle_lookup(root, "optimizer_state_dict"), "partition_count");
    uint64_t partitions = read_count(counts) + read_count(pickle_item(counts, 0));
    stated->zero_partitions = MAX(stated->zero_partitions, partitions);

    const struct pickle_value *arguments = pickle_lookup(root, "args");
    const struct pickle_value *fields =
        pickle_is_object(arguments, "Namespace") ? arguments->object.state : NULL;
    uint64_t parts = read_count(pickle_lookup(fields, "tensor_model_parallel_size")) *
                     read_count(pickle_lookup(fields, "pipeline_model_parallel_size"));
    stated->model_parts = MAX(stated->model_parts, parts);
}
