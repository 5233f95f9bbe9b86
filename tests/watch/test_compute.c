/* A config meets the less common ways of using a Linear. */
#include "tests/watch/fixture.h"

static void a_rule_that_cannot_apply_fails_before_its_step(void **state) {
    (void)state;
    f8s_context *context =
        open_watched("nvfp4", "s: {OverrideDtype: {dtype: e5m2, start_step: 501, freq: 100}}");
    f8s_linear *linear;
    f8s_linear_options shape = {.size = sizeof shape, .in_features = 1, .out_features = 1};
    assert_refused(f8s_linear_create(context, "fc1", &shape, &linear), F8S_ERROR_CONFIG,
                   "config.yaml:1");
    assert_contains(f8s_last_error(), "only for e2m1");
    assert_ok(f8s_close(context));
}

static void a_config_can_disable_a_layer_whose_weight_is_fp8_only(void **state) {
    (void)state;
    const char *const configs[] = {"s: {DisableQuantizationLayer: {}}",
                                   "s: {DisableQuantizationGEMM: {gemms: fprop}}"};
    for (int i = 0; i < 2; i++) {
        struct rig dense = rig_create(open_context("fp32"), NULL, 5, 40, 7);
        struct rig rig = rig_create(open_watched("block", configs[i]), "fc1", 5, 40, 7);
        rig.weight = f8s_tensor_quantized(
            quantize_as(rig.context, &rig.weight, "e4m3/128x128", NULL, F8S_COMPACT));
        assert_ok(f8s_dequantize(rig.weight.quantized, F8S_ROWWISE, &dense.weight));
        train_step(&rig);
        train_step(&dense);
        assert_same_bits(&rig.output, &dense.output);
        assert_near(tensor_at(&rig.grad_input, 4, 39), tensor_at(&dense.grad_input, 4, 39),
                    i == 0 ? 0 : 0.25);
        finish(&rig);
        finish(&dense);
    }
}

static void a_quantized_result_is_rounded_by_the_config_and_logged_once(void **state) {
    (void)state;
    struct rig rig =
        rig_create(open_watched("current", "s:\n"
                                           "  OverrideDtype: {tensors: output, dtype: e2m1/none}\n"
                                           "  LogTensorStats: {tensors: output, stats: max}\n"),
                   "fc1", 1, 1, 1);
    tensor_fill(&rig.input, 1);
    tensor_fill(&rig.weight, 3.25F);
    f8s_tensor decoded = rig.output;
    rig.output = f8s_tensor_quantized(NULL);
    assert_ok(f8s_quantized_create(rig.context, &rig.output.quantized));
    rig_forward(&rig, 0);
    assert_string_equal(copy_in(rig.output.quantized, F8S_ROWWISE).scheme, "e4m3/tensor");
    assert_ok(f8s_dequantize(rig.output.quantized, F8S_ROWWISE, &decoded));
    assert_near(tensor_at(&decoded, 0, 0), 3, 1e-6);
    finish(&rig);
    assert_near(logged("output", "numel"), 1, 0);
    assert_near(logged("output", "max"), 3.25, 1e-6);
}

static void a_change_of_recipe_is_one_event(void **state) {
    (void)state;
    struct rig rig = rig_create(open_watched("current", NULL), "fc1", 2, 2, 2);
    train_step(&rig);
    assert_ok(f8s_set_recipe(rig.context, &(f8s_recipe){sizeof(f8s_recipe), .base = "block"}));
    train_step(&rig);
    train_step(&rig);
    finish(&rig);
    assert_string_equal(rows_of("SELECT step, kind FROM events"), "1|recipe_changed\n");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        sandboxed_test(a_rule_that_cannot_apply_fails_before_its_step),
        sandboxed_test(a_config_can_disable_a_layer_whose_weight_is_fp8_only),
        sandboxed_test(a_quantized_result_is_rounded_by_the_config_and_logged_once),
        sandboxed_test(a_change_of_recipe_is_one_event),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
