#include "cli/finish_plan.h"

#include <fcntl.h>
#include <pwd.h>

#include "base/clock.h"
#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"
#include "cli/finish_saves.h"
#include "cli/output.h"
#include "formats/document.h"
#include "formats/export/score.h"
#include "formats/match.h"
#include "formats/names.h"

#define RECEIPT_VERSION 1
/* A job that has not saved for this long has ended. */
#define QUIET_INTERVALS 3
#define QUIET_MIN (10 * MINUTE)

#define SAVE_WORD "(model|ckpt|checkpoint|weights)"
#define NAMED(word) "(" SAVE_WORD "[-_.])?(" word ")([-_.]" SAVE_WORD ")?(\\.\\w+(\\.tar)?)?"

void finish_plan_clear(struct finish_plan *plan)
{
    g_clear_pointer(&plan->survey, json_decref);
    g_clear_pointer(&plan->receipt, json_decref);
    for (struct role *role = plan->roles; role < plan->roles + FINISH_ROLES; role++) {
        g_clear_pointer(&role->receipt, json_decref);
        g_clear_pointer(&role->remains, json_decref);
    }
}

char *finish_output(const struct finish_plan *plan, const char *name)
{
    g_autofree char *folder = path_join(plan->client->path, FINISH_FOLDER);
    return path_join(folder, name);
}

char *finish_absolute_output(const struct finish_plan *plan, const char *name)
{
    g_autofree char *path = finish_output(plan, name);
    return client_absolute(plan->client, path);
}

