/* What store.h promises, of every store.
 *
 *   test_contract [dir|s3 [PATTERN]]
 *
 * S3 needs CKPTFS_TEST_S3_ENDPOINT, an existing CKPTFS_TEST_S3_BUCKET and credentials. Each test
 * leaves its objects under a new prefix. CKPTFS_TEST_TIMEOUT shortens the store's patience.
 * CKPTFS_TEST_SSE is `s3` or a KMS key. With CKPTFS_TEST_PROBE, it probes first, as a mount does.
 */
#include "tests/unit/store/fixture.h"

#include <fcntl.h>
#include <string.h>

#include "backends/s3/internal.h"
#include "base/file.h"
#include "base/parallel.h"
#include "base/token.h"

#define PART (5 * MIB)
#define MANY 1030

static bool on_s3;
static struct store_config config;
static char location[4096];
static _Atomic unsigned faults;

static void count_fault(void *context G_GNUC_UNUSED, const char *message)
{
    faults += *message != '\0';
}

static void open_store(void)
{
    close_store();
    assert_ok(store_open(&config, &store, &error));
    store->on_fault = count_fault;
    faults = 0;
    if (g_getenv("CKPTFS_TEST_PROBE"))
        assert_ok(store->ops->probe(store, "probe", false, &error));
}

static int setup(void **state)
{
    static char *tags[] = {"team=ml ops", "run=a+b=c", NULL};
    if (scratch_setup(state) < 0)
        return -1;
    if (on_s3)
        g_snprintf(location, sizeof location, "s3://%s/a prefix/%s",
                   g_getenv("CKPTFS_TEST_S3_BUCKET"), token_new().text);
    else
        g_strlcpy(location, scratch_path("archive"), sizeof location);
    config = (struct store_config){
        .location = location,
        .endpoint = g_getenv("CKPTFS_TEST_S3_ENDPOINT"),
        .timeout = g_ascii_strtoll(g_getenv("CKPTFS_TEST_TIMEOUT") ?: "30", NULL, 10) * SECOND,
        .tags = tags,
    };
    const char *encryption = g_getenv("CKPTFS_TEST_SSE");
    if (on_s3 && g_strcmp0(encryption, "s3") == 0)
        config.encryption = STORE_SSE_S3;
    else if (on_s3 && encryption)
        g_strlcpy(config.kms_key, encryption, sizeof config.kms_key);
    open_store();
    return 0;
}

static int teardown(void **state)
{
    assert_int_equal(faults, store->retries);
    return scratch_teardown(state);
}

static void test_check(void **state G_GNUC_UNUSED)
{
    assert_ok(store->ops->check(store, &error));
    assert_listing("", "");
}

static void test_missing_key(void **state G_GNUC_UNUSED)
{
    GBytes *data = NULL;
    char byte;
    assert_result(head_result("no/key"), -ENOENT);
    assert_result(store->ops->get(store, "no/key", 10, &data, NULL, &error), -ENOENT);
    assert_result(read_range("no/key", NULL, 0, 1, &byte), -ENOENT);
    assert_result(store->ops->copy(store, "no/key", 1, "copy", NULL, NULL, &error), -ENOENT);
    assert_ok(store->ops->remove(store, "no/key", NULL, &error));
    assert_ok(store->ops->remove(store, "no/key", "0123", &error));
}

static void test_put_and_get(void **state G_GNUC_UNUSED)
{
    g_autofree char *written = NULL;
    assert_ok(put_text("run/log", "hello", &(struct store_write){.note = "mode=644"}, &written));
    auto_object struct store_object object = {0};
    assert_ok(store->ops->head(store, "run/log", &object, &error));
    assert_string_equal(object.key, "run/log");
    assert_string_equal(object.etag, written);
    assert_string_equal(object.note, "mode=644");
    assert_int_equal(object.size, 5);
    assert_in_range(object.modified, clock_wall() - HOUR, clock_wall() + HOUR);
    assert_false(object.cold);
    assert_result(head_result("run"), -ENOENT);

    g_autoptr(GBytes) data = NULL;
    g_autofree char *read = NULL;
    assert_result(store->ops->get(store, "run/log", 4, &data, &read, &error), -EFBIG);
    assert_ok(store->ops->get(store, "run/log", 5, &data, &read, &error));
    assert_memory_equal(g_bytes_get_data(data, NULL), "hello", 5);
    assert_string_equal(read, written);
    assert_true(store->bytes_sent >= 5 && store->bytes_received >= 5 && store->requests >= 5);

    g_autofree char *rewritten = NULL;
    assert_ok(put_text("run/log", "HELLO", NULL, &rewritten));
    assert_string_not_equal(rewritten, written);
    assert_note("run/log", NULL);
    assert_ok(put_text("run/log", "", NULL, NULL));
    assert_text("run/log", "");
}

