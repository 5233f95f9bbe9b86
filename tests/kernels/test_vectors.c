/* Codes and scales equal those of TransformerEngine's and torchao's reference quantizers. */
#include <stdlib.h>

#include "tests/kernels/cast_rig.h"
#include "tests/support/vectors.h"

static const char *const schemes[] = {
    "e4m3/none",       "e5m2/none",     "e4m3/tensor", "e5m2/tensor", "e4m3fnuz/tensor",
    "e5m2fnuz/tensor", "e4m3/row",      "e4m3/1x128",  "e5m2/1x128",  "e4m3/128x128",
    "e4m3/mx",         "e5m2/mx",       "e3m2/mx",     "e2m3/mx",     "e2m1/mx",
    "e4m3/mx-floor",   "e2m1/mx-floor", "e2m1/nv",     "e2m1/nv-2d",
};

/* The peers differ among themselves in the sign of a zero. */
static void expect_codes(const struct copy *copy, const char *name) {
    const uint8_t *expected = vector_get(VECTORS("schemes"), "%s.codes", name).data;
    struct element element = copy->scheme.element;
    for (int64_t line = 0; line < copy->lines; line++) {
        for (int64_t k = 0; k < copy->depth; k++, expected++) {
            uint8_t code = copy_code(copy, line, k);
            if (element_decode(element, code) != element_decode(element, *expected))
                fail_msg("%s: code (%d, %d) is 0x%02X, not 0x%02X", name, (int)line, (int)k, code,
                         *expected);
        }
    }
}

static void expect_scales(const struct copy *copy, const char *name) {
    struct vector expected = vector_get(VECTORS("schemes"), "%s.scale_inv", name);
    int64_t size = scheme_has_byte_scales(&copy->scheme) ? 1 : 4;
    int64_t down = block_count(copy->lines, copy_lines_per_scale(copy));
    int64_t across = block_count(copy->depth, copy->scheme.block_depth);
    assert_int_equal(expected.size, down * across * size);
    for (int64_t i = 0; i < down; i++)
        for (int64_t j = 0; j < across; j++)
            assert_memory_equal((char *)copy->scales + copy_scale_offset(copy, i, j) * size,
                                (const char *)expected.data + (i * across + j) * size, size);
}

static void expect_vector(struct device *device, const char *scheme, const char *name,
                          struct matrix source, f8s_orientation orientation) {
    for (f8s_layout layout = F8S_COMPACT; layout <= F8S_GEMM_READY; layout++) {
        struct copy copy = copy_make(scheme, orientation, layout, &source);
        cast_into(device, source, &copy, 0);
        expect_scales(&copy, name);
        expect_codes(&copy, name);
        if (copy.scheme.hadamard)
            assert_memory_equal(copy.amax, vector_get(VECTORS("schemes"), "hadamard.amax").data, 4);
        free(copy.codes);
    }
}

static void rowwise_copies(void **state) {
    for (size_t i = 0; i < COUNT_OF(schemes); i++)
        expect_vector(*state, schemes[i], schemes[i], vector_matrix(VECTORS("schemes"), "x"),
                      F8S_ROWWISE);
}

static void columnwise_copies_of_the_transpose(void **state) {
    static float values[160][144];
    struct matrix x = vector_matrix(VECTORS("schemes"), "x");
    for (int row = 0; row < 144; row++)
        for (int col = 0; col < 160; col++)
            values[col][row] = matrix_load(&x, row, col);
    for (size_t i = 0; i < COUNT_OF(schemes); i++)
        expect_vector(*state, schemes[i], schemes[i], floats(values[0], 160, 144), F8S_COLUMNWISE);
}

static void the_hadamard_copy(void **state) {
    expect_vector(*state, "e2m1/nv+hadamard", "hadamard", vector_matrix(VECTORS("schemes"), "x"),
                  F8S_COLUMNWISE);
}

/* From the known-answer tests that Philox's authors publish with Random123. */
static void philox_gives_its_published_answers(void **state) {
    (void)state;
    uint32_t zeros[4] = {0};
    uint32_t pi[4] = {0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344};
    philox(0, zeros);
    philox(0x299F31D0A4093822, pi);
    assert_memory_equal(zeros, ((uint32_t[]){0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8}), 16);
    assert_memory_equal(pi, ((uint32_t[]){0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1}), 16);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rowwise_copies),
        cmocka_unit_test(columnwise_copies_of_the_transpose),
        cmocka_unit_test(the_hadamard_copy),
        cmocka_unit_test(philox_gives_its_published_answers),
    };
    return run_on_each_variant(tests);
}
