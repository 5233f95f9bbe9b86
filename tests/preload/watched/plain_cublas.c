/* More stand-ins: cuBLAS's GEMMs, the driver's two queries, and the parts of cuBLASLt that the
 * library's own back end does not use: reading descriptors, row order, batches, ReLU and FP8
 * results. They come before those of tests/cuda, and share their descriptors and arithmetic. */
#include <cuda.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/element.h"
#include "tests/preload/watched/plain_cublas.h"

CUresult cuCtxGetDevice(CUdevice *device) {
    return (CUresult)cudaGetDevice(device);
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus) {
    return (CUresult)cudaStreamIsCapturing(hStream, (enum cudaStreamCaptureStatus *)captureStatus);
}

struct field {
    size_t offset, size;
};
#define FIELD(type, member) \
    { offsetof(struct type, member), sizeof(__typeof__(((struct type *)0)->member)) }
enum { FIELD_COUNT = 64 };

static const struct field layout_fields[FIELD_COUNT] = {
    [CUBLASLT_MATRIX_LAYOUT_TYPE] = FIELD(layout, base.type),
    [CUBLASLT_MATRIX_LAYOUT_ROWS] = FIELD(layout, base.rows),
    [CUBLASLT_MATRIX_LAYOUT_COLS] = FIELD(layout, base.cols),
    [CUBLASLT_MATRIX_LAYOUT_LD] = FIELD(layout, base.ld),
    [CUBLASLT_MATRIX_LAYOUT_ORDER] = FIELD(layout, order),
    [CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT] = FIELD(layout, batch_count),
    [CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET] = FIELD(layout, batch_stride),
};

static const struct field operation_fields[FIELD_COUNT] = {
    [CUBLASLT_MATMUL_DESC_SCALE_TYPE] = FIELD(operation, base.scale_type),
    [CUBLASLT_MATMUL_DESC_POINTER_MODE] = FIELD(operation, base.pointer_mode),
    [CUBLASLT_MATMUL_DESC_TRANSA] = FIELD(operation, base.transposed[0]),
    [CUBLASLT_MATMUL_DESC_TRANSB] = FIELD(operation, base.transposed[1]),
    [CUBLASLT_MATMUL_DESC_A_SCALE_POINTER] = FIELD(operation, base.scales[0]),
    [CUBLASLT_MATMUL_DESC_B_SCALE_POINTER] = FIELD(operation, base.scales[1]),
    [CUBLASLT_MATMUL_DESC_A_SCALE_MODE] = FIELD(operation, base.scale_mode[0]),
    [CUBLASLT_MATMUL_DESC_B_SCALE_MODE] = FIELD(operation, base.scale_mode[1]),
    [CUBLASLT_MATMUL_DESC_D_SCALE_POINTER] = FIELD(operation, result_scale),
};

static cublasStatus_t get(const void *descriptor, struct field field, void *value, size_t size) {
    if (field.size != size)
        return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(value, (const char *)descriptor + field.offset, size);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescGetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, void *buf,
                                              size_t sizeInBytes, size_t *sizeWritten) {
    *sizeWritten = sizeInBytes;
    return get(matmulDesc, operation_fields[attr], buf, sizeInBytes);
}

cublasStatus_t cublasLtMatrixLayoutGetAttribute(cublasLtMatrixLayout_t matLayout,
                                                cublasLtMatrixLayoutAttribute_t attr, void *buf,
                                                size_t sizeInBytes, size_t *sizeWritten) {
    *sizeWritten = sizeInBytes;
    return get(matLayout, layout_fields[attr], buf, sizeInBytes);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t matLayout,
                                                cublasLtMatrixLayoutAttribute_t attr,
                                                const void *buf, size_t sizeInBytes) {
    if (layout_fields[attr].size != sizeInBytes)
        return CUBLAS_STATUS_INVALID_VALUE;
    memcpy((char *)matLayout + layout_fields[attr].offset, buf, sizeInBytes);
    return CUBLAS_STATUS_SUCCESS;
}

/* One matrix of a batch. It is summed in column order and FP32, and then stored as was asked. */
struct item {
    struct lt_call call;
    struct operation operation;
    struct layout d;
};

static void compute(const void *closure) {
    const struct item *item = closure;
    struct lt_call call = item->call;
    int64_t m = call.problem.outer[0], n = call.problem.outer[1];
    float *sums = call.d = runtime_allocate((size_t)(m * n) * sizeof(float));
    call.problem.d = (struct lt_layout){CUDA_R_32F, m, n, m};
    call.beta = 0;
    call.problem.operation.epilogue &= ~(uint32_t)CUBLASLT_EPILOGUE_RELU;
    lt_compute(&call);

    const struct lt_layout *d = &item->d.base;
    f8s_dtype dtype = d->type == CUDA_R_32F ? F8S_FP32 : F8S_BF16;
    for (int64_t i = 0; i < m * n; i++) {
        int64_t at = item->d.order ? i % m * d->ld + i / m : i / m * d->ld + i % m;
        float value = sums[i];
        if (item->call.beta != 0)
            value += item->call.beta * dense_load(call.c, dtype, at);
        if (item->operation.base.epilogue & CUBLASLT_EPILOGUE_RELU)
            value = fmaxf(value, 0);
        if (d->type == CUDA_R_8F_E4M3)
            ((uint8_t *)item->call.d)[at] = element_encode(
                element_e4m3(), value * *item->operation.result_scale, ROUND_NEAREST);
        else
            dense_store(item->call.d, dtype, at, value);
    }
    free(sums);
}

