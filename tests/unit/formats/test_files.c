#include <string.h>
#include <sys/stat.h>

#include "formats/document.h"
#include "formats/pickle.h"
#include "formats/pointer.h"
#include "tests/unit/formats/scene.h"

#define TORCH "step1.pt"
#define SAFETENSORS "step1.safetensors"
#define SB3_START "data pytorch_variables.pth policy.pth"

static enum verdict verdict_of(const char *name)
{
    auto_inspection struct inspection inspection = {0};
    scene_inspect(name, NULL, &inspection);
    return inspection.verdict;
}

static enum verdict verdict_of_real(const char *file)
{
    g_autofree char *description = g_strconcat(TORCH "<", file, NULL);
    scene_make(description);
    return verdict_of(TORCH);
}

static void write_safetensors(const char *header, size_t data_length)
{
    uint64_t length = GUINT64_TO_LE(strlen(header));
    g_autofree char *data = g_strnfill(data_length, 'x');
    g_autoptr(GString) file = g_string_new_len((const char *)&length, sizeof length);
    g_string_append(g_string_append(file, header), data);
    scene_write(SAFETENSORS, file->str, file->len);
}

static void test_what_torch_writes(void **state)
{
    (void)state;
    assert_int_equal(verdict_of_real("whole.pt"), VERDICT_COMPLETE);
    assert_int_equal(verdict_of_real("protocol5.pt"), VERDICT_COMPLETE);
    assert_int_equal(verdict_of_real("no_crc.pt"), VERDICT_COMPLETE);
    assert_int_equal(verdict_of_real("ranked.ckpt"), VERDICT_COMPLETE);
    assert_int_equal(verdict_of_real("legacy.pt"), VERDICT_UNMARKED);
    assert_int_equal(verdict_of_real("interrupted.pt"), VERDICT_DAMAGED);
    assert_int_equal(verdict_of_real("unpicklable.pt"), VERDICT_DAMAGED);
}

static void expect_damage_at_every_length(const char *name, const char *real, int64_t shortest)
{
    g_autoptr(GBytes) whole = scene_real_file(real);
    scene_write(name, g_bytes_get_data(whole, NULL), g_bytes_get_size(whole));
    assert_int_equal(verdict_of(name), VERDICT_COMPLETE);
    for (int64_t length = (int64_t)g_bytes_get_size(whole) - 1; length >= 0; length--) {
        scene_truncate(name, length);
        bool recognisable = length >= shortest || length == 0;
        assert_int_equal(verdict_of(name), recognisable ? VERDICT_DAMAGED : VERDICT_UNMARKED);
    }
}

static void test_files_cut_at_any_byte_are_damaged(void **state)
{
    (void)state;
    expect_damage_at_every_length(TORCH, "whole.pt", 4);
    expect_damage_at_every_length(SAFETENSORS, "whole.safetensors", 8);
}

static void expect_zip(const char *name, const char *entries, enum verdict expected)
{
    g_autoptr(GBytes) inner = scene_real_file("whole.pt");
    scene_write_zip(name, entries, inner);
    assert_int_equal(verdict_of(name), expected);
}

static void test_zips_that_were_closed_early(void **state)
{
    (void)state;
    expect_zip("ppo.zip", SB3_START " _stable_baselines3_version", VERDICT_COMPLETE);
    expect_zip("ppo.zip", SB3_START, VERDICT_DAMAGED);
    expect_zip("ppo.zip", SB3_START " notes.txt", VERDICT_UNMARKED);
    expect_zip("ppo.zip", "policy.pth", VERDICT_UNMARKED);
    expect_zip("a.keras", "metadata.json config.json model.weights.h5", VERDICT_COMPLETE);
    expect_zip("a.keras", "metadata.json config.json", VERDICT_DAMAGED);
    expect_zip("a.zip", "metadata.json config.json", VERDICT_UNMARKED);
    expect_zip("model.npz", "w.npy", VERDICT_UNMARKED);
    const char no_entries[22] = "PK\5\6";
    scene_write("ppo.zip", no_entries, sizeof no_entries);
    assert_int_equal(verdict_of("ppo.zip"), VERDICT_DAMAGED);
}

