#include "tests/kernels/cast_rig.h"

#include <stdlib.h>

#include "core/device.h"
#include "core/recipes/scheme_text.h"

static const char *variant;

static int open_variant(void **state) {
    print_message("on cpu:%s\n", variant);
    *state = open_cpu(variant);
    return 0;
}

static int close_variant(void **state) {
    struct device *device = *state;
    device->backend->close(device);
    return 0;
}

int run_variants(const struct CMUnitTest *tests, size_t count) {
    int failures = 0;
    for (int i = 0; (variant = cpu_variant(i)); i++)
        failures += _cmocka_run_group_tests(variant, tests, count, open_variant, close_variant);
    return failures;
}

struct matrix floats(const float *values, int64_t rows, int64_t cols) {
    return (struct matrix){(void *)values, F8S_FP32, rows, cols, cols};
}

struct copy copy_make(const char *scheme, f8s_orientation orientation, f8s_layout layout,
                      const struct matrix *source) {
    struct scheme parsed;
    assert_ok(scheme_parse(scheme, &parsed));
    struct copy copy = copy_describe(&parsed, orientation, layout, source->rows, source->cols);
    void *memory = malloc(copy_size(&copy));
    assert_non_null(memory);
    copy_place(&copy, memset(memory, 0x55, copy_size(&copy)));
    return copy;
}

struct summary cast_into(struct device *device, struct matrix source, const struct copy *copy,
                         float basis) {
    const int64_t step = 0;
    struct summary error = {0};
    struct delayed_state state = {.basis = basis};
    struct cast_job job = {source, .delayed = &state, .earlier = DELAYED_LIVE};
    job.targets[copy->orientation] = (struct cast_target){
        .copy = copy,
        .probe = {MEASURE_ERROR, .summary = &error},
        .random = {copy->orientation, &step, .row_stride = source.cols},
    };
    assert_ok(DEVICE_CALL(device, cast, &job));
    return error;
}

struct copy cast_rows(struct device *device, const char *scheme, struct matrix source,
                      struct summary *error) {
    struct copy copy = copy_make(scheme, F8S_ROWWISE, F8S_COMPACT, &source);
    struct summary summary = cast_into(device, source, &copy, 0);
    if (error)
        *error = summary;
    return copy;
}

struct summary measure(struct device *device, struct matrix source) {
    struct summary summary = {0};
    struct probe probe = {MEASURE_EXTREMES | MEASURE_MOMENTS | MEASURE_KURTOSIS,
                          .summary = &summary};
    assert_ok(DEVICE_CALL(device, cast, &(struct cast_job){source, .probe = probe}));
    return summary;
}
