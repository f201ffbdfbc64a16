#include "formats/export/score.h"

#include <math.h>

#include "base/scope.h"
#include "formats/document.h"
#include "formats/export/zip_index.h"
#include "formats/pickle.h"

void score_clear(struct score *score)
{
    g_clear_pointer(&score->best, g_free);
    g_clear_pointer(&score->metric, g_free);
}

static void set_value(struct score *score, double value)
{
    score->has_value = isfinite(value);
    score->value = value;
}

static char *base_name(const char *path)
{
    return path && *path ? g_path_get_basename(path) : NULL;
}

static bool is_at_step(const json_t *line, const json_t *step)
{
    return json_equal(json_object_get(line, "step"), step);
}

/* The state has the best value but not its name, which the history gives away. */
static const char *find_metric(const json_t *history, const json_t *best, const json_t *best_step)
{
    for (size_t i = 0; i < json_array_size(history); i++) {
        json_t *line = json_array_get(history, i);
        const char *name;
        const json_t *value;
        json_object_foreach (line, name, value)
            if (g_str_has_prefix(name, "eval_") && json_equal(value, best) &&
                (!json_is_integer(best_step) || is_at_step(line, best_step)))
                return name;
    }
    return NULL;
}

static int64_t count_steps_left(json_t *state, int64_t step)
{
    int stopped = false;
    json_unpack(state, "{s{s{s{sb}}}}", "stateful_callbacks", "TrainerControl", "args",
                "should_training_stop", &stopped);
    json_int_t last = json_integer_value(json_object_get(state, "max_steps"));
    return stopped || step < 0 || last < step ? 0 : last - step;
}

static int read_trainer(struct source *source, const char *own_name, struct score *score,
                        struct error *error)
{
    g_autoptr(GBytes) bytes = NULL;
    json_auto_t *state = NULL;
    int rc = source_read_whole(source, DOCUMENT_MAX_JSON_SIZE, &bytes, error);
    if (rc < 0 ||
        document_parse_json(g_bytes_get_data(bytes, NULL), g_bytes_get_size(bytes), &state) < 0)
        return rc;
    const json_t *step = json_object_get(state, "global_step");
    const json_t *history = json_object_get(state, "log_history");
    const json_t *best = json_object_get(state, "best_metric");
    score->step = json_is_integer(step) ? json_integer_value(step) : -1;
    score->steps_left = count_steps_left(state, score->step);
    score->best = base_name(json_string_value(json_object_get(state, "best_model_checkpoint")));
    score->metric =
        g_strdup(find_metric(history, best, json_object_get(state, "best_global_step")));

    const json_t *value = g_strcmp0(score->best, own_name) == 0 ? best : NULL;
    for (size_t i = 0; !value && score->metric && i < json_array_size(history); i++)
        if (is_at_step(json_array_get(history, i), step))
            value = json_object_get(json_array_get(history, i), score->metric);
    /* The integer 0 may have been a NaN. */
    if (json_is_real(value) || json_integer_value(value) != 0)
        set_value(score, json_number_value(value));
    return 0;
}

struct saved {
    struct source *source;
    GHashTable *entries;
};

/* A score is a tensor of one float, alone in its storage: ("storage", type, key, device, 1). */
static int read_number(const struct saved *saved, const struct pickle_value *tensor,
                       struct score *score, struct error *error)
{
    if (tensor && tensor->kind == PICKLE_FLOAT)
        set_value(score, tensor->real);
    const struct pickle_value *storage = tensor && pickle_is_object(tensor, "_rebuild_tensor_v2")
                                             ? pickle_item(tensor->object.arguments, 0)
                                             : NULL;
    if (!storage || storage->kind != PICKLE_PERSISTENT)
        return 0;
    const struct pickle_value *type = pickle_item(storage->id, 1);
    g_autofree char *key = pickle_string(pickle_item(storage->id, 2));
    g_autofree char *name = g_strconcat("data/", key, NULL);
    const struct zip_entry *entry = g_hash_table_lookup(saved->entries, name);
    if (!entry || !type || type->kind != PICKLE_GLOBAL)
        return 0;
    union {
        float narrow;
        double wide;
    } number = {0};
    bool wide = pickle_is_string(type->global.name, "DoubleStorage");
    if (entry->size != (wide ? sizeof number.wide : sizeof number.narrow) ||
        !(wide || pickle_is_string(type->global.name, "FloatStorage")))
        return 0;
    uint64_t offset;
    int rc = zip_index_find_data(saved->source, entry->header, &offset, error);
    if (rc == 0)
        rc = source_read(saved->source, &number, entry->size, offset, error);
    if (rc == 0)
        set_value(score, wide ? number.wide : number.narrow);
    return rc;
}

