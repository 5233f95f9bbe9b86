/* Casts that other libraries have got wrong, with the right values worked out by hand. */
#include <stdlib.h>

#include "core/device.h"
#include "tests/kernels/cast_rig.h"

static const char *const scalings[] = {
    "e4m3/none",    "e4m3/delayed", "e4m3/tensor",   "e4m3/tensor-pow2", "e4m3/row",  "e4m3/1x128",
    "e4m3/128x128", "e4m3/mx",      "e4m3/mx-floor", "e2m1/nv",          "e2m1/nv-2d"};

#define BYTES(...) ((const uint8_t[]){__VA_ARGS__})

static void expect_cast(struct device *device, const char *scheme, struct matrix source,
                        const uint8_t *codes, float scale_inv) {
    struct copy copy = cast_rows(device, scheme, source, NULL);
    assert_memory_equal(copy.codes, codes, copy.codes_size);
    assert_near(copy_scale_inv(&copy, 0, 0), scale_inv, 0);
    free(copy.codes);
}

static void empty_blocks_decode_to_zero(void **state) {
    static float values[256 * 256] = {1};
    static float decoded[256 * 256];
    struct matrix result = floats(decoded, 256, 256);
    for (size_t i = 0; i < COUNT_OF(scalings); i++) {
        struct copy copy = cast_rows(*state, scalings[i], floats(values, 256, 256), NULL);
        assert_ok(DEVICE_CALL((struct device *)*state, decode, &copy, &result));
        assert_near(decoded[0], 1, 1e-6);
        assert_memory_equal(decoded + 1, values + 1, sizeof values - sizeof *values);
        free(copy.codes);
    }
}

static void a_tiny_amax_gives_the_largest_scale(void **state) {
    expect_cast(*state, "e4m3/tensor", ROW_OF(1e-37F), BYTES(0x61), 1 / FLT_MAX);
}

static void amax_is_of_magnitudes(void **state) {
    expect_cast(*state, "e4m3/tensor", ROW_OF(-8, 1), BYTES(0xFE, 0x66), 1.0F / 56);
}

static void overflow_saturates(void **state) {
    expect_cast(*state, "e4m3/none", ROW_OF(448, 464, 465, 480, 1e6F),
                BYTES(0x7E, 0x7E, 0x7E, 0x7E, 0x7E), 1);
}

static void nan_and_inf_spoil_only_themselves(void **state) {
    expect_cast(*state, "e4m3/tensor", ROW_OF(-NAN, 2), BYTES(0x7F, 0x7E), 1.0F / 224);
    expect_cast(*state, "e4m3/tensor", ROW_OF(-INFINITY, 2), BYTES(0xFE, 0x40), 1);
    expect_cast(*state, "e4m3/mx", ROW_OF(INFINITY, 2), BYTES(0x7E, 0), 0x1p127F);
    expect_cast(*state, "e4m3fnuz/none", ROW_OF(NAN, -0.0F, -1e-9F, -1e9F), BYTES(0x80, 0, 0, 0xFF),
                1);
    expect_cast(*state, "e2m1/none", ROW_OF(-NAN, -0.0F, 1), BYTES(0x87, 0x02), 1);
}

static void integers_are_symmetric_and_round_to_even(void **state) {
    expect_cast(*state, "int8/none", ROW_OF(-200, -1.5F, -0.4F, 2.5F, 200),
                BYTES(0x81, 0xFE, 0, 2, 0x7F), 1);
}

static void the_product_is_rounded_in_fp32(void **state) {
    uint16_t input = 0x3F82; /* 1.015625 */
    struct matrix source = {&input, F8S_BF16, 1, 1, 1};
    struct copy copy = copy_make("e4m3/delayed", F8S_ROWWISE, F8S_COMPACT, &source);
    cast_into(*state, source, &copy, 3);
    assert_int_equal(copy_code(&copy, 0, 0), 0x71);
    free(copy.codes);
}

