#include "cli/finish_saves.h"

#include <string.h>

#include "base/path.h"
#include "cli/output.h"
#include "formats/match.h"

static const char *name_of(const json_t *save)
{
    return path_name(field_text(save, "path"));
}

const char *save_name_in_run(const struct finish_plan *plan, const json_t *save)
{
    const char *path = field_text(save, "path");
    size_t length = strlen(plan->client->path);
    return path + length + (length > 0 && path[length]);
}

uint64_t save_bytes(const json_t *save)
{
    uint64_t total = 0;
    const char *storage;
    const json_t *bytes;
    json_object_foreach (json_object_get(save, "storage"), storage, bytes)
        total += (uint64_t)json_integer_value(bytes);
    return total;
}

bool save_is_checkpoint(const json_t *save)
{
    return field_flag(save, "checkpoint") && !field_flag(save, "removed");
}

bool save_has_fixed_name(const struct finish_plan *plan, const json_t *save)
{
    const char *name = save_name_in_run(plan, save);
    return *name && !strchr(name, '/') && !*field_text(save, "series") &&
           !field_flag(save, "removed") && !g_str_equal(name, FINISH_FOLDER);
}

bool save_is_named_as_state(const json_t *save)
{
    return match_whole("(?!.*(model|weight))(.*[^a-z])?"
                       "(optim|optimi[sz]er|sched|scheduler|scaler|sampler|rng)s?([^a-z].*)?",
                       name_of(save));
}

bool save_is_named_as_best(const json_t *save)
{
    return match_whole("(.*[^a-z])?best([^a-z].*)?", name_of(save)) &&
           !save_is_named_as_state(save);
}

const json_t *saves_find(const struct finish_plan *plan, const char *key, const char *value)
{
    const json_t *save;
    FOR_EACH_SAVE (save, plan)
        if (!field_flag(save, "removed") && g_str_equal(field_text(save, key), value))
            return save;
    return NULL;
}

const json_t *saves_newest(const struct finish_plan *plan, const char *series,
                           bool (*accept)(const json_t *save))
{
    const json_t *newest = NULL;
    const json_t *save;
    FOR_EACH_SAVE (save, plan)
        if (save_is_checkpoint(save) &&
            (!series || g_str_equal(field_text(save, "series"), series)) &&
            field_number(save, "saved") >= field_number(newest, "saved") &&
            (!accept || accept(save)))
            newest = save;
    return newest;
}
