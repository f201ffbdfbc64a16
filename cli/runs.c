#include "cli/runs.h"

#include "base/path.h"
#include "base/scope.h"
#include "base/text.h"
#include "cli/finish_plan.h"
#include "cli/output.h"
#include "formats/match.h"

struct run {
    char *path;
    json_int_t checkpoints, bytes, local_bytes, saved_at, exported_at;
    const json_t *newest;
    int safety; /* of the least safe save that has no step, as an index into `safeties` */
};

static const char *const safeties[] = {"disk", "replicated", "archived", NULL};

static void run_free(void *run)
{
    g_free(((struct run *)run)->path);
    g_free(run);
}

static struct run *run_get(GHashTable *runs, const char *path)
{
    struct run *run = g_hash_table_lookup(runs, path);
    if (!run) {
        run = g_memdup2(&(struct run){.path = g_strdup(path), .safety = 2}, sizeof *run);
        g_hash_table_insert(runs, run->path, run);
    }
    return run;
}

static bool has_step(const json_t *save)
{
    return json_is_integer(json_object_get(save, "step"));
}

/* The run that `finish` exported the save from, or NULL. The caller frees it. */
static char *exported_from(const json_t *save)
{
    return match_group("(.*?)/?" FINISH_FOLDER "/(?:best|final)(?:/.*)?", field_text(save, "path"));
}

/* A save with no step belongs to the nearest run above it, or else is a run of its own. */
static struct run *run_around(GHashTable *runs, const json_t *save)
{
    g_autofree char *parent = path_parent(field_text(save, "path"));
    g_autofree char *above = g_strdup(parent);
    while (*above && !g_hash_table_contains(runs, above))
        *(strrchr(above, '/') ?: above) = '\0';
    return run_get(runs, *above ? above : parent);
}

static void add_save(struct run *run, const json_t *save, bool exported)
{
    run->bytes += field_number(save, "bytes");
    run->local_bytes += field_number(save, "local_bytes");
    json_int_t *time = exported ? &run->exported_at : &run->saved_at;
    *time = MAX(*time, field_number(save, "saved_at"));
    if (!g_str_equal(field_text(save, "state"), "sealed"))
        return;
    run->checkpoints += has_step(save);
    if (has_step(save))
        run->newest = save;
    else
        run->safety = MIN(run->safety, text_index(safeties, field_text(save, "safety")));
}

static json_t *describe(const struct run *run)
{
    int safety =
        run->newest ? text_index(safeties, field_text(run->newest, "safety")) : run->safety;
    return json_pack("{ss sI sO? sI ss sI sI}", "run", path_or_dot(run->path), "checkpoints",
                     run->checkpoints, "step", json_object_get(run->newest, "step"), "saved_at",
                     run->saved_at ?: run->exported_at, "safety",
                     safeties[MAX(MIN(safety, run->safety), 0)], "bytes", run->bytes, "local_bytes",
                     run->local_bytes);
}

json_t *runs_from_saves(const json_t *saves)
{
    g_autoptr(GHashTable) runs = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, run_free);
    g_autoptr(GPtrArray) others = g_ptr_array_new();
    for (size_t i = 0; i < json_array_size(saves); i++) {
        json_t *save = json_array_get(saves, i);
        g_autofree char *finished = exported_from(save);
        g_autofree char *parent = path_parent(field_text(save, "path"));
        if (finished || has_step(save))
            add_save(run_get(runs, finished ?: parent), save, finished != NULL);
        else
            g_ptr_array_add(others, save);
    }
    FOR_EACH (json_t, save, others)
        add_save(run_around(runs, save), save, false);

    json_t *rows = json_array();
    g_autoptr(GList) paths = g_list_sort(g_hash_table_get_keys(runs), (GCompareFunc)strverscmp);
    for (const GList *path = paths; path; path = path->next)
        json_array_append_new(rows, describe(g_hash_table_lookup(runs, path->data)));
    return rows;
}
