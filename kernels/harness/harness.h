/* Holds any device to the reference, through its table alone: codes, scales, padding, counts and
 * extremes bit for bit, sums to a tolerance, and no byte written that should not be.
 *
 * Each trial draws its own shape, strides, types, schemes, layouts and data. */
#pragma once

#include "kernels/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Zero means the default. */
struct harness_options {
    uint64_t seed;
    int first_trial, trials; /* 100 trials */
    int64_t max_side;        /* of a tensor: 200 */
    double gemm_tolerance;   /* of the sum of the terms' magnitudes: 1e-5 */
};

struct verdict {
    bool passed;
    char message[1024]; /* the trial that failed, what it ran, and the first difference */
};

/* The names of the checks, one for each kind of operation; NULL after the last. */
const char *harness_check(int index);

/* Runs one check, or with NULL all of them, up to the first failure. */
struct verdict harness_run(struct device *device, const char *check,
                           const struct harness_options *options);

#ifdef __cplusplus
}
#endif
