#include "formats/listing.h"
#include "formats/names.h"
#include "formats/pointer.h"
#include "formats/purpose.h"
#include "formats/ranks.h"
#include "formats/second_counter.h"
#include "formats/shape.h"
#include "formats/suggest.h"
#include "formats/training_state.h"
#include "tests/fuzz/fuzz.h"

static void read_name(const char *name)
{
    auto_numbering struct numbering file = {0};
    auto_numbering struct numbering directory = {0};
    auto_numbering struct numbering bare = {0};
    name_number(name, false, &file);
    name_number(name, true, &directory);
    name_number_bare(name, &bare);
    name_is_tensor_file(name);
    name_is_temporary_save(name, false);
    name_is_temporary_save(name, true);
    name_is_rolling_save(name);
    g_free(name_of_bundle(name));
    g_free(name_after_rename(name, false));
    g_free(name_after_rename(name, true));
}

static void expect_pattern_to_match(const GPtrArray *names)
{
    g_autofree char *pattern = names_suggest_pattern(names);
    if (!pattern)
        return;
    g_autofree char *anchored = g_strdup_printf("\\A(?:%s)\\z", pattern);
    g_autoptr(GRegex) regex = g_regex_new(anchored, G_REGEX_RAW, 0, NULL);
    g_assert(regex && !strchr(pattern, '\''));
    unsigned matches = 0;
    FOR_EACH (char, name, names)
        matches += g_regex_match(regex, name, 0, NULL);
    g_assert(matches >= 2);
}

/* One path on each line. */
static void read_paths(const char *text)
{
    g_auto(GStrv) lines = g_strsplit(text, "\n", 0);
    g_autoptr(GPtrArray) paths = g_ptr_array_new();
    g_autoptr(GPtrArray) names = g_ptr_array_new();
    g_autoptr(GPtrArray) siblings = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GArray) files = g_array_new(false, false, sizeof(struct save_file));
    for (char **path = lines; *path; path++) {
        name_is_curated(*path);
        name_is_split_by_metric(*path);
        training_state_of_path(*path);
        g_ptr_array_add(paths, *path);
        g_array_append_vals(files, &(struct save_file){.path = *path}, 1);
        if (strchr(*path, '/'))
            continue;
        struct listed *sibling = g_malloc0(sizeof *sibling + strlen(*path) + 1);
        g_strlcpy(sibling->name, *path, strlen(*path) + 1);
        g_ptr_array_add(siblings, sibling);
        g_ptr_array_add(names, *path);
    }
    expect_pattern_to_match(names);
    auto_numbering struct numbering numbering = {0};
    if (names->len > 0)
        second_counter_number(names->pdata[0], siblings, &numbering);
    struct save save = {.files = (struct save_file *)files->data, .file_count = files->len};
    g_free(ranks_find_missing(&save, &(struct stated_ranks){2, 2}));
    g_autoptr(GPtrArray) missing =
        shape_find_missing((struct save_paths){paths, 1}, (struct save_paths){paths, 2});
    g_assert(missing->len == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    g_autofree char *name = fuzz_text(data, MIN(size, NAME_MAX));
    if (*name && !strpbrk(name, "/\n"))
        read_name(name);
    else
        read_paths(name);

    static const char *const pointers[] = {"latest", "latest_checkpointed_iteration.txt",
                                           "checkpoint", "checkpoint_manager_snapshot.json"};
    g_autoptr(GBytes) text = g_bytes_new(data, size);
    for (size_t i = 0; i < G_N_ELEMENTS(pointers); i++) {
        g_autoptr(GPtrArray) targets = pointer_targets(pointers[i], text);
        int64_t step = pointer_step(pointers[i], text);
        g_assert(step >= -1);
        FOR_EACH (char, target, targets)
            g_assert(*target && !strchr(target, '/'));
    }
    return 0;
}
