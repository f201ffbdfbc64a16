#include "cache/policy/rules.h"

#include "base/path.h"
#include "base/scope.h"

static void override(struct rules *rules, const struct rules *with)
{
    rules->keep = with->keep ? with->keep : rules->keep;
    rules->mirror_every = with->mirror_every ? with->mirror_every : rules->mirror_every;
    rules->when_full = with->when_full ? with->when_full : rules->when_full;
    rules->trash = with->trash >= 0 ? with->trash : rules->trash;
}

struct rules rules_of(const struct cache_config *config, const char *directory)
{
    struct rules rules = config->rules;
    if (config->runs)
        FOR_EACH (struct run_rules, run, config->runs)
            if (path_within(directory, run->path))
                override(&rules, &run->rules);
    return rules;
}
