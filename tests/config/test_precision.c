/* The precision features through the public API, against a model of the arithmetic that shares no
 * code with the library. */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "tests/support/check.h"
#include "tests/support/rig.h"
#include "tests/support/sandbox.h"

enum { T = 20, K = 40, N = 24, LARGEST = N * K };

static f8s_context *open_with(const char *recipe, const char *config) {
    write_text("c.yaml", config);
    f8s_options options = {.size = sizeof options, .recipe = recipe, .config = "c.yaml"};
    f8s_context *context;
    assert_ok(f8s_open(&options, &context));
    return context;
}

static float round_to(float value, int mantissa_bits, int least_exponent, float largest) {
    int exponent = value == 0 ? least_exponent : ilogbf(value);
    float unit = ldexpf(1, (exponent < least_exponent ? least_exponent : exponent) - mantissa_bits);
    return fmaxf(-largest, fminf(rintf(value / unit) * unit, largest));
}

static float to_bf16(float value) {
    return round_to(value, 7, -126, INFINITY);
}

static float to_e4m3(float value, float amax) {
    float scale = 448 / amax;
    return round_to(value * scale, 3, -6, 448) * (1 / scale);
}

static float to_e5m2(float value, float amax) {
    float scale = 57344 / amax;
    return round_to(value * scale, 2, -14, 57344) * (1 / scale);
}

/* An operand as a GEMM reads it: lines that run along the summed axis. */
struct operand {
    int lines, depth;
    float values[LARGEST];
};

static float amax_of(const float *values, int count) {
    float amax = 0;
    for (int i = 0; i < count; i++)
        amax = fmaxf(amax, fabsf(values[i]));
    return amax;
}

static struct operand operand_of(const f8s_tensor *tensor, bool is_transposed) {
    struct operand operand = {.lines = (int)(is_transposed ? tensor->cols : tensor->rows),
                              .depth = (int)(is_transposed ? tensor->rows : tensor->cols)};
    for (int i = 0; i < operand.lines; i++)
        for (int k = 0; k < operand.depth; k++)
            operand.values[i * operand.depth + k] =
                is_transposed ? tensor_at(tensor, k, i) : tensor_at(tensor, i, k);
    return operand;
}

/* A letter names a cast: '.' none, 'b' BF16, '4' and '5' E4M3 and E5M2 by the tensor's amax, 'n'
 * E4M3 with no scale, and 'r' E4M3 with a power of two for each line. */
static struct operand cast(struct operand source, char how) {
    struct operand result = source;
    float amax = amax_of(source.values, source.lines * source.depth);
    for (int i = 0; i < source.lines * source.depth; i++) {
        float value = source.values[i];
        float line_amax = amax_of(source.values + (i - i % source.depth), source.depth);
        result.values[i] = how == 'b'   ? to_bf16(value)
                           : how == '4' ? to_e4m3(value, amax)
                           : how == '5' ? to_e5m2(value, amax)
                           : how == 'n' ? to_e4m3(value, 448)
                           : how == 'r' ? to_e4m3(value, ldexpf(448, -ilogbf(448 / line_amax)))
                                        : value;
    }
    return result;
}

/* The bound is FP32 accumulation's; a wrong cast misses it a hundredfold or more. */
static void assert_product(const f8s_tensor *result, struct operand a, struct operand b) {
    for (int i = 0; i < a.lines; i++) {
        for (int j = 0; j < b.lines; j++) {
            double sum = 0, magnitude = 0;
            for (int k = 0; k < a.depth; k++) {
                double term = (double)a.values[i * a.depth + k] * b.values[j * b.depth + k];
                sum += term;
                magnitude += fabs(term);
            }
            if (!(fabs(tensor_at(result, i, j) - sum) <= 3e-6 * magnitude))
                fail_msg("element (%d, %d) is %g, not %g", i, j, tensor_at(result, i, j), sum);
        }
    }
}