static void *item_at(const void *data, const struct layout *layout, int index) {
    return (char *)data + index * layout->batch_stride * lt_type_bits(layout->base.type) / 8;
}

static cublasStatus_t submit(cudaStream_t stream, struct operation operation,
                             const struct layout layouts[3], const void *const data[4],
                             const float *alpha, const float *beta) {
    struct lt_problem problem = {.operation = operation.base,
                                 .operands = {layouts[0].base, layouts[1].base},
                                 .outer = {layouts[2].base.rows, layouts[2].base.cols}};
    problem.k = operation.base.transposed[0] ? layouts[0].base.rows : layouts[0].base.cols;
    for (int side = 0; side < 2; side++) {
        problem.operation.transposed[side] ^= layouts[side].order == CUBLASLT_ORDER_ROW;
        if (lt_type_bits(layouts[side].base.type) >= 16 && operation.base.scales[side])
            return CUBLAS_STATUS_INVALID_VALUE;
    }
    if (layouts[2].base.type == CUDA_R_8F_E4M3 && lt_type_bits(layouts[0].base.type) >= 16)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    for (int i = 0; i < layouts[2].batch_count && layouts[2].base.type != CUDA_R_64F; i++) {
        struct lt_call call = {
            .problem = problem,
            .operands = {item_at(data[0], &layouts[0], i), item_at(data[1], &layouts[1], i)},
            .c = item_at(data[2], &layouts[2], i),
            .d = item_at(data[3], &layouts[2], i),
            .alpha = *alpha,
            .beta = *beta,
            .summed = problem.k};
        standin_submit(stream, "gemm", compute, &(struct item){call, operation, layouts[2]},
                       sizeof(struct item));
    }
    return CUBLAS_STATUS_SUCCESS;
}

/* A call with a handle is the back end's, and goes to the stricter stand-in. */
cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void *alpha, const void *A, cublasLtMatrixLayout_t Adesc,
                              const void *B, cublasLtMatrixLayout_t Bdesc, const void *beta,
                              const void *C, cublasLtMatrixLayout_t Cdesc, void *D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspaceSizeInBytes, cudaStream_t stream) {
    if (lightHandle) {
        __typeof__(cublasLtMatmul) *next;
        *(void **)&next = dlsym(RTLD_NEXT, __func__);
        return next(lightHandle, computeDesc, alpha, A, Adesc, B, Bdesc, beta, C, Cdesc, D, Ddesc,
                    algo, workspace, workspaceSizeInBytes, stream);
    }
    struct operation operation;
    struct layout layouts[3];
    memcpy(&operation, computeDesc, sizeof operation);
    memcpy(&layouts[0], Adesc, sizeof *layouts);
    memcpy(&layouts[1], Bdesc, sizeof *layouts);
    memcpy(&layouts[2], Ddesc, sizeof *layouts);
    return submit(stream, operation, layouts, (const void *[]){A, B, C, D}, alpha, beta);
}

/* A handle is its stream. */
cublasStatus_t cublasGetStream_v2(cublasHandle_t handle, cudaStream_t *streamId) {
    *streamId = (cudaStream_t)handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t *mode) {
    (void)handle;
    *mode = CUBLAS_POINTER_MODE_HOST;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa,
                                          cublasOperation_t transb, int m, int n, int k,
                                          const void *alpha, const void *A, cudaDataType Atype,
                                          int lda, long long strideA, const void *B,
                                          cudaDataType Btype, int ldb, long long strideB,
                                          const void *beta, void *C, cudaDataType Ctype, int ldc,
                                          long long strideC, int batchCount,
                                          cublasComputeType_t computeType, cublasGemmAlgo_t algo) {
    (void)computeType, (void)algo;
    struct layout layouts[] = {
        {{Atype, transa ? k : m, transa ? m : k, lda}, 0, batchCount, strideA},
        {{Btype, transb ? n : k, transb ? k : n, ldb}, 0, batchCount, strideB},
        {{Ctype, m, n, ldc}, 0, batchCount, strideC}};
    return submit((cudaStream_t)handle, (struct operation){.base.transposed = {transa, transb}},
                  layouts, (const void *[]){A, B, C, C}, alpha, beta);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void *alpha,
                            const void *A, cudaDataType Atype, int lda, const void *B,
                            cudaDataType Btype, int ldb, const void *beta, void *C,
                            cudaDataType Ctype, int ldc, cublasComputeType_t computeType,
                            cublasGemmAlgo_t algo) {
    return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B,
                                      Btype, ldb, 0, beta, C, Ctype, ldc, 0, 1, computeType, algo);
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t transa,
                                         cublasOperation_t transb, int m, int n, int k,
                                         const float *alpha, const float *A, int lda,
                                         long long strideA, const float *B, int ldb,
                                         long long strideB, const float *beta, float *C, int ldc,
                                         long long strideC, int batchCount) {
    return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, A, CUDA_R_32F, lda,
                                      strideA, B, CUDA_R_32F, ldb, strideB, beta, C, CUDA_R_32F,
                                      ldc, strideC, batchCount, CUBLAS_COMPUTE_32F,
                                      CUBLAS_GEMM_DEFAULT);
}

cublasStatus_t cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t transa,
                              cublasOperation_t transb, int m, int n, int k, const float *alpha,
                              const float *A, int lda, const float *B, int ldb, const float *beta,
                              float *C, int ldc) {
    return cublasSgemmStridedBatched(handle, transa, transb, m, n, k, alpha, A, lda, 0, B, ldb, 0,
                                     beta, C, ldc, 0, 1);
}
