#include "formats/layouts.h"

#include "base/scope.h"
#include "formats/match.h"
#include "formats/names.h"

#define HF_MODEL "(adapter_|pytorch_|diffusion_pytorch_)?model(\\.(fp|bf)\\d+)?"
#define HF_SHARD HF_MODEL "-\\d+-of-\\d+\\.(safetensors|bin)"
#define HF_INDEX "[^/]*\\.(safetensors|bin)\\.index(\\.\\w+)?\\.json"
#define HF_WEIGHTS                                                                     \
    "(adapter_|diffusion_pytorch_)?model(\\.(fp|bf)\\d+)?\\.safetensors|" HF_SHARD "|" \
    "(adapter|pytorch|diffusion_pytorch)_model\\.bin|tf_model\\.h5|flax_model\\.msgpack"
#define HF_SETTINGS                                                           \
    "((generation|adapter|tokenizer|preprocessor|processor)_)?config\\.json|" \
    "(tokenizer|special_tokens_map|added_tokens)\\.json|chat_template\\.(jinja|json)|" HF_INDEX
#define HF_COMPANIONS \
    HF_SETTINGS "|vocab\\.(json|txt)|merges\\.txt|(tokenizer|spiece|sentencepiece\\.bpe)\\.model"
#define FSDP_WEIGHTS "pytorch_model_fsdp(_\\d+)?(/|\\.bin)"
#define FSDP_OPTIMIZER "optimizer(_\\d)?(/|\\.bin)"
#define TRAINER_STATE \
    "training_args\\.bin|trainer_state\\.json|(scheduler|scaler)\\.pt|rng_state(_\\d+)?\\.pth"
#define ACCELERATE_STATE "(scheduler|sampler)(_\\d)?\\.bin|scaler\\.pt|random_states_\\d+\\.pkl"
#define DCP_SHARD "__\\d+_\\d+\\.distcp"
#define DCP_METADATA "(__\\d+)?\\.metadata(\\.tmp)?"
#define DEEPSPEED_STATES "[^/]*[-_](model|optim)_states\\.pt"

/* The first row that fits is taken, so a layout comes before those that it wraps. The files of DCP
 * and of an index are checked wherever they lie, and need no row when they are nested. */
static const struct layout layouts[] = {
    {
        .name = "ray",
        .clues = {{.directory = NAME_RAY_DIRECTORY}},
        .pointer = "checkpoint_manager_snapshot.json",
        .pointer_is_required = true,
    },
    {
        .name = "orbax",
        .clues = {{.file = LAYOUT_ORBAX_MARKER}},
        .marker = LAYOUT_ORBAX_MARKER,
        .marker_name = LAYOUT_ORBAX_MARKER,
    },
    {
        .name = "trainer",
        .clues = {{.file = "trainer_state\\.json"},
                  {.file = "training_args\\.bin",
                   .other_file = "(optimizer|scheduler)\\.(pt|bin)|rng_state.*|"
                                 "(optimizer_|global_step)\\d+/.*"}},
        .weights = HF_WEIGHTS "|" FSDP_WEIGHTS,
        .companions = HF_COMPANIONS "|" TRAINER_STATE "|optimizer\\.pt|" FSDP_OPTIMIZER,
        .marker = "trainer_state\\.json",
        .marker_name = "trainer_state.json",
        .marker_is_optional_in_place = true,
        .opener = "(adapter_)?config\\.json",
    },
    {
        .name = "accelerate",
        .clues = {{.file = "random_states_\\d+\\.pkl"},
                  {.file = "model\\.safetensors|pytorch_model_fsdp.*",
                   .other_file = "optimizer\\.bin|optimizer_0/.*",
                   .directory = "checkpoint_\\d+"}},
        .weights = "model\\.safetensors|pytorch_model\\.bin|" FSDP_WEIGHTS,
        .companions = ACCELERATE_STATE "|custom_checkpoint_\\d+\\.pkl|" FSDP_OPTIMIZER,
        .marker = "random_states_\\d+\\.pkl",
        .marker_name = "random_states_0.pkl",
        .marker_is_optional_in_place = true,
        .marker_is_early = true,
    },
    {
        .name = "megatron",
        .clues = {{.file = "common\\.pt|mp_rank_[\\d_]+/.*\\.pt|" DCP_SHARD,
                   .directory = "iter_\\d{7,}"}},
        .weights = "mp_rank_\\d\\d(_\\d{3})*/|" DCP_SHARD,
        .companions = "common\\.pt|metadata\\.json",
        .first_rank = "common\\.pt|__0_\\d+\\.distcp|mp_rank_0[0_]*/.*",
        .pointer = "latest_checkpointed_iteration.txt",
        .pointer_is_required = true,
    },
    {
        .name = "nemo",
        .clues = {{.file = "weights/common\\.pt", .other_file = "weights/" DCP_SHARD}},
        .marker = "weights/\\.metadata",
        .marker_name = "weights/.metadata",
    },
    {
        .name = "lightning-sharded",
        .clues = {{.file = DCP_SHARD, .other_file = "meta\\.pt", .directory = ".*\\.ckpt"},
                  {.file = DCP_SHARD, .directory = "epoch=\\d+-step=\\d+(-v\\d+)?\\.ckpt"}},
        .weights = DCP_SHARD,
        .companions = "meta\\.pt|" DCP_METADATA,
        .marker = "meta\\.pt",
        .marker_name = "meta.pt",
    },
    {
        .name = "deepspeed",
        .clues = {{.file = DEEPSPEED_STATES}},
        .weights = DEEPSPEED_STATES,
        .first_rank = "(?!.*(zero_pp_rank_[1-9]|mp_rank_(?!00)))" DEEPSPEED_STATES,
        .pointer = "latest",
    },
    {
        .name = "verl",
        .clues = {{.file = "actor/.*|model_world_size_\\d+_rank_\\d+\\.pt",
                   .directory = "global_step_\\d+"}},
        .pointer = "latest_checkpointed_iteration.txt",
        .pointer_is_required = true,
        .pointer_is_from_any_node = true,
    },
    {
        .name = "dcp-per-rank",
        .clues = {{.file = "__\\d+\\.metadata"}},
        .marker = "__\\d+\\.metadata",
        .marker_name = "__0.metadata",
        .first_rank = "__0\\.metadata",
    },
    {
        .name = "dcp",
        .clues = {{.file = DCP_SHARD}},
        .weights = DCP_SHARD,
        .companions = DCP_METADATA,
        .marker = "\\.metadata",
        .marker_name = ".metadata",
    },
    {
        .name = "pretrained-shards",
        .clues = {{.file = HF_SHARD, .other_file = "config\\.json|" HF_INDEX}},
        .weights = HF_SHARD,
        .companions = HF_COMPANIONS,
        .marker = HF_INDEX,
        .marker_name = "the index of its shards",
        .opener = "config\\.json",
    },
    {
        .name = "pretrained",
        .clues = {{.file = HF_WEIGHTS, .other_file = "(adapter_)?config\\.json"}},
        .weights = HF_WEIGHTS "|shard-\\d+-model-\\d+-of-\\d+\\.safetensors",
        .companions = HF_COMPANIONS,
    },
    {
        .name = "tensorflow",
        .clues = {{.file = "[^/]*\\.data-\\d+-of-\\d+"}},
        .marker = "[^/]*\\.index",
        .marker_name = "its .index file",
    },
    /* Anything else. */
    {.name = "plain"},
};

