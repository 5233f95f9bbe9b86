/* What a Linear computes, and what it saves. */
#include <stdlib.h>

#include "core/recipes/recipe.h"
#include "tests/support/check.h"
#include "tests/support/rig.h"
#include "tests/support/vectors.h"

static void match_vectors(const char *path, const char *recipe, const char *expected,
                          bool gradients) {
    f8s_tensor input = vector_tensor(path, "input"), weight = vector_tensor(path, "weight");
    struct rig rig = rig_create(open_context(recipe), "layer", input.rows, input.cols, weight.rows);
    rig.input = input;
    rig.weight = weight;
    rig.grad_output = vector_tensor(path, "grad_output");
    rig_forward(&rig, 0);
    rig_backward(&rig, 0);
    assert_true(vector_error(rig.output.data, vector_get(path, "%s.output", expected)) < 1e-5);
    if (gradients) {
        assert_true(vector_error(rig.grad_input.data, vector_get(path, "%s.grad_input", expected)) <
                    1e-5);
        assert_true(vector_error(rig.grad_weight.data,
                                 vector_get(path, "%s.grad_weight", expected)) < 1e-5);
    }
    f8s_close(rig.context);
    rig_free(&rig);
}

static void every_recipe_gives_the_peers_results(void **state) {
    (void)state;
    const char *const recipes[] = {"fp32",  "bf16", "current", "rowwise", "rowwise_with_gw_hp",
                                   "block", "mxfp8"};
    for (size_t i = 0; i < COUNT_OF(recipes); i++)
        match_vectors(VECTORS("linear"), recipes[i], recipes[i], true);
    match_vectors(VECTORS("linear"), "delayed+seeded", "current", true); /* at its first step */
    match_vectors(VECTORS("linear-fp4"), "mxfp4", "mxfp4", true);
    match_vectors(VECTORS("linear-fp4"), "nvfp4", "nvfp4", false);
}

/* result = a * b, with either transposed, in double precision. Returns the error as a share of the
 * norm of the terms, which unlike that of their sums does not shrink when they happen to cancel. */
static double product_error(const f8s_tensor *result, const f8s_tensor *a, bool a_t,
                            const f8s_tensor *b, bool b_t, double offset) {
    double error = 0, norm = 0;
    for (int64_t i = 0; i < result->rows; i++) {
        for (int64_t j = 0; j < result->cols; j++) {
            double sum = offset;
            for (int64_t k = 0; k < (a_t ? a->rows : a->cols); k++) {
                double term = (double)tensor_at(a, a_t ? k : i, a_t ? i : k) *
                              tensor_at(b, b_t ? j : k, b_t ? k : j);
                sum += term;
                norm += term * term;
            }
            error += pow(tensor_at(result, i, j) - sum, 2);
        }
    }
    return error == 0 ? 0 : sqrt(error / norm);
}

/* Two operands with p bits of precision each leave an error of about 2^-p. */
static double tolerance_of(const char *recipe) {
    return strcmp(recipe, "fp32") == 0   ? 1e-6
           : strcmp(recipe, "bf16") == 0 ? 0x1p-8
           : strstr(recipe, "fp4")       ? 0.25
                                         : 0x1p-3;
}

static void any_shape_works_under_any_recipe(void **state) {
    (void)state;
    static const int64_t shapes[][3] = {{0, 7, 5},    {9, 0, 5},    {9, 7, 0},
                                        {1, 33, 129}, {131, 17, 3}, {19, 130, 35}};
    for (int i = 0; recipe_builtin_name(i); i++) {
        const char *recipe = recipe_builtin_name(i);
        for (size_t s = 0; s < COUNT_OF(shapes); s++) {
            struct rig rig =
                rig_create(open_context(recipe), NULL, shapes[s][0], shapes[s][1], shapes[s][2]);
            tensor_fill(&rig.bias, 0.25F);
            rig_forward(&rig, 0);
            rig_backward(&rig, 0);
            assert_true(product_error(&rig.output, &rig.input, false, &rig.weight, true, 0.25) <
                        tolerance_of(recipe));
            assert_true(product_error(&rig.grad_input, &rig.grad_output, false, &rig.weight, false,
                                      0) < tolerance_of(recipe));
            assert_true(product_error(&rig.grad_weight, &rig.grad_output, true, &rig.input, false,
                                      0) < tolerance_of(recipe));
            f8s_close(rig.context);
            rig_free(&rig);
        }
    }
}

