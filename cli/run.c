/* Runs a command as a task of the mount's daemon; fs/control/tasks.h has the exchange. */
#include "base/clock.h"
#include "base/scope.h"
#include "cli/child.h"
#include "cli/job_options.h"
#include "cli/output.h"
#include "cli/run_environment.h"
#include "cli/run_mount.h"
#include "cli/unmount.h"
#include "fs/control/protocol.h"

/* After a command has failed, the other nodes' may hang until the launcher hears of that. */
#define PATIENCE_AFTER_FAILURE (30 * SECOND)
#define POLL (10 * MILLISECOND)

struct run_arguments {
    struct job_arguments job;
    bool no_preload;
    bool allow_fresh_start;
};

struct runner {
    const struct invocation *invocation;
    const struct run_arguments *arguments;
    int64_t timeout;
    char *run;     /* absolute */
    json_t *job;   /* the options of the task */
    bool enclosed; /* it runs inside another `ckptfs run`, which will archive and unmount */
    struct run_mount mount;
    struct client client;
    json_t *status; /* the mount's */
    int task;       /* the connection */
};

static void runner_clear(struct runner *runner)
{
    g_free(runner->run);
    json_decref(runner->job);
    run_mount_clear(&runner->mount);
    client_clear(&runner->client);
    json_decref(runner->status);
    scope_close(&runner->task);
}

static int describe_job(struct runner *runner, struct error *error)
{
    struct job_arguments job = runner->arguments->job;
    if (!job.peers && g_hash_table_contains(runner->invocation->line.given, "peers"))
        return error_set(error, -EINVAL, "its nodes are always peers; to do without, use `join`");
    job.peers = true;
    job.nodes = job_has_size(&job) ? job.nodes : "1";
    runner->job = run_enclosing_job(runner->run);
    runner->enclosed = runner->job != NULL;
    if (!runner->enclosed && !(runner->job = job_describe(&job, error)))
        return -EINVAL;
    json_object_set_new(runner->job, "depth",
                        json_integer(field_number(runner->job, "depth") + runner->enclosed));
    return 0;
}

/* Takes `options`. */
static int call(struct runner *runner, const char *command, json_t *options, int64_t timeout,
                json_t **result, struct error *error)
{
    json_decref(runner->client.options);
    runner->client.options = options;
    return client_call(&runner->client, command, timeout, result, error);
}

static int attach(struct runner *runner, struct error *error)
{
    struct client *client = &runner->client;
    if (g_mkdir_with_parents(runner->run, 0777) < 0 && errno != ENOTCONN)
        return error_system(error, -errno, "cannot create %s", runner->run);
    int rc = call(runner, "status", NULL, CONTROL_NO_TIMEOUT, &runner->status, error);
    if (rc < 0 || (rc = run_mount_check(runner->invocation, runner->status, error)) < 0)
        return rc;
    if (!json_object_get(runner->status, "tasks"))
        return error_set(error, -EPROTO, "the mount's ckptfs is too old for `run`; mount again");
    json_object_set_new(runner->job, "mounted", json_boolean(runner->mount.mounted));
    client->options = json_incref(runner->job);
    rc = runner->task = client_send(client, CONTROL_TASK, runner->timeout, error);
    return rc < 0 ? rc : client_receive(client, runner->task, CONTROL_NO_TIMEOUT, NULL, error);
}

/* Someone who saves to `model.pt` may expect to resume from it. */
static void warn_of_other_saves(struct runner *runner)
{
    json_auto_t *rows = NULL;
    struct error ignored;
    (void)call(runner, "ls", NULL, runner->timeout, &rows, &ignored);
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const json_t *row = json_array_get(rows, i);
        if (g_str_equal(field_text(row, "state"), "sealed")) {
            print_warning("starting afresh, since %s is not a checkpoint to resume from; put a "
                          "step in its name, or call it last.pt",
                          field_text(row, "path"));
            return;
        }
    }
}

static int join_and_start(struct runner *runner, struct error *error)
{
    json_auto_t *joined = NULL;
    int rc = client_receive(&runner->client, runner->task, CONTROL_NO_TIMEOUT, &joined, error);
    if (rc < 0)
        return rc;
    bool may_start_afresh =
        runner->arguments->allow_fresh_start || field_flag(runner->job, "allow_fresh_start");
    if (field_flag(joined, "lost") && !may_start_afresh)
        return error_set(error, -ENOENT,
                         "%s has been saved to before, but has no whole checkpoint; to start from "
                         "the beginning, add --allow-fresh-start",
                         runner->run);
    json_object_set_new(runner->job, "allow_fresh_start", json_boolean(may_start_afresh));

    const char *chosen = field_text(joined, "resume");
    if (!*chosen)
        warn_of_other_saves(runner);
    g_autofree char *resume = *chosen ? client_absolute(&runner->client, chosen) : g_strdup("");
    bool preload = !runner->arguments->no_preload && !runner->enclosed &&
                   !g_str_equal(field_text(runner->status, "data_path"), "passthrough");
    char *const *command = runner->invocation->line.rest;
    g_auto(GStrv) environment =
        run_environment(&(struct run_facts){runner->run, resume, runner->job, preload}, command);
    return child_start(command, environment, error);
}

/* A command that is told to stop may save once more, or be killed before it ends. So from then on,
 * whatever is newest is archived at once. */
static void await_command(struct runner *runner)
{
    child_await(!runner->enclosed);
    runner->client.quiet = true;
    runner->client.interrupted = child_has_ended;
    while (!child_has_ended()) {
        struct error ignored;
        if (!runner->enclosed)
            (void)call(runner, "wait-archived", json_pack("{sb}", "urgent", true),
                       CONTROL_NO_TIMEOUT, NULL, &ignored);
        for (int64_t paused = 0; paused < SECOND && !child_has_ended(); paused += POLL)
            clock_sleep(POLL);
    }
    runner->client.interrupted = child_was_abandoned;
}

