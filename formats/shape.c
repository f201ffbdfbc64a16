#include "formats/shape.h"

#include <string.h>

#include "base/scope.h"
#include "formats/match.h"
#include "formats/names.h"
#include "formats/words.h"

#define HEX "[\\da-f]"
#define UUID HEX "{8}(?:-" HEX "{4}){3}-" HEX "{12}"
#define HASH "(?<![a-z\\d])(?:" UUID "|" HEX "{8,})(?![a-z\\d])"
#define RANDOM_ENDING "(?<=\\A\\.tmp)[a-z\\d]{6}\\z|(?<=tfevents\\.).+"
#define TIME \
    "\\d{4}-\\d\\d-\\d\\d(?:[-_T ]\\d\\d(?:[-_:]?\\d\\d){1,2}(?:\\.\\d+)?)?|\\d{8}[-_T]\\d{4,6}"
#define COUNTED "(?<![a-z])(?:" COUNTER_WORDS ")[-_=]?\\K\\d+(?:\\.\\d+)?"
#define SCORE "(?<==)(?:" NUMBER ")|\\d+\\.\\d+(?:e[-+]\\d+)?"

/* Accelerate's custom_checkpoint_0.pkl counts objects, not saves. */
#define RANK_LABEL "(?<![a-z])(?:" RANK_WORDS "|custom_checkpoint|rng_state|random_states)[-_=]?"
#define STAYS RANK_LABEL "\\d+(?:_\\d{3})*|\\d+-of-\\d+|\\A__\\d+(?:_\\d+)?|\\.(?:h|hdf)5\\z"

/* The first group stays, and the second is a number with no label. */
#define TOKEN RANDOM_ENDING "|(" STAYS ")|" TIME "|" HASH "|" COUNTED "|" SCORE "|(\\d+)"

struct masking {
    int64_t step;
    bool all_numbers; /* the unlabelled ones too */
};

static gboolean mask_token(const GMatchInfo *match, GString *result, void *context)
{
    const struct masking *masking = context;
    g_autofree char *token = g_match_info_fetch(match, 0);
    g_autofree char *labelled = g_match_info_fetch(match, 1);
    g_autofree char *bare = g_match_info_fetch(match, 2);
    bool stays = (labelled && *labelled) || (bare && *bare && !masking->all_numbers &&
                                             g_ascii_strtoll(bare, NULL, 10) != masking->step);
    g_string_append(result, stays ? token : NAME_MASK);
    return false;
}

char *name_shape(const char *path, int64_t step)
{
    g_auto(GStrv) parts = g_strsplit(path, "/", 0);
    for (char **part = parts; *part; part++) {
        bool is_member = part == parts;
        g_autofree char *name = *part;
        /* Lightning's -v1 is another save of the same step. */
        g_autofree char *unversioned =
            g_regex_replace_literal(match_regex("-v\\d+(?=\\.ckpt\\z)"), name, -1, 0, "", 0, NULL);
        struct masking masking = {step, is_member && part[1]};
        *part = g_regex_replace_eval(match_regex(TOKEN), unversioned, -1, 0, 0, mask_token,
                                     &masking, NULL);
    }
    return g_strjoinv("/", parts);
}

static GHashTable *shapes_of(const GPtrArray *paths, int64_t step)
{
    GHashTable *shapes = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    FOR_EACH (char, path, paths)
        g_hash_table_add(shapes, name_shape(path, step));
    return shapes;
}

static bool is_lone_file(const GPtrArray *paths)
{
    return paths->len == 1 && !strchr(paths->pdata[0], '/');
}

GPtrArray *shape_find_missing(struct save_paths usual, struct save_paths found)
{
    /* Within a series their names differ only in numbers, which may be unlabelled scores. */
    if (is_lone_file(usual.paths) && is_lone_file(found.paths))
        return g_ptr_array_new();
    g_autoptr(GHashTable) with_step = shapes_of(found.paths, -1);
    g_autoptr(GHashTable) without_step = shapes_of(found.paths, found.step);
    GPtrArray *missing = g_ptr_array_new();
    FOR_EACH (char, path, usual.paths) {
        g_autofree char *masked = name_shape(path, usual.step);
        /* Adding it keeps the shape from being reported again. */
        if (!g_hash_table_contains(without_step, masked) &&
            g_hash_table_add(with_step, name_shape(path, -1)))
            g_ptr_array_add(missing, path);
    }
    return missing;
}