static void bias_and_its_gradient_are_not_quantized(void **state) {
    (void)state;
    struct rig rig = rig_create(open_context("mxfp4"), NULL, 3, 4, 2);
    tensor_fill(&rig.input, 0);
    tensor_fill(&rig.bias, 1.0000001F);
    tensor_fill(&rig.grad_output, 1.0009765625F);
    rig_forward(&rig, 0);
    rig_backward(&rig, 0);
    assert_near(tensor_at(&rig.output, 2, 1), 1.0000001F, 0);
    assert_near(tensor_at(&rig.grad_bias, 0, 1), 3.0029296875, 0);
    f8s_close(rig.context);
    rig_free(&rig);
}

enum {
    ACCUMULATE_ALL =
        F8S_ACCUMULATE_GRAD_INPUT | F8S_ACCUMULATE_GRAD_WEIGHT | F8S_ACCUMULATE_GRAD_BIAS
};

static void gradients_are_overwritten_accumulated_or_skipped(void **state) {
    (void)state;
    struct rig rig = rig_create(open_context("block"), NULL, 3, 2, 5);
    tensor_fill(&rig.input, 2);
    tensor_fill(&rig.weight, 4);
    tensor_fill(&rig.grad_output, 1);
    rig.grad_weight.dtype = F8S_BF16;
    rig_forward(&rig, 0);
    rig_backward(&rig, 0);
    rig_backward(&rig, ACCUMULATE_ALL);
    f8s_backward_args only_weight = rig_backward_args(&rig, ACCUMULATE_ALL);
    only_weight.grad_input = only_weight.grad_bias = NULL;
    assert_ok(f8s_linear_backward(rig.linear, &only_weight));
    assert_near(tensor_at(&rig.grad_input, 2, 1), 2 * 20, 0);
    assert_near(tensor_at(&rig.grad_bias, 0, 4), 2 * 3, 0);
    assert_near(tensor_at(&rig.grad_weight, 4, 1), 3 * 6, 0);
    f8s_close(rig.context);
    rig_free(&rig);
}

static void an_idle_layer_writes_zeros_or_leaves_the_sum_alone(void **state) {
    (void)state;
    for (int i = 0; recipe_builtin_name(i); i++) {
        struct rig rig = rig_create(open_context(recipe_builtin_name(i)), NULL, 0, 3, 2);
        rig.input.data = rig.output.data = rig.grad_output.data = rig.grad_input.data = NULL;
        rig_forward(&rig, 0);
        rig_backward(&rig, 0);
        assert_true(tensor_at(&rig.grad_weight, 1, 2) == 0 && tensor_at(&rig.grad_bias, 0, 1) == 0);
        tensor_fill(&rig.grad_weight, 7);
        rig_backward(&rig, ACCUMULATE_ALL);
        assert_near(tensor_at(&rig.grad_weight, 1, 2), 7, 0);
        f8s_close(rig.context);
        rig_free(&rig);
    }
}

enum { PADDED_SIDE = 128 };

/* Moves a tensor into the corner of a buffer of NaN. */
static void pad(f8s_tensor *tensor, float *buffer) {
    f8s_tensor whole = f8s_tensor_dense(F8S_FP32, buffer, PADDED_SIDE, PADDED_SIDE);
    tensor_fill(&whole, NAN);
    for (int64_t row = 0; row < tensor->rows; row++)
        memcpy(buffer + row * PADDED_SIDE, (float *)tensor->data + row * tensor->cols,
               (size_t)tensor->cols * sizeof(float));
    tensor->data = buffer;
    tensor->row_stride = PADDED_SIDE;
}

