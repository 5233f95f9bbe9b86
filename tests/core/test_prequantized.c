/* Operands that arrive quantized, and results that leave quantized. */
#include "core/recipes/recipe.h"
#include "tests/support/check.h"
#include "tests/support/rig.h"

static f8s_tensor precast(f8s_context *context, const struct recipe *recipe, f8s_role role,
                          const f8s_tensor *source, f8s_layout layout) {
    struct scheme_text rowwise = scheme_format(&recipe->schemes[role][F8S_ROWWISE]);
    struct scheme_text columnwise = scheme_format(&recipe->schemes[role][F8S_COLUMNWISE]);
    return f8s_tensor_quantized(
        quantize_as(context, source, rowwise.text, columnwise.text, layout));
}

static f8s_tensor container(f8s_context *context) {
    f8s_quantized *quantized;
    assert_ok(f8s_quantized_create(context, &quantized));
    return f8s_tensor_quantized(quantized);
}

static void assert_close(const f8s_tensor *a, const f8s_tensor *b) {
    for (int64_t i = 0; i < a->rows * a->cols; i++)
        assert_true(fabsf(tensor_at(a, 0, i) - tensor_at(b, 0, i)) < 1e-4F);
}

static const char *const recipes[] = {
    "bf16",  "delayed", "current", "rowwise",           "rowwise_with_gw_hp",
    "block", "mxfp8",   "mxfp4",   "nvfp4+stochastic=0"};

static void operands_cast_beforehand_give_the_same_results(void **state) {
    (void)state;
    for (size_t i = 0; i < 2 * COUNT_OF(recipes); i++) {
        struct recipe recipe;
        assert_ok(recipe_parse(recipes[i / 2], &recipe));
        f8s_context *context = open_context(recipe.name);
        struct rig dense = rig_create(context, NULL, 19, 140, 33),
                   cast = rig_create(context, NULL, 19, 140, 33);
        cast.input = precast(context, &recipe, F8S_INPUT, &dense.input, i % 2);
        cast.weight = precast(context, &recipe, F8S_WEIGHT, &dense.weight, i % 2);
        cast.grad_output = precast(context, &recipe, F8S_GRAD_OUTPUT, &dense.grad_output, i % 2);
        rig_forward(&dense, 0);
        rig_forward(&cast, 0);
        rig_backward(&dense, 0);
        rig_backward(&cast, 0);
        assert_close(&dense.output, &cast.output);
        assert_close(&dense.grad_input, &cast.grad_input);
        assert_close(&dense.grad_weight, &cast.grad_weight);

        assert_ok(f8s_dequantize(cast.grad_output.quantized, F8S_ROWWISE, &dense.grad_output));
        rig_backward(&dense, 0);
        assert_close(&dense.grad_bias, &cast.grad_bias);
        f8s_close(context);
        rig_free(&dense);
        rig_free(&cast);
    }
}

static void quantized_results_feed_the_neighbouring_layers(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(recipes); i++) {
        struct rig first[2], second[2];
        for (int quantized = 0; quantized < 2; quantized++) {
            f8s_context *context = open_context(recipes[i]);
            struct rig *a = &first[quantized], *b = &second[quantized];
            *a = rig_create(context, "a", 19, 12, 40);
            *b = rig_create(context, "b", 19, 40, 7);
            if (quantized) {
                a->output = container(context);
                b->grad_input = container(context);
            }
            b->input = a->output;
            a->grad_output = b->grad_input;
            for (int step = 0; step < 2; step++) {
                rig_forward(a, 0);
                rig_forward(b, 0);
                rig_backward(b, 0);
                rig_backward(a, 0);
                assert_ok(f8s_step(context));
            }
            f8s_close(context);
        }
        assert_same_bits(&second[0].output, &second[1].output);
        assert_same_bits(&second[0].grad_weight, &second[1].grad_weight);
        assert_same_bits(&first[0].grad_weight, &first[1].grad_weight);
        for (int quantized = 0; quantized < 2; quantized++) {
            rig_free(&first[quantized]);
            rig_free(&second[quantized]);
        }
    }
}

static void grad_weight_can_leave_in_fp8_but_not_accumulate(void **state) {
    (void)state;
    struct rig rig = rig_create(open_context("current"), NULL, 4, 3, 2);
    rig_forward(&rig, 0);
    rig_backward(&rig, 0);
    f8s_copy expected =
        copy_in(quantize_as(rig.context, &rig.grad_weight, "e5m2", NULL, F8S_COMPACT), F8S_ROWWISE);
    rig.grad_weight = container(rig.context);
    rig_backward(&rig, 0);
    f8s_copy actual = copy_in(rig.grad_weight.quantized, F8S_ROWWISE);
    assert_string_equal(actual.scheme, "e5m2/tensor");
    assert_memory_equal(actual.codes, expected.codes, 6);
    f8s_backward_args args = rig_backward_args(&rig, F8S_ACCUMULATE_GRAD_WEIGHT);
    assert_refused(f8s_linear_backward(rig.linear, &args), F8S_ERROR_ARGUMENT,
                   "cannot be accumulated");
    f8s_close(rig.context);
    rig_free(&rig);
}

static void fp8_weights_need_a_recipe_that_fits(void **state) {
    (void)state;
    struct rig rig = rig_create(open_context("block"), "fc1", 4, 200, 130);
    /* As a checkpoint holds them: one orientation, and scales that are no powers of two. */
    rig.weight = f8s_tensor_quantized(
        quantize_as(rig.context, &rig.weight, "e4m3/128x128+pow2=0", NULL, F8S_COMPACT));
    rig_forward(&rig, 0);
    rig_backward(&rig, 0);
    assert_true(isfinite(tensor_at(&rig.grad_input, 3, 199)));

    assert_ok(f8s_set_recipe(rig.context, &(f8s_recipe){sizeof(f8s_recipe), .base = "mxfp8"}));
    f8s_forward_args args = rig_forward_args(&rig, 0);
    assert_refused(f8s_linear_forward(rig.linear, &args), F8S_ERROR_ARGUMENT,
                   "layer 'fc1': weight is quantized as e4m3/128x128+pow2=0, but recipe 'mxfp8' "
                   "needs e4m3/mx for fprop");
    f8s_close(rig.context);
    rig_free(&rig);
}

static void training_needs_the_columnwise_copy_and_inference_does_not(void **state) {
    (void)state;
    struct rig rig = rig_create(open_context("mxfp8"), NULL, 4, 32, 2);
    rig.input =
        f8s_tensor_quantized(quantize_as(rig.context, &rig.input, "e4m3/mx", NULL, F8S_COMPACT));
    f8s_forward_args args = rig_forward_args(&rig, 0);
    assert_refused(f8s_linear_forward(rig.linear, &args), F8S_ERROR_ARGUMENT,
                   "input has no columnwise copy");
    args.saved = NULL;
    assert_ok(f8s_linear_forward(rig.linear, &args));
    assert_true(isfinite(tensor_at(&rig.output, 3, 1)));
    f8s_close(rig.context);
    rig_free(&rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(operands_cast_beforehand_give_the_same_results),
        cmocka_unit_test(quantized_results_feed_the_neighbouring_layers),
        cmocka_unit_test(grad_weight_can_leave_in_fp8_but_not_accumulate),
        cmocka_unit_test(fp8_weights_need_a_recipe_that_fits),
        cmocka_unit_test(training_needs_the_columnwise_copy_and_inference_does_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
