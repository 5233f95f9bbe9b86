/* cuBLASLt's arithmetic, from the descriptors alone. The places of scales are written out from the
 * manual, and not taken from the library under test. */
#include <stdlib.h>

#include "kernels/element.h"
#include "tests/cuda/standins/cublaslt.h"

int lt_type_bits(cudaDataType_t type) {
    if (type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2)
        return 8;
    return type == CUDA_R_32F ? 32 : type == CUDA_R_4F_E2M1 ? 4 : 16;
}

size_t lt_matrix_size(const struct lt_layout *layout) {
    int64_t elements = (layout->cols - 1) * layout->ld + layout->rows;
    return (size_t)divide_up(elements * lt_type_bits(layout->type), 8);
}

static f8s_dtype dtype_of(cudaDataType_t type) {
    return type == CUDA_R_32F ? F8S_FP32 : type == CUDA_R_16BF ? F8S_BF16 : F8S_FP16;
}

static float load(const void *data, cudaDataType_t type, int64_t index) {
    const uint8_t *bytes = data;
    switch (type) {
    case CUDA_R_8F_E4M3:
        return element_decode(element_e4m3(), bytes[index]);
    case CUDA_R_8F_E5M2:
        return fp16_decode((uint16_t)(bytes[index] << 8));
    case CUDA_R_4F_E2M1: {
        static const float magnitudes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
        int code = bytes[index / 2] >> (4 * (index % 2));
        return code & 8 ? -magnitudes[code & 7] : magnitudes[code & 7];
    }
    default:
        return dense_load(data, dtype_of(type), index);
    }
}

static int64_t padded_blocks(int64_t k, int64_t block) {
    return round_up(divide_up(k, block), 4);
}

static int64_t swizzle(int64_t o, int64_t j, int64_t blocks) {
    return (o / 128 * (blocks / 4) + j / 4) * 512 + o % 32 * 16 + o % 128 / 32 * 4 + j % 4;
}

size_t lt_scales_size(const struct lt_problem *problem, int side) {
    int64_t outer = problem->outer[side];
    switch (problem->operation.scale_mode[side]) {
    case CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F:
        return (size_t)outer * sizeof(float);
    case CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F:
        return (size_t)(outer * divide_up(problem->k, 128)) * sizeof(float);
    case CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F:
        return (size_t)(divide_up(outer, 128) * padded_blocks(problem->k, 128)) * sizeof(float);
    case CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0:
        return (size_t)(round_up(outer, 128) * padded_blocks(problem->k, 32));
    case CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3:
        return (size_t)(round_up(outer, 128) * padded_blocks(problem->k, 16));
    default:
        return sizeof(float);
    }
}

static double scale_at(const struct lt_problem *problem, int side, int64_t o, int64_t i) {
    const float *floats = problem->operation.scales[side];
    const uint8_t *bytes = problem->operation.scales[side];
    switch (problem->operation.scale_mode[side]) {
    case CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F:
        return floats[o];
    case CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F:
        return floats[i / 128 * problem->outer[side] + o];
    case CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F:
        return floats[o / 128 * padded_blocks(problem->k, 128) + i / 128];
    case CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0: {
        int code = bytes[swizzle(o, i / 32, padded_blocks(problem->k, 32))];
        return code == 0xFF ? NAN : ldexp(1, code - 127);
    }
    case CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3:
        return fabsf(
            load(bytes, CUDA_R_8F_E4M3, swizzle(o, i / 16, padded_blocks(problem->k, 16))));
    default:
        return floats ? *floats : 1;
    }
}

/* Tensor cores read whole tiles of swizzled scales, so garbage in their padding reaches the sum. */
static bool has_dirty_padding(const struct lt_problem *problem, int side) {
    int mode = problem->operation.scale_mode[side];
    int64_t block = mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0   ? 32
                    : mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3 ? 16
                                                                       : 0;
    const uint8_t *bytes = problem->operation.scales[side];
    for (int64_t o = 0; block && o < round_up(problem->outer[side], 128); o++) {
        int64_t blocks = padded_blocks(problem->k, block);
        for (int64_t j = o < problem->outer[side] ? divide_up(problem->k, block) : 0; j < blocks;
             j++)
            if (bytes[swizzle(o, j, blocks)] != 0)
                return true;
    }
    return false;
}

/* An operand's values with their scales, as [outer, k]. */
static double *expand(const struct lt_call *call, int side) {
    const struct lt_problem *problem = &call->problem;
    const struct lt_layout *layout = &problem->operands[side];
    bool k_is_contiguous = problem->operation.transposed[side] == (side == 0);
    double taint = has_dirty_padding(problem, side) ? NAN : 1;
    double *values = runtime_allocate((size_t)(problem->outer[side] * problem->k) * sizeof(double));
    for (int64_t o = 0; o < problem->outer[side]; o++) {
        for (int64_t i = 0; i < problem->k; i++) {
            int64_t index = k_is_contiguous ? o * layout->ld + i : i * layout->ld + o;
            values[o * problem->k + i] = load(call->operands[side], layout->type, index) *
                                         scale_at(problem, side, o, i) * taint;
        }
    }
    return values;
}

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static double rounded(double value, cudaDataType_t type) {
    float storage = 0;
    uint16_t half = 0;
    void *place = type == CUDA_R_32F ? (void *)&storage : (void *)&half;
    dense_store(place, dtype_of(type), 0, (float)value);
    return load(place, type, 0);
}

void lt_compute(const void *closure) {
    const struct lt_call *call = closure;
    const struct lt_problem *problem = &call->problem;
    const struct lt_operation *operation = &problem->operation;
    cudaDataType_t type = problem->d.type;
    double alpha = call->device_alpha ? *call->device_alpha : call->alpha;
    double beta = call->device_beta ? *call->device_beta : call->beta;
    double *a = expand(call, 0);
    double *b = expand(call, 1);
    int64_t half = call->rounds_halfway ? call->summed / 2 : 0;

    for (int64_t col = 0; col < problem->outer[1]; col++) {
        for (int64_t row = 0; row < problem->outer[0]; row++) {
            const double *x = a + row * problem->k;
            const double *y = b + col * problem->k;
            int64_t index = col * problem->d.ld + row;
            double value = alpha * dot(x + half, y + half, call->summed - half);
            if (half > 0)
                value += rounded(alpha * dot(x, y, half), type);
            if (beta != 0)
                value += beta * load(call->c, type, index);
            if (operation->epilogue == CUBLASLT_EPILOGUE_BIAS)
                value += load(operation->bias, (cudaDataType_t)operation->bias_type, row);
            dense_store(call->d, dtype_of(type), index, (float)value);
        }
    }
    free(a);
    free(b);
}
