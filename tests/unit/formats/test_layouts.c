#include <string.h>

#include "tests/unit/formats/scene.h"

#define TRAINER_BODY "config.json model.safetensors training_args.bin optimizer.pt rng_state.pth"
#define SHARD_1 "model-00001-of-00002.safetensors"
#define SHARD_2 "model-00002-of-00002.safetensors"
#define INDEX \
    "model.safetensors.index.json={\"weight_map\":{\"a\":\"" SHARD_1 "\",\"b\":\"" SHARD_2 "\"}}"
#define TRACKER "/latest_checkpointed_iteration.txt="
#define VERL_ACTOR "actor/model_world_size_1_rank_0.pt"
#define RAY_EARLY "checkpoint_2025-01-02_03-04-05.000001"
#define RAY_LATE "checkpoint_2025-01-02_03-14-05.000001"
#define RAY_SNAPSHOT(name)                                             \
    "/checkpoint_manager_snapshot.json={\"latest_checkpoint_result\":" \
    "{\"checkpoint_dir_name\":\"" name "\"}}"

/* Inspects the save of `entry`. If that ends in a slash, paths lie below it unless they start with
 * one. `expected` is the start of "LAYOUT VERDICT: REASON". */
static void expect_after(const char *previous, const char *entry, const char *paths,
                         const char *expected)
{
    static const char *const verdicts[] = {"complete", "unmarked", "unfinished", "damaged"};
    const char *directory = g_str_has_suffix(entry, "/") ? entry : "";
    g_autoptr(GString) description = g_string_new(directory);
    g_auto(GStrv) words = g_strsplit(paths, " ", 0);
    for (char **word = words; *word; word++) {
        int flags = (int)strspn(*word, "~!?");
        bool outside = (*word)[flags] == '/';
        g_string_append_printf(description, "%s%.*s%s%s", description->len ? " " : "", flags, *word,
                               outside ? "" : directory, *word + flags + outside);
    }
    scene_make(description->str);

    g_autofree char *name = g_strndup(entry, strcspn(entry, "/"));
    auto_inspection struct inspection inspection = {0};
    scene_inspect(name, previous, &inspection);
    g_autofree char *found = g_strdup_printf("%s %s: %s", inspection.layout,
                                             verdicts[inspection.verdict], inspection.reason ?: "");
    if (!g_str_has_prefix(found, expected))
        fail_msg("%s is \"%s\", not \"%s\"", description->str, found, expected);
    assert_true((inspection.verdict == VERDICT_COMPLETE) == !inspection.reason);
}

static void expect(const char *entry, const char *paths, const char *expected)
{
    expect_after(NULL, entry, paths, expected);
}

static void test_trainer(void **state)
{
    (void)state;
    const char *save = "checkpoint-2/";
    expect(save, TRAINER_BODY " trainer_state.json", "trainer complete");
    expect(save, TRAINER_BODY, "trainer unfinished: waiting for trainer_state.json");
    expect(save, TRAINER_BODY " trainer_state.json={\"log\":[{}", "trainer damaged");
    expect(save, TRAINER_BODY " trainer_state.json=", "trainer damaged");
    expect(save, TRAINER_BODY " trainer_state.json={\"a\":NaN,\"b\":-Infinity}",
           "trainer complete");
    expect(save, TRAINER_BODY " extra.pt<legacy.pt notes.tmp trainer_state.json",
           "trainer complete");
    expect(save, TRAINER_BODY " optimizer.pt<interrupted.pt trainer_state.json", "trainer damaged");
    expect(save, TRAINER_BODY " scheduler.pt= trainer_state.json", "trainer damaged");
    expect(save, "", "plain unfinished: waiting for tensor data");
    expect(save, "config.json .tmpAb12Cd", "plain unfinished");
    expect(save, "rng_state_1.pth", "plain unfinished");
}

static void test_trainer_with_nested_saves(void **state)
{
    (void)state;
    expect("checkpoint-2/",
           "pytorch_model_fsdp_0/__0_0.distcp pytorch_model_fsdp_0/.metadata "
           "optimizer_0/__0_0.distcp optimizer_0/.metadata trainer_state.json",
           "trainer complete");
    expect("checkpoint-2/", "optimizer_0/__0_0.distcp trainer_state.json",
           "trainer unfinished: waiting for checkpoint-2/optimizer_0/.metadata");
    expect_after("trainer", "checkpoint-2/",
                 "pytorch_model_fsdp_0/__0_0.distcp pytorch_model_fsdp_0/.metadata",
                 "trainer unfinished");
    expect("checkpoint-2/", "training_args.bin global_step1/mp_rank_00_model_states.pt latest=x",
           "trainer unfinished");
}