static void test_notes(void **state G_GNUC_UNUSED)
{
    g_autofree char *longest = g_strnfill(1800, 'n');
    const char *notes[] = {"{\"a\": \"b  c\", \"d\": \"%41+\\\"}", " padded ", "%41", "", longest};
    for (size_t i = 0; i < G_N_ELEMENTS(notes); i++) {
        assert_ok(put_text("key", "x", &(struct store_write){.note = notes[i]}, NULL));
        assert_note("key", notes[i]);
    }
    g_autofree char *too_long = g_strnfill(1801, 'n');
    assert_result(put_text("key", "x", &(struct store_write){.note = too_long}, NULL), -EINVAL);
    assert_result(put_text("key", "x", &(struct store_write){.note = "a\r\nb: c"}, NULL), -EINVAL);
}

static void test_odd_keys(void **state G_GNUC_UNUSED)
{
    const char *names[] = {"step=5",     "a b",   "a+b",       "100%",      "%2F", "é模型🙂",
                           "a&b<c>\"d'", "q?x#y", "tab\there", "line\nend", "...", "~*:;,@$[]"};
    for (size_t i = 0; i < G_N_ELEMENTS(names); i++) {
        g_autofree char *directory = g_strdup_printf("%zu/%s", i, names[i]);
        g_autofree char *key = g_strdup_printf("%s/%s", directory, names[i]);
        g_autofree char *top = g_strdup_printf("%zu", i);
        g_autofree char *entry = g_strconcat(names[i], "/", NULL);
        assert_ok(put_text(key, names[i], NULL, NULL));
        assert_text(key, names[i]);
        assert_listing(top, entry);
        assert_listing(directory, key);
        assert_ok(store->ops->copy(store, key, strlen(names[i]), "copy", NULL, NULL, &error));
        assert_text("copy", names[i]);
        assert_ok(store->ops->remove(store, key, NULL, &error));
        assert_listing(top, "");
    }
    const char *refused[] = {"", "/a", "a/", "a//b", "../a", "a/./b", "\xff"};
    for (size_t i = 0; i < G_N_ELEMENTS(refused); i++)
        assert_result(put_text(refused[i], "x", NULL, NULL), -EINVAL);
}

static int refuse_bytes(void *context G_GNUC_UNUSED, uint64_t position G_GNUC_UNUSED,
                        const void *data G_GNUC_UNUSED, size_t length G_GNUC_UNUSED)
{
    return -ENOSPC;
}

static void test_ranges(void **state G_GNUC_UNUSED)
{
    size_t size = 2 * MIB + 17;
    g_autofree char *data = patterned(size);
    g_autofree char *buffer = g_malloc(size);
    g_autofree char *etag = NULL;
    struct store_body body = body_of(data, size);
    assert_ok(store->ops->put(store, "key", &body, NULL, &etag, &error));

    const size_t ranges[][2] = {{0, size}, {0, 1}, {size - 1, 1}, {12345, MIB + 1}};
    for (size_t i = 0; i < G_N_ELEMENTS(ranges); i++) {
        memset(buffer, 0x55, size);
        assert_ok(read_range("key", i % 2 ? etag : NULL, ranges[i][0], ranges[i][1], buffer));
        assert_true(memcmp(buffer, data + ranges[i][0], ranges[i][1]) == 0);
    }
    assert_result(read_range("key", NULL, size - 1, 2, buffer), -ESTALE);
    assert_result(read_range("key", NULL, size, 1, buffer), -ESTALE);
    assert_result(store->ops->read(store, "key", NULL, 0, size, refuse_bytes, NULL, &error),
                  -ENOSPC);

    assert_ok(put_text("key", "other", NULL, NULL));
    assert_result(read_range("key", etag, 0, 1, buffer), -ESTALE);
    assert_ok(put_text("key", "", NULL, NULL));
    assert_result(read_range("key", NULL, 0, 1, buffer), -ESTALE);
}