static void the_stored_scale_is_the_one_used(void **state) {
    expect_cast(*state, "e4m3/1x128", ROW_OF(3), BYTES(0x7C), 0x1p-7F);
}

static void mx_scales_round_up_unless_asked(void **state) {
    const float amaxes[] = {150, 448, 500};
    struct summary error;
    struct copy copy = cast_rows(*state, "e4m3/mx", floats(amaxes, 3, 1), &error);
    assert_memory_equal(copy.scales, BYTES(126, 127, 128), 3);
    assert_int_equal(error.overflow_count, 0);
    free(copy.codes);

    copy = cast_rows(*state, "e4m3/mx-floor", ROW_OF(500), &error);
    assert_memory_equal(copy.scales, BYTES(127), 1);
    assert_int_equal(error.overflow_count, 1);
    free(copy.codes);
}

static void the_ends_of_e8m0_decode(void **state) {
    float decoded[2][32] = {0};
    struct matrix result = floats(decoded[0], 2, 32);
    struct copy copy = copy_make("e4m3/mx", F8S_ROWWISE, F8S_COMPACT, &result);
    memset(copy.codes, 0x38, copy.codes_size);
    memcpy(copy.scales, BYTES(0, 255), 2);
    assert_ok(DEVICE_CALL((struct device *)*state, decode, &copy, &result));
    assert_near(decoded[0][0], 0x1p-127, 0);
    assert_true(isnan(decoded[1][0]));
    free(copy.codes);
}

static void a_subnormal_scale_keeps_to_its_byte(void **state) {
    const float amaxes[] = {448, 448 * 0x1p-127F, 448, 448};
    struct copy copy = cast_rows(*state, "e4m3/mx", floats(amaxes, 4, 1), NULL);
    assert_memory_equal(copy.scales, BYTES(127, 0, 127, 127), 4);
    assert_memory_equal(copy.codes, BYTES(0x7E, 0x7E, 0x7E, 0x7E), 4);
    free(copy.codes);
}

static void a_transposed_copy_takes_its_scales_along(void **state) {
    const float values[] = {448, 1, 448, 1};
    float decoded[4] = {0};
    struct matrix source = floats(values, 2, 2), result = floats(decoded, 2, 2);
    struct copy copy = copy_make("e4m3/row", F8S_COLUMNWISE, F8S_GEMM_READY, &source);
    cast_into(*state, source, &copy, 0);
    assert_memory_equal(copy.scales, ((float[]){1, 0x1p-8F}), 2 * sizeof(float));
    assert_ok(DEVICE_CALL((struct device *)*state, decode, &copy, &result));
    assert_memory_equal(decoded, values, sizeof values);
    free(copy.codes);
}

static void stochastic_rounding_is_unbiased_and_has_a_stream_a_key(void **state) {
    static float values[64 * 64];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = 2.5F;
    struct matrix source = floats(values, 64, 64);
    struct copy rows = cast_rows(*state, "e2m1/none+stochastic", source, NULL);
    struct copy cols = copy_make("e2m1/none+stochastic", F8S_COLUMNWISE, F8S_COMPACT, &source);
    cast_into(*state, source, &cols, 0);
    double sum = 0, agreements = 0;
    for (int i = 0; i < 64 * 64; i++) {
        float value = copy_value(&rows, i / 64, i % 64);
        assert_true(value == 2 || value == 3);
        sum += value;
        agreements += value == copy_value(&cols, i % 64, i / 64);
    }
    assert_near(sum / 4096, 2.5, 0.04 / 2.5);
    assert_near(agreements / 4096, 0.5, 0.08);
    free(rows.codes);
    free(cols.codes);
}

static void negative_zero_is_no_underflow(void **state) {
    struct summary error;
    free(cast_rows(*state, "e4m3/none", ROW_OF(448, -0.0F, -1e-6F, 1e-6F), &error).codes);
    assert_int_equal(error.underflow_count, 2);
    assert_int_equal(error.zero_count, 1);
}

