#include "cli/target.h"

#include <errno.h>

#include "base/scope.h"
#include "cli/client.h"
#include "cli/output.h"

void target_clear(struct target *target)
{
    if (target->store)
        target->store->ops->close(target->store);
    g_free(target->path);
    *target = (struct target){0};
}

static void adopt(const char **setting, const json_t *status, const char *name)
{
    if (!*setting)
        *setting = g_strdup(json_string_value(json_object_get(status, name)));
}

static int ask_mount(struct client *client, struct store_config *config, struct error *error)
{
    json_auto_t *status = NULL;
    int rc = client_call(client, "status", config->timeout, &status, error);
    if (rc < 0)
        return rc;
    g_free((char *)config->location);
    config->location = g_strdup(field_text(status, "archive"));
    adopt(&config->endpoint, status, "endpoint");
    adopt(&config->region, status, "region");
    adopt(&config->profile, status, "profile");
    adopt(&config->addressing, status, "addressing_style");
    return 0;
}

int target_locate(const struct invocation *invocation, struct target *target, struct error *error)
{
    struct store_config *config = &invocation->arguments->mount.cache.store;
    if (store_options_locate(config, operand(invocation, 0), error) < 0)
        return EXIT_USAGE;
    auto_client struct client client = {0};
    bool mounted = config->location[0] == '/' &&
                   client_locate(&client, config->location, FOLLOW_SYMLINK, NULL) == 0;
    target->config = config;
    target->path = g_strdup(mounted ? client.path : "");
    return exit_status(mounted ? ask_mount(&client, config, error) : 0);
}

int target_open(const struct invocation *invocation, struct target *target, struct error *error)
{
    int status = target_locate(invocation, target, error);
    if (status != EXIT_DONE)
        return status;
    /* Check that a directory archive exists, because opening it would create it. */
    const char *location = target->config->location;
    if (location[0] == '/' && access(location, F_OK) < 0)
        return exit_status(error_system(error, -errno, "cannot use the archive %s", location));
    return exit_status(store_open(target->config, &target->store, error));
}
