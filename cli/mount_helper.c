#include "cli/mount_helper.h"

#include "base/path.h"
#include "base/scope.h"

/* Options that are meant for mount(8) or systemd, or that make no difference to ckptfs. A mount is
 * always nosuid and nodev. */
#define IGNORED                                                                                   \
    "^(defaults|rw|(no)?(auto|users?|suid|dev|(dir|rel|strict)?atime)|nofail|_netdev|exec|async|" \
    "default_permissions|comment=.*|[xX]-.*|)$"

bool mount_helper_is_name(const char *program)
{
    return g_str_has_prefix(path_name(program), "mount.");
}

static int add_option(GPtrArray *words, const char *option, struct error *error)
{
    if (g_regex_match_simple(IGNORED, option, G_REGEX_RAW, 0))
        return 0;
    if (g_str_equal(option, "remount"))
        return error_set(error, -EINVAL, "a ckptfs mount cannot be changed; unmount it first");
    g_auto(GStrv) parts = g_strsplit(g_str_equal(option, "ro") ? "read-only" : option, "=", 2);
    g_autoptr(GString) value = g_string_new(parts[1]);
    g_string_replace(value, "\"", "", 0);
    g_ptr_array_add(words, g_strconcat("--", g_strdelimit(parts[0], "_", '-'), parts[1] ? "=" : "",
                                       value->str, NULL));
    return 0;
}

/* Commas inside double quotes belong to the value. */
static int add_options(GPtrArray *words, const char *options, struct error *error)
{
    bool quoted = false;
    int rc = 0;
    for (const char *start = options, *at = options; rc == 0 && start; at++) {
        quoted ^= *at == '"';
        if (*at && (*at != ',' || quoted))
            continue;
        g_autofree char *option = g_strndup(start, (size_t)(at - start));
        rc = quoted ? error_set(error, -EINVAL, "the option %s lacks a closing quote", option)
                    : add_option(words, option, error);
        start = *at ? at + 1 : NULL;
    }
    return rc;
}

int mount_helper_translate(char *const *words, char ***translated, struct error *error)
{
    g_autoptr(GPtrArray) result = g_ptr_array_new_with_free_func(g_free);
    g_autoptr(GPtrArray) operands = g_ptr_array_new();
    bool fake = false;
    int rc = 0;
    g_ptr_array_add(result, g_strdup("mount"));
    for (char *const *word = words; rc == 0 && *word; word++) {
        if (**word != '-')
            g_ptr_array_add(operands, *word);
        else if (g_str_equal(*word, "-o") && word[1])
            rc = add_options(result, *++word, error);
        else if (g_str_equal(*word, "-t") && word[1])
            word++;
        else if ((*word)[1 + strspn(*word + 1, "sfnv")] == '\0')
            fake |= strchr(*word, 'f') != NULL;
        else
            rc = error_set(error, -EINVAL,
                           "usage: mount -t ckptfs ARCHIVE MOUNTPOINT [-o OPTION[=VALUE],...], "
                           "with the options of `ckptfs mount --help`");
    }
    if (rc < 0)
        return rc;
    FOR_EACH (char, operand, operands)
        g_ptr_array_add(result, g_strdup(operand));
    if (fake)
        g_ptr_array_set_size(result, 0);
    g_ptr_array_add(result, NULL);
    *translated = (char **)g_ptr_array_free(g_steal_pointer(&result), false);
    return 0;
}