static const struct layout *const layouts_end = layouts + G_N_ELEMENTS(layouts);

static bool found_unless_unset(const char *pattern, const GPtrArray *paths)
{
    if (!pattern)
        return true;
    FOR_EACH (char, path, paths)
        if (match_whole(pattern, path))
            return true;
    return false;
}

static bool clue_holds(const struct clue *clue, const char *directory, const GPtrArray *paths)
{
    return (clue->file || clue->directory) &&
           (!clue->directory || match_whole(clue->directory, directory)) &&
           found_unless_unset(clue->file, paths) && found_unless_unset(clue->other_file, paths);
}

const struct layout *layout_recognise(const char *directory, const GPtrArray *paths)
{
    for (const struct layout *layout = layouts; layout < layouts_end; layout++)
        if (clue_holds(&layout->clues[0], directory, paths) ||
            clue_holds(&layout->clues[1], directory, paths))
            return layout;
    return layouts_end - 1;
}

const struct layout *layout_named(const char *name)
{
    for (const struct layout *layout = layouts; layout < layouts_end; layout++)
        if (g_strcmp0(layout->name, name) == 0)
            return layout;
    return NULL;
}

bool layout_has_entry(const struct layout *layout, const char *entry)
{
    return match_whole(layout->weights, entry) || match_whole(layout->companions, entry);
}

bool layouts_have_weights(const char *entry)
{
    for (const struct layout *layout = layouts; layout < layouts_end; layout++)
        if (match_whole(layout->weights, entry))
            return true;
    return false;
}

bool layouts_have_companion(const char *entry)
{
    for (const struct layout *layout = layouts; layout < layouts_end; layout++)
        if (match_whole(layout->companions, entry))
            return true;
    return false;
}

bool layouts_pair(const char *weights, const char *companion)
{
    for (const struct layout *layout = layouts; layout < layouts_end; layout++)
        if (match_whole(layout->weights, weights) && match_whole(layout->companions, companion))
            return true;
    return false;
}

bool layouts_have_pretrained_weights(const char *name)
{
    return match_whole(HF_WEIGHTS, name);
}

bool layouts_have_accessory(const char *name)
{
    return match_whole(HF_SETTINGS "|" TRAINER_STATE "|" ACCELERATE_STATE "|" DCP_METADATA, name);
}
