#include "backends/s3/auth/profile.h"

#include <ini.h>
#include <stdio.h>
#include <string.h>

#include "base/scope.h"
#include "base/text.h"

#define MAX_LINE (32 << 10)

/*
 * Feeds inih, and tracks what it does not: which lines are nested, and section names of any length.
 */
struct reader {
    FILE *file;
    const char *kind; /* the word before the name in a section's heading, or NULL */
    const char *name;
    GHashTable *settings;
    int line;
    bool found;
    bool wanted;
    bool nested;
    bool malformed;
    size_t indent; /* of the last setting that was not nested */
    char *parent;  /* its name, if it had no value */
};

const char *s3_variable(const char *name)
{
    const char *value = g_getenv(name);
    return value && *value ? value : NULL;
}

char *s3_expand_path(const char *path)
{
    if (!g_str_has_prefix(path, "~/"))
        return g_canonicalize_filename(path, NULL);
    return g_build_filename(s3_variable("HOME") ?: g_get_home_dir(), path + 2, NULL);
}

char *s3_profile_path(const struct s3_profile_source *source, const char *path)
{
    return g_str_has_prefix(path, "~/") ? s3_expand_path(path)
                                        : g_canonicalize_filename(path, source->directory);
}

void s3_profile_source_init(struct s3_profile_source *source, const char *option)
{
    const char *variable = s3_variable("AWS_PROFILE") ?: s3_variable("AWS_DEFAULT_PROFILE");
    *source = (struct s3_profile_source){
        .name = g_strdup(option ?: variable ?: "default"),
        .directory = g_get_current_dir(),
        .by_option = option != NULL,
        .by_variable = variable != NULL,
        .config_path = s3_expand_path(s3_variable("AWS_CONFIG_FILE") ?: "~/.aws/config"),
        .credentials_path =
            s3_expand_path(s3_variable("AWS_SHARED_CREDENTIALS_FILE") ?: "~/.aws/credentials"),
    };
}

void s3_profile_source_clear(struct s3_profile_source *source)
{
    g_free(source->name);
    g_free(source->directory);
    g_free(source->config_path);
    g_free(source->credentials_path);
    *source = (struct s3_profile_source){0};
}

static bool is_wanted(const struct reader *reader, const char *heading)
{
    g_autofree char *title = g_strstrip(g_strndup(heading + 1, strcspn(heading + 1, "]")));
    if (!reader->kind || (g_str_equal(title, "default") && g_str_equal(reader->kind, "profile")))
        return g_str_equal(title, reader->name);
    g_auto(GStrv) words = NULL;
    return g_shell_parse_argv(title, NULL, &words, NULL) && g_strv_length(words) == 2 &&
           g_ascii_strcasecmp(words[0], reader->kind) == 0 && g_str_equal(words[1], reader->name);
}

static char *read_line(char *line, int size, void *context)
{
    struct reader *reader = context;
    if (!fgets(line, size, reader->file))
        return NULL;
    reader->line++;
    /* A line has no newline if it is too long, or if it contains a NUL, as UTF-16 text does. */
    reader->malformed = !strchr(line, '\n') && !feof(reader->file);
    if (reader->malformed)
        return NULL;

    const char *start = line + text_bom_length(line, strlen(line));
    size_t indent = strspn(start, " \t");
    memmove(line, start + indent, strlen(start + indent) + 1);
    if (line[0] == '[') {
        reader->wanted = is_wanted(reader, line);
        reader->found |= reader->wanted;
        g_clear_pointer(&reader->parent, g_free);
    } else if (!strchr("#;\r\n", line[0])) {
        reader->nested = reader->parent && indent > reader->indent;
        if (!reader->nested)
            reader->indent = indent;
    }
    return line;
}

static int on_setting(void *context, const char *section G_GNUC_UNUSED, const char *name,
                      const char *value)
{
    struct reader *reader = context;
    g_autofree char *lower = g_ascii_strdown(name, -1);
    if (reader->wanted && *value)
        g_hash_table_insert(reader->settings,
                            reader->nested ? g_strjoin(".", reader->parent, lower, NULL)
                                           : g_strdup(lower),
                            g_strdup(value));
    if (!reader->nested) {
        g_free(reader->parent);
        reader->parent = *value ? NULL : g_steal_pointer(&lower);
    }
    return 1;
}

/* Session tokens are far longer than inih's usual limit, which is a global. */
static int parse(struct reader *reader)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    LOCK_SCOPE(&mutex);
    int usual = ini_max_line;
    ini_max_line = MAX_LINE;
    int bad_line = ini_parse_stream(read_line, reader, on_setting, reader);
    ini_max_line = usual;
    g_free(reader->parent);
    return bad_line == 0 && reader->malformed ? reader->line : bad_line;
}

/* 1 if the file has the section, and 0 if not. */
static int read_section(const char *path, const char *kind, const char *name, GHashTable *settings,
                        struct error *error)
{
    struct reader reader = {fopen(path, "re"), kind, name, .settings = settings};
    if (!reader.file && (errno == ENOENT || errno == ENOTDIR))
        return 0;
    int bad_line = reader.file ? parse(&reader) : 0;
    int failure = !reader.file || ferror(reader.file) ? errno : 0;
    if (reader.file)
        fclose(reader.file);

    g_autofree char *shown = text_printable(path);
    if (failure)
        return error_set(error, -EACCES, "cannot read %s: %s", shown, g_strerror(failure));
    if (bad_line != 0)
        return error_set(
            error, -EINVAL,
            "%s, line %d: expected [SECTION] or NAME = VALUE, in UTF-8 and under 32 KiB", shown,
            bad_line);
    return reader.found;
}

static GHashTable *new_settings(void)
{
    return g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
}

int s3_profile_read(const struct s3_profile_source *source, struct s3_profile *profile,
                    struct error *error)
{
    *profile = (struct s3_profile){new_settings(), new_settings(), new_settings()};
    int in_credentials =
        read_section(source->credentials_path, NULL, source->name, profile->credentials, error);
    if (in_credentials < 0)
        return in_credentials;
    int in_config =
        read_section(source->config_path, "profile", source->name, profile->config, error);
    if (in_config < 0)
        return in_config;

    bool chosen =
        (source->by_option || source->by_variable) && !g_str_equal(source->name, "default");
    if (chosen && !in_credentials && !in_config) {
        g_autofree char *name = text_printable(source->name);
        return error_set(error, -EINVAL,
                         "there is no [%s] in %s and no [profile %s] in %s: add one, or correct %s",
                         name, source->credentials_path, name, source->config_path,
                         source->by_option ? "--profile" : "AWS_PROFILE");
    }
    const char *services = s3_profile_get(profile, "services");
    int rc = services
                 ? read_section(source->config_path, "services", services, profile->services, error)
                 : 1;
    if (rc == 0)
        return error_set(error, -EINVAL,
                         "%s lacks the [services] section that the profile names: add it",
                         source->config_path);
    return MIN(rc, 0);
}

void s3_profile_clear(struct s3_profile *profile)
{
    g_clear_pointer(&profile->credentials, g_hash_table_unref);
    g_clear_pointer(&profile->config, g_hash_table_unref);
    g_clear_pointer(&profile->services, g_hash_table_unref);
}

const char *s3_profile_get(const struct s3_profile *profile, const char *name)
{
    return g_hash_table_lookup(profile->credentials, name)
               ?: g_hash_table_lookup(profile->config, name);
}
