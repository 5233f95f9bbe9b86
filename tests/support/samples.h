/* Seeded test data. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Each draws from, and advances, a state that the test has set to any seed. */
uint64_t sample_bits(uint64_t *state);
int64_t sample_between(uint64_t *state, int64_t first, int64_t last);
double sample_uniform(uint64_t *state); /* in [0, 1) */
float sample_gaussian(uint64_t *state);
void fill_gaussian(uint64_t *state, float *values, size_t count);
