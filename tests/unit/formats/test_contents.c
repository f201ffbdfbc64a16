/* What an inspection tells about a save besides its verdict. */
#include <string.h>

#include "tests/unit/formats/scene.h"

#define ZERO(rank) "global_step2/zero_pp_rank_" #rank "_mp_rank_00_optim_states.pt"
#define MEGATRON(ranks) "iter_0000002/mp_rank_" ranks "/model_optim_rng.pt"
#define VERL(rank) "global_step_2/actor/model_world_size_3_rank_" #rank ".pt"
#define HF_WRITER(rank) "step-2/shard-0000" #rank "-model-00001-of-00001.safetensors"

/* Inspects the save of the first path. */
static void inspect(const char *description, struct inspection *inspection)
{
    scene_make(description);
    const char *path = description + strspn(description, "~!?");
    g_autofree char *name = g_strndup(path, strcspn(path, " /<"));
    scene_inspect(name, NULL, inspection);
}

static void expect_state(const char *description, enum training_state expected)
{
    auto_inspection struct inspection inspection = {0};
    inspect(description, &inspection);
    if (inspection.training_state != expected)
        fail_msg("%s has state %d, not %d", description, inspection.training_state, expected);
}

static void test_training_state(void **state)
{
    (void)state;
    expect_state("last.ckpt<ranked.ckpt", TRAINING_STATE_PRESENT);
    expect_state("ckpt.pt<resumable.pt", TRAINING_STATE_PRESENT);
    expect_state("ckpt.pt<zero.pt", TRAINING_STATE_PRESENT);
    expect_state("?step-2/optimizer.pt step-2/weights.dat", TRAINING_STATE_PRESENT);
    expect_state("step-2/optimizer_0/__0_0.distcp", TRAINING_STATE_PRESENT);
    expect_state("step-2/pytorch_model.bin<resumable.pt step-2/z.pt", TRAINING_STATE_PRESENT);

    expect_state("ckpt_2.pt", TRAINING_STATE_ABSENT);
    expect_state("last.pt<stripped.pt", TRAINING_STATE_ABSENT);
    expect_state("optim_sweep_step2/model.pt", TRAINING_STATE_ABSENT);
    expect_state("?step-2/model.safetensors step-2/config.json ~step-2/training_args.bin",
                 TRAINING_STATE_ABSENT);

    expect_state("?ckpt_2.pt<resumable.pt", TRAINING_STATE_UNKNOWN);
    expect_state("ckpt_2.pt<legacy.pt", TRAINING_STATE_UNKNOWN);
    expect_state("step-2/__0_0.distcp step-2/.metadata", TRAINING_STATE_UNKNOWN);
    expect_state("2/_CHECKPOINT_METADATA 2/default/d/0a1b", TRAINING_STATE_UNKNOWN);
    expect_state("step-2/a.dat step-2/model.pt", TRAINING_STATE_UNKNOWN);
}

static void expect_progress(const char *description, int64_t step, int64_t epoch)
{
    auto_inspection struct inspection inspection = {0};
    inspect(description, &inspection);
    assert_int_equal(inspection.progress.step, step);
    assert_int_equal(inspection.progress.epoch, epoch);
}

static void test_progress(void **state)
{
    (void)state;
    expect_progress("last.ckpt<ranked.ckpt", 3, 1);
    expect_progress("step=3-val/loss.ckpt<ranked.ckpt", 3, 1);
    expect_progress("ckpt.pt<resumable.pt", 70, -1);
    expect_progress("last.pt<stripped.pt", -1, -1);
    expect_progress("last.safetensors", -1, -1);
    expect_progress("step-2/a.pt step-2/b.pt<resumable.pt", -1, -1);
}

/* `expected` is the start of the reason, or "whole". */
static void expect_part(const char *description, const char *expected)
{
    auto_inspection struct inspection inspection = {0};
    inspect(description, &inspection);
    const char *found = inspection.part_reason ?: "whole";
    if (!g_str_has_prefix(found, expected))
        fail_msg("%s is \"%s\", not \"%s\"", description, found, expected);
}

static void test_parts_by_names(void **state)
{
    (void)state;
    expect_part(ZERO(2) " " ZERO(3), "it has none of the files that come before " ZERO(2));
    expect_part(ZERO(0) " " ZERO(2), "it lacks 1 of the files that come after " ZERO(0));
    expect_part(ZERO(0) " " ZERO(1) " global_step2/mp_rank_00_model_states.pt", "whole");
    expect_part(MEGATRON("01"), "it has none");
    expect_part(MEGATRON("00_001"), "it has none");
    expect_part(MEGATRON("00_000") " " MEGATRON("00_001"), "whole");
    expect_part(VERL(0) " " VERL(1), "it has 2 of the 3 files like " VERL(0));
    expect_part(VERL(0) " " VERL(1) " " VERL(2), "whole");
    expect_part(HF_WRITER(2), "it has none");
    expect_part(HF_WRITER(1) " " HF_WRITER(2), "whole");
    expect_part("step-2/model-00001-of-00002.safetensors", "it has 1 of the 2");
    expect_part("ckpt-2.index ckpt-2.data-00000-of-00002 ckpt-2.data-00001-of-00002", "whole");
    expect_part("checkpoint-2/rng_state_1.pth", "it has none");
    expect_part("step5_rank1.pt", "it has none");
    expect_part("step5_rank0/a.pt step5_rank1/a.pt", "whole");
    expect_part("step-2/__1_0.distcp", "it has none");
}

static void test_parts_by_what_files_state(void **state)
{
    (void)state;
    expect_part(ZERO(0) "<zero.pt " ZERO(1), "it has 2 of the 4 files");
    expect_part(ZERO(0) "<zero.pt " ZERO(1) " " ZERO(2) " " ZERO(3), "whole");
    expect_part(MEGATRON("00_000") "<megatron.pt " MEGATRON("01_000"), "it has 2 of the 4 mp_rank");
    expect_part("iter_0000002/common.pt<megatron.pt", "whole");
    expect_part("step-2/.metadata step-2/__1_0.distcp", "it lacks step-2/__0_0.distcp");
    expect_part("step-2/.metadata step-2/__0_0.distcp step-2/__5_0.distcp", "whole");
}

static void test_numbers_that_show_no_part(void **state)
{
    (void)state;
    expect_part("lora_rank24_step5/adapter_model.safetensors", "whole");
    expect_part("rank16_step5.pt", "whole");
    expect_part("last_rank1.pt last_rank0.pt", "whole");
    expect_part("step-5/frank2.pt step-5/layer_3.pt", "whole");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCENE_TEST(test_training_state),
        SCENE_TEST(test_progress),
        SCENE_TEST(test_parts_by_names),
        SCENE_TEST(test_parts_by_what_files_state),
        SCENE_TEST(test_numbers_that_show_no_part),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