/* Each entry is itself a zip, so some cuts leave a file that ends as a zip does. */
static void test_zips_cut_at_any_byte_are_damaged(void **state)
{
    (void)state;
    static const char *const names[] = {"best_model.zip", "a.keras", "model.npz"};
    for (size_t i = 0; i < G_N_ELEMENTS(names); i++) {
        expect_zip(names[i], "policy.pth", VERDICT_UNMARKED);
        struct stat status;
        assert_int_equal(fstatat(scene_fd(), names[i], &status, 0), 0);
        for (int64_t length = status.st_size - 1; length >= 0;
             length = length == 4 ? 0 : length - 1) {
            scene_truncate(names[i], length);
            assert_int_equal(verdict_of(names[i]), VERDICT_DAMAGED);
        }
    }
}

static void test_pickles_that_cannot_be_read_are_not_damage(void **state)
{
    (void)state;
    scene_write_torch_zip(TORCH, "\x80\x02N.", 4);
    assert_int_equal(verdict_of(TORCH), VERDICT_COMPLETE);
    scene_write_torch_zip(TORCH, "\x80\x09N.", 4);
    assert_int_equal(verdict_of(TORCH), VERDICT_UNMARKED);
    g_autofree char *huge = g_malloc0(PICKLE_MAX_SIZE + 1);
    scene_write_torch_zip(TORCH, huge, PICKLE_MAX_SIZE + 1);
    assert_int_equal(verdict_of(TORCH), VERDICT_UNMARKED);
    scene_write_torch_zip(TORCH, "\x80\x02N", 3);
    assert_int_equal(verdict_of(TORCH), VERDICT_DAMAGED);
}

static void test_safetensors_grown_but_not_filled(void **state)
{
    (void)state;
    const char *header = "{\"w\":{\"data_offsets\":[0,1000000]}}";
    int64_t size = (int64_t)(8 + strlen(header) + 1000000);
    write_safetensors(header, 1000000);
    assert_int_equal(verdict_of(SAFETENSORS), VERDICT_COMPLETE);
    write_safetensors(header, 1000);
    scene_truncate(SAFETENSORS, size);
    assert_int_equal(verdict_of(SAFETENSORS), VERDICT_DAMAGED);
    scene_truncate(SAFETENSORS, 0);
    scene_truncate(SAFETENSORS, size);
    assert_int_equal(verdict_of(SAFETENSORS), VERDICT_DAMAGED);
}

static void test_odd_safetensors_are_not_damage(void **state)
{
    (void)state;
    scene_make(SAFETENSORS "=some-other-format");
    assert_int_equal(verdict_of(SAFETENSORS), VERDICT_UNMARKED);
    write_safetensors("{\"w\":{\"data_offsets\":[0,4]}}", 5);
    assert_int_equal(verdict_of(SAFETENSORS), VERDICT_UNMARKED);
    write_safetensors("{\"w\":{\"data_offsets\":[0,-4]}}", 4);
    assert_int_equal(verdict_of(SAFETENSORS), VERDICT_UNMARKED);

    g_autofree char *brackets = g_strnfill(1000000, '[');
    g_autofree char *deep = g_strconcat("{\"w\":", brackets, "}", NULL);
    write_safetensors(deep, 4);
    assert_int_equal(verdict_of(SAFETENSORS), VERDICT_UNMARKED);
    g_autofree char *padding = g_strnfill(DOCUMENT_MAX_JSON_SIZE, ' ');
    g_autofree char *wide = g_strconcat("{}", padding, NULL);
    write_safetensors(wide, 0);
    assert_int_equal(verdict_of(SAFETENSORS), VERDICT_UNMARKED);
}

static void test_best_is_found_in_a_history_too_long_to_parse(void **state)
{
    (void)state;
    g_autofree char *history = g_strnfill(DOCUMENT_MAX_JSON_SIZE, ' ');
    g_autofree char *text =
        g_strconcat("{\"best_model_checkpoint\": \"run/checkpoint-4\"", history, "}", NULL);
    scene_make("checkpoint-9/model.safetensors");
    scene_write("checkpoint-9/trainer_state.json", text, strlen(text));
    auto_inspection struct inspection inspection = {0};
    scene_inspect("checkpoint-9", NULL, &inspection);
    assert_int_equal(inspection.verdict, VERDICT_COMPLETE);
    assert_int_equal(inspection.best->len, 1);
    assert_string_equal(inspection.best->pdata[0], "checkpoint-4");
}

