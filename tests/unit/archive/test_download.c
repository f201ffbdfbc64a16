#include "tests/unit/unit.h"

#include <sys/mman.h>

#include "backends/archive/blocks.h"
#include "backends/archive/download.h"
#include "base/crc32c.h"
#include "base/file.h"
#include "base/scope.h"

#define BLOCKS 4
#define SIZE ((BLOCKS - 1) * BLOCK_BYTES + 100)

static char object[SIZE];
static const char zeros[BLOCK_BYTES];
static unsigned spoiled_reads; /* in which block 2 is wrong */
static unsigned reads;
static unsigned arrivals;

/* The first reply breaks off in block 1, and its repeat has block 0 wrong. */
static int read_badly(struct store *store G_GNUC_UNUSED, const char *key G_GNUC_UNUSED,
                      const char *if_match G_GNUC_UNUSED, uint64_t offset, uint64_t length,
                      store_sink *sink, void *context, struct error *error G_GNUC_UNUSED)
{
    assert_int_equal(offset, reads == 0 ? 0 : 2 * BLOCK_BYTES);
    int rc = reads++ == 0 ? sink(context, 0, object, BLOCK_BYTES + 12345) : 0;
    for (uint64_t at = 0; rc == 0 && at < length; at += BLOCK_BYTES) {
        uint64_t block = (offset + at) / BLOCK_BYTES;
        bool wrong = block == 0 || (block == 2 && reads <= spoiled_reads);
        rc = sink(context, at, wrong ? zeros : object + offset + at, MIN(BLOCK_BYTES, length - at));
    }
    return rc;
}

static void count_arrival(struct download *download)
{
    assert_int_equal(download->block, arrivals++);
}

/* Checks the first `good` bytes of the file. */
static int fetch_span(unsigned spoiled, size_t good)
{
    spoiled_reads = spoiled;
    reads = arrivals = 0;
    for (size_t i = 0; i < SIZE; i++)
        object[i] = (char)(i % 251);
    uint32_t crcs[BLOCKS] = {0};
    g_autoptr(GBytes) stored = g_bytes_new_static(crcs, sizeof crcs);
    struct entry entry = {.key = "key", .size = SIZE, .block_size = BLOCK_BYTES, .crcs = stored};
    for (uint64_t i = 0; i < BLOCKS; i++)
        crcs[i] =
            GUINT32_TO_BE(crc32c_extend(0, object + i * BLOCK_BYTES, blocks_length(&entry, i)));

    struct store store = {.ops = &(struct store_ops){.read = read_badly}, .location = "store"};
    auto_close int fd = memfd_create("stub", 0);
    struct download download = {.fd = fd, .more = BLOCKS - 1, .arrived = count_arrival};
    int rc = download_blocks(&store, &entry, &download, NULL);
    assert_int_equal(download.block, arrivals);
    g_autofree char *fetched = g_malloc(good);
    assert_int_equal(file_read_exactly(fd, fetched, good, 0), 0);
    assert_int_equal(memcmp(fetched, object, good), 0);
    return rc;
}

static void test_a_retry_leaves_the_blocks_that_have_arrived_alone(G_GNUC_UNUSED void **state)
{
    assert_int_equal(fetch_span(1, SIZE), 0);
    assert_int_equal(arrivals, BLOCKS - 1);
    assert_int_equal(reads, 2);
}

static void test_a_span_ends_at_a_damaged_block(G_GNUC_UNUSED void **state)
{
    assert_int_equal(fetch_span(UINT_MAX, 2 * BLOCK_BYTES), -EBADMSG);
    assert_int_equal(arrivals, 2);
    assert_int_equal(reads, 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_retry_leaves_the_blocks_that_have_arrived_alone),
        cmocka_unit_test(test_a_span_ends_at_a_damaged_block),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
