/* The GEMM: each thread takes tiles of the result, and for each decodes the operands a panel at a
 * time and calls a single-threaded sgemm. Memory is bounded whatever the size of the operands. */
#include <cblas.h>
#include <limits.h>
#include <omp.h>

#include "kernels/cpu/device.h"
#include "kernels/float_mode.h"

enum {
    TILE_SIDE = 1024,
    SMALLEST_TILE_SIDE = 16,
    PANEL_DEPTH = 256,
    WORK_PER_THREAD = 1 << 19 /* multiplications that are worth waking a thread for */
};

struct tiling {
    int64_t rows, cols;   /* of a tile */
    int64_t down, across; /* the number of tiles */
    int threads;
};

/* FP32 values of some lines of an operand, lying the way its codes do. */
struct panel {
    const float *values;
    int stride;
    bool depth_is_contiguous;
};

static int64_t tile_side(int64_t extent, int64_t count) {
    return round_up(divide_up(extent, count), SMALLEST_TILE_SIDE);
}

/* Cuts the longer side of the tiles until the threads have about as many each. */
static struct tiling choose_tiling(int64_t rows, int64_t cols, int64_t depth) {
    double work = (double)rows * (double)cols * (double)depth;
    int64_t threads = (int64_t)fmax(fmin(work / WORK_PER_THREAD, omp_get_max_threads()), 1);
    int64_t down = divide_up(rows, TILE_SIDE);
    int64_t across = divide_up(cols, TILE_SIDE);
    while (down * across * 10 < round_up(down * across, threads) * 9) {
        if (rows * across >= cols * down)
            down++;
        else
            across++;
    }
    struct tiling tiling = {.rows = tile_side(rows, down), .cols = tile_side(cols, across)};
    tiling.down = divide_up(rows, tiling.rows);
    tiling.across = divide_up(cols, tiling.cols);
    tiling.threads = (int)min_i64(threads, tiling.down * tiling.across);
    return tiling;
}

static struct panel take_panel(const struct copy *copy, int64_t line, int64_t lines, int64_t k,
                               int64_t depth, float *buffer) {
    bool along = copy->depth_stride == 1 && copy->line_stride >= copy->depth;
    int64_t stride = along ? copy->line_stride : copy->depth_stride;
    if (copy->scheme.element.kind == ELEMENT_FP32 && stride <= INT_MAX &&
        stride >= (along ? depth : lines))
        return (struct panel){(const float *)copy->codes + copy_code_index(copy, line, k),
                              (int)stride, along};
    for (int64_t i = 0; i < lines; i++)
        for (int64_t j = 0; j < depth; j++)
            buffer[along ? i * depth + j : j * lines + i] = copy_value(copy, line + i, k + j);
    return (struct panel){buffer, (int)(along ? depth : lines), along};
}

static bool sums_in_place(const struct matrix *result) {
    return result->dtype == F8S_FP32 && result->stride <= INT_MAX && result->stride >= result->cols;
}

static void multiply_tile(const struct gemm_job *job, struct tiling tiling, int64_t tile,
                          float *buffer) {
    int64_t row = tile / tiling.across * tiling.rows;
    int64_t col = tile % tiling.across * tiling.cols;
    struct matrix result = matrix_part(&job->result, row, col, tiling.rows, tiling.cols);
    float *b_buffer = buffer + tiling.rows * PANEL_DEPTH;
    struct matrix sums = result;
    if (!sums_in_place(&job->result))
        sums = (struct matrix){b_buffer + tiling.cols * PANEL_DEPTH, F8S_FP32, result.rows,
                               result.cols, result.cols};

    for (int64_t i = 0; i < sums.rows; i++)
        for (int64_t j = 0; j < sums.cols; j++)
            matrix_store(&sums, i, j,
                         (job->accumulate ? matrix_load(&result, i, j) : 0) +
                             (job->bias ? matrix_load(job->bias, 0, col + j) : 0));
    for (int64_t k = 0; k < job->a->depth; k += PANEL_DEPTH) {
        int64_t depth = min_i64(PANEL_DEPTH, job->a->depth - k);
        struct panel a = take_panel(job->a, row, sums.rows, k, depth, buffer);
        struct panel b = take_panel(job->b, col, sums.cols, k, depth, b_buffer);
        cblas_sgemm(CblasRowMajor, a.depth_is_contiguous ? CblasNoTrans : CblasTrans,
                    b.depth_is_contiguous ? CblasTrans : CblasNoTrans, (int)sums.rows,
                    (int)sums.cols, (int)depth, 1, a.values, a.stride, b.values, b.stride, 1,
                    sums.data, (int)sums.stride);
    }
    for (int64_t i = 0; sums.data != result.data && i < sums.rows; i++)
        for (int64_t j = 0; j < sums.cols; j++)
            matrix_store(&result, i, j, matrix_load(&sums, i, j));
}

f8s_status cpu_gemm(struct device *device, const struct gemm_job *job) {
    if (matrix_is_empty(&job->result))
        return F8S_OK;
    struct tiling tiling = choose_tiling(job->result.rows, job->result.cols, job->a->depth);
    int64_t floats = (tiling.rows + tiling.cols) * PANEL_DEPTH +
                     (sums_in_place(&job->result) ? 0 : tiling.rows * tiling.cols);
    void *buffers;
    f8s_status status =
        cpu_workspace(device, (size_t)(tiling.threads * floats) * sizeof(float), &buffers);
    if (status != F8S_OK)
        return status;

#pragma omp parallel num_threads(tiling.threads)
    {
        struct float_mode saved = float_mode_enter();
        omp_set_num_threads(1); /* for the BLAS, and only within this region */
#pragma omp for schedule(dynamic) nowait
        for (int64_t tile = 0; tile < tiling.down * tiling.across; tile++)
            multiply_tile(job, tiling, tile, (float *)buffers + omp_get_thread_num() * floats);
        float_mode_leave(saved);
    }
    return F8S_OK;
}