/* scene_inspect() asserts that the inspection itself succeeds, and the sanitizers watch it. */
static void test_corrupt_bytes_always_get_a_verdict(void **state)
{
    (void)state;
    static const char *const files[][3] = {
        {TORCH, TORCH, "no_crc.pt"},
        {SAFETENSORS, SAFETENSORS, "whole.safetensors"},
        {"step-1", "step-1/.metadata", "dcp/.metadata"},
    };
    g_autoptr(GRand) dice = g_rand_new_with_seed(1);
    scene_make("step-1/__0_0.distcp");
    for (size_t i = 0; i < G_N_ELEMENTS(files); i++) {
        g_autoptr(GBytes) whole = scene_real_file(files[i][2]);
        size_t size = g_bytes_get_size(whole);
        unsigned noticed = 0;
        for (int round = 0; round < 500; round++) {
            g_autofree char *data = g_memdup2(g_bytes_get_data(whole, NULL), size);
            for (int flips = 0; flips <= round % 4; flips++)
                data[g_rand_int_range(dice, 0, (int)size)] = (char)g_rand_int(dice);
            scene_write(files[i][1], data, size);
            noticed += verdict_of(files[i][0]) != VERDICT_COMPLETE;
        }
        assert_true(noticed > 0);
    }
}

static void expect_targets(const char *name, const char *text, const char *expected)
{
    g_autoptr(GBytes) bytes = g_bytes_new(text, strlen(text));
    g_autoptr(GPtrArray) targets = pointer_targets(name, bytes);
    g_autofree char *found = scene_join(targets);
    assert_string_equal(found, expected);
}

static void test_pointer_targets(void **state)
{
    (void)state;
    expect_targets("latest", "global_step5", "global_step5");
    expect_targets("latest", "\xef\xbb\xbf global_step5\r\n\r\n", "global_step5");
    expect_targets("latest", "../other", "");
    expect_targets("latest", "..", "");
    expect_targets("latest", "two\nlines", "");
    expect_targets("latest", "", "");
    expect_targets("latest_checkpointed_iteration.txt", "500\n", "iter_0000500");
    expect_targets("latest_checkpointed_iteration.txt", "release", "release");
    expect_targets("latest_checkpointed_iteration.txt", "-1", "");
    expect_targets("checkpoint",
                   "model_checkpoint_path: \"/run/ckpt-3\"\r\n"
                   "all_model_checkpoint_paths: \"caf\\303\\251-1\"\n"
                   "all_model_checkpoint_paths: \"ckpt-2\"\n"
                   "all_model_checkpoint_paths: \"ckpt-3\"\n"
                   "last_preserved_timestamp: 1.5\n",
                   "ckpt-3.index ckpt-2.index caf\xc3\xa9-1.index");
    expect_targets("checkpoint_manager_snapshot.json",
                   "{\"checkpoint_results\": [{\"checkpoint_dir_name\": \"a\", \"metrics\": "
                   "{\"loss\": NaN}}, {\"checkpoint_dir_name\": \"b\"}, 7], "
                   "\"latest_checkpoint_result\": {\"checkpoint_dir_name\": \"a\"}}",
                   "a b");
    expect_targets("checkpoint_manager_snapshot.json", "{\"checkpoint_res", "");
    expect_targets("notes", "global_step5", "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCENE_TEST(test_what_torch_writes),
        SCENE_TEST(test_files_cut_at_any_byte_are_damaged),
        SCENE_TEST(test_zips_that_were_closed_early),
        SCENE_TEST(test_zips_cut_at_any_byte_are_damaged),
        SCENE_TEST(test_pickles_that_cannot_be_read_are_not_damage),
        SCENE_TEST(test_safetensors_grown_but_not_filled),
        SCENE_TEST(test_odd_safetensors_are_not_damage),
        SCENE_TEST(test_best_is_found_in_a_history_too_long_to_parse),
        SCENE_TEST(test_corrupt_bytes_always_get_a_verdict),
        SCENE_TEST(test_pointer_targets),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
