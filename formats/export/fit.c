/* Only Python knows the names that a config stands for. But the directory of a base model has them
 * in its weights, and without those, the way that transformers names things shows a wrapper. */
#include "formats/export/fit.h"

#include <string.h>

#include "base/scope.h"
#include "formats/export/readers.h"
#include "formats/match.h"

#define MAX_WRAPPERS 4
/* What a transformers model has beside its largest part. */
#define OUTER_PART ".*(embed|wte|shared|head|classifier|score|cls|out|norm|pooler|logit).*"

struct fit {
    const struct catalog *catalog;
    char *model_type;
    GHashTable *expected; /* names, with and without their first part; empty if unknown */
};

static void fit_clear(struct fit *fit)
{
    g_free(fit->model_type);
    g_hash_table_unref(fit->expected);
}

static void read_expected(const struct fit *fit, const char *directory)
{
    g_autoptr(Catalog) base = catalog_new();
    struct error ignored;
    if (g_str_equal(directory, fit->catalog->directory) ||
        read_checkpoint(base, directory, &ignored) < 0 || !base->is_pretrained ||
        !g_str_equal(base->directory, directory) || !g_str_equal(base->stem, "model"))
        return;
    FOR_EACH (struct tensor, tensor, base->tensors) {
        const char *dot = strchr(tensor->name, '.');
        g_hash_table_add(fit->expected, g_strdup(tensor->name));
        if (dot)
            g_hash_table_add(fit->expected, g_strdup(dot + 1));
    }
}

/* Whether `name` begins with the attribute that holds the base model, as in bert.encoder. That is
 * the model type or one of its words: deberta-v2 has deberta, and xlm-roberta has roberta. */
static bool begins_with_base(const struct fit *fit, const char *name)
{
    g_autofree char *first = g_strndup(name, strcspn(name, "."));
    g_auto(GStrv) words = g_strsplit(fit->model_type, "-", -1);
    return g_str_equal(first, "transformer") || g_strv_contains((const char **)words, first);
}

/* What follows `prefix` in its exported name, or NULL. */
static const char *name_under(const struct tensor *tensor, const char *prefix)
{
    const char *name = tensor->exported_name;
    return name && g_str_has_prefix(name, prefix) ? name + strlen(prefix) : NULL;
}

/* Extends `prefix` by the part that over half of the names under it go on with. */
static bool descend(const struct fit *fit, GString *prefix)
{
    g_autoptr(GHashTable) counts = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    g_autofree char *commonest = NULL;
    unsigned most = 0, total = 0;
    FOR_EACH (struct tensor, tensor, fit->catalog->tensors) {
        const char *name = name_under(tensor, prefix->str);
        total += name != NULL;
        if (!name || !strchr(name, '.'))
            continue;
        char *part = g_strndup(name, strcspn(name, ".") + 1);
        unsigned count = GPOINTER_TO_UINT(g_hash_table_lookup(counts, part)) + 1;
        if (count > most) {
            most = count;
            g_free(commonest);
            commonest = g_strdup(part);
        }
        g_hash_table_replace(counts, part, GUINT_TO_POINTER(count));
    }
    if (2 * most <= total)
        return false;
    g_string_append(prefix, commonest);
    return true;
}

static unsigned count_expected(const struct fit *fit, const char *prefix)
{
    unsigned count = 0;
    FOR_EACH (struct tensor, tensor, fit->catalog->tensors) {
        const char *name = name_under(tensor, prefix);
        const char *dot = name ? strchr(name, '.') : NULL;
        count +=
            (name && g_hash_table_contains(fit->expected, name)) ||
            (dot && begins_with_base(fit, name) && g_hash_table_contains(fit->expected, dot + 1));
    }
    return count;
}

/* The prefix under which most names are expected ones: "" if they fit, NULL if none is. */
static char *wrapper_by_comparison(const struct fit *fit)
{
    g_autoptr(GString) prefix = g_string_new(NULL);
    unsigned most = count_expected(fit, "");
    size_t length = 0;
    for (unsigned depth = 0; depth < MAX_WRAPPERS && descend(fit, prefix); depth++) {
        unsigned count = count_expected(fit, prefix->str);
        if (count > 2 * most) {
            most = count;
            length = prefix->len;
        }
    }
    return most > 0 ? g_strndup(prefix->str, length) : NULL;
}

static bool holds_whole_model(const struct fit *fit, const char *prefix)
{
    FOR_EACH (struct tensor, tensor, fit->catalog->tensors) {
        const char *name = name_under(tensor, prefix);
        if (name && (begins_with_base(fit, name) || match_whole("(model|lm_head)\\..*", name)))
            return true;
    }
    return false;
}

/* Whether what lies outside `prefix` looks like the rest of the same model. */
static bool is_inner_part(const struct fit *fit, const char *prefix)
{
    bool is_alone = true;
    FOR_EACH (struct tensor, tensor, fit->catalog->tensors) {
        if (!tensor->exported_name || name_under(tensor, prefix))
            continue;
        if (match_whole(OUTER_PART, tensor->exported_name))
            return true;
        is_alone = false;
    }
    return is_alone && match_whole("(model|decoder)\\.", prefix);
}

/* "" if none shows. */
static char *wrapper_by_convention(const struct fit *fit)
{
    g_autoptr(GString) prefix = g_string_new(NULL);
    size_t length = 0;
    for (size_t depth = 0, part = 0; depth < MAX_WRAPPERS && descend(fit, prefix);
         depth++, part = prefix->len) {
        if (begins_with_base(fit, prefix->str + part))
            break;
        if (holds_whole_model(fit, prefix->str) || (depth == 0 && !is_inner_part(fit, prefix->str)))
            length = prefix->len;
    }
    return g_strndup(prefix->str, length);
}

/* The --key that takes what is under `prefix`, or NULL. */
static char *key_for(const struct catalog *catalog, const char *prefix)
{
    FOR_EACH (struct tensor, tensor, catalog->tensors) {
        const char *rest = name_under(tensor, prefix);
        if (rest && g_str_has_suffix(tensor->name, rest))
            return g_strndup(tensor->name, strlen(tensor->name) - strlen(rest) - 1);
    }
    return NULL;
}

char *fit_check(const struct catalog *catalog, const struct companion *config)
{
    __attribute__((cleanup(fit_clear))) struct fit fit = {
        .catalog = catalog,
        .model_type = companions_model_type(config->source),
        .expected = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL),
    };
    g_autofree char *directory = g_path_get_dirname(config->source->path);
    bool saved_together = catalog->is_pretrained && g_str_equal(directory, catalog->directory);
    if (!fit.model_type || saved_together || !g_str_equal(catalog->stem, "model"))
        return NULL;
    read_expected(&fit, directory);
    bool is_known = g_hash_table_size(fit.expected) > 0;
    g_autofree char *wrapper = is_known ? wrapper_by_comparison(&fit) : wrapper_by_convention(&fit);
    if (!wrapper)
        return g_strdup_printf(
            "no weight has a name that the model in %s has, so from_pretrained "
            "would leave it random; `ckptfs export --list` shows names for --key",
            directory);
    g_autofree char *key = *wrapper ? key_for(catalog, wrapper) : NULL;
    return key ? g_strdup_printf("names that begin with '%s' %s fit the config, and "
                                 "from_pretrained would leave those weights random; try --key %s",
                                 wrapper, is_known ? "do not" : "seem not to", key)
               : NULL;
}
