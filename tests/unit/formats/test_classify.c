#include <errno.h>
#include <string.h>

#include "tests/unit/formats/scene.h"

static char *const patterns[] = {"snap(\\d+)(_r\\d+)?\\.dat", "round-(\\d+)", NULL};

/* Classifies the first entry of the description. */
static char *describe(const char *description, GPtrArray **members)
{
    static const char *const roles[] = {"loose",      "directory", "checkpoint",
                                        "unnumbered", "temporary", "pointer"};
    scene_make(description);
    g_auto(GStrv) parts =
        g_regex_split_simple("[ /<]|->|(?<!epoch|step|loss)=", description, G_REGEX_RAW, 0);
    struct classifier *classifier = NULL;
    auto_classification struct classification found = {0};
    assert_int_equal(classifier_new(patterns, &classifier, NULL), 0);
    assert_int_equal(classify_entry(classifier, scene_fd(), parts[0], &found), 0);
    assert_int_equal(classify_members(classifier, scene_fd(), found.save, members), 0);
    classifier_free(classifier);

    if (found.role == ROLE_CHECKPOINT)
        return g_strdup_printf("%" G_GINT64_FORMAT " of %s", found.step, found.series);
    if (g_str_equal(found.save, SAVE_IN_PLACE))
        return g_strdup("in place");
    return g_strconcat(found.provisional ? "provisional " : "", roles[found.role], NULL);
}

static void expect(const char *description, const char *expected)
{
    g_autoptr(GPtrArray) members = NULL;
    g_autofree char *found = describe(description, &members);
    if (!g_str_equal(found, expected))
        fail_msg("%s is \"%s\", not \"%s\"", description, found, expected);
}

static void expect_each(const char *descriptions, const char *expected)
{
    g_auto(GStrv) each = g_strsplit(descriptions, " ", 0);
    for (char **description = each; *description; description++)
        expect(*description, expected);
}

static void expect_members(const char *description, const char *expected)
{
    g_autoptr(GPtrArray) members = NULL;
    g_free(describe(description, &members));
    g_autofree char *found = scene_join(members);
    assert_string_equal(found, expected);
}

static void test_steps_in_file_names(void **state)
{
    (void)state;
    expect("ckpt_500.pt", "500 of ckpt_#.pt");
    expect("Checkpoint-007.PTH", "7 of Checkpoint-#.PTH");
    expect("model_iter10_epoch2.pth.tar", "10 of model_iter#_epoch#.pth.tar");
    expect("epoch=3-step=40.ckpt", "40 of epoch=#-step=#.ckpt");
    expect("epoch=3-step=40-v1.ckpt", "40 of epoch=#-step=#.ckpt");
    expect("epoch=3-val_loss=-0.25.ckpt", "3 of epoch=#-val_loss=#.ckpt");
    expect("epoch=3-val_loss=1.5e-05.ckpt", "3 of epoch=#-val_loss=#.ckpt");
    expect("epoch=3-val_loss=nan.ckpt", "3 of epoch=#-val_loss=#.ckpt");
    expect("weights_epoch2.h5", "2 of weights_epoch#.h5");
    expect("ckpt-3.data-00000-of-00002", "3 of ckpt-#.index");
    expect("caf\xe9\n_step1.pt", "1 of caf\xe9\n_step#.pt");
}

static void test_doubtful_numbers_are_no_steps(void **state)
{
    (void)state;
    expect_each("layer_3.pt model_5.pt last.ckpt model.pt timestep_5.pt ckpt_7b.pt step_0.5.pt "
                "model_epochs10.pt checkpoint_2025-01-02.pt checkpoint_20250102_1200.pt "
                "step_99999999999999999999.pt",
                "unnumbered");
    expect_each("seed-1/model.pt version_0/model.pt 5/model.pt max_steps100/model.pt final/",
                "directory");
}

static void test_other_data_is_loose(void **state)
{
    (void)state;
    expect_each("preds_step5.npz data_epoch3.pkl train.bin logits_step5.pt step5.json step5.png "
                "attention_weights_step5.npz faiss_step5.index checkpoint_5 config.json "
                "optimizer.pt custom_checkpoint_0.pkl step_5.pt->elsewhere",
                "loose");
    expect("activations_step5/layer_3.pt", "directory");
}

