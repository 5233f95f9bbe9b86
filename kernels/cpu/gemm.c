/* The GEMM: each thread takes patches of the result, and for each decodes the operands a panel at
 * a time and calls a single-threaded sgemm. Memory is bounded whatever the operands' size. */
#include <cblas.h>
#include <limits.h>
#include <omp.h>

#include "kernels/cpu/device.h"
#include "kernels/cpu/panel.h"

enum {

    PATCH_SIDE = 1024,
    PANEL_DEPTH = 384,
    WORK_PER_THREAD = 1 << 19 /* multiplications that are worth waking a thread for */
};

struct product {
    const struct gemm_job *job;
    const struct simd *simd;
    int64_t rows, cols;   /* of a patch */
    int64_t down, across; /* the number of patches */
    int threads;
    float *buffers;
};

/* A panel as sgemm takes it. */
struct factor {
    const float *values;
    int stride;
    bool along_depth;
};

/* Cuts the longer side of the patches until the threads have about as many each. */
static void choose_patches(struct product *p) {
    int64_t rows = p->job->result.rows;
    int64_t cols = p->job->result.cols;
    int threads =
        cpu_threads((double)rows * (double)cols * (double)p->job->a->depth / WORK_PER_THREAD);
    int64_t down = divide_up(rows, PATCH_SIDE);
    int64_t across = divide_up(cols, PATCH_SIDE);
    while (down * across * 10 < round_up(down * across, threads) * 9) {
        if (rows * across >= cols * down)
            down++;
        else
            across++;
    }
    p->rows = round_up(divide_up(rows, down), WIDEST_VECTOR);
    p->cols = round_up(divide_up(cols, across), WIDEST_VECTOR);
    p->down = divide_up(rows, p->rows);
    p->across = divide_up(cols, p->cols);
    p->threads = (int)min_i64(threads, p->down * p->across);
}

static bool sgemm_can_address(f8s_dtype dtype, int64_t stride, int64_t length) {
    return dtype == F8S_FP32 && stride >= length && stride <= INT_MAX;
}

static bool sums_in_place(const struct matrix *result) {
    return sgemm_can_address(result->dtype, result->stride, result->cols);
}

/* A thread's buffer holds a panel of each operand, a row of the bias, and perhaps the sums. */
static int64_t buffer_length(const struct product *p) {
    int64_t sums = sums_in_place(&p->job->result) ? 0 : p->rows * p->cols;
    return (p->rows + p->cols) * PANEL_DEPTH + p->cols + sums;
}

static struct factor take_factor(const struct simd *simd, const struct copy *copy,
                                 struct panel panel, float *buffer) {
    bool along_depth = copy_runs_along_depth(copy);
    int64_t stride = along_depth ? copy->line_stride : copy->depth_stride;
    int64_t length = along_depth ? panel.depth : panel.lines;
    if (sgemm_can_address((f8s_dtype)copy->scheme.element.kind, stride, length))
        return (struct factor){(float *)copy->codes + copy_code_index(copy, panel.line, panel.k),
                               (int)stride, along_depth};
    panel_decode(simd, copy, panel, buffer, length);
    return (struct factor){buffer, (int)length, along_depth};
}

static void widen_into(const struct simd *simd, const struct matrix *from, float *to,
                       int64_t stride) {
    struct copy copy = copy_of_matrix(from, F8S_ROWWISE);
    panel_decode(simd, &copy, (struct panel){0, from->rows, 0, from->cols}, to, stride);
}

static void narrow_into(const struct simd *simd, const struct matrix *from,
                        const struct matrix *to) {
    for (int64_t i = 0; i < to->rows; i++) {
        const float *values = (const float *)from->data + i * from->stride;
        void *stored = matrix_part(to, i, 0, 1, to->cols).data;
        if (simd)
            simd->narrow(values, to->cols, to->dtype, stored);
        for (int64_t j = 0; !simd && j < to->cols; j++)
            dense_store(stored, to->dtype, j, values[j]);
    }
}

/* Sets the sums to what the products are added to. */
static void start_sums(const struct matrix *sums, const float *bias, bool accumulate) {
    size_t size = (size_t)sums->cols * sizeof(float);
    for (int64_t i = 0; i < sums->rows; i++) {
        float *row = (float *)sums->data + i * sums->stride;
        if (!accumulate && bias)
            memcpy(row, bias, size);
        else if (!accumulate)
            memset(row, 0, size);
        for (int64_t j = 0; accumulate && bias && j < sums->cols; j++)
            row[j] += bias[j];
    }
}

static void multiply_patch(void *product, int64_t patch, int thread) {
    const struct product *p = product;
    const struct gemm_job *job = p->job;
    float *a_buffer = p->buffers + thread * buffer_length(p);
    float *b_buffer = a_buffer + p->rows * PANEL_DEPTH;
    float *bias = b_buffer + p->cols * PANEL_DEPTH;
    int64_t row = patch / p->across * p->rows;
    int64_t col = patch % p->across * p->cols;
    struct matrix result = matrix_part(&job->result, row, col, p->rows, p->cols);

    struct matrix sums = result;
    if (!sums_in_place(&job->result)) {
        sums = (struct matrix){bias + p->cols, F8S_FP32, result.rows, result.cols, result.cols};
        if (job->accumulate)
            widen_into(p->simd, &result, sums.data, sums.stride);
    }
    if (job->bias) {
        struct matrix part = matrix_part(job->bias, 0, col, 1, result.cols);
        widen_into(p->simd, &part, bias, result.cols);
    }
    start_sums(&sums, job->bias ? bias : NULL, job->accumulate);

    for (int64_t k = 0; k < job->a->depth; k += PANEL_DEPTH) {
        int64_t depth = min_i64(PANEL_DEPTH, job->a->depth - k);
        struct factor a =
            take_factor(p->simd, job->a, (struct panel){row, sums.rows, k, depth}, a_buffer);
        struct factor b =
            take_factor(p->simd, job->b, (struct panel){col, sums.cols, k, depth}, b_buffer);
        cblas_sgemm(CblasRowMajor, a.along_depth ? CblasNoTrans : CblasTrans,
                    b.along_depth ? CblasTrans : CblasNoTrans, (int)sums.rows, (int)sums.cols,
                    (int)depth, 1, a.values, a.stride, b.values, b.stride, 1, sums.data,
                    (int)sums.stride);
    }
    if (sums.data != result.data)
        narrow_into(p->simd, &sums, &result);
}

f8s_status cpu_gemm(struct device *device, const struct gemm_job *job) {
    if (matrix_is_empty(&job->result))
        return F8S_OK;
    struct product product = {job, .simd = cpu_simd(device)};
    choose_patches(&product);
    product.buffers = cpu_workspace(
        device, FOR_PANELS, (size_t)(product.threads * buffer_length(&product)) * sizeof(float));
    if (!product.buffers)
        return F8S_ERROR_MEMORY;

    /* Within a team the BLAS wakes no threads of its own. Outside one, it has to be told. */
    int allowed = omp_get_max_threads();
    if (product.threads == 1)
        omp_set_num_threads(1);
    cpu_run(product.threads, product.down * product.across, multiply_patch, &product);
    omp_set_num_threads(allowed);
    return F8S_OK;
}