static void test_the_previous_save_says_what_to_wait_for(void **state)
{
    (void)state;
    const char *save = "checkpoint-2/";
    expect(save, "config.json model.safetensors training_args.bin", "pretrained unmarked");
    expect_after("pretrained", save, "config.json model.safetensors", "pretrained unmarked");
    expect_after("trainer", save, "config.json model.safetensors", "trainer unfinished");
    expect_after("trainer", save, "config.json " SHARD_1 " " SHARD_2 " " INDEX,
                 "trainer unfinished");
    expect_after("accelerate", save, "model.safetensors", "accelerate unfinished");
    expect_after("trainer", save, "__0_0.distcp .metadata", "dcp complete");
    expect_after("trainer", save, "model.safetensors random_states_0.pkl", "accelerate unmarked");
    expect_after("trainer", save, "generator.pt", "plain unmarked");
    expect_after("dcp", save, SHARD_1 " " SHARD_2 " " INDEX, "pretrained-shards complete");
    expect_after("pretrained-shards", save, "config.json model.safetensors", "pretrained unmarked");
    expect_after("from a later version", save, "model.pt", "plain unmarked");
}

static void test_stale_markers(void **state)
{
    (void)state;
    const char *save = "checkpoint-2/";
    expect(save, "~trainer_state.json !config.json !model.safetensors ~optimizer.pt",
           "trainer unfinished: waiting for a new trainer_state.json");
    expect(save, "!config.json !model.safetensors !trainer_state.json", "trainer complete");
    expect(save, "~model.safetensors ~trainer_state.json rng_state_1.pth", "trainer complete");
    expect(save, "~model.safetensors !trainer_state.json !rng_state_1.pth", "trainer complete");
    expect(save, "~?model.safetensors=zeros ~?trainer_state.json= !config.json",
           "trainer complete");
    expect(save, "~config.json !model.safetensors ~trainer_state.json", "trainer unmarked");
    expect(save, "~.metadata !__0_0.distcp", "dcp unfinished: waiting for a new");
    expect(save, "~.metadata ~__0_0.distcp notes.txt", "dcp complete");
    expect(save, "~config.json !" SHARD_1 " ~" SHARD_2 " ~" INDEX, "pretrained-shards unmarked");
    expect(save, "!config.json !" SHARD_1 " ~" SHARD_2 " ~" INDEX, "pretrained-shards unfinished");
}

static void test_temporary_files(void **state)
{
    (void)state;
    const char *save = "checkpoint-2/";
    expect(save, ".tmpAb12Cd " TRAINER_BODY " trainer_state.json", "trainer complete");
    expect(save, TRAINER_BODY " trainer_state.json .tmpAb12Cd", "trainer unfinished");
    expect(save, "a.pt b.pt.tmp c.pt", "plain unfinished: waiting for checkpoint-2/b.pt.tmp");
    expect(save, "b.pt.tmp a.pt b.pt", "plain unmarked");
    expect("ckpt_5.pt.tmp", "ckpt_5.pt.tmp<whole.pt", "plain unfinished");
    expect("tmp-checkpoint-5/", "model.pt", "plain unfinished");
}

static void test_pretrained(void **state)
{
    (void)state;
    const char *save = "step-2/";
    expect(save, "config.json " SHARD_1 " " SHARD_2 " " INDEX, "pretrained-shards complete");
    expect(save, "config.json " SHARD_1 " " SHARD_2, "pretrained-shards unfinished");
    expect(save, SHARD_1 " " INDEX, "pretrained-shards unfinished: waiting for step-2/" SHARD_2);
    expect(save, SHARD_1 " model.safetensors.index.json={\"weight", "pretrained-shards damaged");
    expect(save, "~" INDEX " !config.json model.safetensors", "pretrained unmarked");
    expect(save, SHARD_1 " model.safetensors.index.json={\"weight_map\":{\"a\":\"../x\"}}",
           "pretrained-shards complete");
}

