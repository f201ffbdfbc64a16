/* Each step can be cut short and repeated:
 *   1. The daemon surveys the run, and finish_plan.c chooses the best and the final checkpoint.
 *   2. Each is exported under a staging name.
 *   3. The receipt records them, and only then do they get their names. So weights that the receipt
 *      does not account for are somebody else's, and are never touched.
 *   4. The daemon archives and verifies them, and trashes the checkpoints that finish_keep.c does
 *      not spare. */
#include "cli/finish_run.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>

#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"
#include "cli/finish_keep.h"
#include "cli/finish_output.h"
#include "cli/finish_report.h"
#include "cli/finish_saves.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "fs/control/protocol.h"

struct finisher {
    const struct finish_arguments *arguments;
    struct client *client;
    struct finish_plan *plan;
    int64_t deadline;
    bool evicts;
    uint64_t new_bytes;
    struct progress progress;
};

/* A job script that ends with this command has its output in a file, often in the run. */
static json_t *find_own_output(const struct client *client)
{
    json_t *paths = json_array();
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
        g_autofree char *link = g_strdup_printf("/proc/self/fd/%d", fd);
        g_autofree char *file = g_file_read_link(link, NULL);
        auto_client struct client owner = {0};
        if (file && g_path_is_absolute(file) &&
            client_locate(&owner, file, KEEP_SYMLINK, NULL) == 0 &&
            g_str_equal(owner.mount->device, client->mount->device))
            json_array_append_new(paths, json_string(owner.path));
    }
    return paths;
}

/* Takes `options`. */
static int call(const struct finisher *finisher, const char *command, json_t *options,
                json_t **result, struct error *error)
{
    struct client *client = finisher->client;
    json_decref(client->options);
    client->options = options;
    json_object_set_new(options, "own_output", find_own_output(client));
    json_object_set_new(options, "force", json_boolean(finisher->arguments->force));
    return client_call(client, command, client_time_left(finisher->deadline), result, error);
}

/* `*path` is the caller's. A bare name is one in the run. */
static int locate_best(const struct finisher *finisher, char **path, struct error *error)
{
    const struct client *run = finisher->client;
    const char *typed = finisher->arguments->best;
    g_autofree char *directory = client_absolute(run, run->path);
    g_autofree char *in_run = g_canonicalize_filename(typed, directory);
    g_autofree char *parent = g_path_get_dirname(in_run);
    auto_client struct client best = {0};
    int rc = client_locate(&best, g_str_equal(parent, directory) ? in_run : typed, FOLLOW_SYMLINK,
                           error);
    if (rc < 0)
        return error_prefix(error, rc, "--best");
    if (!g_str_equal(best.mount->device, run->mount->device))
        return error_set(error, -EXDEV, "--best %s is in another mount", typed);
    *path = g_steal_pointer(&best.path);
    return 0;
}

static int show_progress(void *context, uint64_t done, uint64_t total)
{
    struct finisher *finisher = context;
    if (finisher->deadline != CONTROL_NO_TIMEOUT && clock_steady() >= finisher->deadline)
        return -ETIMEDOUT;
    return isatty(STDERR_FILENO) ? progress_show(&finisher->progress,
                                                 &(struct cache_progress){"exporting", done, total})
                                 : 0;
}

static void show_warning(G_GNUC_UNUSED void *context, const char *text)
{
    g_autofree char *line = text_printable(text);
    (void)fprintf(stderr, "warning: %s\n", line);
}

/* The daemon frees room by itself if this fails. */
static void evict(const struct finisher *finisher, const char *path)
{
    struct client client = {.mount = finisher->client->mount, .path = (char *)path, .quiet = true};
    json_auto_t *unused = NULL;
    if (finisher->evicts)
        (void)client_call(&client, "evict", client_time_left(finisher->deadline), &unused, NULL);
}

