/* A false checkpoint can be dropped and a false temporary is never mirrored, so every doubt here
 * ends in a loose file, a plain directory or an unnumbered save, all of which are kept. */
#include "formats/classify.h"

#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "base/scope.h"
#include "base/text.h"
#include "formats/layouts.h"
#include "formats/listing.h"
#include "formats/match.h"
#include "formats/names.h"
#include "formats/pointer.h"
#include "formats/purpose.h"
#include "formats/second_counter.h"

/* Ends with the part of a metric's name that comes before its slash. */
#define METRIC_FOLDER ".*=.*[-_](val|valid|validation|train|test|eval|metrics?|loss)"

struct classifier {
    GPtrArray *patterns; /* GRegex */
};

/* One directory, which is listed only if a name needs that, and only once. */
struct place {
    const GPtrArray *patterns;
    int fd;
    GPtrArray *entries;
    GPtrArray *weights;        /* entries that anchor SAVE_IN_PLACE, spelled as in the layouts */
    bool anonymous_is_weights; /* a .tmpXXXXXX here is going to be such an entry */
};

void classification_clear(struct classification *classification)
{
    g_clear_pointer(&classification->save, g_free);
    g_clear_pointer(&classification->series, g_free);
}

static int add_pattern(GPtrArray *patterns, const char *pattern, struct error *error)
{
    g_autoptr(GError) failure = NULL;
    g_autofree char *anchored = g_strdup_printf("\\A(?:%s)\\z", pattern);
    g_autoptr(GRegex) as_typed = g_regex_new(pattern, G_REGEX_RAW, 0, &failure);
    g_autoptr(GRegex) regex = as_typed ? g_regex_new(anchored, G_REGEX_RAW, 0, &failure) : NULL;
    if (!regex)
        return error_set(error, -EINVAL, "--pattern '%s' is not a regular expression: %s", pattern,
                         failure->message);
    if (g_regex_get_capture_count(regex) < 1)
        return error_set(error, -EINVAL,
                         "--pattern '%s' has no group for the step; write it like 'snap_(\\d+)'",
                         pattern);
    g_ptr_array_add(patterns, g_steal_pointer(&regex));
    return 0;
}

int classifier_new(char *const *patterns, struct classifier **classifier, struct error *error)
{
    g_autoptr(GPtrArray) compiled = g_ptr_array_new_with_free_func((GDestroyNotify)g_regex_unref);
    for (; patterns && *patterns; patterns++) {
        int rc = add_pattern(compiled, *patterns, error);
        if (rc < 0)
            return rc;
    }
    *classifier = g_new(struct classifier, 1);
    (*classifier)->patterns = g_steal_pointer(&compiled);
    return 0;
}

void classifier_free(struct classifier *classifier)
{
    if (classifier)
        g_ptr_array_unref(classifier->patterns);
    g_free(classifier);
}

static void place_clear(struct place *place)
{
    g_clear_pointer(&place->entries, g_ptr_array_unref);
    g_clear_pointer(&place->weights, g_ptr_array_unref);
}
#define auto_place __attribute__((cleanup(place_clear)))

static char *spell_entry(const char *name, bool is_directory)
{
    return g_strconcat(name, is_directory ? "/" : "", NULL);
}

static int place_list(struct place *place)
{
    return place->entries ? 0 : listing_read(place->fd, "", &place->entries);
}

static int place_find_weights(struct place *place)
{
    int rc = place_list(place);
    if (rc < 0 || place->weights)
        return rc;

    bool has_config = false;
    bool has_anonymous = false;
    bool has_own_safetensors = false;
    place->weights = g_ptr_array_new_with_free_func(g_free);
    FOR_EACH (struct listed, entry, place->entries) {
        if (entry->type != DT_REG && entry->type != DT_DIR)
            continue;
        g_autofree char *spelled = spell_entry(entry->name, entry->type == DT_DIR);
        has_config |= g_str_equal(spelled, "config.json");
        has_anonymous |= name_is_anonymous_temporary(spelled);
        if (entry->type == DT_REG && !name_is_tensor_file(spelled))
            continue;
        if (layouts_have_weights(spelled))
            g_ptr_array_add(place->weights, g_steal_pointer(&spelled));
        else
            has_own_safetensors |= g_str_has_suffix(spelled, ".safetensors");
    }
    /* Beside step_5.safetensors, it is more likely the next of those than anything of config's. */
    place->anonymous_is_weights = !has_own_safetensors && (has_config || place->weights->len > 0);
    if (has_anonymous && place->anonymous_is_weights)
        g_ptr_array_add(place->weights, g_strdup("model.safetensors"));
    return 0;
}