static void test_checkpoint_directories(void **state)
{
    (void)state;
    expect_each("checkpoint-5/ checkpoint-5/config.json checkpoint-5/.tmpAb12Cd "
                "checkpoint-5/unet/model.safetensors checkpoint-5/model_step5.pt "
                "checkpoint-5/global_step5/a.pt checkpoint-5/global_step4/a.pt",
                "5 of checkpoint-#");
    expect("checkpoint-5/model.pt checkpoint-5/eval_step5/samples.png", "5 of checkpoint-#");
    expect("checkpoint_0/custom_checkpoint_1.pkl", "0 of checkpoint_#");
    expect("iter_0000500/common.pt", "500 of iter_#");
    expect("5/_CHECKPOINT_METADATA", "5 of #");
    expect("checkpoint_2025-01-02_03-04-05.678/checkpoint-9/model.pt",
           "-1 of checkpoint_#-#-#_#-#-#");
    expect_each("step-5/samples.png step-5/metadata.json step-5/preds.npz",
                "provisional directory");
}

static void test_runs_with_steps_in_their_names(void **state)
{
    (void)state;
    expect_each("epoch-3/step-100/ epoch-3/step-100/a.pt epoch-3/ckpt_100.pt epoch-3/step-3.pt "
                "epoch-3/global_step100/a.pt epoch-3/tmp-checkpoint-5/a.pt epoch-3/ckpt_9.pt.tmp "
                "step9/checkpoints/checkpoint_0/a.pt step9/checkpoint-9/a.pt "
                "step9/1/_CHECKPOINT_METADATA step9/snap1.dat my.ckpt/step-1/a.pt",
                "directory");
    expect("step9/global_step1/a.pt step9/global_step2/a.pt", "directory");
    expect("bert_epoch3/model.pt bert_epoch3/runs/events.out.tfevents.1.node", "directory");
}

static void test_members_of_numbered_saves(void **state)
{
    (void)state;
    expect_members(
        "step5_rank0.pt step5_rank1.pt step50_rank0.pt step5_rank2.pt->x step5_rank0.txt",
        "step5_rank0.pt step5_rank1.pt");
    expect_members("ckpt-3.index ckpt-3.data-00000-of-00001 ckpt-30.index checkpoint",
                   "ckpt-3.data-00000-of-00001 ckpt-3.index");
    expect_members("step=4-v1.ckpt step=4.ckpt step=4-v2.ckpt", "step=4-v1.ckpt");
    expect_members("step=4.ckpt step=4-unfinished step=5-unfinished",
                   "step=4-unfinished step=4.ckpt");
    expect_members("m-loss=0.1-step=4-unfinished m-loss=0.1-step=4/ m-loss=0.1-step=4-last/",
                   "m-loss=0.1-step=4 m-loss=0.1-step=4-unfinished");
    expect_members("notes.txt", "");
}

static void test_unnumbered_saves(void **state)
{
    (void)state;
    expect_each("last.ckpt/__0_0.distcp best/_CHECKPOINT_METADATA", "unnumbered");
    expect("final/model.safetensors final/config.json", "directory");
    expect_each("model.safetensors model-00001-of-00004.safetensors __0_0.distcp "
                "pytorch_model_fsdp_0/",
                "in place");
    expect_members("config.json model.safetensors tokenizer.json optimizer.pt train.log README.md "
                   "checkpoint-5/ last.ckpt metadata.json vocab.json->x runs/",
                   "config.json model.safetensors optimizer.pt tokenizer.json");
    expect_members("optimizer_0/ pytorch_model_fsdp_0/", "optimizer_0 pytorch_model_fsdp_0");
    expect_members(".metadata __0_0.distcp config.json", ".metadata __0_0.distcp");
    expect_members("config.json .tmpAb12Cd", ".tmpAb12Cd config.json");
    expect("config.json .tmpAb12Cd step_5.safetensors", "loose");
    expect("config.json model.pt", "loose");
}

static void test_temporary_names(void **state)
{
    (void)state;
    expect_each("ckpt_5.pt.tmp ckpt_5.tmp last.ckpt.part model.pt.tmp.123 .tmpAb12Cd "
                "5.orbax-checkpoint-tmp/ 5.orbax-checkpoint-tmp-17/_CHECKPOINT_METADATA "
                "tmp-checkpoint-5/a.pt checkpoint-5.tmp/ ckpt-3_temp/part-0.data-0-of-1 "
                "step=4-unfinished",
                "temporary");
    expect_each("notes.tmp ckpt_5.json.tmp eval_step5.tmp", "provisional loose");
    expect_each("staging.tmp/a.pt step-5.tmp/samples.png", "provisional directory");
    expect("step=4-unfinished=notes", "loose");
    expect_members("ckpt_5.pt.tmp ckpt_5.pt", "ckpt_5.pt.tmp");
}

