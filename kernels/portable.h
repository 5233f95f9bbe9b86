/* What lets one header of arithmetic serve C on the host and CUDA on the device.
 *
 * Each `*` and `/` in these headers is one FP32 operation, so they are compiled with contraction
 * into FMA off and with subnormals kept. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define PORTABLE static inline __host__ __device__
#else
#define PORTABLE static inline
#endif

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

PORTABLE uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

PORTABLE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* 2^exponent, for the exponent of a normal float. */
PORTABLE float power_of_two(int exponent) {
    return float_from_bits((uint32_t)(exponent + 127) << 23);
}

/* floor(log2 |value|) for a normal float, and -127 below that. */
PORTABLE int float_exponent(float value) {
    return (int)(float_bits(value) >> 23 & 0xFF) - 127;
}

PORTABLE int64_t divide_up(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

PORTABLE int64_t round_up(int64_t value, int64_t multiple) {
    return divide_up(value, multiple) * multiple;
}

PORTABLE int64_t min_i64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

PORTABLE int64_t max_i64(int64_t a, int64_t b) {
    return a > b ? a : b;
}