static int assign(struct classification *result, enum role role, const char *save)
{
    *result = (struct classification){.role = role, .save = g_strdup(save), .step = -1};
    return 0;
}

static int assign_checkpoint(struct classification *result, const struct numbering *numbering)
{
    assign(result, ROLE_CHECKPOINT, numbering->save);
    result->series = g_strdup(numbering->series);
    result->step = numbering->step;
    return 0;
}

/* Turns `numbering` to the name's second number, where the series shows that this is the step. */
static int renumber(struct place *place, const char *name, struct numbering *numbering)
{
    if (!second_counter_is_possible(name))
        return 0;
    int rc = place_list(place);
    struct numbering second;
    if (rc == 0 && second_counter_number(name, place->entries, &second)) {
        numbering_clear(numbering);
        *numbering = second;
    }
    return rc;
}

static int assign_plain(struct classification *result, const char *name, bool is_directory)
{
    g_autofree char *final = name_after_rename(name, is_directory);
    assign(result, is_directory ? ROLE_DIRECTORY : ROLE_LOOSE, name);
    result->provisional = final || (!is_directory && name_is_python_temporary(name));
    return 0;
}

static int classify_companion(struct place *place, const char *name, bool is_directory,
                              struct classification *result)
{
    int rc = place_find_weights(place);
    if (rc < 0)
        return rc;
    g_autofree char *spelled = spell_entry(name, is_directory);
    FOR_EACH (char, weights, place->weights)
        if (layouts_pair(weights, spelled))
            return assign(result, ROLE_UNNUMBERED, SAVE_IN_PLACE);
    return assign_plain(result, name, is_directory);
}

static int classify_anonymous(struct place *place, const char *name, struct classification *result)
{
    int rc = place_find_weights(place);
    if (rc < 0)
        return rc;
    return place->anonymous_is_weights ? assign(result, ROLE_UNNUMBERED, SAVE_IN_PLACE)
                                       : assign(result, ROLE_TEMPORARY, name);
}

static int classify_by_type(struct place *place, const char *name, struct classification *result);

/* `step` is -1 for any. A directory that is named like a checkpoint may become one. */
static bool is_checkpoint(struct place *place, const char *name, int64_t step)
{
    auto_classification struct classification found = {0};
    /* Pointers that name each other would be followed for ever. */
    if (pointer_has_name(name) || classify_by_type(place, name, &found) < 0)
        return false;
    if (found.role == ROLE_CHECKPOINT)
        return step < 0 || found.step == step;
    auto_numbering struct numbering numbering = {0};
    return found.role == ROLE_DIRECTORY && found.provisional &&
           name_number(name, true, &numbering) && (step < 0 || numbering.step == step);
}

/* Of several series with that step, the first by name that is no copy of a best one. */
static char *find_step(struct place *place, int64_t step)
{
    if (step < 0 || place_list(place) < 0)
        return NULL;
    g_autofree char *digits = g_strdup_printf("%" G_GINT64_FORMAT, step);
    const char *first = NULL;
    FOR_EACH (struct listed, entry, place->entries)
        if (strstr(entry->name, digits) && (!first || strcmp(entry->name, first) < 0) &&
            !name_is_best(entry->name) && is_checkpoint(place, entry->name, step))
            first = entry->name;
    return g_strdup(first);
}

static char *find_target(struct place *place, const char *name, GBytes *text)
{
    g_autoptr(GPtrArray) targets = pointer_targets(name, text);
    FOR_EACH (char, target, targets)
        if (is_checkpoint(place, target, -1))
            return g_strdup(target);
    return find_step(place, pointer_step(name, text));
}

/* An empty one is about to be rewritten. */
static bool is_pointer(struct place *place, const char *name)
{
    g_autoptr(GBytes) text = pointer_read(place->fd, name);
    g_autofree char *target = text ? find_target(place, name, text) : NULL;
    return target || (text && g_bytes_get_size(text) == 0);
}

