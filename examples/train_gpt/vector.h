/* Loops over a few floats, written so that a compiler can vectorise them. */
#pragma once

#include <stdint.h>
#include <string.h>

static inline float dot(const float *a, const float *b, int64_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

/* y += factor * x */
static inline void add_scaled(float *restrict y, float factor, const float *restrict x,
                              int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        y[i] += factor * x[i];
}

/* e^x to a few units in the last place, held between e^-60 and e^60 so that no later product is
 * subnormal, and so slow. Unlike a call to expf, it vectorises. It splits x into n ln 2 + r, and
 * multiplies the series of e^r by 2^n. */
static inline float exponential(float x) {
    const float rounder = 0x1.8p23F; /* adding it leaves the nearest integer in the low bits */
    x = x < -60 ? -60 : x;
    x = x > 60 ? 60 : x;
    float shifted = x * 1.44269504F + rounder;
    float n = shifted - rounder;
    float r = x - n * 0.693359375F + n * 2.12194440e-4F;
    float series = 1.F / 24 + r * (1.F / 120 + r * (1.F / 720));
    series = 1 + r * (1 + r * (1.F / 2 + r * (1.F / 6 + r * series)));

    uint32_t bits;
    float power;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127) << 23;
    memcpy(&power, &bits, sizeof power);
    return series * power;
}

/* Turns scores into probabilities, and gives the largest score and the sum that it divided by. */
struct softmax_terms {
    float peak, sum;
};
static inline struct softmax_terms softmax(float *scores, int64_t count) {
    float peak = scores[0], sum = 0;
#pragma omp simd reduction(max : peak)
    for (int64_t i = 1; i < count; i++)
        peak = scores[i] > peak ? scores[i] : peak;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) {
        scores[i] = exponential(scores[i] - peak);
        sum += scores[i];
    }
    for (int64_t i = 0; i < count; i++)
        scores[i] /= sum;
    return (struct softmax_terms){peak, sum};
}
