#include <string.h>

#include "base/scope.h"
#include "formats/purpose.h"
#include "formats/shape.h"
#include "formats/suggest.h"
#include "tests/unit/formats/scene.h"

static GPtrArray *split(const char *words)
{
    GPtrArray *array = g_ptr_array_new_with_free_func(g_free);
    g_autofree char **each = g_strsplit(words, " ", 0);
    for (char **word = each; *word; word++)
        g_ptr_array_add(array, *word);
    return array;
}

static void expect_each(bool (*test)(const char *), bool expected, const char *words)
{
    g_autoptr(GPtrArray) names = split(words);
    FOR_EACH (char, name, names)
        if (test(name) != expected)
            fail_msg("%s gives %d", name, !expected);
}

static void test_best(void **state)
{
    (void)state;
    expect_each(
        name_is_best, true,
        "best best.pt model_best.pth.tar checkpoint.best_loss_1.2.pt BestModel.h5 modelbest.pt");
    expect_each(name_is_best, false, "asbestos_step5.pt last.ckpt ckpt_2_acc=0.9.pt");
}

static void test_curated(void **state)
{
    (void)state;
    expect_each(
        name_is_curated, true,
        "best_ckpt_100.pt best_checkpoint_2_acc=0.9.pt best_model_2_0.9.pt checkpoint_2_0.9.pt "
        "epoch=3-val_loss=0.31.ckpt epoch=3-val_loss=nan.ckpt epoch=3-mine=-12.5.ckpt "
        "weights.03-0.25.h5 model.03-12.5.keras epoch3_acc91.pt ckpt_5_valloss2.3.pt "
        "ckpt_0.9_epoch3.pt lr0.01_step5_f1_0.75.pt step5_reward-200/policy.pt "
        "epoch=0-val/loss=0.31.ckpt epoch=0-val/a=1.5-val/b=2.5.ckpt "
        "checkpoint-5-best/config.json");
    expect_each(
        name_is_curated, false,
        "checkpoint-500 ckpt_5.pt epoch=3-step=40.ckpt epoch=3-step=40-v1.ckpt weights_epoch2.h5 "
        "checkpoint_1_100.pt lr=0.001-step=5.ckpt wd_0.01_step5.pt llama-3.1-8b-step100.pt "
        "qwen2.5-0.5b-step100 step5-consumed_samples=40.0.ckpt map_step5.pt loss_step5.pt "
        "gpt--val_loss=0.1-step=10-last checkpoint_2025-01-02_03-04-05.000001 "
        "checkpoint-5/best_metric.json step-5/a_world_size_2_rank_0.pt ckpt-3.data-00000-of-00001 "
        "5/default/layers.0.1/model.pt");
}

static void test_rolling_saves(void **state)
{
    (void)state;
    expect_each(
        name_is_rolling_save, true,
        "last.ckpt last-v1.ckpt last.pth.tar last.pt latest.weights.h5 checkpoint_last.pt ckpt.pt "
        "checkpoint.pth.tar snapshot.pt model_latest.pth resnet50_last.pt latest_checkpoint.pth "
        "checkpoint_last-shard0.pt last latest_model.zip");
    expect_each(
        name_is_rolling_save, false,
        "best.pt checkpoint_best.pt last_best.pt ema.pt ema_last.pt model_final.pth final.ckpt "
        "model.pt model.ckpt model.safetensors optimizer_last.pt last_layer.pt sam_checkpoint.pth "
        "ckpt_5.pt step=5-last.ckpt last.ckpt.tmp tmp.pth.tar ballast.pt");
}

static void test_names_split_by_a_metric(void **state)
{
    (void)state;
    expect_each(name_is_split_by_metric, true,
                "epoch=0-val/loss=0.31.ckpt epoch=0-val/a=1.5-val/top/b=2-v1.ckpt");
    expect_each(name_is_split_by_metric, false,
                "epoch=0-loss=0.31.ckpt step=5/model.ckpt step=5/lr=3.pt step=5.ckpt/rank=0.ckpt");
}

static void expect_shape(const char *path, int64_t step, const char *expected)
{
    g_autofree char *shape = name_shape(path, step);
    assert_string_equal(shape, expected);
}

static void test_shapes(void **state)
{
    (void)state;
    expect_shape("checkpoint-500/global_step499/zero_pp_rank_500_mp_rank_00_optim_states.pt", 500,
                 "checkpoint-#/global_step#/zero_pp_rank_500_mp_rank_00_optim_states.pt");
    expect_shape("5/default/ocdbt.process_5/d/0a1b2c3d4e5f60718293a4b5c6d7e8f9", 5,
                 "#/default/ocdbt.process_5/d/#");
    expect_shape("step-1/__1_0.distcp", 1, "step-#/__1_0.distcp");
    expect_shape("step-2/model-00002-of-00002.safetensors", 2,
                 "step-#/model-00002-of-00002.safetensors");
    expect_shape("checkpoint_1/custom_checkpoint_1.pkl", 1, "checkpoint_#/custom_checkpoint_1.pkl");
    expect_shape("iter_0000001/mp_rank_01_001/a.pt", 1, "iter_#/mp_rank_01_001/a.pt");
    expect_shape("checkpoint_2025-01-02_03-04-05.678/checkpoint_000005/w.h5", -1,
                 "checkpoint_#-#-#_#-#-#/checkpoint_#/w.h5");
    expect_shape("step-5/logs/events.out.tfevents.1700000000.node7.12.0", 5,
                 "step-#/logs/events.out.tfevents.#");
    expect_shape("step-5/123e4567-e89b-12d3-a456-426614174000.bin", 5, "step-#/#.bin");
    expect_shape("epoch=3-val/loss=-0.31-v1.ckpt", 3, "epoch=#-val/loss=#.ckpt");
    expect_shape("step-5/model_5.pt", 5, "step-#/model_#.pt");
    expect_shape("step5_rank5.pt", 5, "step#_rank5.pt");
    expect_shape("ckpt_100_1.pt", 100, "ckpt_#_1.pt");
    expect_shape("checkpoint_1_100.pt", 100, "checkpoint_#_#.pt");
}

