#include "cli/finish_keep.h"

#include "cli/finish_saves.h"
#include "cli/output.h"
#include "formats/export/export.h"
#include "formats/export/roles.h"
#include "formats/match.h"

/* Two saves of one model differ in size only by their counters and scores. */
#define SIZE_SLACK 4096
#define SIZE_SLACK_DIVISOR 100
/* Any other word, as in teacher_step5.pt, may name another model of the same size. */
#define PLAIN_NAME \
    "([^a-z]|model|ckpt|chkpt|checkpoint|weights|global|step|iter(ation)?|epoch|pth?|tar)*"

static bool is_newest_of_series(const struct finish_plan *plan, const json_t *save)
{
    const char *series = field_text(save, "series");
    return *series && save == saves_newest(plan, series, NULL);
}

/* Whether resuming from `source`, which may be NULL, could need `save`. */
static bool goes_with(const struct finish_plan *plan, const json_t *save, const json_t *source)
{
    if (!source || save == source)
        return save == source;
    if (field_number(source, "step") < 0)
        return save_is_named_as_state(save) && is_newest_of_series(plan, save);
    return field_number(save, "step") == field_number(source, "step") &&
           !g_str_equal(field_text(save, "series"), field_text(source, "series"));
}

bool finish_keeps_whole(const struct finish_plan *plan, const json_t *save)
{
    for (const struct role *role = plan->roles; role < plan->roles + FINISH_ROLES; role++)
        if (goes_with(plan, save, role->source) &&
            (plan->keep_optimizer || !role_is_exported(role) || role->lacks_files))
            return save_is_checkpoint(save);
    return false;
}

static bool resembles(const json_t *save, const json_t *final)
{
    uint64_t larger = MAX(save_bytes(save), save_bytes(final));
    uint64_t smaller = MIN(save_bytes(save), save_bytes(final));
    return larger - smaller <= SIZE_SLACK + larger / SIZE_SLACK_DIVISOR &&
           !names_average(field_text(save, "series")) && !save_is_named_as_state(save);
}

/* Whether the newest save of a series is an earlier state of the final checkpoint's model. */
static bool precedes_final(const struct finish_plan *plan, const json_t *save)
{
    const struct role *final = &plan->roles[FINISH_FINAL];
    if (*field_text(final->receipt, "series"))
        return g_str_equal(field_text(save, "series"), field_text(final->receipt, "series"));
    if (!final->source || !resembles(save, final->source))
        return false;
    /* Each of Lightning's callbacks makes a series, all of one model. */
    if (g_str_has_suffix(field_text(final->source, "path"), ".ckpt"))
        return true;
    const json_t *other;
    FOR_EACH_SAVE (other, plan)
        if (other != save && resembles(other, final->source) && is_newest_of_series(plan, other))
            return false;
    return match_whole(PLAIN_NAME, save_name_in_run(plan, save));
}

static bool is_training_state(const struct finish_plan *plan, const json_t *save)
{
    g_autofree char *path = client_absolute(plan->client, field_text(save, "path"));
    return save_is_named_as_state(save) && export_is_training_state(path);
}

/* Another series may be another model, such as a moving average or a discriminator. */
static const char *why_other_weights(const struct finish_plan *plan, const json_t *save)
{
    const struct role *best = &plan->roles[FINISH_BEST];
    if (is_newest_of_series(plan, save) && !precedes_final(plan, save))
        return "the newest of another series";
    if (!best->receipt && save_is_named_as_best(save))
        return "named as a best one; --best chooses";
    /* By the receipt, since the best checkpoint itself may be in the trash by now. */
    const char *series = field_text(save, "series");
    const json_t *step = json_object_get(best->receipt, "step");
    bool is_beside_best = json_equal(step, json_object_get(save, "step")) && *series &&
                          *field_text(best->receipt, "series") &&
                          !g_str_equal(series, field_text(best->receipt, "series"));
    return is_beside_best ? "saved with the best one" : NULL;
}

static const char *why_kept(const struct finish_plan *plan, const json_t *save)
{
    if (!field_flag(save, "checkpoint"))
        return "not one of the run's checkpoints";
    if (field_flag(save, "removed"))
        return NULL;
    if (field_flag(save, "pinned"))
        return "pinned";
    for (const struct role *role = plan->roles; role < plan->roles + FINISH_ROLES; role++)
        if (save == role->source && role->lacks_files)
            return "an older ckptfs exported only a part; remove those weights to export it again";
    if (finish_keeps_whole(plan, save))
        return plan->keep_optimizer ? "--keep-optimizer" : "not exported";
    if (save == plan->roles[FINISH_BEST].source || save == plan->roles[FINISH_FINAL].source)
        return NULL;
    const char *why = why_other_weights(plan, save);
    return why && !is_training_state(plan, save) ? why : NULL;
}

void finish_choose_kept(const struct finish_plan *plan)
{
    json_t *save;
    FOR_EACH_SAVE (save, plan) {
        const char *why = why_kept(plan, save);
        if (why)
            json_object_set_new(save, "stays", json_string(why));
    }
}
