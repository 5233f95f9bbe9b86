/* What must hold over any transport. Each compares the team's result with that of one rank on the
 * whole tensors, and is collective. */
#pragma once

#include "tests/ranks/team.h"

/* Two steps of f8s_all_gather on shards of `rows` rows, bit for bit. Gives whether it fell back on
 * dense rows. Either scheme may be NULL. */
bool check_gather(const char *rowwise, const char *columnwise, f8s_layout layout, int64_t rows,
                  int64_t cols);

struct linear_case {
    f8s_options options;
    uint32_t flags; /* of f8s_linear_options */
    f8s_dtype dtype;
    int64_t tokens, in, out; /* of the whole layer */
    double tolerance;        /* for sums that are taken in another order */
};

/* Two steps, the second of which accumulates its gradients. */
void check_linear(struct linear_case test);

/* f8s_all_reduce against a sum in double precision. */
void check_all_reduce(f8s_dtype dtype, const char *scheme, int64_t rows, int64_t cols,
                      double tolerance);

/* A step under the built-in config, in a folder that the ranks share. It leaves `name`.db. */
void check_statistics(const char *name, struct linear_case test);
