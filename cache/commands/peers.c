/* Questions about a job's peers: which can be reached, and which still run a command of `ckptfs
 * run`. */
#include "cache/commands/command.h"
#include "cache/peers/contact.h"
#include "cache/peers/service.h"

#define POLL (50 * MILLISECOND)

void cache_count_commands(struct cache *cache, const char *run, int change)
{
    run_count_commands(cache, run, change);
}

int cache_await_commands(struct cache *cache, const char *path, const struct cache_watch *watch,
                         json_t **result G_GNUC_UNUSED, struct error *error)
{
    struct command command;
    command_begin(&command, cache, watch, "waiting for the other nodes");
    g_autoptr(shared_run) run = run_find(cache, path);
    json_auto_t *request = json_pack("{ss}", "verb", "commands");
    for (unsigned polls = 1; run; polls++) {
        json_auto_t *reply = NULL;
        if (contact_insist(run, request, &reply) < 0 ||
            !json_is_true(json_object_get(reply, "running")))
            break;
        for (unsigned i = 0; i < MIN(polls, SECOND / POLL); i++) {
            int rc = command_report(&command);
            if (rc < 0)
                return error_system(error, rc, "stopped waiting for the other nodes");
            clock_sleep(POLL);
        }
    }
    return 0;
}

int cache_probe_peers(struct cache *cache, const char *path,
                      const struct cache_watch *watch G_GNUC_UNUSED, json_t **result,
                      struct error *error G_GNUC_UNUSED)
{
    *result = service_probe(cache, path);
    return 0;
}
