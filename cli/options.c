#include "cli/options.h"

#include <errno.h>
#include <string.h>

#include "base/text.h"
#include "cli/suggest.h"

#define MAX_COUNT 1000000
#define HELP_COLUMN 26

int option_flag(const char *text, void *field, struct error *error)
{
    static const char *const yes[] = {"true", "yes", "on", "1", NULL};
    static const char *const no[] = {"false", "no", "off", "0", NULL};
    g_autofree char *word = g_ascii_strdown(text, -1);
    if (!g_strv_contains(yes, word) && !g_strv_contains(no, word))
        return error_set(error, -EINVAL, "'%s' is neither true nor false", text);
    *(bool *)field = g_strv_contains(yes, word);
    return 0;
}

int option_count(const char *text, void *field, struct error *error)
{
    guint64 count;
    if (!g_ascii_string_to_unsigned(text, 10, 1, MAX_COUNT, &count, NULL))
        return error_set(error, -EINVAL, "'%s' is not a whole number from 1 to %d", text,
                         MAX_COUNT);
    *(unsigned *)field = (unsigned)count;
    return 0;
}

int option_size(const char *text, void *field, struct error *error)
{
    return text_parse_size(text, field, error);
}

int option_rate(const char *text, void *field, struct error *error)
{
    /* Network speeds are usually in bits. Read as bytes, "10Gb/s" would be too high to limit
     * anything. */
    if (g_regex_match_simple("([KMGT]i?b|(?i:bit))(/s)?$|(?i:bps)$", text, G_REGEX_RAW, 0))
        return error_set(error, -EINVAL,
                         "'%s' may mean bits; give bytes a second, such as 200M or 1.25GiB/s",
                         text);
    bool per_second = g_str_has_suffix(text, "/s") || g_str_has_suffix(text, "/S");
    g_autofree char *size = g_strndup(text, strlen(text) - (per_second ? 2 : 0));
    return text_parse_size(size, field, error);
}

int option_duration(const char *text, void *field, struct error *error)
{
    return text_parse_duration(text, field, error);
}

int option_text(const char *text, void *field, struct error *error)
{
    if (!*text)
        return error_set(error, -EINVAL, "the value is empty");
    char **string = field;
    g_free(*string);
    *string = g_strdup(text);
    return 0;
}

int option_path(const char *text, void *field, struct error *error)
{
    /* A shell leaves the tilde in --cache=~/x alone. */
    if (!g_str_has_prefix(text, "~/"))
        return option_text(text, field, error);
    g_autofree char *path = g_build_filename(g_get_home_dir(), text + 1, NULL);
    return option_text(path, field, error);
}

int option_list(const char *text, void *field, struct error *error)
{
    char ***list = field;
    size_t length = *list ? g_strv_length(*list) : 0;
    *list = g_renew(char *, *list, length + 2);
    (*list)[length] = (*list)[length + 1] = NULL;
    return option_text(text, &(*list)[length], error);
}

void command_line_clear(struct command_line *line)
{
    g_clear_pointer(&line->operands, g_ptr_array_unref);
    g_clear_pointer(&line->settings, g_ptr_array_unref);
    g_clear_pointer(&line->given, g_hash_table_unref);
}

int options_find(const struct option_spec *options, const char *name, const char *prefix,
                 const struct option_spec **found, struct error *error)
{
    struct suggestion nearest = {.typed = name};
    for (*found = options; (*found)->name; (*found)++) {
        if (g_str_equal((*found)->name, name))
            return 0;
        suggestion_consider(&nearest, (*found)->name);
    }
    if (!nearest.best)
        error_set(error, -EINVAL, "unknown option '%s%s'", prefix, name);
    else
        error_set(error, -EINVAL, "unknown option '%s%s' (did you mean %s%s?)", prefix, name,
                  prefix, nearest.best);
    return -EINVAL;
}

int options_set(const struct option_spec *option, const char *text, void *target,
                struct error *error)
{
    return option->parse(text, (char *)target + option->offset, error);
}

/* Moves `*word` on to the value, if that is a word of its own. */
static int parse_option(const struct option_spec *options, char *const **word, void *target,
                        struct command_line *line, struct error *error)
{
    if (!g_str_has_prefix(**word, "--"))
        return error_set(error, -EINVAL, "unknown option '%s' (options start with two dashes)",
                         **word);
    g_auto(GStrv) parts = g_strsplit(**word + 2, "=", 2);
    const struct option_spec *option;
    int rc = options_find(options, parts[0], "--", &option, error);
    if (rc < 0)
        return rc;

    const char *text = parts[1];
    const char *next = (*word)[1];
    if (!text && !option->value)
        text = "true";
    if (!text && (!next || g_str_has_prefix(next, "--")))
        return error_set(error, -EINVAL, "--%s needs a value: --%s %s", option->name, option->name,
                         option->value);
    if (!text)
        text = *++*word;
    g_hash_table_add(line->given, (void *)option->name);
    g_ptr_array_add(line->settings, g_strconcat("--", option->name, "=", text, NULL));
    rc = options_set(option, text, target, error);
    return rc < 0 ? error_prefix(error, rc, "--%s", option->name) : 0;
}

int options_parse(const struct option_spec *options, char *const *words, void *target,
                  struct command_line *line, struct error *error)
{
    *line = (struct command_line){.operands = g_ptr_array_new(),
                                  .given = g_hash_table_new(g_str_hash, g_str_equal),
                                  .settings = g_ptr_array_new_with_free_func(g_free)};
    int rc = 0;
    for (const struct option_spec *option = options; rc == 0 && option->name; option++) {
        if (option->initial)
            rc = options_set(option, option->initial, target, error);
    }

    for (char *const *word = words; rc == 0 && *word && !line->wants_help; word++) {
        if (line->rest || **word != '-')
            g_ptr_array_add(line->operands, *word);
        else if (g_str_equal(*word, "--"))
            line->rest = word + 1;
        else if (g_str_equal(*word, "--help") || g_str_equal(*word, "-h"))
            line->wants_help = true;
        else
            rc = parse_option(options, &word, target, line, error);
    }
    return rc;
}

void options_clear(const struct option_spec *options, void *target)
{
    for (const struct option_spec *option = options; option->name; option++) {
        void *field = (char *)target + option->offset;
        if (option->parse == option_text || option->parse == option_path)
            g_clear_pointer((char **)field, g_free);
        else if (option->parse == option_list)
            g_clear_pointer((char ***)field, g_strfreev);
    }
}

void options_print(const struct option_spec *options, FILE *out)
{
    g_autoptr(GString) text = g_string_new(NULL);
    for (const struct option_spec *option = options; option->name; option++) {
        g_autofree char *form = g_strjoin(" ", option->name, option->value, NULL);
        g_string_append_printf(text, "  --%-*s  %s", HELP_COLUMN - 6, form, option->help);
        if (option->initial)
            g_string_append_printf(text, " (default: %s)", option->initial);
        g_string_append(text, option->repeats ? "; may be repeated\n" : "\n");
    }
    (void)fprintf(out, "%s  %-*sshow this help\n", text->str, HELP_COLUMN - 2, "-h, --help");
}
