/* Comparing two runs' databases. */
#pragma once

/* Whether both hold the same statistics, each value within `tolerance`, among the rows of `stats`
 * that meet an SQL condition. */
void assert_same_statistics_where(const char *actual, const char *expected, const char *condition,
                                  double tolerance);

static inline void assert_same_statistics(const char *actual, const char *expected,
                                          double tolerance) {
    assert_same_statistics_where(actual, expected, "1", tolerance);
}
