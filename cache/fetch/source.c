#include "cache/fetch/source.h"

/* The preferred kind comes first. */
static const struct source_ops *const kinds[] = {&archive_source};

struct source *source_find(struct cache *cache, const struct token *content)
{
    LOCK_SCOPE(&cache->lock);
    struct source *source = NULL;
    for (size_t i = 0; !source && i < G_N_ELEMENTS(kinds); i++)
        source = kinds[i]->find(cache, content);
    return source;
}
