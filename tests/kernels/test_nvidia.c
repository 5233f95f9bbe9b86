/* Every variant's casts equal the host conversions in NVIDIA's headers. */
#include <stdio.h>
#include <stdlib.h>

#include "core/device.h"
#include "tests/kernels/cast_rig.h"

#ifdef HAVE_NVIDIA_CONVERSIONS
#include <cuda_fp4.h>
#include <cuda_fp6.h>
#include <cuda_fp8.h>

enum format { E4M3, E5M2, E3M2, E2M3, E2M1, FORMAT_COUNT };
static const char *const schemes[] = {"e4m3/none", "e5m2/none", "e3m2/none", "e2m3/none",
                                      "e2m1/none"};

enum { SIDE = 256, BATCH = SIDE * SIDE, MOST_VARIANTS = 4 };

static uint8_t nvidia_code(enum format format, float x) {
    if (format == E4M3 || format == E5M2)
        return __nv_cvt_float_to_fp8(x, __NV_SATFINITE, format == E4M3 ? __NV_E4M3 : __NV_E5M2);
    if (format == E2M1)
        return __nv_cvt_float_to_fp4(x, __NV_E2M1, cudaRoundNearest);
    return __nv_cvt_float_to_fp6(x, format == E3M2 ? __NV_E3M2 : __NV_E2M3, cudaRoundNearest);
}

/* The reference is left out for its slowness, and its element_encode() is called instead. */
static int open_all(void **state) {
    static struct device *devices[MOST_VARIANTS + 1];
    for (int i = 0; cpu_variant(i + 1); i++)
        devices[i] = open_cpu(cpu_variant(i));
    *state = devices;
    return 0;
}

static int close_all(void **state) {
    for (struct device **device = *state; *device; device++)
        (*device)->backend->close(*device);
    return 0;
}

/* `source` has the `values`, in some type. */
static void expect_nvidias_codes(struct device **devices, enum format format, struct matrix source,
                                 const float *values) {
    static uint8_t expected[BATCH];
    struct copy copy = copy_make(schemes[format], F8S_ROWWISE, F8S_COMPACT, &source);
    struct cast_job job = {source, .targets[F8S_ROWWISE].copy = &copy};
    for (int i = 0; i < BATCH; i++) {
        expected[i] = nvidia_code(format, values[i]);
        if (element_encode(copy.scheme.element, values[i], ROUND_NEAREST) != expected[i])
            fail_msg("the reference does not cast %a to %s as 0x%02X", values[i], schemes[format],
                     expected[i]);
    }
    for (; *devices; devices++) {
        assert_ok(DEVICE_CALL(*devices, cast, &job));
        if (format != E2M1 && memcmp(copy.codes, expected, BATCH) == 0)
            continue;
        for (int i = 0; i < BATCH; i++)
            if (copy_code(&copy, i / SIDE, i % SIDE) != expected[i])
                fail_msg("%s casts %a to %s as 0x%02X, not 0x%02X", (*devices)->name, values[i],
                         schemes[format], copy_code(&copy, i / SIDE, i % SIDE), expected[i]);
    }
    free(copy.codes);
}

static float fp16_by_definition(int code) {
    int exponent = code >> 10 & 31;
    int fraction = code & 1023;
    float magnitude = ldexpf((float)(exponent ? 1024 + fraction : 2 * fraction), exponent - 25);
    if (exponent == 31)
        magnitude = fraction ? NAN : INFINITY;
    return code >> 15 ? -magnitude : magnitude;
}

static void every_16_bit_input(void **state) {
    static uint16_t codes[BATCH];
    static float bf16[BATCH], fp16[BATCH];
    for (int i = 0; i < BATCH; i++) {
        codes[i] = (uint16_t)i;
        bf16[i] = float_from_bits((uint32_t)i << 16);
        fp16[i] = fp16_by_definition(i);
    }
    for (enum format format = 0; format < FORMAT_COUNT; format++) {
        expect_nvidias_codes(*state, format, (struct matrix){codes, F8S_BF16, SIDE, SIDE, SIDE},
                             bf16);
        expect_nvidias_codes(*state, format, (struct matrix){codes, F8S_FP16, SIDE, SIDE, SIDE},
                             fp16);
    }
}

/* Every value of these formats, and every point half way between two, is a BF16 value. */
static void both_sides_of_every_rounding_boundary(void **state) {
    static float values[BATCH];
    for (int side = -1; side <= 1; side++) {
        for (int i = 0; i < BATCH; i++)
            values[i] = float_from_bits(((uint32_t)i << 16) + (uint32_t)side);
        for (enum format format = 0; format < FORMAT_COUNT; format++)
            expect_nvidias_codes(*state, format, floats(values, SIDE, SIDE), values);
    }
}

static void e8m0_scales_round_up_as_nvidias_do(void **state) {
    (void)state;
    struct scheme scheme = {element_e4m3(), .scaling = SCALING_MX};
    for (uint32_t bits = 1 << 16; bits < 0x7F800000; bits += 1 << 16) {
        for (int side = -1; side <= 1; side++) {
            float amax = float_from_bits(bits + (uint32_t)side);
            assert_int_equal(
                mx_scale_code(&scheme, amax),
                __nv_cvt_float_to_e8m0(amax * (1.0F / 448), __NV_SATFINITE, cudaRoundPosInf));
        }
    }
}

static void every_float(void **state) {
    static float values[BATCH];
    skip_unless_slow();
    for (uint32_t high = 0; high < BATCH; high++) {
        for (uint32_t low = 0; low < BATCH; low++)
            values[low] = float_from_bits(high << 16 | low);
        expect_nvidias_codes(*state, E4M3, floats(values, SIDE, SIDE), values);
        expect_nvidias_codes(*state, E5M2, floats(values, SIDE, SIDE), values);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_16_bit_input),
        cmocka_unit_test(both_sides_of_every_rounding_boundary),
        cmocka_unit_test(e8m0_scales_round_up_as_nvidias_do),
        cmocka_unit_test(every_float),
    };
    return cmocka_run_group_tests(tests, open_all, close_all);
}

#else
int main(void) {
    puts("skipped: the CUDA toolkit's cuda_fp4.h was not found");
    return 77;
}
#endif