static void test_pointers(void **state)
{
    (void)state;
    expect("latest=global_step5 global_step5/", "pointer");
    expect("latest_checkpointed_iteration.txt=5 iter_0000005/", "pointer");
    expect("latest=", "pointer");
    expect_each("latest=global_step5 latest_checkpointed_iteration.txt=5 latest=latest", "loose");
    expect("last_checkpoint=model_final.pth model_final.pth model_0000099.pth", "loose");
    expect("last_loss.txt=5 ckpt_5.pt", "loose");
    expect_each("latest<whole.pt checkpoint=notes latest->global_step5", "loose");
    expect("latest/", "directory");
}

static void expect_target(const char *name, const char *text, const char *siblings,
                          const char *expected)
{
    scene_make(siblings);
    struct classifier *classifier = NULL;
    assert_int_equal(classifier_new(patterns, &classifier, NULL), 0);
    g_autoptr(GBytes) bytes = g_bytes_new(text, strlen(text));
    g_autofree char *target = classify_pointer_target(classifier, scene_fd(), name, bytes);
    classifier_free(classifier);
    assert_string_equal(target ?: "", expected);
}

static void test_what_pointers_name(void **state)
{
    (void)state;
    const char *tracker = "latest_checkpointed_iteration.txt";
    expect_target(tracker, "5", "global_step_5/actor/a.pt global_step_50/ eval_5/",
                  "global_step_5");
    expect_target(tracker, "5", "iter_0000005/ ckpt_5.pt", "iter_0000005");
    expect_target(tracker, "5", "global_step_15/ notes_5.txt", "");
    expect_target("last_checkpoint", "model_0000099.pth", "model_0000099.pth", "model_0000099.pth");
    expect_target("last_checkpoint", "/ckpt/run/epoch_3.pth\n", "epoch_3.pth", "epoch_3.pth");
    expect_target("LATEST", "out/step-3/model.pt", "step-3/model.pt model.pt", "step-3");
    expect_target("latest_step.txt", "007\n", "best_ckpt_7.pt ckpt_7.pt", "ckpt_7.pt");
    expect_target("ckpt_best.txt", "12", "snap12.dat", "snap12.dat");
    expect_target("latest", "5", "5/_CHECKPOINT_METADATA", "5");
    expect_target("latest", "../other/step-3", "step-3/model.pt", "");
    expect_target("notes.txt", "step-3", "step-3/model.pt", "");
}

static void test_usual_names_of_other_frameworks(void **state)
{
    (void)state;
    expect("checkpoint-3.pth.tar", "3 of checkpoint-#.pth.tar");
    expect("recovery-3-499.pth.tar recovery-3-999.pth.tar", "499 of recovery-#-#.pth.tar");
    expect("checkpoint3.pt", "3 of checkpoint#.pt");
    expect("weights.03-0.25.h5", "3 of weights.#-#.h5");
    expect("03-0.25.weights.h5", "3 of #-#.weights.h5");
    expect("12-10.50.keras", "12 of #-#.keras");
    expect("cp-0005.ckpt.data-00000-of-00001", "5 of cp-#.ckpt.index");
    expect("rl_model_1000_steps.zip", "1000 of rl_model_#_steps.zip");
    expect("model_0004999.pth", "4999 of model_#.pth");
    expect("epoch10.pt", "10 of epoch#.pt");
    expect("global_step_5/actor/model_world_size_2_rank_0.pt global_step_5/data.pt",
           "5 of global_step_#");
    expect_members("ppo_10_steps.zip ppo_replay_buffer_10_steps.pkl ppo_vecnormalize_10_steps.pkl "
                   "ppo_replay_buffer_100_steps.pkl",
                   "ppo_10_steps.zip ppo_replay_buffer_10_steps.pkl ppo_vecnormalize_10_steps.pkl");
    expect_each("best_model.zip ppo_cartpole.zip checkpoint-500.zip videos_100_steps.zip "
                "model_final.pth model_1234567.pth model_0001.pth best.03-0.25.keras tmp.pth.tar "
                "checkpoint.best_loss_1.23.pt model_cp-0001.ckpt",
                "unnumbered");
    expect_each("dataset.zip results_100_steps.zip", "loose");
    expect("recovery_2/model.pt", "directory");
    expect("recovery_2.pt", "unnumbered");
    expect("epoch=3-val/loss=0.31.ckpt", "3 of epoch=#-val");
    expect("epoch=3-val/", "provisional directory");
    expect("step=3-last/", "3 of step=#-last");
    expect("tmpk3_9xq1z", "provisional loose");
}

