#include "formats/export/companions.h"

#include <string.h>

#include "base/scope.h"
#include "formats/document.h"
#include "formats/match.h"

#define SETTINGS                                                                                   \
    "((generation|adapter|tokenizer|(video_)?preprocessor|processor|quantize|quantization)_)?"     \
    "config\\.json|"                                                                               \
    "(tokenizer|special_tokens_map|added_tokens|normalizer|tekken)\\.json|chat_template\\.(jinja|" \
    "json)|"                                                                                       \
    "vocab\\.(json|txt)|merges\\.txt|bpe\\.codes|[^.].*\\.(tiktoken|spm)|"                         \
    "(tokenizer|spiece|spm|sentencepiece(\\.bpe)?)\\.model"
/* What save_pretrained copies for trust_remote_code. */
#define MODEL_CODE \
    "(modeling|configuration|tokenization|(image_)?processing|feature_extraction)_\\w+\\.py"
/*
 * from_pretrained converts the weights to what this says. Models within the model have their own.
 */
#define DTYPE_SETTING "(\"(?:torch_)?dtype\"\\s*:\\s*\")(?:b?float16|float32|float64)\""

struct companion *companion_new(const char *name, struct source *source, GBytes *text)
{
    struct companion companion = {g_strdup(name), source, text};
    return g_memdup2(&companion, sizeof companion);
}

void companion_free(void *companion)
{
    g_free(((struct companion *)companion)->name);
    g_bytes_unref(((struct companion *)companion)->text);
    g_free(companion);
}

uint64_t companion_size(const struct companion *companion)
{
    return companion->text ? g_bytes_get_size(companion->text) : companion->source->size;
}

const struct companion *companions_named(const GPtrArray *companions, const char *name)
{
    FOR_EACH (struct companion, companion, companions)
        if (g_str_equal(companion->name, name))
            return companion;
    return NULL;
}

static bool has_file(const char *directory, const char *name)
{
    g_autofree char *path = g_build_filename(directory, name, NULL);
    return g_file_test(path, G_FILE_TEST_IS_REGULAR);
}

static bool has_config(const char *directory)
{
    return has_file(directory, "config.json") || has_file(directory, "adapter_config.json");
}

bool companions_include(const char *name)
{
    return match_whole(SETTINGS "|" MODEL_CODE, name);
}

char *companions_model_type(const struct source *config)
{
    json_auto_t *settings = NULL;
    return document_read_json(config->fd, &settings) < 0
               ? NULL
               : g_strdup(json_string_value(json_object_get(settings, "model_type")));
}

/* A run's directory may have a config.json of the training script's own. */
static bool names_model_type(const struct source *config)
{
    g_autofree char *type = companions_model_type(config);
    return type != NULL;
}

bool companions_are_for_transformers(const GPtrArray *companions)
{
    const struct companion *config = companions_named(companions, "config.json");
    return config && names_model_type(config->source);
}

static bool has_transformers_config(const char *directory)
{
    g_autofree char *path = g_build_filename(directory, "config.json", NULL);
    g_autoptr(Source) source = source_new(path);
    return source_open(source, NULL) == 0 && names_model_type(source);
}

static char *choose_directory(const struct catalog *catalog, const char *checkpoint)
{
    if (has_config(catalog->directory))
        return g_strdup(catalog->directory);
    g_autofree char *verls = g_build_filename(catalog->directory, VERL_FOLDER, NULL);
    if (has_config(verls))
        return g_steal_pointer(&verls);
    if (has_config(checkpoint))
        return g_strdup(checkpoint);
    g_autofree char *above = g_build_filename(checkpoint, "..", NULL);
    if (has_transformers_config(above))
        return g_steal_pointer(&above);
    /* There may still be a tokenizer. */
    return g_strdup(g_file_test(checkpoint, G_FILE_TEST_IS_DIR) ? checkpoint : catalog->directory);
}

static int set_dtype(struct companion *config, const struct dtype *dtype, struct error *error)
{
    g_autoptr(GBytes) old = NULL;
    int rc = source_read_whole(config->source, DOCUMENT_MAX_JSON_SIZE, &old, error);
    if (rc < 0)
        return rc;
    g_autofree char *text = g_strndup(g_bytes_get_data(old, NULL), g_bytes_get_size(old));
    if (strlen(text) != g_bytes_get_size(old))
        return error_set(error, EXPORT_UNSUPPORTED, "%s is not UTF-8, so its dtype can't be set",
                         config->source->path);
    g_autofree char *setting = g_strdup_printf("\\g<1>%s\"", dtype->torch);
    char *changed = g_regex_replace(match_regex(DTYPE_SETTING), text, -1, 0, setting, 0, NULL);
    if (changed)
        config->text = g_bytes_new_take(changed, strlen(changed));
    return 0;
}

int companions_find(struct catalog *catalog, const char *checkpoint,
                    const struct export_options *options, const struct dtype *dtype,
                    GPtrArray *companions, struct error *error)
{
    if (options->config && !has_config(options->config))
        return error_set(error, -ENOENT, "--config %s is not a directory with a config.json",
                         options->config);
    g_autofree char *directory =
        options->config ? g_strdup(options->config) : choose_directory(catalog, checkpoint);
    g_autoptr(GPtrArray) names = NULL;
    int rc = list_directory(directory, &names, error);
    if (rc < 0)
        return rc;
    FOR_EACH (char, name, names) {
        if (!companions_include(name))
            continue;
        g_autofree char *path = g_build_filename(directory, name, NULL);
        struct companion *companion = companion_new(name, catalog_source(catalog, path), NULL);
        g_ptr_array_add(companions, companion);
        rc = source_open(companion->source, error);
        if (rc == 0 && dtype && g_str_equal(name, "config.json"))
            rc = set_dtype(companion, dtype, error);
        if (rc < 0)
            return rc;
    }
    return 0;
}
