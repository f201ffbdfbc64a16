#include "formats/best.h"
#include "formats/pickle.h"
#include "formats/ranks.h"
#include "formats/training_state.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    g_autoptr(GBytes) bytes = g_bytes_new(data, size);
    g_autoptr(Pickle) pickle = NULL;
    int rc = pickle_read(bytes, &pickle);
    fuzz_expect_verdict(rc);
    g_autoptr(GHashTable) names = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    if (rc < 0)
        return 0;
    best_of_lightning(pickle, names);
    training_state_of_pickle(pickle);
    struct progress progress = training_progress(pickle);
    g_assert(progress.step >= -1 && progress.epoch >= -1);
    struct stated_ranks stated = {0};
    ranks_read_stated(pickle, &stated);
    return 0;
}