static void padding_is_neither_read_nor_written(void **state) {
    (void)state;
    static float buffers[6][PADDED_SIDE * PADDED_SIDE];
    for (int i = 0; recipe_builtin_name(i); i++) {
        struct rig rigs[2];
        for (int padded = 0; padded < 2; padded++) {
            struct rig *rig = &rigs[padded];
            *rig = rig_create(open_context(recipe_builtin_name(i)), NULL, 3, 37, 21);
            f8s_tensor *tensors[] = {&rig->input,  &rig->weight,     &rig->grad_output,
                                     &rig->output, &rig->grad_input, &rig->grad_weight};
            for (size_t t = 0; padded && t < COUNT_OF(tensors); t++)
                pad(tensors[t], buffers[t]);
            rig_forward(rig, 0);
            rig_backward(rig, 0);
            f8s_close(rig->context);
        }
        assert_same_bits(&rigs[0].output, &rigs[1].output);
        assert_same_bits(&rigs[0].grad_input, &rigs[1].grad_input);
        assert_same_bits(&rigs[0].grad_weight, &rigs[1].grad_weight);
        assert_true(isnan(tensor_at(&rigs[1].output, 0, 21)) &&
                    isnan(tensor_at(&rigs[1].grad_input, 3, 0)));
        rig_free(&rigs[0]);
        rig_free(&rigs[1]);
    }
}

static void high_means_the_inputs_type(void **state) {
    (void)state;
    struct rig rig = rig_create(open_context("fp32"), NULL, 1, 1, 1);
    rig.input.dtype = F8S_BF16;
    tensor_fill(&rig.input, 1);
    tensor_fill(&rig.weight, 1.001F);
    rig_forward(&rig, 0);
    assert_near(tensor_at(&rig.output, 0, 0), 1.001F, 0);
    assert_ok(f8s_set_recipe(
        rig.context, &(f8s_recipe){sizeof(f8s_recipe), .base = "fp32", .fprop_weight = "high"}));
    rig_forward(&rig, 0);
    assert_near(tensor_at(&rig.output, 0, 0), 1, 0);
    f8s_close(rig.context);
    rig_free(&rig);
}

static void fp8_operands_are_saved_at_a_byte_an_element(void **state) {
    (void)state;
    struct rig rig = rig_create(open_context("current"), NULL, 256, 128, 64);
    rig_forward(&rig, 0);
    assert_in_range(rig.saved_size, (256 + 64) * 128, (256 + 64) * 128 + 2048);
    f8s_close(rig.context);
    rig_free(&rig);
}

static void saved_bytes_can_move_and_outlive_their_operands_and_recipe(void **state) {
    (void)state;
    for (int i = 0; recipe_builtin_name(i); i++) {
        struct rig plain = rig_create(open_context(recipe_builtin_name(i)), NULL, 18, 40, 9);
        struct rig moved = rig_create(open_context(recipe_builtin_name(i)), NULL, 18, 40, 9);
        rig_forward(&plain, 0);
        rig_backward(&plain, 0);

        rig_forward(&moved, 0);
        f8s_backward_args args = rig_backward_args(&moved, 0);
        char *elsewhere = malloc(moved.saved_size + 16);
        args.saved = memcpy(elsewhere + 16, moved.saved, moved.saved_size);
        tensor_fill(&moved.input, 100);
        tensor_fill(&moved.weight, 100);
        assert_ok(f8s_set_recipe(moved.context,
                                 &(f8s_recipe){sizeof(f8s_recipe), .base = "mxfp4+stochastic"}));
        rig_forward(&moved, 0);
        assert_ok(f8s_linear_backward(moved.linear, &args));
        assert_same_bits(&plain.grad_input, &moved.grad_input);
        assert_same_bits(&plain.grad_weight, &moved.grad_weight);

        free(elsewhere);
        f8s_close(plain.context);
        f8s_close(moved.context);
        rig_free(&plain);
        rig_free(&moved);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_recipe_gives_the_peers_results),
        cmocka_unit_test(any_shape_works_under_any_recipe),
        cmocka_unit_test(bias_and_its_gradient_are_not_quantized),
        cmocka_unit_test(gradients_are_overwritten_accumulated_or_skipped),
        cmocka_unit_test(an_idle_layer_writes_zeros_or_leaves_the_sum_alone),
        cmocka_unit_test(padding_is_neither_read_nor_written),
        cmocka_unit_test(high_means_the_inputs_type),
        cmocka_unit_test(fp8_operands_are_saved_at_a_byte_an_element),
        cmocka_unit_test(saved_bytes_can_move_and_outlive_their_operands_and_recipe),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
