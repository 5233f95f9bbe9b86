/* A matmul as the stand-in for cuBLASLt holds it. */
#pragma once

#include "tests/cuda/standins/runtime.h"

struct lt_layout {
    cudaDataType_t type;
    int64_t rows, cols, ld;
};

struct lt_operation {
    int32_t compute_type, scale_type;
    int32_t transposed[2], scale_mode[2]; /* of A and B */
    const void *scales[2];
    int32_t pointer_mode;
    uint32_t epilogue;
    int32_t bias_type;
    const void *bias;
    int8_t fast_accumulation;
};

struct lt_problem {
    struct lt_operation operation;
    struct lt_layout operands[2], c, d;
    int64_t outer[2], k; /* m and n */
};

/* Why this GPU's cuBLASLt refuses the problem, or NULL. */
const char *lt_refusal(const struct lt_problem *problem);

int lt_type_bits(cudaDataType_t type);
size_t lt_matrix_size(const struct lt_layout *layout);
size_t lt_scales_size(const struct lt_problem *problem, int side);

struct lt_call {
    struct lt_problem problem;
    const void *operands[2], *c;
    void *d;
    const float *device_alpha, *device_beta; /* or NULL */
    float alpha, beta;
    int64_t summed;      /* how much of k the algorithm remembers to add */
    bool rounds_halfway; /* it splits k, and keeps the first sum in the type of D */
};

/* Computes a `struct lt_call`. */
void lt_compute(const void *closure);