static int classify_file(struct place *place, const char *name, struct classification *result)
{
    auto_numbering struct numbering numbering = {0};
    if (name_number_by_patterns(place->patterns, name, &numbering))
        return assign_checkpoint(result, &numbering);
    if (is_pointer(place, name))
        return assign(result, ROLE_POINTER, name);
    if (name_is_anonymous_temporary(name))
        return classify_anonymous(place, name, result);
    if (layouts_have_companion(name))
        return classify_companion(place, name, false, result);
    if (name_is_temporary_save(name, false))
        return assign(result, ROLE_TEMPORARY, name);
    if (!name_is_tensor_file(name))
        return name_may_be_zipped_model(name) ? assign(result, ROLE_UNNUMBERED, name)
                                              : assign_plain(result, name, false);
    g_autofree char *bundle = name_of_bundle(name);
    if (!name_number(name, false, &numbering))
        return assign(result, ROLE_UNNUMBERED, layouts_have_weights(name) ? SAVE_IN_PLACE : bundle);
    int rc = renumber(place, bundle, &numbering);
    return rc < 0 ? rc : assign_checkpoint(result, &numbering);
}

/* For a directory that is named like a save, which it is unless its contents say otherwise. */
static int classify_by_contents(const struct place *place, const char *name,
                                const struct numbering *numbering, bool by_pattern,
                                struct classification *result)
{
    enum contents contents = CONTENTS_OTHER;
    int rc = listing_survey(place->patterns, place->fd, name, numbering, &contents);
    if (rc < 0)
        return rc;
    /* Ray copies in whatever a worker reports, another framework's checkpoint included. */
    if (contents == CONTENTS_RUN && !match_whole(NAME_RAY_DIRECTORY, name))
        return assign(result, ROLE_DIRECTORY, name);
    /* Lightning removes epoch=0-val/loss=0.31.ckpt and leaves its folder, which is no torn save. */
    bool is_left_over = contents == CONTENTS_NOTHING_YET && match_whole(METRIC_FOLDER, name);
    if ((contents == CONTENTS_OTHER || is_left_over) && !by_pattern) {
        assign(result, ROLE_DIRECTORY, name);
        result->provisional = true;
        return 0;
    }
    if (!by_pattern && name_is_temporary_save(name, true))
        return assign(result, ROLE_TEMPORARY, name);
    return numbering ? assign_checkpoint(result, numbering) : assign(result, ROLE_UNNUMBERED, name);
}

static int classify_directory(struct place *place, const char *name, struct classification *result)
{
    auto_numbering struct numbering numbering = {0};
    if (name_is_orbax_temporary(name))
        return assign(result, ROLE_TEMPORARY, name);
    if (name_number_by_patterns(place->patterns, name, &numbering))
        return classify_by_contents(place, name, &numbering, true, result);

    bool temporary = name_is_temporary_save(name, true);
    g_autofree char *final = temporary ? name_after_rename(name, true) : g_strdup(name);
    bool numbered = name_number(final, true, &numbering);
    int rc = numbered ? renumber(place, final, &numbering) : 0;
    if (rc < 0)
        return rc;
    if (!temporary && listing_has_orbax_marker(place->fd, name))
        return numbered || name_number_bare(name, &numbering)
                   ? assign_checkpoint(result, &numbering)
                   : assign(result, ROLE_UNNUMBERED, name);
    if (numbered || name_is_tensor_directory(final))
        return classify_by_contents(place, name, numbered ? &numbering : NULL, false, result);

    g_autofree char *spelled = spell_entry(name, true);
    if (layouts_have_weights(spelled))
        return assign(result, ROLE_UNNUMBERED, SAVE_IN_PLACE);
    if (layouts_have_companion(spelled))
        return classify_companion(place, name, true, result);
    return assign_plain(result, name, true);
}