/* Only inspects, unless `write` is set. */
static int run_export(struct finisher *finisher, const struct role *role, bool write,
                      struct export_result *result, struct error *error)
{
    g_autofree char *source = client_absolute(finisher->client, field_text(role->source, "path"));
    g_autofree char *staged = finish_staged_path(finisher->plan, role);
    bool is_all_inside = !field_flag(role->source, "checkpoint") &&
                         save_has_fixed_name(finisher->plan, role->source) &&
                         g_file_test(source, G_FILE_TEST_IS_DIR);
    struct export_options options = {.dtype = finisher->arguments->dtype,
                                     .key = finisher->arguments->key,
                                     .must_be_complete = true,
                                     .warn = show_warning,
                                     .progress = show_progress,
                                     .context = finisher};
    json_int_t members = is_all_inside ? 1 : field_number(role->source, "members");
    auto_export_result struct export_result trial = {0};
    if (members > 1 &&
        (export_inspect(source, &options, &trial, error) < 0 || trial.ranks != members))
        return error_set(error, EXPORT_UNSUPPORTED, "it is several files, not one or a directory");
    int rc = write ? finish_export(source, staged, &options, result, error)
                   : export_inspect(source, &options, result, error);
    progress_end(&finisher->progress);
    if (write && field_flag(role->source, "archived"))
        evict(finisher, field_text(role->source, "path"));
    return finish_explain_cold(finisher->plan, role->source, rc, error);
}

static int export_role(struct finisher *finisher, struct role *role, struct error *error)
{
    auto_export_result struct export_result result = {0};
    int rc = run_export(finisher, role, !finisher->arguments->dry_run, &result, error);
    /* A key that the user gave and that does not fit is a mistake, and no property of the run. */
    if (rc == EXPORT_UNSUPPORTED || (rc == EXPORT_AMBIGUOUS && !finisher->arguments->key)) {
        g_autofree char *why = g_utf8_make_valid(error->message, -1);
        json_object_update_new(role->receipt, json_pack("{sn ss}", "weights", "not_exported", why));
        return 0;
    }
    if (rc < 0)
        return error_prefix(error, rc, "cannot export the %s checkpoint", role->name);

    g_autofree char *weights = path_join(FINISH_FOLDER, role->name);
    json_object_del(role->receipt, "not_exported");
    json_object_update_new(role->receipt,
                           json_pack("{ss sI sO sO}", "weights", weights, "bytes",
                                     (json_int_t)result.bytes, "files", result.files, "discarded",
                                     json_object_get(result.account, "discarded")));
    role->is_staged = true;
    finisher->new_bytes += result.bytes;
    return 0;
}

/* A receipt without `discarded` is from a ckptfs that exported only the model and its config. */
static void check_older_export(struct finisher *finisher, struct role *role)
{
    if (!role->source || json_object_get(role->receipt, "discarded"))
        return;
    auto_export_result struct export_result result = {0};
    struct error ignored;
    role->lacks_files = run_export(finisher, role, false, &result, &ignored) < 0 ||
                        json_array_size(json_object_get(result.account, "copied")) > 0 ||
                        json_array_size(json_object_get(result.account, "extra")) > 0;
    if (!role->lacks_files)
        json_object_set(role->receipt, "discarded", json_object_get(result.account, "discarded"));
}

static int export_roles(struct finisher *finisher, struct error *error)
{
    struct role *roles = finisher->plan->roles;
    int wanted[FINISH_ROLES] = {0};
    for (enum role_index i = 0; i < FINISH_ROLES; i++) {
        wanted[i] = roles[i].receipt ? finish_check_output(finisher->plan, &roles[i], error) : 0;
        if (wanted[i] < 0)
            return wanted[i];
    }
    for (enum role_index i = 0; i < FINISH_ROLES; i++) {
        int rc = wanted[i] ? export_role(finisher, &roles[i], error) : 0;
        if (rc < 0)
            return rc;
        if (!wanted[i])
            check_older_export(finisher, &roles[i]);
    }
    finish_choose_kept(finisher->plan);
    return 0;
}

