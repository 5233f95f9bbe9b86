/* The example feature, compiled in and as a plug-in. */
#include <fp8scope/feature.h>

#include "tests/watch/fixture.h"

static const char config[] = "s: {LogDeadRows: {floor: 0.5}}";

static void check_example(const f8s_options *options) {
    f8s_context *context;
    assert_ok(f8s_open(options, &context));
    float padded[] = {0, 0.25F, 9, 0, 2, 9, 0, 0, 9};
    f8s_tensor tensor = f8s_tensor_dense(F8S_FP32, padded, 3, 2);
    tensor.row_stride = 3;
    assert_ok(f8s_observe(context, "t", F8S_OUTPUT, &tensor));
    OBSERVE(context, 0);
    assert_ok(f8s_step(context));
    tensor.dtype = F8S_BF16;
    assert_refused(f8s_observe(context, "t", F8S_OUTPUT, &tensor), F8S_ERROR_CONFIG,
                   "config.yaml:1: LogDeadRows, on the layer 't': only FP32");
    assert_ok(f8s_close(context));
    assert_near(logged("output", "dead_rows"), 2, 0);
    assert_near(logged("output", "zeros%"), 400.0 / 6, 1e-9);
    assert_string_equal(rows_of("SELECT step, tensor, kind FROM events"),
                        "0|input|all_rows_dead\n");
}

static void as_an_option(void **state) {
    (void)state;
    f8s_options options = watched_options(NULL, config);
    options.features = f8s_plugin_features();
    check_example(&options);
}

static void as_a_plug_in(void **state) {
    (void)state;
    f8s_options options = watched_options(NULL, config);
    f8s_context *context;
    assert_refused(f8s_open(&options, &context), F8S_ERROR_CONFIG, "LogDeadRows");
    setenv("FP8SCOPE_PLUGINS", BUILD_DIR "/lib/dead_rows.so", 1);
    check_example(&options);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        sandboxed_test(as_an_option),
        sandboxed_test(as_a_plug_in),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
