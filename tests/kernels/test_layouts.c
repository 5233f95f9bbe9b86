/* The two layouts are those of cuBLASLt's manual and of TransformerEngine. */
#include <stdlib.h>

#include "core/recipes/scheme_text.h"
#include "kernels/copy.h"
#include "tests/support/check.h"

static struct copy describe(const char *text, f8s_orientation orientation, f8s_layout layout,
                            int64_t rows, int64_t cols) {
    struct scheme scheme;
    assert_ok(scheme_parse(text, &scheme));
    return copy_describe(&scheme, orientation, layout, rows, cols);
}

static void byte_scales_are_swizzled_in_tiles(void **state) {
    (void)state;
    const struct copy copies[] = {describe("e4m3/mx", F8S_ROWWISE, F8S_GEMM_READY, 201, 6 * 32),
                                  describe("e4m3/mx", F8S_COLUMNWISE, F8S_GEMM_READY, 8 * 32, 201),
                                  describe("e2m1/nv-2d", F8S_ROWWISE, F8S_GEMM_READY, 201, 8 * 16)};
    for (size_t i = 0; i < COUNT_OF(copies); i++) {
        assert_int_equal(copies[i].scales_size, 256 * 8);
        assert_int_equal(copy_scale_offset(&copies[i], 1, 0), 16);
        assert_int_equal(copy_scale_offset(&copies[i], 32, 0), 4);
        assert_int_equal(copy_scale_offset(&copies[i], 0, 4), 512);
        assert_int_equal(copy_scale_offset(&copies[i], 128, 0), 1024);
        assert_int_equal(copy_scale_offset(&copies[i], 200, 5), 1673);
    }
}

/* Of a 130x300 tensor: the floats stored, and where line block 1 and depth block 1 are. */
static void float_scales_lie_as_transformer_engines_do(void **state) {
    (void)state;
    const struct {
        const char *scheme;
        f8s_orientation orientation;
        f8s_layout layout;
        int count, next_line, next_depth;
    } cases[] = {
        {"e4m3/1x128", F8S_ROWWISE, F8S_GEMM_READY, 3 * 132, 1, 132},
        {"e4m3/1x128", F8S_ROWWISE, F8S_COMPACT, 130 * 3, 3, 1},
        {"e4m3/1x128", F8S_COLUMNWISE, F8S_GEMM_READY, 2 * 300, 1, 300},
        {"e4m3/1x128", F8S_COLUMNWISE, F8S_COMPACT, 2 * 300, 1, 300},
        {"e4m3/128x128", F8S_ROWWISE, F8S_GEMM_READY, 2 * 4, 4, 1},
        {"e4m3/128x128", F8S_COLUMNWISE, F8S_GEMM_READY, 3 * 4, 4, 1},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct copy copy =
            describe(cases[i].scheme, cases[i].orientation, cases[i].layout, 130, 300);
        assert_int_equal(copy.scales_size, cases[i].count * sizeof(float));
        assert_int_equal(copy_scale_offset(&copy, 1, 0), cases[i].next_line);
        assert_int_equal(copy_scale_offset(&copy, 0, 1), cases[i].next_depth);
    }
}

static void only_gemm_ready_codes_are_transposed_and_padded(void **state) {
    (void)state;
    struct copy compact = describe("e4m3", F8S_COLUMNWISE, F8S_COMPACT, 3, 5);
    assert_int_equal(copy_code_index(&compact, 4, 2), 14);
    assert_int_equal(compact.codes_size, 15);

    struct copy ready = describe("e4m3", F8S_COLUMNWISE, F8S_GEMM_READY, 3, 5);
    assert_int_equal(copy_code_index(&ready, 4, 2), 4 * 16 + 2);
    assert_int_equal(ready.codes_size, 16 * 16);
    assert_int_equal(describe("e2m1", F8S_ROWWISE, F8S_COMPACT, 3, 5).codes_size, 3 * 3);
    assert_int_equal(describe("e2m1", F8S_ROWWISE, F8S_GEMM_READY, 3, 5).codes_size, 16 * 16);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(byte_scales_are_swizzled_in_tiles),
        cmocka_unit_test(float_scales_lie_as_transformer_engines_do),
        cmocka_unit_test(only_gemm_ready_codes_are_transposed_and_padded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
