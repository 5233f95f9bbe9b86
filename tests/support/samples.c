#include "tests/support/samples.h"

#include <math.h>

/* SplitMix64. */
uint64_t sample_bits(uint64_t *state) {
    uint64_t bits = *state += 0x9E3779B97F4A7C15U;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBU;
    return bits ^ bits >> 31;
}

int64_t sample_between(uint64_t *state, int64_t first, int64_t last) {
    return first + (int64_t)(sample_bits(state) % (uint64_t)(last - first + 1));
}

double sample_uniform(uint64_t *state) {
    return (double)(sample_bits(state) >> 11) * 0x1p-53;
}

float sample_gaussian(uint64_t *state) {
    double radius = sqrt(-2 * log(1 - sample_uniform(state)));
    return (float)(radius * cos(2 * M_PI * sample_uniform(state)));
}

void fill_gaussian(uint64_t *state, float *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        values[i] = sample_gaussian(state);
}
