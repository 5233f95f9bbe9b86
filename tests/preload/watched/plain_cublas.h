/* The descriptors of plain_cublas.c, which a test may fill in directly. */
#pragma once

#include "tests/cuda/standins/cublaslt.h"

/* What we add to a descriptor lies after the other stand-in's struct. */
struct layout {
    struct lt_layout base;
    int32_t order, batch_count;
    int64_t batch_stride;
};
struct operation {
    struct lt_operation base;
    const float *result_scale;
};
_Static_assert(sizeof(struct layout) <= sizeof(cublasLtMatrixLayoutOpaque_t), "no room");