/* How much of the job has stopped. */
enum ended {
    TASK_ENDED,
    NODE_ENDED,
    JOB_ENDED,
};

static int archive(struct runner *runner, enum ended ended, json_t **left, struct error *error)
{
    json_t *options = json_pack("{sb sb sb}", "urgent", child_stop_signal() != 0, "ended",
                                ended >= NODE_ENDED, "closing", ended == JOB_ENDED);
    return call(runner, "wait-archived", options, runner->timeout, left, error);
}

/* The other nodes may still be saving, or reading this node's files. Until they have stopped, a
 * save that lacks a part may yet get it. */
static enum ended await_other_nodes(struct runner *runner)
{
    struct error ignored;
    (void)archive(runner, NODE_ENDED, NULL, &ignored);
    bool failed = child_status() != 0 && !child_stop_signal();
    int64_t patience = failed ? PATIENCE_AFTER_FAILURE : CONTROL_NO_TIMEOUT;
    int rc = call(runner, "await-commands", NULL, patience, NULL, &ignored);
    return rc == 0 || rc == -ETIMEDOUT ? JOB_ENDED : NODE_ENDED;
}

static bool may_unmount(const struct runner *runner)
{
    return !runner->enclosed && run_mount_is_transient(&runner->mount, runner->status);
}

static int finish(struct runner *runner, struct error *error)
{
    json_auto_t *reply = NULL;
    /* If the daemon has gone, the next call says so. */
    if (control_send(runner->task, json_object()) == 0)
        (void)client_receive(&runner->client, runner->task, CONTROL_NO_TIMEOUT, &reply, error);
    if (runner->enclosed)
        return 0;
    enum ended ended = !field_flag(reply, "last")               ? TASK_ENDED
                       : field_number(runner->job, "nodes") > 1 ? await_other_nodes(runner)
                                                                : JOB_ENDED;
    json_auto_t *left = NULL;
    runner->client.quiet = false;
    int rc = archive(runner, ended, &left, error);
    if (rc == 0)
        return 0;
    print_reasons("not archived", left);
    return error_prefix(error, rc,
                        "the newest save may not be archived, so the mount stays and keeps trying");
}

static int leave(struct runner *runner, struct error *error)
{
    scope_close(&runner->task);
    int rc = may_unmount(runner) ? run_mount_close(&runner->mount, runner->timeout, error) : 0;
    if (rc == UNMOUNT_IN_USE)
        print_warning("%s", error->message);
    return rc == UNMOUNT_IN_USE ? 0 : rc;
}

static int start(struct runner *runner, struct error *error)
{
    child_catch_signals();
    runner->client.interrupted = child_is_unwanted;
    int rc = run_mount_open(&runner->mount, runner->invocation, error);
    if (rc == 0)
        rc = client_locate(&runner->client, runner->run, FOLLOW_SYMLINK, error);
    if (rc == 0)
        rc = attach(runner, error);
    if (rc < 0)
        return rc;
    scope_close(&runner->mount.turn);
    return join_and_start(runner, error);
}

static int run_run(struct invocation *invocation, struct error *error)
{
    __attribute__((cleanup(runner_clear))) struct runner runner = {
        .invocation = invocation,
        .arguments = (struct run_arguments *)invocation->arguments,
        .timeout = invocation->arguments->timeout,
        .run = mounts_resolve(operand(invocation, 0)),
        .mount.turn = -1,
        .task = -1,
    };
    if (describe_job(&runner, error) < 0 ||
        run_mount_locate(&runner.mount, invocation, runner.run, error) < 0)
        return EXIT_USAGE;
    if (start(&runner, error) < 0) {
        struct error later;
        if (leave(&runner, &later) < 0)
            print_warning("%s", later.message);
        return child_stop_signal() ? 128 + child_stop_signal() : EXIT_FAILED;
    }
    await_command(&runner);
    /* After a failure the mount stays, so that its daemon goes on trying. */
    int rc = finish(&runner, error);
    if (rc == 0 && may_unmount(&runner) && child_release_orphans())
        print_warning("the command left processes running, so %s stays mounted",
                      runner.mount.mountpoint);
    else if (rc == 0)
        rc = leave(&runner, error);
    if (rc < 0)
        print_failure(error->message);
    *error = (struct error){""};
    return child_status() != 0 ? child_status() : exit_status(rc);
}

#define OWN(field) offsetof(struct run_arguments, field)

const struct command command_run = {
    .name = "run",
    .operands = {"RUN"},
    .takes_command = true,
    .summary = "mount if need be, run a trainer, and archive its newest save",
    .description =
        "Runs COMMAND with CKPTFS_RESUME set to the checkpoint in RUN to resume from, or empty for "
        "a\n"
        "new run. It first mounts, unless RUN is in a mount already, and joins the job's other "
        "nodes.\n"
        "Afterwards it archives the newest save, and unmounts what it mounted. The exit status is\n"
        "COMMAND's, or 1 if that is 0 and the archiving failed.",
    .options =
        (const struct option_spec[]){
            {"allow-fresh-start", NULL, option_flag, OWN(allow_fresh_start), NULL,
             "start from the beginning if RUN's saves were all lost or torn", false},
            {"no-preload", NULL, option_flag, OWN(no_preload), NULL,
             "do not preload the library that gives disk speed", false},
            {0}},
    .borrows_from = {&command_mount, &command_join},
    .arguments_size = sizeof(struct run_arguments),
    .run = run_run,
};
