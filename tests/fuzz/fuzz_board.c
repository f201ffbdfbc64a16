#include "base/path.h"
#include "job/board.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    json_auto_t *json = json_loadb((const char *)data, size, 0, NULL);
    auto_board struct board *board = json ? board_from_json(json, "run") : NULL;
    if (!board)
        return 0;
    FOR_EACH (struct notice, notice, board->notices) {
        g_assert(path_is_plain(notice->directory) && path_within(notice->directory, "run"));
        g_assert(!notice_has_round(notice) || notice->token.text[0]);
        /* A leader that takes it over writes it back. */
        json_auto_t *written = notice_to_json(notice);
        struct notice *again = notice_from_json(written, "run");
        g_assert(again);
        notice_free(again);
    }
    return 0;
}
