#include "formats/names.h"

#include <string.h>

#include "base/scope.h"
#include "formats/match.h"
#include "formats/words.h"

/*
 * Extensions that only checkpoints have, that PyTorch gives to any tensor, and that anything has.
 */
#define CHECKPOINT_EXTENSIONS "ckpt|safetensors|distcp|keras|nemo|pdparams|pdopt"
#define TORCH_EXTENSIONS "pt|pth|pth\\.tar|pt\\.tar"
#define BUNDLE_DATA "data-\\d+-of-\\d+"
#define BUNDLE_PART "part-\\d+(-of-\\d+)?\\.(index|" BUNDLE_DATA ")(\\.tempstate\\d+)?"
#define GENERIC_EXTENSIONS "bin|h5|hdf5|msgpack|npz|pkl|pickle|index|" BUNDLE_DATA

/* Stable-Baselines3's CheckpointCallback. */
#define SB3_MODEL ".+_\\d+_steps\\.zip"
#define SB3_EXTRA "(.+)_(?:replay_buffer|vecnormalize)(_\\d+_steps)\\.pkl"

struct counter {
    const char *pattern; /* its first group is the step */
    bool is_epoch;
};

/* In order of precedence. */
static const struct counter counters[] = {
    {COUNTER(STEP_WORDS), false},
    {COUNTER(ITERATION_WORDS), false},
    {COUNTER(SAVE_WORDS), false},
    {COUNTER("epoch"), true},
};

#define KERAS_ENDING "\\.(?:keras|h5|hdf5)\\z"

/* For files whose step follows no counter's word. These are narrow, because model_5.pt may be one
 * of an ensemble. */
static const struct counter file_counters[] = {
    {"_(\\d{1,18})_steps\\.zip\\z", false},                /* Stable-Baselines3 */
    {"(?<![a-z])model_(0\\d{6})\\.pth\\z", false},         /* Detectron2 */
    {"\\Arecovery-(\\d{1,18})-\\d+\\.pth\\.tar\\z", true}, /* timm */
    /* Keras: an epoch before its score, and the name in TensorFlow's guides. */
    {"\\A(?!.*best)(?:\\D*[-_.])?(\\d{2,6})-\\d+\\.\\d+(?:\\.weights)?" KERAS_ENDING, true},
    {"\\Acp-(\\d{4})\\.(?:ckpt|weights|keras)", true},
};

#define VERSION "-v\\d+(?=\\.ckpt\\z)"

void numbering_clear(struct numbering *numbering)
{
    g_clear_pointer(&numbering->save, g_free);
    g_clear_pointer(&numbering->series, g_free);
}

bool name_leads_bundle(const char *name)
{
    return match_whole(".*\\.index|" SB3_MODEL, name);
}

char *name_of_bundle(const char *name)
{
    g_autofree char *stem = match_group("(.*)\\." BUNDLE_DATA, name);
    if (stem)
        return g_strconcat(stem, ".index", NULL);
    return g_regex_replace(match_regex("\\A" SB3_EXTRA "\\z"), name, -1, 0, "\\1\\2.zip", 0, NULL);
}

/* Masks the numbers, except those that start where `kept` (as long as `name`, or NULL) is set. */
static char *mask_numbers(const char *name, const bool *kept)
{
    GString *masked = g_string_new(NULL);
    g_autoptr(GMatchInfo) match = NULL;
    int copied = 0;
    int start = 0;
    int end = 0;
    for (g_regex_match(match_regex(NUMBER), name, 0, &match); g_match_info_matches(match);
         g_match_info_next(match, NULL)) {
        g_match_info_fetch_pos(match, 0, &start, &end);
        bool in_extension = !name[end] && match_whole(".*\\.(h5|hdf5)", name);
        if (in_extension || (kept && memchr(kept + start, true, (size_t)(end - start))))
            continue;
        g_string_append_len(masked, name + copied, start - copied);
        g_string_append(masked, NAME_MASK);
        copied = end;
    }
    return g_string_free(g_string_append(masked, name + copied), false);
}

/* Marks the first group of every match as kept. Returns the first one's value, or -1. */
static int64_t keep_matches(const GRegex *regex, const char *name, bool *kept)
{
    g_autoptr(GMatchInfo) match = NULL;
    int64_t first = -1;
    int start = 0;
    int end = 0;
    for (g_regex_match(regex, name, 0, &match); g_match_info_matches(match);
         g_match_info_next(match, NULL)) {
        g_autofree char *digits = g_match_info_fetch(match, 1);
        guint64 value = 0;
        if (!digits || !g_ascii_string_to_unsigned(digits, 10, 0, INT64_MAX, &value, NULL))
            continue;
        g_match_info_fetch_pos(match, 1, &start, &end);
        kept[start] = true;
        if (first < 0)
            first = (int64_t)value;
    }
    return first;
}

