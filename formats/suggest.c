#include "formats/suggest.h"

#include <string.h>

#include "base/scope.h"
#include "formats/match.h"
#include "formats/words.h"

#define MAX_STEP_DIGITS 18

/* What comes before a number that counts something other than saves. */
#define NOT_A_STEP                \
    "(?:.*[^a-z])?(?:" RANK_WORDS \
    "|r|layer|block|seed|fold|split|chunk|version|v|run|trial|of)[-_=.]?"

/* A name in pieces: text, digits, text and so on, with text (perhaps empty) at both ends. */
static GStrv split_numbers(const char *name)
{
    GPtrArray *pieces = g_ptr_array_new();
    for (;;) {
        size_t length = strcspn(name, "0123456789");
        g_ptr_array_add(pieces, g_strndup(name, length));
        name += length;
        if (!*name)
            break;
        length = strspn(name, "0123456789");
        g_ptr_array_add(pieces, g_strndup(name, length));
        name += length;
    }
    g_ptr_array_add(pieces, NULL);
    return (GStrv)g_ptr_array_free(pieces, false);
}

static char *piece_of(const GPtrArray *group, unsigned name, unsigned place)
{
    return ((char **)group->pdata[name])[place];
}

static unsigned count_values(const GPtrArray *group, unsigned place)
{
    g_autoptr(GHashTable) values = g_hash_table_new(g_str_hash, g_str_equal);
    for (unsigned i = 0; i < group->len; i++)
        g_hash_table_add(values, piece_of(group, i, place));
    return g_hash_table_size(values);
}

static bool may_be_step(const GPtrArray *group, unsigned place)
{
    for (unsigned i = 0; i < group->len; i++)
        if (strlen(piece_of(group, i, place)) > MAX_STEP_DIGITS)
            return false;
    char **pieces = group->pdata[0];
    bool in_fraction = (place > 1 && g_str_equal(pieces[place - 1], ".")) ||
                       (g_str_equal(pieces[place + 1], ".") && pieces[place + 2]);
    return !in_fraction && !match_whole(NOT_A_STEP, pieces[place - 1]) &&
           !g_str_equal(pieces[place + 1], "-of-");
}

/* The number that takes the most values. 0 if none will do. */
static unsigned find_step(const GPtrArray *group)
{
    unsigned step = 0;
    unsigned most = 1;
    unsigned count = g_strv_length(group->pdata[0]);
    for (unsigned place = 1; place < count; place += 2) {
        unsigned values = may_be_step(group, place) ? count_values(group, place) : 0;
        if (values > most) {
            most = values;
            step = place;
        }
    }
    return step;
}

static void append_literal(GString *pattern, const char *text)
{
    for (; *text; text++) {
        if (!g_ascii_isprint(*text) || strchr("'\" ", *text))
            g_string_append_printf(pattern, "\\x%02x", (unsigned char)*text);
        else if (strchr("\\^$.|?*+()[]{}", *text))
            g_string_append_printf(pattern, "\\%c", *text);
        else
            g_string_append_c(pattern, *text);
    }
}

static char *write_pattern(const GPtrArray *group, unsigned step)
{
    GString *pattern = g_string_new(NULL);
    char **pieces = group->pdata[0];
    for (unsigned place = 0; pieces[place]; place++) {
        /* A score or an epoch that has not changed so far will change later. */
        bool varies = place % 2 == 1 && (count_values(group, place) > 1 ||
                                         !match_whole(".*\\.(h|hdf)", pieces[place - 1]));
        if (place == step)
            g_string_append(pattern, "(\\d+)");
        else if (varies)
            g_string_append(pattern, "\\d+");
        else
            append_literal(pattern, pieces[place]);
    }
    return g_string_free(pattern, false);
}

/* Names with the same text between their numbers, in the order of each group's first. */
static GPtrArray *group_names(const GPtrArray *names)
{
    GPtrArray *groups = g_ptr_array_new_with_free_func((GDestroyNotify)g_ptr_array_unref);
    g_autoptr(GHashTable) by_text = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    FOR_EACH (char, name, names) {
        g_autofree char *text =
            g_regex_replace_literal(match_regex("\\d+"), name, -1, 0, "/", 0, NULL);
        GPtrArray *group = g_hash_table_lookup(by_text, text);
        if (!group) {
            group = g_ptr_array_new_with_free_func((GDestroyNotify)g_strfreev);
            g_ptr_array_add(groups, group);
            g_hash_table_insert(by_text, g_steal_pointer(&text), group);
        }
        g_ptr_array_add(group, split_numbers(name));
    }
    return groups;
}

char *names_suggest_pattern(const GPtrArray *names)
{
    g_autoptr(GPtrArray) groups = group_names(names);
    const GPtrArray *largest = NULL;
    FOR_EACH (GPtrArray, group, groups) {
        g_autofree char *name = g_strjoinv("", group->pdata[0]);
        if ((!largest || group->len > largest->len) && find_step(group) > 0 &&
            !match_whole(".*" WORD("data|tfevents|" OUTPUT_WORDS) ".*", name))
            largest = group;
    }
    return largest ? write_pattern(largest, find_step(largest)) : NULL;
}
