/* Quantize, dequantize and GEMM through the public API. */
#include <stdlib.h>

#include "kernels/matrix.h"
#include "tests/support/check.h"
#include "tests/support/rig.h"
#include "tests/support/samples.h"

static const char *const schemes[] = {"e4m3/none",
                                      "e5m2/tensor",
                                      "e4m3fnuz/tensor-pow2",
                                      "e4m3/delayed+seeded",
                                      "e4m3/row",
                                      "e4m3/1x128",
                                      "e4m3/128x128",
                                      "e3m2/mx",
                                      "e2m1/mx-floor",
                                      "e2m1/nv",
                                      "e2m1/nv-2d",
                                      "e2m1/tensor",
                                      "int4/3x5",
                                      "e3m4/8x8",
                                      "bf16"};

static f8s_tensor gaussian(uint64_t *seed, int64_t rows, int64_t cols) {
    f8s_tensor tensor = f8s_tensor_dense(F8S_FP32, NULL, rows, cols);
    tensor.row_stride = cols + sample_between(seed, 0, 5);
    tensor.data = calloc((size_t)(rows * tensor.row_stride) + 1, sizeof(float));
    fill_gaussian(seed, tensor.data, (size_t)(rows * tensor.row_stride));
    return tensor;
}

static f8s_tensor decoded(const f8s_quantized *quantized, f8s_orientation orientation,
                          const f8s_tensor *like) {
    f8s_tensor tensor = gaussian(&(uint64_t){7}, like->rows, like->cols);
    assert_ok(f8s_dequantize(quantized, orientation, &tensor));
    return tensor;
}

static void a_tensor_describes_itself_after_its_quantizer_is_gone(void **state) {
    (void)state;
    f8s_context *context = open_context(NULL);
    uint16_t values[] = {0xC100, 0x3F80}; /* -8 and 1 */
    f8s_tensor source = f8s_tensor_dense(F8S_BF16, values, 1, 2);
    f8s_copy copy = copy_in(quantize_as(context, &source, "E4M3", NULL, F8S_COMPACT), F8S_ROWWISE);
    assert_string_equal(copy.scheme, "e4m3/tensor");
    assert_true(copy.dtype == F8S_BF16 && copy.rows == 1 && copy.cols == 2 && copy.codes_size == 2);
    assert_memory_equal(copy.codes, "\xFE\x66", 2);
    assert_near(*(const float *)copy.scales, 1.0F / 56, 0);
    f8s_close(context);
}

static void assert_same_copy(const f8s_quantized *a, const f8s_quantized *b,
                             f8s_orientation orientation) {
    f8s_copy first = copy_in(a, orientation), second = copy_in(b, orientation);
    assert_true(first.codes_size == second.codes_size && first.scales_size == second.scales_size);
    assert_memory_equal(first.codes, second.codes, first.codes_size);
    assert_memory_equal(first.scales, second.scales, first.scales_size);
}

static void layouts_convert_exactly_and_decode_alike(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (size_t trial = 0; trial < 4 * COUNT_OF(schemes); trial++) {
        const char *scheme = schemes[trial % COUNT_OF(schemes)];
        f8s_context *context = open_context(NULL);
        int64_t rows = trial < COUNT_OF(schemes) ? 0 : sample_between(&seed, 1, 140);
        f8s_tensor source = gaussian(&seed, rows, sample_between(&seed, 1, 140));
        f8s_quantized *compact = quantize_as(context, &source, scheme, scheme, F8S_COMPACT);
        f8s_quantized *ready = quantize_as(context, &source, scheme, scheme, F8S_GEMM_READY);
        f8s_quantized *converted = quantize_as(context, &source, scheme, scheme, F8S_COMPACT);
        for (int layout = F8S_GEMM_READY; layout >= F8S_COMPACT; layout--) {
            assert_ok(f8s_quantized_set_layout(converted, layout));
            for (int o = 0; o < 2; o++)
                assert_same_copy(converted, layout == F8S_COMPACT ? compact : ready, o);
        }
        for (int o = 0; o < 2; o++) {
            f8s_tensor a = decoded(compact, o, &source), b = decoded(ready, o, &source);
            assert_same_bits(&a, &b);
            free(a.data);
            free(b.data);
        }
        free(source.data);
        f8s_close(context);
    }
}

