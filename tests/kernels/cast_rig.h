/* Casts straight through a variant of the CPU, for the tests in this folder. */
#pragma once

#include "tests/support/check.h"
#include "tests/support/devices.h"

/* Runs the tests once for each variant, whose device is their state. */
#define run_on_each_variant(tests) run_variants(tests, COUNT_OF(tests))
int run_variants(const struct CMUnitTest *tests, size_t count);

struct matrix floats(const float *values, int64_t rows, int64_t cols);
#define ROW_OF(...) \
    floats((const float[]){__VA_ARGS__}, 1, COUNT_OF(((const float[]){__VA_ARGS__})))

/* A copy with memory that holds rubbish. Free its codes. */
struct copy copy_make(const char *scheme, f8s_orientation orientation, f8s_layout layout,
                      const struct matrix *source);

/* Fills a copy, with `basis` for delayed scaling, and gives the summary of its error. */
struct summary cast_into(struct device *device, struct matrix source, const struct copy *copy,
                         float basis);

/* A compact rowwise copy. `error` may be NULL. */
struct copy cast_rows(struct device *device, const char *scheme, struct matrix source,
                      struct summary *error);

struct summary measure(struct device *device, struct matrix source);
