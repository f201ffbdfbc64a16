#include "fs/control/commands.h"

#include <unistd.h>

#include "fs/control/tasks.h"
#include "fs/loans.h"
#include "fs/passthrough.h"

int control_status(struct cache *cache, const char *path, const struct cache_watch *watch,
                   json_t **result, struct error *error)
{
    int rc = cache_status(cache, path, watch, result, error);
    if (rc == 0)
        json_object_update_new(
            *result, json_pack("{ss si ss ss so so}", "version", CKPTFS_VERSION, "pid", getpid(),
                               "data_path", passthrough_in_use() ? "passthrough" : "ordinary",
                               "data_path_reason", passthrough_reason(), "preload",
                               loans_describe(), "tasks", tasks_describe()));
    return rc;
}

static const struct control_command commands[] = {
    {"ls", cache_list_with_cold, true, R_OK},
    {"status", control_status, true, R_OK},
    {"wait", cache_wait, false, R_OK},
    {"wait-archived", cache_wait_archived, false, R_OK | W_OK},
    {"wait-replicated", cache_wait_replicated, false, R_OK | W_OK},
    {"latest", cache_latest, false, R_OK | W_OK},
    {"readable", cache_readable, true, BY_ITEM},
    {"join", cache_join, false, R_OK | W_OK},
    {"await-commands", cache_await_commands, true, R_OK},
    {"probe-peers", cache_probe_peers, true, 0},
    {"drain", cache_drain, false, 0},
    {"mirror", cache_mirror, false, BY_ITEM},
    {"fetch", cache_fetch, false, BY_ITEM},
    {"evict", cache_evict, false, BY_ITEM},
    {"pin", cache_pin, false, BY_ITEM},
    {"unpin", cache_unpin, false, BY_ITEM},
    {"rm", cache_remove, false, BY_ITEM},
    {"undelete", cache_undelete, false, BY_ITEM},
    {"adopt", cache_adopt, false, 0},
    {"restore", cache_restore, false, 0},
    {"finish-survey", cache_finish_survey, false, R_OK | W_OK},
    {"finish", cache_finish, false, R_OK | W_OK},
    {"verify", cache_verify, true, BY_ITEM},
};

const struct control_command *control_command_find(const char *name)
{
    for (size_t i = 0; i < G_N_ELEMENTS(commands); i++)
        if (g_str_equal(name, commands[i].name))
            return &commands[i];
    return NULL;
}