static void codes_survive_a_trip_through_the_caller(void **state) {
    (void)state;
    f8s_context *context = open_context(NULL);
    f8s_tensor source = gaussian(&(uint64_t){2}, 21, 35);
    f8s_quantized *made =
        quantize_as(context, &source, "e2m1/nv", "e2m1/nv+hadamard", F8S_GEMM_READY);
    f8s_copy rowwise = copy_in(made, F8S_ROWWISE), columnwise = copy_in(made, F8S_COLUMNWISE);
    f8s_quantized *loaded;
    assert_ok(f8s_quantized_create(context, &loaded));
    assert_ok(f8s_quantized_set(loaded, &columnwise, &rowwise));
    for (int o = 0; o < 2; o++) {
        assert_same_copy(made, loaded, o);
        assert_near(*copy_in(loaded, o).amax, *copy_in(made, o).amax, 0);
    }
    assert_refused(f8s_quantized_set(loaded, &rowwise, &rowwise), F8S_ERROR_ARGUMENT,
                   "different orientations");
    rowwise.scales_size--;
    assert_refused(f8s_quantized_set(loaded, &rowwise, NULL), F8S_ERROR_ARGUMENT, "scales_size");
    assert_same_copy(made, loaded, F8S_COLUMNWISE);
    free(source.data);
    f8s_close(context);
}

static void casting_twice_changes_nothing_and_another_scheme_is_refused(void **state) {
    (void)state;
    f8s_context *context = open_context(NULL);
    f8s_tensor source = gaussian(&(uint64_t){3}, 5, 70);
    f8s_quantized *once = quantize_as(context, &source, "e4m3/mx", NULL, F8S_COMPACT);
    f8s_tensor codes = f8s_tensor_quantized(once);
    assert_same_copy(once, quantize_as(context, &codes, "e4m3/mx", NULL, F8S_COMPACT), F8S_ROWWISE);

    f8s_quantizer *other;
    assert_ok(f8s_quantizer_create(
        context, NULL,
        &(f8s_quantizer_options){sizeof(f8s_quantizer_options), .rowwise = "e5m2/row"}, &other));
    assert_refused(f8s_quantize(other, &codes, once), F8S_ERROR_ARGUMENT,
                   "as e4m3/mx, but the quantizer makes e5m2/row");
    assert_refused(f8s_dequantize(once, F8S_COLUMNWISE, &source), F8S_ERROR_ARGUMENT,
                   "no columnwise copy");
    free(source.data);
    f8s_close(context);
}

static float operand_at(const f8s_tensor *tensor, bool transposed, int64_t row, int64_t col) {
    return transposed ? tensor_at(tensor, col, row) : tensor_at(tensor, row, col);
}

static void any_two_schemes_multiply_as_their_decoded_values_do(void **state) {
    (void)state;
    uint64_t seed = 4;
    for (uint32_t trial = 0; trial < 64; trial++) {
        f8s_context *context = open_context(NULL);
        uint32_t flags = trial % 8;
        bool a_t = flags & F8S_TRANSPOSE_A, b_t = flags & F8S_TRANSPOSE_B;
        int64_t m = sample_between(&seed, 0, 20), n = sample_between(&seed, 1, 20);
        int64_t k = trial % 11 ? sample_between(&seed, 1, 150) : 0;
        f8s_tensor dense[] = {gaussian(&seed, a_t ? k : m, a_t ? m : k),
                              gaussian(&seed, b_t ? n : k, b_t ? k : n), gaussian(&seed, 1, n),
                              gaussian(&(uint64_t){5}, m, n), gaussian(&(uint64_t){5}, m, n)};
        f8s_tensor operands[2];
        for (int i = 0; i < 2; i++) {
            const char *scheme = schemes[sample_bits(&seed) % COUNT_OF(schemes)];
            operands[i] = f8s_tensor_quantized(
                quantize_as(context, &dense[i], scheme, scheme, sample_bits(&seed) % 2));
            assert_ok(f8s_dequantize(operands[i].quantized, i == 0 ? a_t : !b_t, &dense[i]));
        }
        f8s_gemm_args args = {sizeof args,  flags,
                              &operands[0], trial % 3 ? &operands[1] : &dense[1],
                              &dense[2],    &dense[3]};
        assert_ok(f8s_gemm(context, &args));
        for (int64_t i = 0; i < m * n; i++) {
            double sum = tensor_at(&dense[2], 0, i % n) +
                         (flags & F8S_ACCUMULATE ? tensor_at(&dense[4], i / n, i % n) : 0.0);
            for (int64_t j = 0; j < k; j++)
                sum += (double)operand_at(&dense[0], a_t, i / n, j) *
                       operand_at(&dense[1], b_t, j, i % n);
            assert_true(fabs(tensor_at(&dense[3], i / n, i % n) - sum) < 1e-4);
        }
        for (size_t i = 0; i < COUNT_OF(dense); i++)
            free(dense[i].data);
        f8s_close(context);
    }
}