static void test_bodies_are_checked(void **state G_GNUC_UNUSED)
{
    size_t size = MIB + 5;
    g_autofree char *data = patterned(size);
    auto_close int fd = open(scratch_path("source"), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    assert_ok(file_write_exactly(fd, data, size, 100));
    struct store_body body = {NULL, fd, 100, size, body_of(data, size).crc32c, NULL};
    assert_ok(store->ops->put(store, "key", &body, NULL, NULL, &error));

    const struct store_body bad[] = {
        {NULL, fd, 100, size, body.crc32c ^ 1, NULL},
        {NULL, fd, 101, size, body.crc32c, NULL},
        {"abc", .length = 3, .crc32c = 1},
        {"", .crc32c = 1},
    };
    for (size_t i = 0; i < G_N_ELEMENTS(bad); i++)
        assert_result(store->ops->put(store, "key", &bad[i], NULL, NULL, &error), -EBADMSG);
    assert_holds("key", data, size);
}

static void test_conditions(void **state G_GNUC_UNUSED)
{
    const struct store_write if_absent = {.if_absent = true};
    g_autofree char *first = NULL;
    g_autofree char *second = NULL;
    assert_ok(put_text("key", "one", &if_absent, &first));
    assert_result(put_text("key", "two", &if_absent, NULL), -ESTALE);
    const struct store_write if_first = {.if_match = first};
    assert_ok(put_text("key", "two", &if_first, &second));
    assert_result(put_text("key", "six", &if_first, NULL), -ESTALE);
    assert_result(store->ops->remove(store, "key", first, &error), -ESTALE);
    assert_text("key", "two");

    assert_ok(store->ops->remove(store, "key", second, &error));
    assert_result(put_text("key", "ten", &(struct store_write){.if_match = second}, NULL), -ESTALE);
    assert_result(head_result("key"), -ENOENT);
}

static int add_one(void *context G_GNUC_UNUSED, size_t index G_GNUC_UNUSED, struct error *failure)
{
    return increment("counter", failure);
}

static void test_racing_writers(void **state G_GNUC_UNUSED)
{
    assert_ok(put_text("counter", "000", NULL, NULL));
    assert_ok(parallel_run(32, 8, add_one, NULL, &error));
    assert_text("counter", "032");
}

static void test_listing(void **state G_GNUC_UNUSED)
{
    g_autofree char *etag = NULL;
    const char *keys[] = {"b", "a/x", "a-1/y/z", "a.txt", ".ckptfs/records/r", "ab/c"};
    for (size_t i = 0; i < G_N_ELEMENTS(keys); i++)
        assert_ok(put_text(keys[i], "data", NULL, i == 1 ? &etag : NULL));
    assert_listing("", ".ckptfs/|a/|a-1/|ab/|a.txt|b");
    assert_listing(".ckptfs", "records/");
    assert_listing("b", "");
    assert_listing("nothing/here", "");

    g_autoptr(GPtrArray) objects = store_object_array_new();
    g_autoptr(GPtrArray) directories = g_ptr_array_new_with_free_func(g_free);
    assert_ok(store->ops->list(store, "a", objects, directories, &error));
    assert_int_equal(objects->len, 1);
    const struct store_object *object = objects->pdata[0];
    assert_string_equal(object->key, "a/x");
    assert_string_equal(object->etag, etag);
    assert_int_equal(object->size, 4);
    assert_in_range(object->modified, clock_wall() - HOUR, clock_wall() + HOUR);

    assert_ok(store->ops->remove(store, "a-1/y/z", NULL, &error));
    assert_ok(store->ops->remove(store, ".ckptfs/records/r", NULL, &error));
    assert_listing("", "a/|ab/|a.txt|b");
}

static void add_size(void *sizes, const struct store_item *item)
{
    assert_int_equal(item->storage, STORE_STANDARD);
    assert_in_range(item->modified, clock_wall() - HOUR, clock_wall() + HOUR);
    g_hash_table_insert(sizes, g_strdup(item->key), GSIZE_TO_POINTER(item->size));
}

static GHashTable *scan_sizes(const char *directory)
{
    GHashTable *sizes = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    assert_ok(store->ops->scan(store, directory, add_size, sizes, &error));
    return sizes;
}

static void test_scan(void **state G_GNUC_UNUSED)
{
    const char *keys[] = {"a/x +y", "a/b/c/d", "ab/c", "top"};
    for (size_t i = 0; i < G_N_ELEMENTS(keys); i++)
        assert_ok(put_text(keys[i], keys[i], NULL, NULL));
    g_autoptr(GHashTable) all = scan_sizes("");
    g_autoptr(GHashTable) below = scan_sizes("a");
    g_autoptr(GHashTable) none = scan_sizes("nothing");
    for (size_t i = 0; i < G_N_ELEMENTS(keys); i++)
        assert_int_equal(GPOINTER_TO_SIZE(g_hash_table_lookup(all, keys[i])), strlen(keys[i]));
    assert_int_equal(g_hash_table_size(all), G_N_ELEMENTS(keys));
    assert_int_equal(g_hash_table_size(below), 2);
    assert_int_equal(g_hash_table_size(none), 0);
}

/* A key that ends in a space cannot go in a batch, and must not take its neighbour along. */
static void test_remove_all(void **state G_GNUC_UNUSED)
{
    const char *const endings[] = {" <&>'\"\u00e9+%20", " "};
    assert_ok(put_text("many/0", "stays", NULL, NULL));
    for (size_t i = 0; i < G_N_ELEMENTS(endings); i++) {
        g_autoptr(GPtrArray) keys = g_ptr_array_new_with_free_func(g_free);
        for (int number = 0; number < 20; number++) {
            g_ptr_array_add(keys, g_strdup_printf("many/%d%s", number, endings[i]));
            assert_ok(number == 9 ? 0 : put_text(keys->pdata[number], "goes", NULL, NULL));
        }
        assert_ok(store_remove_all(store, keys, &error));
        assert_listing("many", "many/0");
    }
}

static void test_restore_of_a_warm_object(void **state G_GNUC_UNUSED)
{
    assert_ok(put_text("key", "data", NULL, NULL));
    assert_ok(store->ops->restore(store, "key", 1, STORE_TIER_BULK, &error));
    assert_result(store->ops->restore(store, "missing", 1, STORE_TIER_BULK, &error), -ENOENT);
}

static int put_numbered(void *context G_GNUC_UNUSED, size_t index, struct error *failure)
{
    g_autofree char *key = g_strdup_printf("many/a+ %04zu%s", index, index < 20 ? "/x" : "");
    struct store_body body = body_of("", 0);
    return store->ops->put(store, key, &body, NULL, NULL, failure);
}

static void test_paging(void **state G_GNUC_UNUSED)
{
    assert_ok(parallel_run(MANY, 16, put_numbered, NULL, &error));
    g_autoptr(GString) expected = g_string_new("");
    for (int i = 0; i < MANY; i++)
        g_string_append_printf(expected, i < 20 ? "%sa+ %04d/" : "%smany/a+ %04d", i ? "|" : "", i);
    assert_listing("many", expected->str);
    g_autoptr(GHashTable) sizes = scan_sizes("many");
    assert_int_equal(g_hash_table_size(sizes), MANY);
}

static void test_copy(void **state G_GNUC_UNUSED)
{
    g_autofree char *etag = NULL;
    const struct store_write write = {.note = "new", .if_absent = true};
    assert_ok(put_text("from", "data", &(struct store_write){.note = "old"}, NULL));
    assert_result(store->ops->copy(store, "from", 5, "to/key", &write, &etag, &error), -ESTALE);
    assert_ok(store->ops->copy(store, "from", 4, "to/key", &write, &etag, &error));
    assert_result(store->ops->copy(store, "from", 4, "to/key", &write, NULL, &error), -ESTALE);
    assert_note("to/key", "new");
    assert_note("from", "old");

    struct store_write again = {.if_match = "0123"};
    assert_result(store->ops->copy(store, "from", 4, "to/key", &again, NULL, &error), -ESTALE);
    again.if_match = etag;
    assert_ok(store->ops->copy(store, "from", 4, "to/key", &again, NULL, &error));
    assert_note("to/key", NULL);
    assert_ok(store->ops->copy(store, "from", 4, "from", &(struct store_write){.note = "self"},
                               NULL, &error));
    assert_note("from", "self");
    assert_ok(put_text("from", "else", NULL, NULL));
    assert_text("to/key", "data");
}

static void test_large_copy(void **state G_GNUC_UNUSED)
{
    if (on_s3)
        ((struct s3_store *)store)->max_single_copy = ((struct s3_store *)store)->copy_part_size =
            PART;
    size_t size = 2 * PART + 3;
    g_autofree char *data = patterned(size);
    struct store_body body = body_of(data, size);
    assert_ok(store->ops->put(store, "from", &body, NULL, NULL, &error));
    uint64_t sent = store->bytes_sent;
    assert_ok(store->ops->copy(store, "from", size, "to", &(struct store_write){.note = "n"}, NULL,
                               &error));
    assert_int_equal(store->bytes_sent - sent, store_relays_copies(store) ? size : 0);
    assert_holds("to", data, size);
    assert_note("to", "n");
}

static int send_part(const char *key, const char *upload, unsigned number, const char *data,
                     size_t length, struct store_part *part)
{
    struct store_body body = body_of(data, length);
    g_clear_pointer(&part->etag, g_free);
    *part = (struct store_part){.length = length, .crc32c = body.crc32c};
    return store->ops->upload_part(store, key, upload, number, PART, &body, &part->etag, &error);
}

static void test_multipart(void **state G_GNUC_UNUSED)
{
    const char *key = "run 1/step=5+é";
    size_t size = 2 * PART + 7;
    g_autofree char *data = patterned(size);
    g_autofree char *upload = NULL;
    struct store_part parts[3] = {0};
    assert_ok(store->ops->upload_begin(store, key, &(struct store_write){.note = "a note"}, &upload,
                                       &error));
    assert_ok(send_part(key, upload, 3, data, 1000, &parts[2]));
    assert_ok(send_part(key, upload, 1, data, PART, &parts[0]));
    assert_listing("", "");

    open_store();
    assert_ok(send_part(key, upload, 3, data + 2 * PART, 7, &parts[2]));
    assert_ok(send_part(key, upload, 2, data + PART, PART, &parts[1]));
    g_autofree char *etag = NULL;
    assert_ok(store->ops->upload_finish(store, key, upload, parts, 3,
                                        &(struct store_write){.if_absent = true}, &etag, &error));
    assert_holds(key, data, size);
    assert_note(key, "a note");
    char byte;
    assert_ok(read_range(key, etag, PART, 1, &byte));
    for (size_t i = 0; i < G_N_ELEMENTS(parts); i++)
        g_free(parts[i].etag);
}

static void test_multipart_refusals(void **state G_GNUC_UNUSED)
{
    g_autofree char *upload = NULL;
    struct store_part part = {0};
    assert_ok(store->ops->upload_begin(store, "key", NULL, &upload, &error));
    assert_result(send_part("key", upload, 0, "new", 3, &part), -EINVAL);
    struct store_body bad = {"new", .length = 3};
    assert_result(store->ops->upload_part(store, "key", upload, 1, PART, &bad, &part.etag, &error),
                  -EBADMSG);
    struct store_part unsent = {"0123", 3, body_of("new", 3).crc32c};
    assert_result(store->ops->upload_finish(store, "key", upload, &unsent, 1, NULL, NULL, &error),
                  -ENOENT);

    assert_ok(send_part("key", upload, 1, "new", 3, &part));
    assert_ok(put_text("key", "old", NULL, NULL));
    const struct store_write conditions[] = {{.if_match = "0123"}, {.if_absent = true}};
    for (size_t i = 0; i < G_N_ELEMENTS(conditions); i++)
        assert_result(
            store->ops->upload_finish(store, "key", upload, &part, 1, &conditions[i], NULL, &error),
            -ESTALE);
    assert_text("key", "old");
    g_free(part.etag);
}

static void test_abort(void **state G_GNUC_UNUSED)
{
    const char *keys[] = {"a +b", "a +b", "a +b", "a +b2"};
    char *uploads[4];
    struct store_part part = {0};
    assert_ok(put_text("a +b", "kept", NULL, NULL));
    for (size_t i = 0; i < G_N_ELEMENTS(keys); i++)
        assert_ok(store->ops->upload_begin(store, keys[i], NULL, &uploads[i], &error));
    assert_ok(store->ops->upload_abort(store, "a +b", uploads[0], &error));
    assert_ok(store->ops->upload_abort(store, "a +b", uploads[0], &error));
    assert_ok(store->ops->upload_abort(store, "a +b", "", &error));
    assert_ok(send_part("a +b", uploads[1], 1, "x", 1, &part));

    assert_ok(store->ops->upload_abort(store, "a +b", NULL, &error));
    for (size_t i = 0; i < G_N_ELEMENTS(keys); i++) {
        assert_result(send_part(keys[i], uploads[i], 1, "x", 1, &part), i < 3 ? -ENOENT : 0);
        g_free(uploads[i]);
    }
    assert_text("a +b", "kept");
    g_free(part.etag);
}

static void test_unfinished_uploads(void **state G_GNUC_UNUSED)
{
    g_autofree char *upload = NULL;
    g_autofree char *longer = NULL;
    struct store_part part = {0};
    assert_ok(store->ops->upload_begin(store, "a +b", NULL, &upload, &error));
    assert_ok(store->ops->upload_begin(store, "a +b2", NULL, &longer, &error));
    assert_ok(send_part("a +b", upload, 1, "data", 4, &part));

    g_autoptr(GPtrArray) uploads = store_upload_array_new();
    assert_ok(store->ops->list_uploads(store, "a +b", uploads, &error));
    assert_int_equal(uploads->len, 1);
    const struct store_upload *found = uploads->pdata[0];
    assert_string_equal(found->key, "a +b");
    assert_int_equal(found->bytes, 4);
    assert_in_range(found->active, clock_wall() - HOUR, clock_wall() + HOUR);
    assert_ok(store->ops->upload_abort(store, found->key, found->id, &error));
    assert_result(send_part("a +b", upload, 1, "data", 4, &part), -ENOENT);
    assert_ok(store->ops->upload_abort(store, "a +b2", longer, &error));
}

static int put_megabyte(void *data, size_t index, struct error *failure)
{
    struct store_body body = body_of(data, MIB);
    return store->ops->put(store, index ? "one" : "zero", &body, NULL, NULL, failure);
}

static void test_bandwidth_is_shared(void **state G_GNUC_UNUSED)
{
    config.max_bandwidth = 4 * MIB;
    open_store();
    g_autofree char *data = patterned(MIB);
    int64_t start = clock_steady();
    assert_ok(parallel_run(2, 2, put_megabyte, data, &error));
    assert_true(clock_steady() - start >= 400 * MILLISECOND);
    assert_holds("one", data, MIB);
}

static void *cancel_once_sending(void *context G_GNUC_UNUSED)
{
    for (int i = 0; i < 30000 && store->bytes_sent == 0; i++)
        clock_sleep(MILLISECOND);
    store->ops->cancel(store);
    return NULL;
}

static void test_cancel(void **state G_GNUC_UNUSED)
{
    config.max_bandwidth = 1000;
    open_store();
    g_autofree char *data = patterned(MIB);
    g_autoptr(GThread) thread = g_thread_new("cancel", cancel_once_sending, NULL);
    int rc = put_megabyte(data, 0, &error);
    g_thread_join(g_steal_pointer(&thread));
    assert_result(rc, -ECANCELED);
    assert_result(head_result("zero"), -ECANCELED);
    open_store();
    assert_result(head_result("zero"), -ENOENT);
}

static void test_s3_is_not_configured(void **state G_GNUC_UNUSED)
{
    print_message("S3 needs CKPTFS_TEST_S3_ENDPOINT and CKPTFS_TEST_S3_BUCKET\n");
    skip();
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, setup, teardown)

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        TEST(test_check),
        TEST(test_missing_key),
        TEST(test_put_and_get),
        TEST(test_notes),
        TEST(test_odd_keys),
        TEST(test_ranges),
        TEST(test_bodies_are_checked),
        TEST(test_conditions),
        TEST(test_racing_writers),
        TEST(test_listing),
        TEST(test_scan),
        TEST(test_remove_all),
        TEST(test_restore_of_a_warm_object),
        TEST(test_paging),
        TEST(test_copy),
        TEST(test_large_copy),
        TEST(test_multipart),
        TEST(test_multipart_refusals),
        TEST(test_abort),
        TEST(test_unfinished_uploads),
        TEST(test_bandwidth_is_shared),
        TEST(test_cancel),
    };
    const struct CMUnitTest skipped[] = {cmocka_unit_test(test_s3_is_not_configured)};
    const char *only = argc > 1 ? argv[1] : "";
    g_setenv("AWS_EC2_METADATA_DISABLED", "true", TRUE);
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);

    int failures =
        g_str_equal(only, "s3") ? 0 : cmocka_run_group_tests_name("dir", tests, NULL, NULL);
    if (g_str_equal(only, "dir"))
        return failures;
    on_s3 = g_getenv("CKPTFS_TEST_S3_ENDPOINT") && g_getenv("CKPTFS_TEST_S3_BUCKET");
    if (!on_s3)
        return failures + cmocka_run_group_tests_name("s3", skipped, NULL, NULL);
    return failures + cmocka_run_group_tests_name("s3", tests, NULL, NULL);
}
