#include "tests/support/logbook.h"

#include "tests/support/check.h"

struct store *logbook_open_rank(const char *path, const char *run, int rank) {
    struct store_options options = {
        .path = path, .run = run, .rank = rank, .recipe = "current", .device = "cpu"};
    struct store *store = NULL;
    assert_ok(store_open(&options, &store));
    return store;
}

struct store *logbook_open(const char *path, const char *run) {
    return logbook_open_rank(path, run, STORE_WHOLE_JOB);
}

void logbook_value(struct store *store, const char *layer, const char *tensor, const char *stat,
                   double value) {
    int series;
    struct store_value record = {.value = value};
    assert_ok(store_series(store, layer, tensor, &series));
    assert_ok(store_statistic(store, stat, &record.statistic));
    assert_ok(store_values(store, series, &record, 1));
}

void logbook_step(struct store *store, int64_t step, double loss) {
    assert_ok(store_scalar(store, "loss", loss));
    assert_ok(store_end_step(store, step, true));
}