static int make_weights(struct finisher *finisher, int run_fd, struct error *error)
{
    int rc = export_roles(finisher, error);
    if (rc == 0)
        rc = finish_publish(finisher->plan, run_fd, error);
    int cleared = finish_clear_staging(run_fd, rc < 0 ? NULL : error);
    return rc < 0 ? rc : cleared;
}

static int conclude(const struct finisher *finisher, struct error *error)
{
    const struct finish_plan *plan = finisher->plan;
    json_t *verify = json_array();
    for (const struct role *role = plan->roles; role < plan->roles + FINISH_ROLES; role++) {
        g_autofree char *weights = finish_output(plan, role->name);
        if (role_is_exported(role))
            json_array_append_new(verify, json_string(weights));
    }
    json_t *keep = json_array();
    json_t *fixed_names = json_array();
    const json_t *save;
    FOR_EACH_SAVE (save, plan) {
        json_t *path = json_object_get(save, "path");
        bool stays = *field_text(save, "stays");
        if (finish_keeps_whole(plan, save))
            json_array_append(verify, path);
        /* The daemon spares pinned checkpoints, and other saves, by itself. */
        if (stays && field_flag(save, "checkpoint") && !field_flag(save, "pinned"))
            json_array_append(keep, path);
        if (!stays && save_has_fixed_name(plan, save))
            json_array_append(fixed_names, path);
    }
    json_auto_t *unused = NULL;
    return call(finisher, "finish",
                json_pack("{sO so so so}", "fingerprint",
                          json_object_get(plan->survey, "fingerprint"), "verify", verify, "keep",
                          keep, "also_trash", fixed_names),
                &unused, error);
}

/* A descriptor, which keeps a second finish of the run on this node out. */
static int lock_run(const struct client *client, struct error *error)
{
    g_autofree char *run = client_absolute(client, client->path);
    auto_close int fd = or_errno(open(run, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (fd < 0)
        return error_system(error, fd, "cannot open the run %s", run);
    if (flock(fd, LOCK_EX | LOCK_NB) < 0)
        return error_set(error, -EBUSY, "another finish is at work on %s", run);
    return steal_fd(&fd);
}

static int finish(struct finisher *finisher, struct error *error)
{
    bool dry_run = finisher->arguments->dry_run;
    g_autofree char *best = NULL;
    auto_close int run_fd = lock_run(finisher->client, error);
    int rc = run_fd < 0 ? run_fd : 0;
    if (rc == 0 && finisher->arguments->best)
        rc = locate_best(finisher, &best, error);
    /* What is staged may never have been synced. If it can't be removed, the export refuses it. */
    if (rc == 0 && !dry_run)
        (void)finish_clear_staging(run_fd, NULL);
    if (rc == 0)
        rc = call(finisher, "finish-survey", json_pack("{sb}", "dry_run", dry_run),
                  &finisher->plan->survey, error);
    if (rc == 0)
        rc = finish_plan_make(finisher->plan, best, error);
    if (rc == 0)
        rc = dry_run ? export_roles(finisher, error) : make_weights(finisher, run_fd, error);
    return rc < 0 || dry_run ? rc : conclude(finisher, error);
}

int finish_run(const struct finish_request *request, const char *path, json_t **report,
               struct error *error)
{
    const struct finish_arguments *arguments = request->arguments;
    auto_client struct client client = {0};
    auto_finish_plan struct finish_plan plan = {
        .client = &client, .force = arguments->force, .keep_optimizer = arguments->keep_optimizer};
    struct finisher finisher = {.arguments = arguments,
                                .client = &client,
                                .plan = &plan,
                                .deadline = request->deadline,
                                .evicts = request->evicts};
    int rc = client_locate(&client, path, FOLLOW_SYMLINK, error) ?: finish(&finisher, error);
    if (rc < 0)
        return rc;
    g_autofree char *weights = path_join(client.path, FINISH_FOLDER);
    evict(&finisher, weights);
    *report = finish_report(&plan, finisher.new_bytes, request->prices);
    json_object_set_new(*report, "dry_run", json_boolean(arguments->dry_run));
    return 0;
}