bool name_number_by(const GRegex *pattern, const char *name, struct numbering *numbering)
{
    g_autofree bool *kept = g_new0(bool, strlen(name) + 1);
    struct numbering found = {.step = pattern ? keep_matches(pattern, name, kept) : -1};
    if (pattern && found.step < 0)
        return false;
    for (size_t i = 0; i < G_N_ELEMENTS(counters); i++) {
        int64_t count = keep_matches(match_regex(counters[i].pattern), name, kept);
        if (found.step < 0)
            found = (struct numbering){.step = count, .is_epoch = counters[i].is_epoch};
    }
    if (found.step < 0)
        return false;

    /* Lightning's -v1 is another save of the same step, in the same series. */
    keep_matches(match_regex("-v(\\d+)\\.ckpt\\z"), name, kept);
    g_autofree char *unversioned =
        g_regex_replace_literal(match_regex(VERSION), name, -1, 0, "", 0, NULL);
    found.save = mask_numbers(name, kept);
    found.series = mask_numbers(unversioned, NULL);
    *numbering = found;
    return true;
}

static bool number_whole_name(const char *name, int64_t step, struct numbering *numbering)
{
    *numbering = (struct numbering){
        .step = step,
        .save = g_strdup(name),
        .series = mask_numbers(name, NULL),
    };
    return true;
}

static bool number_file(const char *name, struct numbering *numbering)
{
    g_autofree char *bundle = name_of_bundle(name);
    if (name_number_by(NULL, bundle, numbering))
        return true;
    for (size_t i = 0; i < G_N_ELEMENTS(file_counters); i++)
        if (name_number_by(match_regex(file_counters[i].pattern), bundle, numbering)) {
            numbering->is_epoch = file_counters[i].is_epoch;
            return true;
        }
    return false;
}

bool name_number(const char *name, bool is_directory, struct numbering *numbering)
{
    if (!is_directory)
        return number_file(name, numbering);
    if (match_whole(NAME_RAY_DIRECTORY, name))
        return number_whole_name(name, -1, numbering);
    return !match_whole(WORD(OUTPUT_WORDS) ".*", name) && name_number_by(NULL, name, numbering);
}

bool name_number_bare(const char *name, struct numbering *numbering)
{
    return match_whole("\\d{1,18}", name) &&
           number_whole_name(name, g_ascii_strtoll(name, NULL, 10), numbering);
}

bool name_number_by_patterns(const GPtrArray *patterns, const char *name,
                             struct numbering *numbering)
{
    FOR_EACH (GRegex, pattern, patterns)
        if (name_number_by(pattern, name, numbering))
            return true;
    return false;
}

static bool is_named_as_data(const char *name)
{
    return match_whole(WORD("data") ".*|.*" WORD(OUTPUT_WORDS) ".*", name);
}

bool name_is_tensor_file(const char *name)
{
    if (match_whole(".+\\.(" CHECKPOINT_EXTENSIONS ")|" BUNDLE_PART, name))
        return true;
    if (match_whole(SB3_MODEL "|" SB3_EXTRA, name))
        return !is_named_as_data(name) &&
               !match_whole(".*" WORD("videos?|frames|images|logs|episodes") ".*", name);
    if (!match_whole(".+\\.(" TORCH_EXTENSIONS "|" GENERIC_EXTENSIONS ")", name) ||
        is_named_as_data(name))
        return false;
    return match_whole(".+\\.(" TORCH_EXTENSIONS ")|.*" MODEL_WORD ".*", name);
}

bool name_may_be_zipped_model(const char *name)
{
    return match_whole(".+\\.zip", name) && !is_named_as_data(name);
}

bool name_is_tensor_directory(const char *name)
{
    return match_whole(".+\\.(" CHECKPOINT_EXTENSIONS "|" TORCH_EXTENSIONS ")", name);
}

bool name_is_anonymous_temporary(const char *name)
{
    return match_whole("\\.tmp[a-z\\d]{6}", name);
}

bool name_is_python_temporary(const char *name)
{
    return match_whole("tmp[a-z\\d_]{8}", name);
}

bool name_is_orbax_temporary(const char *name)
{
    return match_whole(".+\\.orbax-checkpoint-tmp.*", name);
}

char *name_after_rename(const char *name, bool is_directory)
{
    char *final =
        match_group("(.+)\\.(?:tmp|temp|part|partial|incomplete)(?:[-_.]?[\\da-f]+)?", name);
    if (!final && is_directory)
        final = match_group("(?|\\.?tmp[-_.](.+)|(.+)[-_]tmp|"
                            "(.*" MODEL_WORD ".*)_temp(?:_[\\da-f]{32})?)",
                            name);
    return final;
}

bool name_is_temporary_save(const char *name, bool is_directory)
{
    if (is_directory ? name_is_orbax_temporary(name) : name_is_anonymous_temporary(name))
        return true;
    g_autofree char *final = name_after_rename(name, is_directory);
    if (!final)
        return false;
    auto_numbering struct numbering numbering = {0};
    bool numbered = name_number(final, is_directory, &numbering);
    if (is_directory)
        return numbered || name_is_tensor_directory(final);
    /* ckpt_5.tmp has lost its extension, unlike ckpt_5.json.tmp. */
    return name_is_tensor_file(final) ||
           (numbered && match_whole("[^.]*" MODEL_WORD "[^.]*", final));
}
