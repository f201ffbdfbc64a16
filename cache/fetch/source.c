#include "cache/fetch/source.h"

struct source *source_find(struct cache *cache, const struct token *content)
{
    /* The preferred kind comes first. */
    const struct source_ops *const kinds[] = {&archive_source, &replica_source,
                                              cache->peers->source};
    LOCK_SCOPE(&cache->lock);
    struct source *source = NULL;
    for (size_t i = 0; !source && i < G_N_ELEMENTS(kinds); i++)
        source = kinds[i]->find(cache, content);
    return source;
}