/* The share of elements on which two casts of 4096 values of 2.5 agree. */
static double agreement(const f8s_copy *a, const f8s_copy *b) {
    int same = 0;
    for (size_t i = 0; i < a->codes_size; i++) {
        int difference = ((const uint8_t *)a->codes)[i] ^ ((const uint8_t *)b->codes)[i];
        same += !(difference & 0x0F) + !(difference & 0xF0);
    }
    return same / 4096.0;
}

static void stochastic_rounding_has_a_stream_for_each_place_and_time(void **state) {
    (void)state;
    static float values[64 * 64];
    f8s_tensor source = f8s_tensor_dense(F8S_FP32, values, 64, 64);
    tensor_fill(&source, 2.5F);
    enum { FIRST, AGAIN, OTHER_LAYER, OTHER_STEP, OTHER_SEED, OTHER_MICRO_BATCH, CASES };
    f8s_context *contexts[CASES];
    f8s_quantized *results[CASES];
    for (int i = 0; i < CASES; i++) {
        assert_ok(f8s_open(
            &(f8s_options){sizeof(f8s_options), F8S_IGNORE_ENVIRONMENT, .seed = i == OTHER_SEED},
            &contexts[i]));
        assert_ok(f8s_set_step(contexts[i], i == OTHER_STEP));
        f8s_quantizer_options options = {sizeof options, .layout = F8S_COMPACT,
                                         .rowwise = "e2m1/none+stochastic",
                                         .columnwise = "e2m1/none+stochastic"};
        f8s_quantizer *quantizer;
        assert_ok(
            f8s_quantizer_create(contexts[i], i == OTHER_LAYER ? "b" : "a", &options, &quantizer));
        assert_ok(f8s_quantized_create(contexts[i], &results[i]));
        for (int micro_batch = 0; micro_batch <= (i == OTHER_MICRO_BATCH); micro_batch++)
            assert_ok(f8s_quantize(quantizer, &source, results[i]));
    }
    f8s_copy first = copy_in(results[FIRST], F8S_ROWWISE);
    for (int i = 0; i < CASES; i++) {
        f8s_copy other = copy_in(results[i], i == FIRST ? F8S_COLUMNWISE : F8S_ROWWISE);
        assert_near(agreement(&first, &other), i == AGAIN ? 1 : 0.5, i == AGAIN ? 0 : 0.08);
    }
    assert_ok(f8s_dequantize(results[FIRST], F8S_ROWWISE, &source));
    double sum = 0;
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        assert_true(values[i] == 2 || values[i] == 3);
        sum += values[i];
    }
    assert_true(fabs(sum / 4096 - 2.5) < 0.04);
    for (int i = 0; i < CASES; i++)
        f8s_close(contexts[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_tensor_describes_itself_after_its_quantizer_is_gone),
        cmocka_unit_test(layouts_convert_exactly_and_decode_alike),
        cmocka_unit_test(codes_survive_a_trip_through_the_caller),
        cmocka_unit_test(casting_twice_changes_nothing_and_another_scheme_is_refused),
        cmocka_unit_test(any_two_schemes_multiply_as_their_decoded_values_do),
        cmocka_unit_test(stochastic_rounding_has_a_stream_for_each_place_and_time),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