static void test_saves_in_place(void **state)
{
    (void)state;
    const char *weights = "model.safetensors";
    expect(weights, weights, "plain complete");
    expect_after("trainer", weights, "config.json model.safetensors training_args.bin",
                 "pretrained unmarked");
    expect(weights, TRAINER_BODY, "trainer unmarked");
    expect(weights, "~trainer_state.json !config.json !model.safetensors", "trainer unmarked");
    expect("config.json", "config.json " SHARD_1, "pretrained-shards unfinished");
    expect("config.json", "config.json .tmpAb12Cd", "plain unfinished");
    expect("__0_0.distcp", "__0_0.distcp .metadata", "dcp complete");
    expect("mp_rank_00_model_states.pt", "mp_rank_00_model_states.pt", "deepspeed unmarked");
}

static void test_accelerate(void **state)
{
    (void)state;
    expect("checkpoint_0/", "model.safetensors optimizer.bin random_states_0.pkl",
           "accelerate unmarked");
    expect("checkpoint_0/", "model.safetensors optimizer.bin", "accelerate unfinished");
    expect("step_1/", "pytorch_model.bin optimizer.bin", "plain unmarked");
}

static void test_dcp(void **state)
{
    (void)state;
    const char *save = "step-2/";
    expect(save, "__0_0.distcp __1_0.distcp= .metadata", "dcp complete");
    expect(save, "__0_0.distcp .metadata.tmp", "dcp unfinished");
    expect(save, "__1_0.distcp .metadata", "dcp unfinished: waiting for step-2/__0_0.distcp");
    expect(save, "__0_0.distcp=short .metadata", "dcp damaged: step-2/__0_0.distcp has 5 of");
    expect(save, "__0_0.distcp .metadata=", "dcp damaged");
    expect(save, "__0_0.distcp __0.metadata __1_0.distcp __1.metadata", "dcp-per-rank complete");
    expect(save, "__0_0.distcp __0.metadata __1_0.distcp", "dcp-per-rank unfinished");
    expect(save, "model/__0_0.distcp model/.metadata", "plain unmarked");
}

static void test_lightning_directories(void **state)
{
    (void)state;
    const char *save = "epoch=0-step=2.ckpt/";
    expect(save, "__0_0.distcp .metadata meta.pt", "lightning-sharded complete");
    expect(save, "__0_0.distcp .metadata", "lightning-sharded unfinished: waiting for meta.pt");
    expect(save, "!__0_0.distcp !.metadata ~meta.pt", "lightning-sharded unfinished");
    expect_after("lightning-sharded", "my-step2.ckpt/", "__0_0.distcp .metadata",
                 "lightning-sharded unfinished");
    expect("my-step2.ckpt/", "__0_0.distcp .metadata", "dcp complete");
}

static void test_orbax(void **state)
{
    (void)state;
    expect("2/", "_CHECKPOINT_METADATA default/d/0a1b default/manifest.ocdbt", "orbax complete");
}

static void test_deepspeed(void **state)
{
    (void)state;
    const char *save = "global_step2/";
    expect(save, "mp_rank_00_model_states.pt /latest=global_step2", "deepspeed complete");
    expect(save, "/latest=global_step1 mp_rank_00_model_states.pt", "deepspeed unmarked");
    expect(save, "mp_rank_00_model_states.pt= /latest=global_step2", "deepspeed damaged");
}

static void test_megatron(void **state)
{
    (void)state;
    const char *save = "iter_0000020/";
    expect(save, "common.pt __0_0.distcp .metadata " TRACKER "20", "megatron complete");
    expect(save, "common.pt __0_0.distcp " TRACKER "20", "megatron unfinished");
    expect(save, "mp_rank_00/model_optim_rng.pt " TRACKER "20", "megatron complete");
    expect(save, TRACKER "10 common.pt", "megatron unfinished: waiting for latest_");
    expect(save, "common.pt", "megatron unmarked");
    expect(save, "common.pt " TRACKER "30", "megatron unmarked");
    expect(save, "common.pt " TRACKER "10", "megatron unmarked");
    expect(save, TRACKER "10 ~common.pt notes.txt", "megatron unmarked");
}

static void test_verl(void **state)
{
    (void)state;
    const char *save = "global_step_20/";
    expect(save, VERL_ACTOR " data.pt " TRACKER "20", "verl complete");
    expect(save, TRACKER "9 " VERL_ACTOR, "verl unfinished: waiting for latest_");
    expect(save, VERL_ACTOR, "verl unmarked");
    expect(save, TRACKER "100 " VERL_ACTOR, "verl unmarked");
}