static int read_receipt(struct finish_plan *plan, struct error *error)
{
    g_autofree char *path = finish_absolute_output(plan, FINISH_RECEIPT);
    auto_close int fd = or_errno(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (fd == -ENOENT) {
        plan->receipt = json_pack("{si}", "version", RECEIPT_VERSION);
        return 0;
    }
    int rc = fd < 0 ? fd : document_read_json(fd, &plan->receipt);
    if (rc < 0 && rc != -EBADMSG && rc != -ENOTSUP)
        return error_system(error, rc, "cannot read %s", path);
    long long version = field_number(plan->receipt, "version");
    if (version > RECEIPT_VERSION)
        return error_set(error, -EPROTONOSUPPORT,
                         "%s has a format version newer than this ckptfs reads; upgrade ckptfs",
                         path);
    return version < 1
               ? error_set(error, -EBADMSG, "%s is damaged, or is not ckptfs's; move it away", path)
               : 0;
}

static json_t *time_text(int64_t time)
{
    g_autoptr(GDateTime) date = g_date_time_new_from_unix_utc(time / SECOND);
    g_autofree char *text = g_date_time_format_iso8601(date);
    return json_string(text);
}

static int read_score(const struct finish_plan *plan, const json_t *save, struct score *score,
                      struct error *error)
{
    g_autofree char *path = client_absolute(plan->client, field_text(save, "path"));
    int rc = score_read(path, score, error);
    return rc < 0 ? finish_explain_cold(plan, save, rc, error) : 0;
}

int finish_explain_cold(const struct finish_plan *plan, const json_t *save, int rc,
                        struct error *error)
{
    g_autofree char *path = client_absolute(plan->client, field_text(save, "path"));
    return rc == -EIO && field_flag(save, "cold")
               ? error_set(error, rc, "%s is in cold storage; `ckptfs restore` it first", path)
               : rc;
}

static int describe(const struct finish_plan *plan, struct role *role, struct error *error)
{
    const json_t *save = role->source;
    auto_score struct score score = {0};
    int rc = read_score(plan, save, &score, error);
    if (rc < 0)
        return rc;
    long long step = field_number(save, "step") >= 0 ? field_number(save, "step") : score.step;
    const struct passwd *owner = getpwuid((uid_t)field_number(save, "uid"));
    json_t *metric =
        score.has_value ? json_pack("{ss? sf}", "name", score.metric, "value", score.value) : NULL;
    role->receipt =
        json_pack("{ss so? so? so? sO sO so so sO sO}", "checkpoint", save_name_in_run(plan, save),
                  "step", step >= 0 ? json_integer(step) : NULL, "metric", metric, "owner",
                  owner ? json_string(owner->pw_name) : NULL, "uid", json_object_get(save, "uid"),
                  "node", json_object_get(save, "node"), "saved_at",
                  time_text(field_number(save, "saved")), "finished_at", time_text(clock_wall()),
                  "series", json_object_get(save, "series"), "id", json_object_get(save, "id"));
    return 0;
}

/* Returns whether an earlier try chose for this role. */
static bool recall(const struct finish_plan *plan, struct role *role)
{
    json_t *earlier = json_object_get(plan->receipt, role->name);
    if (!json_is_object(earlier))
        return false;
    role->receipt = json_incref(earlier);
    role->source = saves_find(plan, "id", field_text(earlier, "id"));
    return true;
}

static int assign(const struct finish_plan *plan, struct role *role, const json_t *save,
                  struct error *error)
{
    const json_t *earlier = json_object_get(plan->receipt, role->name);
    if (g_str_equal(field_text(earlier, "id"), field_text(save, "id")) && recall(plan, role))
        return 0;
    role->source = save;
    return describe(plan, role, error);
}

/* Between two saves, a job may have no file open, and nothing in the archive shows it. */
static int check_ended(const struct finish_plan *plan, const json_t *final, struct error *error)
{
    int64_t saved = field_number(final, "saved");
    int64_t before = 0;
    const json_t *save;
    FOR_EACH_SAVE (save, plan)
        if (save != final && field_flag(save, "checkpoint") &&
            g_str_equal(field_text(save, "series"), field_text(final, "series")))
            before = MAX(before, field_number(save, "saved"));
    int64_t idle = clock_wall() - saved;
    if (plan->force || idle >= MAX(QUIET_MIN, QUIET_INTERVALS * (before ? saved - before : 0)))
        return 0;
    auto_score struct score score = {0};
    int rc = read_score(plan, final, &score, error);
    if (rc < 0 || score.steps_left == 0)
        return rc;
    g_autofree char *age = text_duration(MAX(idle, 0));
    return error_set(error, -EBUSY,
                     "the run seems to be going on: %s was saved %s ago with %" G_GINT64_FORMAT
                     " steps to go; if the job has ended, add --force",
                     field_text(final, "path"), age, score.steps_left);
}

static bool is_named_as_model(const json_t *save)
{
    return !save_is_named_as_state(save);
}

static bool can_be_final(const json_t *save)
{
    return !save_is_named_as_state(save) && !save_is_named_as_best(save);
}

static const json_t *find_newest_checkpoint(const struct finish_plan *plan)
{
    const json_t *newest = saves_newest(plan, NULL, can_be_final);
    newest = newest ? newest : saves_newest(plan, NULL, is_named_as_model);
    return newest ? newest : saves_newest(plan, NULL, NULL);
}

/* A directory named final often holds the best weights, as after load_best_model_at_end. */
static bool is_named_as_last(const char *name)
{
    return match_whole(NAMED("last|latest|ckpt|checkpoint"), name) ||
           (match_whole(NAMED("final"), name) && name_is_tensor_file(name));
}

/* The newest save such as last.pt or ckpt.pt, or else the run's only file of weights. */
static const json_t *find_overwritten(const struct finish_plan *plan)
{
    const json_t *earlier = json_object_get(plan->receipt, plan->roles[FINISH_FINAL].name);
    const json_t *newest = NULL;
    const json_t *other = NULL;
    unsigned others = 0;
    const json_t *save;
    FOR_EACH_SAVE (save, plan) {
        const char *name = save_name_in_run(plan, save);
        if (!save_has_fixed_name(plan, save) || !can_be_final(save))
            continue;
        if (is_named_as_last(name) || g_str_equal(name, field_text(earlier, "checkpoint"))) {
            newest = field_number(save, "saved") >= field_number(newest, "saved") ? save : newest;
        } else if (name_is_tensor_file(name)) {
            other = save;
            others++;
        }
    }
    bool is_alone = others == 1 && !json_is_object(earlier) && !saves_newest(plan, NULL, NULL);
    return newest ? newest : is_alone ? other : NULL;
}

/* An older ckptfs left overwritten saves out of `covers`. */
static bool predates_receipt(const struct finish_plan *plan, const json_t *save)
{
    const json_t *final = json_object_get(plan->receipt, plan->roles[FINISH_FINAL].name);
    json_auto_t *saved = time_text(field_number(save, "saved"));
    return strcmp(json_string_value(saved), field_text(final, "finished_at")) < 0;
}

static int choose_final(struct finish_plan *plan, const json_t *overwritten, bool settled,
                        struct error *error)
{
    struct role *final = &plan->roles[FINISH_FINAL];
    if (settled && recall(plan, final))
        return 0;
    const json_t *newest = find_newest_checkpoint(plan);
    if (overwritten && (!newest || !can_be_final(newest) ||
                        field_number(overwritten, "saved") > field_number(newest, "saved")))
        newest = overwritten;
    if (newest) {
        int rc = check_ended(plan, newest, error);
        return rc < 0 ? rc : assign(plan, final, newest, error);
    }

    g_autofree char *run = client_absolute(plan->client, plan->client->path);
    const json_t *save;
    FOR_EACH_SAVE (save, plan)
        if (*field_text(save, "series") && !field_flag(save, "removed")) {
            g_autofree char *below = path_parent(save_name_in_run(plan, save));
            return error_set(
                error, -ENOENT,
                "%s has no checkpoints of its own; finish each run below it, such as %s", run,
                below);
        }
    return error_set(error, -ENOENT, "%s has no checkpoints", run);
}

/* Sets `*path`, the caller's, if the user's link or the framework names one. */
static int find_named_best(const struct finish_plan *plan, char **path, struct error *error)
{
    const char *name;
    const json_t *target;
    json_object_foreach (json_object_get(plan->survey, "links"), name, target)
        if (match_whole("best([._-].*)?", name) &&
            saves_find(plan, "path", json_string_value(target))) {
            *path = g_strdup(json_string_value(target));
            return 0;
        }
    const json_t *final = plan->roles[FINISH_FINAL].source;
    auto_score struct score score = {0};
    int rc = final ? read_score(plan, final, &score, error) : 0;
    /* The mount reads the name from a trainer_state.json of any size. */
    const json_t *known = json_object_get(final, "best");
    name = score.best || json_array_size(known) != 1 ? score.best
                                                     : json_string_value(json_array_get(known, 0));
    *path = name ? path_join(plan->client->path, name) : NULL;
    return rc;
}

/* For a run that records no best: best.pt and the like, or else the only checkpoint with that word
 * in its name. Sets `*path`, the caller's, if there is one. */
static int find_best_by_name(const struct finish_plan *plan, char **path, struct error *error)
{
    const json_t *fixed = NULL;
    const json_t *numbered = NULL;
    unsigned count = 0;
    const json_t *save;
    FOR_EACH_SAVE (save, plan) {
        const char *name = save_name_in_run(plan, save);
        if (save_has_fixed_name(plan, save) && match_whole(NAMED("best"), name)) {
            if (fixed)
                return error_set(error, -ENOTUNIQ,
                                 "both %s and %s could be the best; choose one with --best",
                                 save_name_in_run(plan, fixed), name);
            fixed = save;
        } else if (save_is_checkpoint(save) && save_is_named_as_best(save)) {
            numbered = save;
            count++;
        }
    }
    save = fixed ? fixed : count == 1 ? numbered : NULL;
    *path = save ? g_strdup(field_text(save, "path")) : NULL;
    return 0;
}

static int choose_best(struct finish_plan *plan, const char *wanted, bool settled,
                       struct error *error)
{
    struct role *best = &plan->roles[FINISH_BEST];
    if (!wanted && settled && recall(plan, best))
        return 0;
    g_autofree char *path = g_strdup(wanted);
    int rc = wanted ? 0 : find_named_best(plan, &path, error);
    if (rc == 0 && !path)
        rc = find_best_by_name(plan, &path, error);
    if (rc < 0)
        return rc;
    const json_t *save = path ? saves_find(plan, "path", path) : NULL;
    if (save)
        return assign(plan, best, save, error);

    const char *earlier = field_text(json_object_get(plan->receipt, best->name), "checkpoint");
    g_autofree char *earlier_path = path_join(plan->client->path, earlier);
    if (!path || (*earlier && g_str_equal(path, earlier_path))) {
        recall(plan, best);
        return 0;
    }
    g_autofree char *absolute = client_absolute(plan->client, path);
    return error_set(error, -ENOENT,
                     wanted ? "--best %s is not a whole save of this run; `ckptfs ls` shows those"
                            : "the run names %s as its best, which is gone; `ckptfs undelete` it, "
                              "or choose one with --best",
                     absolute);
}

/* A file that was chosen for its name is from now on a checkpoint of the run, and goes to the trash
 * like one. A directory such as best/ may hold more than its save, and stays. */
static void count_as_checkpoint(const struct finish_plan *plan, const json_t *chosen)
{
    json_t *save;
    FOR_EACH_SAVE (save, plan)
        if (save == chosen && save_has_fixed_name(plan, save) &&
            name_is_tensor_file(save_name_in_run(plan, save)))
            json_object_set_new(save, "checkpoint", json_true());
}

int finish_plan_make(struct finish_plan *plan, const char *best, struct error *error)
{
    plan->roles[FINISH_BEST].name = "best";
    plan->roles[FINISH_FINAL].name = "final";
    int rc = read_receipt(plan, error);
    if (rc < 0)
        return rc;
    const json_t *overwritten = find_overwritten(plan);
    long long newest = field_number(saves_newest(plan, NULL, NULL), "saved");
    if (overwritten && !predates_receipt(plan, overwritten))
        newest = MAX(newest, field_number(overwritten, "saved"));
    /* With nothing saved since, the earlier choices stand, whatever has gone to the trash. */
    long long covered = field_number(plan->receipt, "covers");
    rc = choose_final(plan, overwritten, newest <= covered, error);
    if (rc == 0)
        rc = choose_best(plan, best, newest <= covered, error);
    json_object_set_new(plan->receipt, "covers", json_integer(MAX(newest, covered)));

    const json_t *chosen = plan->roles[FINISH_BEST].source;
    if (chosen && match_whole(NAMED("best"), save_name_in_run(plan, chosen)))
        count_as_checkpoint(plan, chosen);
    count_as_checkpoint(plan, plan->roles[FINISH_FINAL].source);
    return rc;
}