static void test_second_counters(void **state)
{
    (void)state;
    expect("checkpoint_1_200.pt checkpoint_1_100.pt", "200 of checkpoint_#_#.pt");
    expect("checkpoint_2_30.pt checkpoint_1_20.pt checkpoint1.pt", "30 of checkpoint_#_#.pt");
    expect("checkpoint_1_700.pt checkpoint_1_400.pt", "700 of checkpoint_#_#.pt");
    expect("epoch1_batch64.pt epoch1_batch32.pt", "64 of epoch#_batch#.pt");
    expect("ckpt-1-200/model.pt ckpt-1-100/model.pt", "200 of ckpt-#-#");
    expect_members("checkpoint_1_100.pt checkpoint_1_200.pt", "checkpoint_1_100.pt");
    expect_members(
        "checkpoint_1_100-shard0.pt checkpoint_1_100-shard1.pt checkpoint_1_200-shard0.pt",
        "checkpoint_1_100-shard0.pt checkpoint_1_100-shard1.pt");
    expect("checkpoint_1_100-shard1.pt", "100 of checkpoint_#_#-shard#.pt");
}

static void test_numbers_that_may_be_ranks_stay_in_one_save(void **state)
{
    (void)state;
    static const char *const saves[] = {
        "ckpt_100_0.pt ckpt_100_1.pt",
        "ckpt_100_10.pt ckpt_100_20.pt",             /* below the step */
        "ckpt_1_0.pt ckpt_1_16.pt ckpt_1_8.pt",      /* each node's first rank */
        "ckpt_1_10.pt ckpt_1_11.pt ckpt_1_15.pt",    /* a later node's */
        "ckpt_1_12.pt ckpt_1_28.pt",                 /* dealt out to 16 nodes in turn */
        "ckpt_1_4002.pt ckpt_1_4004.pt",             /* process ids */
        "ckpt_1_1700000000.pt ckpt_1_1700000050.pt", /* times */
        "ckpt_1_100_step5.pt ckpt_1_200_step5.pt",
        "seed100_step5.pt seed200_step5.pt",
    };
    for (size_t i = 0; i < G_N_ELEMENTS(saves); i++)
        expect_members(saves[i], saves[i]);
    expect("ckpt_1_8.pt ckpt_1_0.pt ckpt_1_16.pt", "1 of ckpt_#_#.pt");
    expect("ckpt_1_100.pt", "1 of ckpt_#_#.pt");
    expect_members("ckpt_2_128.pt ckpt_2_256.pt ckpt_1_256.pt", "ckpt_2_128.pt ckpt_2_256.pt");
}

static void test_patterns(void **state)
{
    (void)state;
    expect("snap12.dat", "12 of snap#.dat");
    expect("round-3/anything", "3 of round-#");
    expect("round-3/round-4/anything", "directory");
    expect("mysnap12.dat", "loose");
    expect_members("snap1_r0.dat snap1_r1.dat snap12_r0.dat", "snap1_r0.dat snap1_r1.dat");
}

static void test_bad_patterns_are_named(void **state)
{
    (void)state;
    static char *const bad[] = {"snap(\\d+", "snap\\d+", "a)(b"};
    for (size_t i = 0; i < G_N_ELEMENTS(bad); i++) {
        struct classifier *classifier = NULL;
        struct error error;
        char *const both[] = {"good(\\d+)", bad[i], NULL};
        assert_int_equal(classifier_new(both, &classifier, &error), -EINVAL);
        assert_non_null(strstr(error.message, bad[i]));
    }
}

static void test_missing_entries_and_long_names(void **state)
{
    (void)state;
    struct classifier *classifier = NULL;
    struct classification found = {0};
    assert_int_equal(classifier_new(NULL, &classifier, NULL), 0);
    assert_int_equal(classify_entry(classifier, scene_fd(), "ckpt_5.pt", &found), -ENOENT);
    classifier_free(classifier);

    g_autofree char *filler = g_strnfill(252, 'x');
    g_autofree char *longest = g_strconcat(filler, ".pt", NULL);
    expect_members(longest, longest);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCENE_TEST(test_steps_in_file_names),
        SCENE_TEST(test_doubtful_numbers_are_no_steps),
        SCENE_TEST(test_other_data_is_loose),
        SCENE_TEST(test_checkpoint_directories),
        SCENE_TEST(test_runs_with_steps_in_their_names),
        SCENE_TEST(test_members_of_numbered_saves),
        SCENE_TEST(test_unnumbered_saves),
        SCENE_TEST(test_temporary_names),
        SCENE_TEST(test_pointers),
        SCENE_TEST(test_what_pointers_name),
        SCENE_TEST(test_usual_names_of_other_frameworks),
        SCENE_TEST(test_second_counters),
        SCENE_TEST(test_numbers_that_may_be_ranks_stay_in_one_save),
        SCENE_TEST(test_patterns),
        SCENE_TEST(test_bad_patterns_are_named),
        SCENE_TEST(test_missing_entries_and_long_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
