/* A name is proof only for an optimizer, whose state looks just like weights. Under any other name,
 * such as `sampler`, `scaler` or `callbacks`, there may be a network. Counters, seeds and indices
 * are scalars or integers, so one floating-point array there keeps the whole group. */
#include "formats/export/state.h"

#include <limits.h>
#include <string.h>

#include "base/path.h"
#include "base/scope.h"
#include "formats/export/readers.h"
#include "formats/export/roles.h"
#include "formats/match.h"

/* model_optimizer and head_with_optim may hold both, and OPT is also a family of models. */
#define BESIDE_OPTIMIZER "models?|weights?|params|net|and|with|without|no|" AVERAGE_WORD
#define DOUBTFUL_OPTIMIZER "(.*[-_])?(" BESIDE_OPTIMIZER ")([-_\\d].*)?|(?!.*(optim|opt_state)).*"
/* What torch.optim keeps for each parameter, under whatever key. */
#define MOMENT "(.*\\.)?state\\.\\d+\\.(step|(max_)?exp_avg(_sq)?|momentum_buffer|square_avg)"
/* Some optimizers keep an average of the weights beside their state. */
#define AVERAGE_IN_OPTIMIZER "((?!\\.state\\.).)*?[._](" AVERAGE_WORD ")([._].*)?"
/*
 * It may be pickled whole with its optimizer. Any other, such as noise_scheduler, may be learned.
 */
#define LR_SCHEDULE "(.*\\.)?(lr_)?sched(ulers?)?(\\..*)?"
#define COUNTER "(.*_)?(steps?|epochs?|iter|iteration|loss|acc\\d?|accuracy|score|metric|lr)"
#define TRAINER_FILE                                                      \
    "training_args\\.bin|trainer_state\\.json|zero_to_(fp32|torch)\\.py|" \
    ".*\\.(log|wandb)|events\\.out\\.tfevents\\..*"
#define STATE_EXTENSION "(?:\\.(?:pt|pth|bin|pkl|ckpt|safetensors)(?:\\.tar)?)?"

struct claim {
    enum tensor_role role; /* TENSOR_WEIGHTS if no key names training state */
    size_t length;         /* of the name, to the end of the key that does */
    bool is_proof;
};

static bool is_surely_optimizer(const char *key)
{
    return role_of_key(key) == TENSOR_OPTIMIZER && !match_whole(DOUBTFUL_OPTIMIZER, key);
}

static bool is_scalar(const struct tensor *tensor)
{
    return tensor->dtype && tensor_bytes(tensor) <= tensor->dtype->size;
}

static struct claim read_claim(const struct tensor *tensor)
{
    const char *name = tensor->name;
    bool is_top = !strchr(name, '.');
    size_t first = strcspn(name, ".");
    if (is_top && is_scalar(tensor) && match_whole(COUNTER, name))
        return (struct claim){TENSOR_OTHER, first, true};

    struct claim claim = {TENSOR_WEIGHTS, first, false};
    size_t keys_end = is_top || tensor->is_opaque ? strlen(name) : tensor->nesting;
    for (size_t at = 0, length = 0; at < keys_end; at += length + 1) {
        length = strcspn(name + at, ".");
        g_autofree char *key = g_strndup(name + at, length);
        enum tensor_role role = role_of_key(key);
        if (is_surely_optimizer(key))
            return match_whole(AVERAGE_IN_OPTIMIZER, name + at + length)
                       ? (struct claim){TENSOR_WEIGHTS, at + length, false}
                       : (struct claim){role, at + length, true};
        if (role != TENSOR_WEIGHTS && (claim.role == TENSOR_WEIGHTS || role != TENSOR_OTHER))
            claim = (struct claim){role, at + length, false};
    }
    if (match_whole(MOMENT, name))
        return (struct claim){TENSOR_OPTIMIZER, claim.length, true};
    return claim;
}