static void test_nemo(void **state)
{
    (void)state;
    const char *paths = "weights/common.pt weights/__0_0.distcp weights/.metadata context/io.json";
    g_autofree char *bracketed = g_strconcat(paths, " /m-step=2-last-unfinished", NULL);
    expect("m-step=2-last/", paths, "nemo complete");
    expect("m-step=2-last/", bracketed, "nemo unfinished: m-step=2-last-unfinished is still there");
    expect("m-step=2.ckpt", "m-step=2-unfinished m-step=2.ckpt", "plain unfinished");
}

static void test_ray(void **state)
{
    (void)state;
    expect(RAY_LATE "/", "model.pt " RAY_SNAPSHOT(RAY_LATE), "ray complete");
    expect(RAY_LATE "/", RAY_SNAPSHOT(RAY_EARLY) " model.pt", "ray unfinished");
    expect(RAY_EARLY "/", "model.pt " RAY_SNAPSHOT(RAY_LATE), "ray unmarked");
}

static void test_tensorflow(void **state)
{
    (void)state;
    const char *data = "ckpt-3.data-00000-of-00001";
    expect(data, "ckpt-3.data-00000-of-00001 ckpt-3.index", "tensorflow complete");
    expect(data, data, "tensorflow unfinished");
}

static void test_plain_saves(void **state)
{
    (void)state;
    expect("ckpt_2.pt", "ckpt_2.pt", "plain complete");
    expect("step2_rank0.pt", "step2_rank0.pt", "plain unmarked");
    expect("step2_0.pt", "step2_0.pt step2_1.pt", "plain unmarked");
    expect("step2_0.pt", "step2_0.pt step2_1.pt=", "plain damaged: step2_1.pt is empty");
    expect("step-2/", "model.pt", "plain unmarked");
    expect("step-2/", "a\033b.pt=", "plain damaged: step-2/a\\");
}

static void expect_best(const char *description, const char *name, const char *expected)
{
    scene_make(description);
    auto_inspection struct inspection inspection = {0};
    scene_inspect(name, NULL, &inspection);
    g_autofree char *best = scene_join(inspection.best);
    assert_string_equal(best, expected);
}

static void test_best(void **state)
{
    (void)state;
    const char *ranking = "epoch=0-step=2.ckpt epoch=0-step=3.ckpt";
    expect_best("last.ckpt<ranked.ckpt", "last.ckpt", ranking);
    expect_best("~last.ckpt<ranked.ckpt", "last.ckpt", ranking);
    expect_best("~?last.ckpt<ranked.ckpt", "last.ckpt", "");
    expect_best("last.ckpt<foldered.ckpt", "last.ckpt", "step=2-val step=3-val");
    expect_best("last.ckpt<unranked.ckpt", "last.ckpt", "");
    expect_best("~step9/trainer_state.json={\"best_model_checkpoint\":\"/a/checkpoint-4/\"}",
                "step9", "checkpoint-4");
    expect_best("step9/trainer_state.json={\"best_model_checkpoint\":null}", "step9", "");
    expect_best("step9/trainer_state.json={\"best_model_checkpoint\":\"..\"}", "step9", "");
}

static void test_marker_is_reported_by_path(void **state)
{
    (void)state;
    scene_make("step-2/__0_0.distcp step-2/.metadata");
    auto_inspection struct inspection inspection = {0};
    scene_inspect("step-2", NULL, &inspection);
    assert_string_equal(inspection.marker, "step-2/.metadata");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCENE_TEST(test_trainer),
        SCENE_TEST(test_trainer_with_nested_saves),
        SCENE_TEST(test_the_previous_save_says_what_to_wait_for),
        SCENE_TEST(test_stale_markers),
        SCENE_TEST(test_temporary_files),
        SCENE_TEST(test_pretrained),
        SCENE_TEST(test_saves_in_place),
        SCENE_TEST(test_accelerate),
        SCENE_TEST(test_dcp),
        SCENE_TEST(test_lightning_directories),
        SCENE_TEST(test_orbax),
        SCENE_TEST(test_deepspeed),
        SCENE_TEST(test_megatron),
        SCENE_TEST(test_verl),
        SCENE_TEST(test_nemo),
        SCENE_TEST(test_ray),
        SCENE_TEST(test_tensorflow),
        SCENE_TEST(test_plain_saves),
        SCENE_TEST(test_best),
        SCENE_TEST(test_marker_is_reported_by_path),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
