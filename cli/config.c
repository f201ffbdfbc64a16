#include "cli/config.h"

#include <errno.h>
#include <ini.h>
#include <string.h>

struct reading {
    const struct config_kind *kind;
    const struct option_spec *options;
    GHashTable *given;
    void *target;
    char *directory; /* the file's */
    char **lines;
    int line; /* the number of the last one handed to inih */
    GHashTable *seen;
    void *section; /* the target of the named section that is being read, or NULL */
    GHashTable *seen_in_section;
    int code;
    struct error *error;
};

static int read_text(const char *what, const char *path, char **contents, struct error *error)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return error_system(error, -errno, "cannot read the %s %s", what, path);
    g_autofree char *text = g_malloc0(CONFIG_MAX_SIZE + 2);
    size_t length = fread(text, 1, CONFIG_MAX_SIZE + 1, file);
    int rc = ferror(file) ? -errno : 0;
    (void)fclose(file);
    if (rc < 0)
        return error_system(error, rc, "cannot read the %s %s", what, path);
    if (length > CONFIG_MAX_SIZE)
        return error_set(error, -EFBIG, "%s is too large for a %s; the limit is %d bytes", path,
                         what, CONFIG_MAX_SIZE);
    if (!g_utf8_validate_len(text, length, NULL))
        return error_set(error, -EILSEQ, "%s is not UTF-8 text; save it as UTF-8", path);
    /* Text copied from a web page has no-break spaces, which would end up in values. */
    GString *plain = g_string_new(text);
    g_string_replace(plain, "\u00a0", " ", 0);
    *contents = g_string_free(plain, false);
    return 0;
}

/* Section headers are parsed here, because inih truncates long names. */
static void enter_section(struct reading *reading, const char *line)
{
    const struct config_sections *named = reading->kind->named;
    if (!named || !g_regex_match_simple("^\\x{feff}?\\[", line, 0, 0))
        return;
    g_autofree char *pattern = g_strdup_printf(
        "^\\x{feff}?\\[\\s*%s[\\s:]+[\"']?(.+?)[\"']?\\s*\\]\\s*(?:[#;].*)?$", named->word);
    g_auto(GStrv) parts = g_regex_split_simple(pattern, line, G_REGEX_CASELESS, 0);
    reading->section = g_strv_length(parts) > 1 ? named->open(reading->target, parts[1]) : NULL;
    g_hash_table_remove_all(reading->seen_in_section);
}

/* Feeds inih one stripped line. It would treat an indented line as a continuation, and split a long
 * one in two. */
static char *next_line(char *buffer, int size, void *context)
{
    struct reading *reading = context;
    char *line = reading->lines[reading->line];
    if (!line || reading->code < 0)
        return NULL;
    reading->line++;
    g_strstrip(line);
    enter_section(reading, line);
    if (g_strlcpy(buffer, line, (size_t)size) < (size_t)size - 2 || strchr("#;", *line))
        return buffer;
    reading->code = error_set(
        reading->error, -E2BIG,
        "the line is longer than %d bytes; give this option on the command line", size - 3);
    return NULL;
}

/* The value without its quotes or a trailing comment. */
static char *bare_value(const char *value)
{
    g_auto(GStrv) quoted = g_regex_split_simple("^([\"'])(.*)\\1\\s*(?:#.*)?$", value, 0, 0);
    if (g_strv_length(quoted) > 2)
        return g_strdup(quoted[2]);
    g_auto(GStrv) parts = g_regex_split_simple("(?:^|\\s+)#", value, 0, 0);
    return g_strdup(parts[0] ? parts[0] : "");
}

static int set_value(const struct reading *reading, const struct option_spec *option,
                     const char *value)
{
    g_autofree char *text = bare_value(value);
    bool relative =
        option->parse == option_path && *text && *text != '/' && !g_str_has_prefix(text, "~/");
    g_autofree char *path = relative ? g_build_filename(reading->directory, text, NULL) : NULL;
    int rc = options_set(option, path ? path : text,
                         reading->section ? reading->section : reading->target, reading->error);
    return rc < 0 ? error_prefix(reading->error, rc, "%s", option->name) : 0;
}

static int apply(struct reading *reading, const char *section, const char *key, const char *value)
{
    g_autofree char *bare = g_strstrip(g_ascii_strdown(section, -1));
    if (!reading->section &&
        !g_strv_contains((const char *[]){"", "ckptfs", reading->kind->section, NULL}, bare))
        return error_set(reading->error, -EINVAL, "unknown section [%s]; put options under [%s]",
                         section, reading->kind->section);
    g_autofree char *name = g_strdelimit(g_ascii_strdown(key + strspn(key, "-"), -1), "_", '-');
    if (g_str_equal(name, "config"))
        return error_set(reading->error, -EINVAL, "a config file cannot name another");
    const struct option_spec *option;
    const struct config_sections *named = reading->section ? reading->kind->named : NULL;
    int rc =
        options_find(named ? named->options : reading->options, name, "", &option, reading->error);
    const struct option_spec *general;
    if (rc < 0 && named && options_find(reading->options, name, "", &general, NULL) == 0)
        return error_set(reading->error, rc, "%s cannot differ by %s; put it under [%s]", name,
                         named->word, reading->kind->section);
    if (rc < 0)
        return rc;
    if (!g_hash_table_add(named ? reading->seen_in_section : reading->seen, (void *)option) &&
        !option->repeats)
        return error_set(reading->error, -EINVAL, "%s is set twice; remove one", name);
    bool overridden =
        !named && reading->given && g_hash_table_contains(reading->given, option->name);
    return overridden ? 0 : set_value(reading, option, value);
}

static int on_setting(void *context, const char *section, const char *key, const char *value)
{
    struct reading *reading = context;
    reading->code = apply(reading, section, key, value);
    return true;
}

int config_load(const struct config_kind *kind, const char *path, const struct option_spec *options,
                GHashTable *given, void *target, struct error *error)
{
    g_autofree char *text = NULL;
    int rc = read_text(kind->name, path, &text, error);
    if (rc < 0)
        return rc;
    g_auto(GStrv) lines = g_regex_split_simple("\r\n|\r|\n", text, 0, 0);
    g_autofree char *directory = g_path_get_dirname(path);
    g_autoptr(GHashTable) seen = g_hash_table_new(NULL, NULL);
    g_autoptr(GHashTable) seen_in_section = g_hash_table_new(NULL, NULL);
    struct reading reading = {.kind = kind,
                              .options = options,
                              .given = given,
                              .target = target,
                              .directory = directory,
                              .lines = lines,
                              .seen = seen,
                              .seen_in_section = seen_in_section,
                              .error = error};

    int malformed = ini_parse_stream(next_line, &reading, on_setting, &reading);
    if (malformed)
        return error_set(error, -EINVAL, "%s:%d: expected 'option = value', such as %s", path,
                         malformed, kind->example);
    return reading.code < 0 ? error_prefix(error, reading.code, "%s:%d", path, reading.line) : 0;
}
