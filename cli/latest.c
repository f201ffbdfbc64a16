#include "base/clock.h"
#include "cli/client.h"
#include "cli/output.h"
#include "fs/control/protocol.h"

#define FOLLOW_PERIOD SECOND

struct latest_arguments {
    struct arguments common;
    bool follow;
};

/* Prints those from index `from` on that are not in `seen`, and adds all to it. */
static void print_new(const struct client *client, const json_t *saves, size_t from,
                      GHashTable *seen)
{
    for (size_t i = 0; i < json_array_size(saves); i++) {
        const json_t *save = json_array_get(saves, i);
        g_autofree char *path = client_absolute(client, field_text(save, "path"));
        if (g_hash_table_add(seen, g_strdup_printf("%lld%s", field_number(save, "saved"), path)) &&
            i >= from)
            print_path(path);
    }
}

/* The daemon decides how often the archive is listed. An archive that is down ends nothing. */
static int follow(struct client *client, int64_t deadline, struct error *error)
{
    g_autoptr(GHashTable) seen = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    client->warned = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    for (bool first = true; client_time_left(deadline) != 0; clock_sleep(FOLLOW_PERIOD)) {
        json_auto_t *saves = NULL;
        int rc = client_call(client, "readable", client_time_left(deadline), &saves, error);
        if (rc < 0 && rc != -ETIMEDOUT)
            return rc;
        print_new(client, saves, first ? json_array_size(saves) - 1 : 0, seen);
        first &= rc < 0;
        if (fflush(stdout) != 0)
            return error_system(error, -errno, "cannot write the output");
    }
    return error_set(error, -ETIMEDOUT, "timed out");
}

static int run_latest(struct invocation *invocation, struct error *error)
{
    auto_client struct client client = {0};
    json_auto_t *found = NULL;
    if (client_locate(&client, operand(invocation, 0), FOLLOW_SYMLINK, error) < 0)
        return EXIT_FAILED;
    if (((const struct latest_arguments *)invocation->arguments)->follow)
        return exit_status(follow(&client, client_deadline(invocation), error));
    if (client_call(&client, "latest", invocation->arguments->timeout, &found, error) < 0)
        return EXIT_FAILED;
    g_autofree char *path = client_absolute(&client, json_string_value(found));
    print_path(path);
    return EXIT_DONE;
}

const struct command command_latest = {
    .name = "latest",
    .operands = {"RUN"},
    .summary = "print the checkpoint to resume from",
    .description =
        "Prints the absolute path of the checkpoint in the directory RUN that a job should resume\n"
        "from: the one that the run's pointer names, or else the newest whole one with training\n"
        "state. Sets torn saves aside, and says on stderr what it passed over. Fails if there is "
        "none.",
    .options =
        (const struct option_spec[]){
            {"follow", NULL, option_flag, offsetof(struct latest_arguments, follow), NULL,
             "print the newest, and then each new one once it can be read", false},
            OPTION_TIMEOUT,
            {0},
        },
    .arguments_size = sizeof(struct latest_arguments),
    .run = run_latest,
};
