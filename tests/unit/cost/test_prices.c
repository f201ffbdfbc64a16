#include <math.h>

#include "admin/cost/prices.h"
#include "tests/unit/unit.h"

#define GB (UINT64_C(1) << 30)
#define assert_dollars(found, expected) assert_true(fabs((found) - (expected)) < 1e-6)

static const struct prices *const prices = &default_prices;

static void reading_costs_the_retrieval_of_the_class(void **state G_GNUC_UNUSED)
{
    assert_dollars(price_read(prices, STORE_STANDARD, 100 * GB, 0), 0);
    assert_dollars(price_read(prices, STORE_STANDARD_IA, 100 * GB, 0), 1);
    assert_dollars(price_read(prices, STORE_GLACIER_IR, 100 * GB, 1000), 3.01);
    assert_dollars(price_read(prices, STORE_DEEP_ARCHIVE, 100 * GB, 0), 0);
}

static void a_restore_costs_retrieval_requests_and_a_copy(void **state G_GNUC_UNUSED)
{
    struct restore_quote quote;
    assert_true(
        price_restore(prices, STORE_DEEP_ARCHIVE, STORE_TIER_STANDARD, 100 * GB, 1000, 15, &quote));
    assert_dollars(quote.total, 2 + 0.1 + 2.3 / 2);
    assert_int_equal(quote.delay, 12 * HOUR);
    assert_false(price_restore(prices, STORE_DEEP_ARCHIVE, STORE_TIER_EXPEDITED, GB, 1, 1, &quote));
    assert_true(price_restore(prices, STORE_GLACIER, STORE_TIER_EXPEDITED, GB, 10, 1, &quote));
    assert_int_equal(quote.delay, 5 * MINUTE);
    assert_true(
        price_restore(prices, STORE_INTELLIGENT_TIERING, STORE_TIER_EXPEDITED, 90e9, 1, 1, &quote));
    assert_int_equal(quote.delay, 10 * MINUTE);
    assert_true(price_restore(prices, STORE_GLACIER_IR, STORE_TIER_BULK, GB, 1, 1, &quote));
    assert_dollars(quote.total, 0);
}

static void leaving_early_costs_the_rest_of_the_minimum(void **state G_GNUC_UNUSED)
{
    assert_dollars(price_early_removal(prices, STORE_GLACIER_IR, 1000 * GB, 30 * DAY), 8);
    assert_dollars(price_early_removal(prices, STORE_GLACIER_IR, 1000 * GB, 91 * DAY), 0);
    assert_dollars(price_early_removal(prices, STORE_STANDARD, 1000 * GB, 0), 0);
}

static void dollars_are_written_as_on_a_bill(void **state G_GNUC_UNUSED)
{
    const struct {
        double dollars;
        const char *text;
    } cases[] = {{0, "$0.00"},           {0.001, "<$0.01"},          {-0.001, "$0.00"},
                 {999.999, "$1,000.00"}, {1234567, "$1,234,567.00"}, {-123.4, "-$123.40"}};
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        g_autofree char *text = price_text(cases[i].dollars);
        assert_string_equal(text, cases[i].text);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reading_costs_the_retrieval_of_the_class),
        cmocka_unit_test(a_restore_costs_retrieval_requests_and_a_copy),
        cmocka_unit_test(leaving_early_costs_the_rest_of_the_minimum),
        cmocka_unit_test(dollars_are_written_as_on_a_bill),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
