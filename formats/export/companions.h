/* The config and tokenizer files that go with a model's weights. */
#pragma once

#include "formats/export/catalog.h"

/* A file of the output that is not weights: a copy of `source`, or else `text`. */
struct companion {
    char *name;
    struct source *source; /* open; the catalog's */
    GBytes *text;
};

/* Takes `text`. */
struct companion *companion_new(const char *name, struct source *source, GBytes *text);
void companion_free(void *companion);
uint64_t companion_size(const struct companion *companion);
const struct companion *companions_named(const GPtrArray *companions, const char *name);
bool companions_are_for_transformers(const GPtrArray *companions);
/* Whether a file of this name is a config or tokenizer file. */
bool companions_include(const char *name);
/* That of a transformers config.json, which the caller frees; or NULL. */
char *companions_model_type(const struct source *config);

/* Appends those of `options->config`, or else of the nearest directory to the weights that has a
 * config. Unless `dtype` is NULL, config.json is made to name it. */
int companions_find(struct catalog *catalog, const char *checkpoint,
                    const struct export_options *options, const struct dtype *dtype,
                    GPtrArray *companions, struct error *error);
