/* Ranks start at 0, are consecutive, and come again at every step. A counter outruns the epoch,
 * never repeats, and moves by the interval between saves.
 *
 * Ranks that were taken for saves would be dropped one by one, while saves that are taken for ranks
 * are only kept and dropped together. So every doubt ends in ranks. That includes a lone name,
 * which may be all that one node of a job sees. */
#include "formats/second_counter.h"

#include <string.h>

#include "base/scope.h"
#include "formats/listing.h"
#include "formats/match.h"
#include "formats/words.h"

/* Nearer numbers may be process ids, or the ranks of one node. */
#define MIN_INTERVAL 5
/* Its multiples are intervals even where counting starts at 0, as in 49, 99, 149. */
#define ROUND_INTERVAL 50

/* A longer second number is a date or a time. */
#define BEFORE_FIRST ".*?(?<![a-z])(?:" SAVE_WORDS "|epoch|recovery)[-_=]?"
#define BETWEEN "[-_](?:(?:batch|updates?|it)[-_=]?)?"
#define SECOND_NUMBER "(?=\\d{1,7}(?!\\d))" COUNT

struct pair {
    uint64_t first, second;
};

/* The text around the two numbers. */
struct spelling {
    char *before, *between;
    struct pair numbers;
};

static void spelling_clear(struct spelling *spelling)
{
    g_free(spelling->before);
    g_free(spelling->between);
}
#define auto_spelling __attribute__((cleanup(spelling_clear)))

static const char *read_number(const char *text, const char *before, uint64_t *number)
{
    size_t length = strlen(before);
    if (strncmp(text, before, length) != 0 || !g_ascii_isdigit(text[length]))
        return NULL;
    char *end = NULL;
    *number = g_ascii_strtoull(text + length, &end, 10);
    return end;
}

static bool read_pair(const struct spelling *spelling, const char *name, struct pair *pair)
{
    const char *rest = read_number(name, spelling->before, &pair->first);
    return rest && read_number(rest, spelling->between, &pair->second);
}

static bool spell(const char *name, struct spelling *spelling)
{
    g_autoptr(GMatchInfo) match = NULL;
    if (!g_regex_match(match_regex("\\A(" BEFORE_FIRST ")\\d{1,18}(" BETWEEN ")" SECOND_NUMBER),
                       name, 0, &match) ||
        match_whole(".*" COUNTER(STEP_WORDS "|" ITERATION_WORDS) ".*", name))
        return false;
    spelling->before = g_match_info_fetch(match, 1);
    spelling->between = g_match_info_fetch(match, 2);
    return read_pair(spelling, name, &spelling->numbers) &&
           spelling->numbers.second > spelling->numbers.first;
}

bool second_counter_is_possible(const char *name)
{
    auto_spelling struct spelling spelling = {0};
    return spell(name, &spelling);
}

static int compare_seconds(const void *left, const void *right)
{
    uint64_t first = ((const struct pair *)left)->second;
    uint64_t second = ((const struct pair *)right)->second;
    return (first > second) - (first < second);
}

/* `pairs` are sorted by their second numbers. */
static bool has_ranks(const struct pair *pairs, size_t count)
{
    for (size_t i = 1; i < count; i++) {
        uint64_t gap = pairs[i].second - pairs[i - 1].second;
        if (gap == 1 || (gap == 0 && pairs[i].first != pairs[i - 1].first))
            return true;
    }
    return false;
}

static bool is_interval_apart(uint64_t number, uint64_t other)
{
    uint64_t gap = MAX(number, other) - MIN(number, other);
    return gap >= MIN_INTERVAL && (number % gap == 0 || gap % ROUND_INTERVAL == 0);
}

bool second_counter_number(const char *name, const GPtrArray *siblings, struct numbering *numbering)
{
    auto_spelling struct spelling spelling = {0};
    if (!spell(name, &spelling))
        return false;
    /* With the rank elsewhere in the name, all nodes must agree whatever each of them sees. */
    bool counts = match_whole(".*" COUNTER("rank|shard|model_part") ".*", name);

    g_autoptr(GArray) pairs = g_array_new(false, false, sizeof(struct pair));
    FOR_EACH (struct listed, sibling, siblings) {
        struct pair pair;
        if (!read_pair(&spelling, sibling->name, &pair))
            continue;
        if (pair.second == 0)
            return false;
        counts |= is_interval_apart(spelling.numbers.second, pair.second);
        g_array_append_val(pairs, pair);
    }
    g_array_sort(pairs, compare_seconds);
    return counts && !has_ranks((struct pair *)pairs->data, pairs->len) &&
           name_number_by(match_regex("\\A" BEFORE_FIRST "\\d{1,18}" BETWEEN SECOND_NUMBER), name,
                          numbering);
}