static int read_callback(const struct saved *saved, const struct pickle_value *state,
                         const char *own_name, struct score *score, struct error *error)
{
    g_autofree char *best = pickle_string(pickle_lookup(state, "best_model_path"));
    g_autofree char *monitor = pickle_string(pickle_lookup(state, "monitor"));
    /* With no score to go by, Lightning calls every save the best. */
    if (!best || !monitor || !g_utf8_validate(monitor, -1, NULL))
        return 0;
    score->best = base_name(best);
    score->metric = g_steal_pointer(&monitor);
    const struct pickle_value *ranking = pickle_lookup(state, "best_k_models");
    for (guint i = 0; ranking && ranking->pairs && i + 1 < ranking->pairs->len; i += 2) {
        g_autofree char *path = pickle_string(ranking->pairs->pdata[i]);
        g_autofree char *name = base_name(path);
        if (g_strcmp0(name, own_name) == 0)
            return read_number(saved, ranking->pairs->pdata[i + 1], score, error);
    }
    return 0;
}

static int read_lightning(struct source *source, const char *own_name, struct score *score,
                          struct error *error)
{
    g_autoptr(GHashTable) entries = NULL;
    g_autoptr(GBytes) bytes = NULL;
    g_autoptr(Pickle) pickle = NULL;
    int rc = source_open(source, error);
    if (rc == 0)
        rc = zip_index_read(source, 0, source->size, &entries, error);
    const struct zip_entry *entry = rc == 0 ? g_hash_table_lookup(entries, "data.pkl") : NULL;
    if (!entry)
        return rc;
    rc = zip_index_read_entry(source, entry, PICKLE_MAX_SIZE, &bytes, error);
    if (rc < 0 || pickle_read(bytes, &pickle) < 0)
        return rc;

    uint64_t step;
    if (pickle_size(pickle_lookup(pickle_root(pickle), "global_step"), &step))
        score->step = (int64_t)step;
    const struct pickle_value *callbacks = pickle_lookup(pickle_root(pickle), "callbacks");
    const GPtrArray *pairs = callbacks ? callbacks->pairs : NULL;
    for (guint i = 1; pairs && i < pairs->len && !score->metric; i += 2)
        rc = read_callback(&(struct saved){source, entries}, pairs->pdata[i], own_name, score,
                           error);
    return rc;
}

int score_read(const char *checkpoint, struct score *score, struct error *error)
{
    *score = (struct score){.step = -1};
    g_autofree char *own_name = g_path_get_basename(checkpoint);
    g_autofree char *state = g_build_filename(checkpoint, "trainer_state.json", NULL);
    g_autofree char *meta = g_build_filename(checkpoint, "meta.pt", NULL);
    int found = or_errno(access(state, F_OK));
    if (found < 0 && found != -ENOENT && found != -ENOTDIR)
        return error_system(error, found, "cannot read %s", state);
    bool trainer = found == 0;
    bool directory = found != -ENOTDIR;
    g_autoptr(Source) source = source_new(trainer ? state : directory ? meta : checkpoint);
    int rc = (trainer ? read_trainer : read_lightning)(source, own_name, score, error);
    return rc == EXPORT_UNSUPPORTED || rc == EXPORT_DAMAGED ? 0 : rc;
}
