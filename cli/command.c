#include "cli/command.h"

void arguments_clear(struct arguments *arguments)
{
    struct cache_config *cache = &arguments->mount.cache;
    const char *strings[] = {
        arguments->archive,    arguments->mount.metrics, arguments->config_file,
        cache->directory,      cache->mountpoint,        cache->node,
        cache->store.location, cache->store.endpoint,    cache->store.region,
        cache->store.profile,  cache->store.addressing};
    for (size_t i = 0; i < G_N_ELEMENTS(strings); i++)
        g_free((char *)strings[i]);
    g_strfreev(cache->patterns);
    g_strfreev(cache->on_commit);
    if (cache->runs)
        g_ptr_array_unref(cache->runs);
    g_strfreev(cache->store.tags);
}