/* `casts` has a pair of letters for each of fprop, dgrad and wgrad, as "44 54 54". */
static void assert_pass(struct rig *rig, const char *casts) {
    rig_forward(rig, 0);
    rig_backward(rig, 0);
    assert_product(&rig->output, cast(operand_of(&rig->input, false), casts[0]),
                   cast(operand_of(&rig->weight, false), casts[1]));
    assert_product(&rig->grad_input, cast(operand_of(&rig->grad_output, false), casts[3]),
                   cast(operand_of(&rig->weight, true), casts[4]));
    assert_product(&rig->grad_weight, cast(operand_of(&rig->grad_output, true), casts[6]),
                   cast(operand_of(&rig->input, true), casts[7]));
}

static void each_feature_by_layer_gemm_tensor_and_step(void **state) {
    (void)state;
    static const struct {
        const char *recipe, *recipe_casts, *feature, *keys, *casts;
    } cases[] = {
        {"current", "44 54 54", "DisableQuantizationLayer", "", ".. .. .."},
        {"current", "44 54 54", "DisableQuantizationGEMM", "gemms: fprop", ".. 54 54"},
        {"rowwise", "rr rr rr", "DisableFP8GEMM", "gemms: [dgrad, wgrad]", "rr .. .."},
        {"current", "44 54 54", "OverrideDtype", "tensors: gradient, dtype: e4m3", "44 44 44"},
        {"current", "44 54 54", "OverrideDtype", "gemms: wgrad, tensors: input, dtype: bf16",
         "44 54 5b"},
        {"rowwise", "rr rr rr", "OverrideDtype", "tensors: weight, dtype: e4m3/none", "rn rn rr"},
        {"current", "44 54 54", "FakeQuant", "tensors: weight, quant_format: FP8E5M2", ".5 .5 54"},
        {"fp32", ".. .. ..", "FakeQuant", "gemms: wgrad, quant_format: e4m3/row", ".. .. rr"},
        {"bf16", "bb bb bb", "PerTensorScaling", "gemms: [fprop, dgrad]", "44 54 bb"},
        {"rowwise", "rr rr rr", "PerTensorScaling", "tensors: activation", "4r rr r4"},
        {"current", "44 54 54", "SetRecipe", "recipe: rowwise", "rr rr rr"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        char config[256];
        snprintf(config, sizeof config,
                 "s: {layers: {layer_types: fc1}, %s: {start_step: 1, end_step: 2, %s}}",
                 cases[i].feature, cases[i].keys);
        f8s_context *context = open_with(cases[i].recipe, config);
        struct rig chosen = rig_create(context, "fc1", T, K, N);
        struct rig other = rig_create(context, "fc2", T, K, N);
        for (int step = 0; step < 4; step++) {
            assert_pass(&chosen, step == 1 || step == 2 ? cases[i].casts : cases[i].recipe_casts);
            assert_pass(&other, cases[i].recipe_casts);
            assert_ok(f8s_step(context));
        }
        rig_free(&chosen);
        rig_free(&other);
        assert_ok(f8s_close(context));
    }
}

static void a_named_result_is_rounded(void **state) {
    (void)state;
    f8s_context *context =
        open_with("current", "s: {FakeQuant: {tensors: output, quant_format: e4m3}}");
    f8s_context *plain = open_context("fp32");
    struct rig rig = rig_create(context, "fc", T, K, N), exact = rig_create(plain, "fc", T, K, N);
    assert_same_bits(&rig.input, &exact.input);
    rig_forward(&rig, 0);
    rig_forward(&exact, 0);
    struct operand expected = cast(operand_of(&exact.output, false), '4');
    assert_memory_equal(rig.output.data, expected.values, sizeof(float[T * N]));
    rig_free(&rig);
    rig_free(&exact);
    assert_ok(f8s_close(context));
    assert_ok(f8s_close(plain));
}

static void every_layer_disabled_is_fp32_bit_for_bit(void **state) {
    (void)state;
    const char *const recipes[] = {"bf16",  "delayed", "current", "rowwise",
                                   "block", "mxfp8",   "nvfp4"};
    for (size_t i = 0; i < sizeof recipes / sizeof *recipes; i++) {
        f8s_context *contexts[] = {open_with(recipes[i], "s: {DisableQuantizationLayer: }"),
                                   open_context("fp32")};
        struct rig rigs[2];
        for (int j = 0; j < 2; j++) {
            rigs[j] = rig_create(contexts[j], "fc", 70, 130, 50);
            tensor_fill(&rigs[j].bias, 0.1F);
            rig_forward(&rigs[j], 0);
            rig_backward(&rigs[j], 0);
        }
        assert_same_bits(&rigs[0].output, &rigs[1].output);
        assert_same_bits(&rigs[0].grad_input, &rigs[1].grad_input);
        assert_same_bits(&rigs[0].grad_weight, &rigs[1].grad_weight);
        assert_same_bits(&rigs[0].grad_bias, &rigs[1].grad_bias);
        for (int j = 0; j < 2; j++) {
            rig_free(&rigs[j]);
            assert_ok(f8s_close(contexts[j]));
        }
    }
}

static void an_fp32_weight_is_faked_once_and_cached_as_bf16(void **state) {
    (void)state;
    f8s_context *context =
        open_with("current", "s: {FakeQuant: {tensors: weight, quant_format: e4m3}}");
    struct rig rig = rig_create(context, "fc", T, K, N);
    uint16_t input[T * K];
    for (int i = 0; i < T * K; i++) {
        uint32_t bits;
        memcpy(&bits, (const float *)rig.input.data + i, sizeof bits);
        input[i] = (uint16_t)(bits >> 16);
    }
    rig.input = f8s_tensor_dense(F8S_BF16, input, T, K);
    struct operand weight = cast(cast(operand_of(&rig.weight, false), '4'), 'b');
    rig_forward(&rig, 0);
    assert_product(&rig.output, operand_of(&rig.input, false), weight);

    tensor_fill(&rig.weight, NAN);
    rig_forward(&rig, F8S_WEIGHT_UNCHANGED);
    assert_product(&rig.output, operand_of(&rig.input, false), weight);
    rig_free(&rig);
    assert_ok(f8s_close(context));
}

/* One step of a 1x1 layer whose weight is 1: what becomes of an input. */
static float step_with(struct rig *rig, float input) {
    tensor_fill(&rig->input, input);
    tensor_fill(&rig->weight, 1);
    rig_forward(rig, 0);
    assert_ok(f8s_step(rig->context));
    return tensor_at(&rig->output, 0, 0);
}

static void delayed_state_records_while_it_is_not_used(void **state) {
    (void)state;
    const char *const configs[] = {"s: {DisableQuantizationLayer: {end_step: 1}}",
                                   "s: {PerTensorScaling: {end_step: 1}}",
                                   "s: {FakeQuant: {quant_format: e5m2, end_step: 1}}"};
    for (int i = 0; i < 3; i++) {
        struct rig rig = rig_create(open_with("delayed", configs[i]), "fc", 1, 1, 1);
        assert_near(step_with(&rig, 1000), 1000, 1e-6);
        assert_near(step_with(&rig, 3.3F), 3.3, 1e-6);
        assert_near(step_with(&rig, 5000), 1000, 1e-6); /* clipped to the history's amax */
        assert_ok(f8s_close(rig.context));
        rig_free(&rig);
    }
}

static void delayed_scaling_that_starts_in_mid_run_is_seeded(void **state) {
    (void)state;
    const char *const configs[] = {
        "s: {OverrideDtype: {tensors: input, dtype: e4m3/delayed, margin: 1, start_step: 1}}",
        "s: {SetRecipe: {recipe: delayed, margin: 1, start_step: 1}}"};
    for (int i = 0; i < 2; i++) {
        struct rig rig = rig_create(open_with("current", configs[i]), "fc", 1, 1, 1);
        assert_near(step_with(&rig, 3), 3, 1e-6);
        assert_near(step_with(&rig, 1000), 1000, 1e-6); /* a scale of 1 would give 448 */
        assert_near(step_with(&rig, 5000), 2000, 1e-6);
        assert_ok(f8s_close(rig.context));
        rig_free(&rig);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        sandboxed_test(each_feature_by_layer_gemm_tensor_and_step),
        sandboxed_test(a_named_result_is_rounded),
        sandboxed_test(every_layer_disabled_is_fp32_bit_for_bit),
        sandboxed_test(an_fp32_weight_is_faked_once_and_cached_as_bf16),
        sandboxed_test(delayed_state_records_while_it_is_not_used),
        sandboxed_test(delayed_scaling_that_starts_in_mid_run_is_seeded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