static void a_block_under_a_dead_scale_underflows(void **state) {
    float values[256];
    for (int i = 0; i < 256; i++)
        values[i] = i < 16 ? 1 : 1e-7F;
    struct summary error;
    free(cast_rows(*state, "e2m1/nv", floats(values, 16, 16), &error).codes);
    assert_int_equal(error.underflow_count, 240);
    assert_int_equal(error.dead_block_count, 15);
    assert_int_equal(error.overflow_count, 0);
}

static void a_tensor_with_nothing_finite_has_no_error(void **state) {
    struct summary error;
    free(cast_rows(*state, "e2m1/nv", ROW_OF(INFINITY, NAN), &error).codes);
    assert_near(error.error, 0, 0);
    assert_int_equal(error.inf_count, 1);
    assert_int_equal(error.nan_count, 1);
}

static void padding_enters_no_statistic(void **state) {
    static float values[128][40];
    for (int i = 0; i < 128 * 40; i++)
        values[i / 40][i % 40] = i / 40 < 32 && i % 40 < 32 ? 1 : NAN;
    struct matrix source = {values, F8S_FP32, 32, 32, 40};
    struct copy copy = copy_make("e4m3/mx", F8S_ROWWISE, F8S_GEMM_READY, &source);
    struct summary error = cast_into(*state, source, &copy, 0);
    assert_near(error.scale_inv_min, 0x1p-8, 0);
    assert_near(error.scale_inv_max, 0x1p-8, 0);
    assert_int_equal(error.count, 32 * 32);
    assert_int_equal(error.nan_count, 0);
    free(copy.codes);
}

static void offsets_have_64_bits(void **state) {
    struct device *device = *state;
    skip_unless_slow();
    const int64_t rows = 65537, cols = 32768;
    uint16_t *values = calloc((size_t)(rows * cols), sizeof *values);
    assert_non_null(values);
    values[rows * cols - 1] = 0x3F80;
    struct matrix source = {values, F8S_BF16, rows, cols, cols};
    struct copy copy = copy_make("e4m3/tensor", F8S_ROWWISE, F8S_COMPACT, &source);
    assert_ok(DEVICE_CALL(device, cast, &(struct cast_job){source, .targets[0].copy = &copy}));
    assert_near(copy_scale_inv(&copy, 0, 0), 1.0F / 448, 0);
    assert_memory_equal((uint8_t *)copy.codes + rows * cols - 2, BYTES(0, 0x7E), 2);
    free(copy.codes);
    free(values);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(empty_blocks_decode_to_zero),
        cmocka_unit_test(a_tiny_amax_gives_the_largest_scale),
        cmocka_unit_test(amax_is_of_magnitudes),
        cmocka_unit_test(overflow_saturates),
        cmocka_unit_test(nan_and_inf_spoil_only_themselves),
        cmocka_unit_test(integers_are_symmetric_and_round_to_even),
        cmocka_unit_test(the_product_is_rounded_in_fp32),
        cmocka_unit_test(the_stored_scale_is_the_one_used),
        cmocka_unit_test(mx_scales_round_up_unless_asked),
        cmocka_unit_test(the_ends_of_e8m0_decode),
        cmocka_unit_test(a_subnormal_scale_keeps_to_its_byte),
        cmocka_unit_test(a_transposed_copy_takes_its_scales_along),
        cmocka_unit_test(stochastic_rounding_is_unbiased_and_has_a_stream_a_key),
        cmocka_unit_test(negative_zero_is_no_underflow),
        cmocka_unit_test(a_block_under_a_dead_scale_underflows),
        cmocka_unit_test(a_tensor_with_nothing_finite_has_no_error),
        cmocka_unit_test(padding_enters_no_statistic),
        cmocka_unit_test(offsets_have_64_bits),
    };
    return run_on_each_variant(tests);
}
