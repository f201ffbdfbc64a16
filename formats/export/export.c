/* An export runs in this order:
 *
 *   locate.c, read_*.c  list the checkpoint's tensors, and the pieces that make up each
 *   roles.c             pick out the weights, and name them
 *   state.c             tell training state from other weights, which are kept too
 *   rivals.c            compare the weights with any second copy of them
 *   side_files.c        account for the other files
 *   tiling.c, plan.c    check that the weights are complete, and lay out the output
 *   writer.c, slab.c    fill a directory beside the output
 *   staging.c           rename that, or remove it after any failure
 *
 * In place of the last two, serve.c and reader.c give ranges of the output to a mount. */
#include "formats/export/export.h"

#include "formats/export/staging.h"
#include "formats/export/state.h"
#include "formats/export/writer.h"

void export_result_clear(struct export_result *result)
{
    g_clear_pointer(&result->files, json_decref);
    g_clear_pointer(&result->account, json_decref);
}

static int conclude(struct plan *plan, const char *checkpoint, int rc, struct export_result *result,
                    struct error *error)
{
    if (rc < 0)
        return error_prefix(error, rc, "cannot export %s", checkpoint);
    *result = plan->result;
    plan->result = (struct export_result){0};
    return 0;
}

int export_inspect(const char *checkpoint, const struct export_options *options,
                   struct export_result *result, struct error *error)
{
    auto_plan struct plan plan = {0};
    int rc = plan_make(&plan, checkpoint, options, error);
    return conclude(&plan, checkpoint, rc, result, error);
}

int export_checkpoint(const char *checkpoint, const char *output,
                      const struct export_options *options, struct export_result *result,
                      struct error *error)
{
    auto_plan struct plan plan = {0};
    auto_staging struct staging staging = STAGING_INIT;
    int rc = staging_check(output, error);
    if (rc == 0)
        rc = plan_make(&plan, checkpoint, options, error);
    if (rc == 0)
        rc = staging_begin(&staging, output, error);
    if (rc == 0)
        rc = writer_run(&plan, staging.fd, options, error);
    if (rc == 0)
        rc = staging_publish(&staging, !options->no_sync, error);
    return conclude(&plan, checkpoint, rc, result, error);
}

bool export_is_training_state(const char *path)
{
    return state_judge_path(path, TENSOR_WEIGHTS) != TENSOR_WEIGHTS;
}

int export_parse_dtype(const char *text, void *dtype, struct error *error)
{
    static const struct {
        const char *name;
        enum export_dtype dtype;
    } names[] = {{"keep", EXPORT_KEEP},
                 {"bf16", EXPORT_BF16},
                 {"bfloat16", EXPORT_BF16},
                 {"fp16", EXPORT_FP16},
                 {"float16", EXPORT_FP16}};
    for (size_t i = 0; i < G_N_ELEMENTS(names); i++) {
        if (g_ascii_strcasecmp(text, names[i].name) == 0) {
            *(enum export_dtype *)dtype = names[i].dtype;
            return 0;
        }
    }
    return error_set(error, -EINVAL, "'%s' is none of keep, bf16 and fp16", text);
}
