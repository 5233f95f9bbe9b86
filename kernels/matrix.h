/* Dense matrices, and the three types that they come in. */
#pragma once

#include <fp8scope/tensor.h>

#include "kernels/portable.h"

struct matrix {
    void *data;
    f8s_dtype dtype;
    int64_t rows, cols;
    int64_t stride; /* elements from one row to the next */
};

PORTABLE size_t dtype_size(f8s_dtype dtype) {
    return dtype == F8S_FP32 ? 4 : 2;
}

PORTABLE float dtype_max(f8s_dtype dtype) {
    return dtype == F8S_FP32 ? 0x1.FFFFFEp127F : dtype == F8S_BF16 ? 0x1.FEp127F : 65504.0F;
}

PORTABLE float bf16_decode(uint16_t code) {
    return float_from_bits((uint32_t)code << 16);
}

/* Both 16-bit encoders round to nearest even, overflow to Inf and give 0x7FFF for any NaN, as
 * CUDA's conversions do. */
PORTABLE uint16_t bf16_encode(float value) {
    uint32_t bits = float_bits(value);
    return isnan(value) ? 0x7FFF : (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

PORTABLE float fp16_decode(uint16_t code) {
    uint32_t shifted = (uint32_t)(code & 0x7FFF) << 13;
    float magnitude = (code & 0x7C00) == 0x7C00 ? float_from_bits(shifted | 0x7F800000)
                                                : float_from_bits(shifted) * 0x1p112F;
    return code & 0x8000 ? -magnitude : magnitude;
}

PORTABLE uint16_t fp16_encode(float value) {
    if (isnan(value))
        return 0x7FFF;
    float magnitude = fminf(fabsf(value), 65536.0F); /* which lands on the code of Inf */
    int exponent = float_exponent(fmaxf(magnitude, 0x1p-14F));
    int code = ((exponent + 14) << 10) + (int)rintf(magnitude * power_of_two(10 - exponent));
    return (uint16_t)(code | (int)(float_bits(value) >> 16 & 0x8000));
}

PORTABLE float dense_load(const void *data, f8s_dtype dtype, int64_t index) {
    if (dtype == F8S_FP32)
        return ((const float *)data)[index];
    uint16_t code = ((const uint16_t *)data)[index];
    return dtype == F8S_BF16 ? bf16_decode(code) : fp16_decode(code);
}

PORTABLE void dense_store(void *data, f8s_dtype dtype, int64_t index, float value) {
    if (dtype == F8S_FP32)
        ((float *)data)[index] = value;
    else
        ((uint16_t *)data)[index] = dtype == F8S_BF16 ? bf16_encode(value) : fp16_encode(value);
}

PORTABLE float matrix_load(const struct matrix *matrix, int64_t row, int64_t col) {
    return dense_load(matrix->data, matrix->dtype, row * matrix->stride + col);
}

PORTABLE void matrix_store(const struct matrix *matrix, int64_t row, int64_t col, float value) {
    dense_store(matrix->data, matrix->dtype, row * matrix->stride + col, value);
}

PORTABLE bool matrix_is_empty(const struct matrix *matrix) {
    return matrix->rows == 0 || matrix->cols == 0;
}

/* Up to `rows` by `cols` elements from (row, col), in the same memory. */
PORTABLE struct matrix matrix_part(const struct matrix *matrix, int64_t row, int64_t col,
                                   int64_t rows, int64_t cols) {
    struct matrix part = *matrix;
    part.data = (char *)part.data + (size_t)(row * part.stride + col) * dtype_size(part.dtype);
    part.rows = min_i64(rows, matrix->rows - row);
    part.cols = min_i64(cols, matrix->cols - col);
    return part;
}
