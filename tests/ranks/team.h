/* The ranks that run a test together, and tensors on any device. Each call fails the test if it
 * cannot do its work. */
#pragma once

#include <stdbool.h>

#include <fp8scope/fp8scope.h>

#include "tests/support/check.h"

/* Set before the tests run. */
extern struct team {
    f8s_ranks ranks;
    int rank, size;
    const char *device;
} team;

/* A context on the team's device that ignores the environment. */
f8s_context *team_open(f8s_options options);
/* The warnings since the last team_open(), a line each. */
const char *team_warnings(void);

/* These live as long as the context. The first is Gaussian, with rows of very different sizes. */
f8s_tensor drawn(f8s_context *context, f8s_dtype dtype, int64_t rows, int64_t cols, uint64_t seed);
f8s_tensor zeros(f8s_context *context, f8s_dtype dtype, int64_t rows, int64_t cols);
void plant(f8s_context *context, const f8s_tensor *tensor, int64_t row, int64_t col, float value);

/* Views of this rank's share. */
f8s_tensor own_rows(f8s_tensor whole);
f8s_tensor own_cols(f8s_tensor whole);

/* The largest difference, as a share of the largest expected magnitude. */
double tensor_gap(f8s_context *context, const f8s_tensor *actual, const f8s_tensor *expected);

/* The tensors of one Linear. */
struct tensors {
    f8s_tensor input, weight, bias, grad_output, output, grad_input, grad_weight, grad_bias;
};

/* The same operands on every rank, and results of zeros. */
struct tensors tensors_draw(f8s_context *context, f8s_dtype dtype, int64_t tokens, int64_t in,
                            int64_t out, uint64_t seed);
/* Views of this rank's shares, for a layer with these flags and the team's ranks. */
struct tensors tensors_share(struct tensors whole, uint32_t flags);

/* `ranks` may be NULL. */
f8s_linear *linear_make(f8s_context *context, const char *name, int64_t in, int64_t out,
                        uint32_t flags, const f8s_ranks *ranks);

/* Forward and backward; gives the bytes that were saved. */
size_t linear_pass(f8s_context *context, f8s_linear *linear, const struct tensors *tensors,
                   uint32_t backward_flags);