/* NumPy's RNG state is an array. */
static bool looks_like_weights(const struct tensor *tensor, struct claim claim)
{
    if (claim.is_proof)
        return false;
    if (!tensor->dtype)
        return claim.role != TENSOR_RNG &&
               !(tensor->is_opaque && match_whole(LR_SCHEDULE, tensor->name));
    return tensor->dtype->converts && !is_scalar(tensor);
}

void state_judge_tensors(struct catalog *catalog)
{
    g_autoptr(GHashTable) with_weights =
        g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    g_autofree struct claim *claims = g_new(struct claim, catalog->tensors->len);
    for (unsigned i = 0; i < catalog->tensors->len; i++) {
        struct tensor *tensor = catalog->tensors->pdata[i];
        claims[i] = read_claim(tensor);
        tensor->group = claims[i].length;
        if (claims[i].role != TENSOR_WEIGHTS && looks_like_weights(tensor, claims[i]))
            g_hash_table_add(with_weights, g_strndup(tensor->name, tensor->group));
    }
    for (unsigned i = 0; i < catalog->tensors->len; i++) {
        struct tensor *tensor = catalog->tensors->pdata[i];
        if (tensor->fate == FATE_EXPORTED)
            continue;
        g_autofree char *group = g_strndup(tensor->name, tensor->group);
        bool is_state = claims[i].is_proof || (claims[i].role != TENSOR_WEIGHTS &&
                                               !g_hash_table_contains(with_weights, group));
        tensor->fate = is_state ? FATE_DISCARDED : FATE_COPIED;
        if (is_state)
            tensor->role = claims[i].role;
    }
}

enum tensor_role state_role_of_name(const char *name)
{
    g_autofree char *stem = match_group("([^.]*)" STATE_EXTENSION, name);
    /* Lightning and Megatron keep the trainer's state under these names, beside DCP's files. */
    if (match_whole("(meta|common)\\.pt", name))
        return TENSOR_OTHER;
    return stem ? role_of_key(stem) : TENSOR_WEIGHTS;
}

static bool is_zero_partitions(const char *directory)
{
    g_autoptr(GPtrArray) names = NULL;
    if (list_directory(directory, &names, NULL) < 0)
        return false;
    FOR_EACH (char, name, names)
        if (!match_whole(DEEPSPEED_FILE, name))
            return false;
    return true;
}

/* A larger file of that name is a save. */
static bool is_deepspeed_pointer(const char *path)
{
    struct stat status;
    return g_str_equal(path_name(path), "latest") && stat(path, &status) == 0 &&
           status.st_size <= NAME_MAX;
}

/* A file that can't be read may hold anything. */
static bool may_hold_weights(const char *path, enum tensor_role role)
{
    g_autoptr(Catalog) catalog = catalog_new();
    struct error ignored;
    if (read_weights_file(catalog, path, &ignored) < 0)
        return true;
    FOR_EACH (struct tensor, tensor, catalog->tensors) {
        struct claim claim = read_claim(tensor);
        claim.role = claim.role == TENSOR_WEIGHTS ? role : claim.role;
        if (looks_like_weights(tensor, claim))
            return true;
    }
    return false;
}

enum tensor_role state_judge_path(const char *path, enum tensor_role above)
{
    const char *name = path_name(path);
    enum tensor_role role = state_role_of_name(name);
    g_autofree char *stem = g_strndup(name, strcspn(name, "."));
    if (role == TENSOR_OPTIMIZER && is_surely_optimizer(stem))
        return role;
    if (g_file_test(path, G_FILE_TEST_IS_DIR))
        return match_whole("global_step\\d+", name) && is_zero_partitions(path) ? TENSOR_OPTIMIZER
                                                                                : TENSOR_WEIGHTS;
    if (match_whole(TRAINER_FILE, name) || is_deepspeed_pointer(path))
        return TENSOR_OTHER;
    /* There is one for each rank, too many to read. */
    if (match_whole("(rng_state|random_states)(_\\d+)?" STATE_EXTENSION, name))
        return TENSOR_RNG;
    role = role == TENSOR_WEIGHTS ? above : role;
    return role == TENSOR_WEIGHTS || may_hold_weights(path, role) ? TENSOR_WEIGHTS : role;
}