static int classify_by_type(struct place *place, const char *name, struct classification *result)
{
    struct stat status;
    if (fstatat(place->fd, name, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return -errno;
    if (S_ISDIR(status.st_mode))
        return classify_directory(place, name, result);
    return S_ISREG(status.st_mode) ? classify_file(place, name, result)
                                   : assign(result, ROLE_LOOSE, name);
}

static bool is_saved(const struct classification *classification)
{
    return classification->role == ROLE_CHECKPOINT || classification->role == ROLE_UNNUMBERED;
}

static bool is_empty_file(int directory_fd, const char *name)
{
    struct stat status;
    return fstatat(directory_fd, name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
           S_ISREG(status.st_mode) && status.st_size == 0;
}

/* NeMo's NAME-unfinished is a member of NAME.ckpt or NAME/. */
static int classify(struct place *place, const char *name, struct classification *result)
{
    static const char *const endings[] = {".ckpt", ""};
    if (!g_str_has_suffix(name, NAME_UNFINISHED) || !is_empty_file(place->fd, name))
        return classify_by_type(place, name, result);

    g_autofree char *stem = g_strndup(name, strlen(name) - strlen(NAME_UNFINISHED));
    for (size_t i = 0; *stem && *stem != '.' && i < G_N_ELEMENTS(endings); i++) {
        g_autofree char *bracketed = g_strconcat(stem, endings[i], NULL);
        if (classify_by_type(place, bracketed, result) < 0)
            continue;
        if (is_saved(result))
            return 0;
        classification_clear(result);
    }
    auto_numbering struct numbering numbering = {0};
    return assign(result, name_number(stem, true, &numbering) ? ROLE_TEMPORARY : ROLE_LOOSE, name);
}

int classify_entry(const struct classifier *classifier, int directory_fd, const char *name,
                   struct classification *classification)
{
    auto_place struct place place = {.patterns = classifier->patterns, .fd = directory_fd};
    return classify(&place, name, classification);
}

char *classify_pointer_target(const struct classifier *classifier, int directory_fd,
                              const char *name, GBytes *text)
{
    auto_place struct place place = {.patterns = classifier->patterns, .fd = directory_fd};
    return find_target(&place, name, text);
}

/* Spares the survey of every other checkpoint in the directory. */
static bool may_be_member(const struct listed *entry, const char *save)
{
    if (g_str_equal(save, SAVE_IN_PLACE)) {
        g_autofree char *spelled = spell_entry(entry->name, entry->type == DT_DIR);
        return layouts_have_weights(spelled) || layouts_have_companion(spelled) ||
               name_is_anonymous_temporary(spelled);
    }
    size_t fixed = strcspn(save, NAME_MASK ".");
    /* A bundle's files can differ before the step. */
    g_autofree char *bundle =
        g_str_has_suffix(entry->name, ".pkl") ? name_of_bundle(entry->name) : NULL;
    return strncmp(bundle ? bundle : entry->name, save, fixed) == 0;
}

static int list_candidates(struct place *place, const char *save, GPtrArray *candidates)
{
    if (!g_str_equal(save, SAVE_IN_PLACE) && !strstr(save, NAME_MASK) && !name_leads_bundle(save)) {
        g_autofree char *stem = match_group("(.*?)(?:\\.ckpt)?", save);
        g_ptr_array_add(candidates, g_strdup(save));
        g_ptr_array_add(candidates, g_strconcat(stem, NAME_UNFINISHED, NULL));
        return 0;
    }
    int rc = place_list(place);
    if (rc < 0)
        return rc;
    FOR_EACH (struct listed, entry, place->entries)
        if (may_be_member(entry, save) || g_str_has_suffix(entry->name, NAME_UNFINISHED))
            g_ptr_array_add(candidates, g_strdup(entry->name));
    return 0;
}

int classify_members(const struct classifier *classifier, int directory_fd, const char *save,
                     GPtrArray **members)
{
    auto_place struct place place = {.patterns = classifier->patterns, .fd = directory_fd};
    g_autoptr(GPtrArray) candidates = g_ptr_array_new_with_free_func(g_free);
    int rc = list_candidates(&place, save, candidates);
    if (rc < 0 && rc != -ENOENT)
        return rc;

    g_autoptr(GPtrArray) found = g_ptr_array_new_with_free_func(g_free);
    FOR_EACH (char, name, candidates) {
        auto_classification struct classification candidate = {0};
        rc = classify(&place, name, &candidate);
        if (rc == -ENOENT || rc == -ENAMETOOLONG)
            continue;
        if (rc < 0)
            return rc;
        if ((is_saved(&candidate) || candidate.role == ROLE_TEMPORARY) &&
            g_str_equal(candidate.save, save))
            g_ptr_array_add(found, g_strdup(name));
    }
    g_ptr_array_sort(found, text_compare);
    *members = g_steal_pointer(&found);
    return 0;
}