static void expect_missing(const char *usual, int64_t usual_step, const char *found, int64_t step,
                           const char *expected)
{
    g_autoptr(GPtrArray) before = split(usual);
    g_autoptr(GPtrArray) now = split(found);
    g_autoptr(GPtrArray) missing =
        shape_find_missing((struct save_paths){before, usual_step}, (struct save_paths){now, step});
    g_autofree char *joined = scene_join(missing);
    assert_string_equal(joined, expected);
}

static void test_missing_files(void **state)
{
    (void)state;
    expect_missing("s1/actor/a.pt s1/critic/a.pt", 1, "s2/actor/a.pt s2/extra.pt", 2,
                   "s1/critic/a.pt");
    expect_missing("s1/w_0.pt s1/w_1.pt s1/w_2.pt", 1, "s2/w_0.pt s2/w_1.pt s2/w_2.pt", 2, "");
    expect_missing("s1/w_0.pt s1/w_1.pt s1/w_2.pt", 1, "s2/w_0.pt s2/w_1.pt", 2, "s1/w_2.pt");
    expect_missing("s1/model_1.pt s1/1_Pooling/a", 1, "s2/model_2.pt s2/1_Pooling/a", 2, "");
    expect_missing("1/d/0a1b2c3d4e 1/d/1a1b2c3d4e", 1, "2/d/2a1b2c3d4e", 2, "");
    expect_missing("epoch3_acc91.pt", 3, "epoch4_acc92.pt", 4, "");
    expect_missing("checkpoint_1_100.pt", 1, "checkpoint_1_200.pt", 200, "");
    expect_missing("ckpt_5_0.pt ckpt_5_1.pt", 5, "ckpt_6_0.pt", 6, "ckpt_5_1.pt");
    expect_missing("step-5/optimizer.pt", 5, "step-6/model.pt", 6, "step-5/optimizer.pt");
    expect_missing("1/d/0a1b2c3d4e 1/d/1a1b2c3d4e", 1, "2/x", 2, "1/d/0a1b2c3d4e");
}

/* The pattern must make a checkpoint of the first name. */
static void expect_pattern(const char *words, const char *expected, int64_t step)
{
    g_autoptr(GPtrArray) names = split(words);
    g_autofree char *pattern = names_suggest_pattern(names);
    assert_string_equal(pattern ?: "", expected);
    if (!pattern)
        return;
    scene_write(names->pdata[0], "x", 1);
    struct classifier *classifier = NULL;
    auto_classification struct classification found = {0};
    assert_int_equal(classifier_new((char *[]){pattern, NULL}, &classifier, NULL), 0);
    assert_int_equal(classify_entry(classifier, scene_fd(), names->pdata[0], &found), 0);
    classifier_free(classifier);
    assert_int_equal(found.role, ROLE_CHECKPOINT);
    assert_int_equal(found.step, step);
}

static void test_suggested_patterns(void **state)
{
    (void)state;
    expect_pattern("model_500.pt model_1000.pt", "model_(\\d+)\\.pt", 500);
    expect_pattern("round-1 round-2 round-3 a1 a2 notes", "round-(\\d+)", 1);
    expect_pattern("g_10_rank0.h5 g_10_rank1.h5 g_10_rank2.h5 g_20_rank0.h5",
                   "g_(\\d+)_rank\\d+\\.h5", 10);
    expect_pattern("0.31_7.bin 0.29_8.bin", "\\d+\\.\\d+_(\\d+)\\.bin", 7);
    expect_pattern("it's(a)+[b]\\$\xe9\n3 it's(a)+[b]\\$\xe9\n4",
                   "it\\x27s\\(a\\)\\+\\[b\\]\\\\\\$\\xe9\\x0a(\\d+)", 3);
    static const char *const others[] = {
        "",
        "model_5.pt",
        "a_1.pt b_2.pt",
        "w_rank0.pt w_rank1.pt",
        "seed-1 seed-2",
        "layer_1.pt layer_2.pt",
        "a-00001-of-00002.bin a-00002-of-00002.bin",
        "data_1.bin data_2.bin",
        "lr0.1 lr0.2",
        "a99999999999999999998 a99999999999999999999",
    };
    for (size_t i = 0; i < G_N_ELEMENTS(others); i++)
        expect_pattern(others[i], "", -1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_best),          cmocka_unit_test(test_curated),
        cmocka_unit_test(test_rolling_saves), cmocka_unit_test(test_shapes),
        cmocka_unit_test(test_missing_files), cmocka_unit_test(test_names_split_by_a_metric),
        SCENE_TEST(test_suggested_patterns),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
