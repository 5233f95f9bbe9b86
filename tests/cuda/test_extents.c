/* Tensors that span more than 32 bits, or more lines than the workspace holds. The launchers are
 * called directly, on host memory of which only the pages in use exist. */
#include <sys/mman.h>

#include "kernels/cuda/launch.h"
#include "tests/cuda/gpu_rig.h"
#include "tests/support/devices.h"

enum { ROWS = 3, COLS = 32 };
static const int64_t FAR = (INT64_C(1) << 31) + 64; /* elements from one row to the next */

static _Alignas(256) char workspace[LAUNCH_WORKSPACE_SIZE];
static const struct launcher launcher = {.workspace = workspace, .multiprocessors = 2};

#define assert_ran(launch)                        \
    do {                                          \
        assert_cuda(launch);                      \
        assert_cuda(cudaStreamSynchronize(NULL)); \
    } while (0)

static void *reserve(int64_t size) {
    void *memory = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(memory != MAP_FAILED);
    return memory;
}

static struct matrix far_matrix(void) {
    return (struct matrix){reserve(ROWS * FAR * 2), F8S_BF16, ROWS, COLS, FAR};
}

/* The one value of the tensor is in its last place, and makes the whole trip. */
static void assert_last_element_survives(f8s_orientation orientation, int lines, int depth) {
    struct matrix source = far_matrix();
    struct matrix result = far_matrix();
    matrix_store(&source, ROWS - 1, COLS - 1, -7);
    struct scheme scheme = {element_e4m3(), lines, depth, .scaling = SCALING_AMAX, .pow2 = true};
    struct copy copy = copy_describe(&scheme, orientation, F8S_COMPACT, ROWS, COLS);
    float scales[ROWS * COLS];
    copy.codes = reserve(ROWS * FAR);
    copy.scales = scales;
    *(orientation == F8S_ROWWISE ? &copy.line_stride : &copy.depth_stride) = FAR;

    struct cast_job job = {.source = source};
    job.targets[orientation].copy = &copy;
    assert_ran(launch_cast(&launcher, &job));
    assert_int_equal(((uint8_t *)copy.codes)[(ROWS - 1) * FAR + COLS - 1], 0xFE);
    assert_ran(launch_decode(&launcher, &copy, &result));
    assert_near(matrix_load(&result, ROWS - 1, COLS - 1), -7, 0);

    float sums[COLS];
    assert_ran(launch_sum_columns(&launcher, &result,
                                  &(struct matrix){sums, F8S_FP32, 1, COLS, COLS}, false));
    assert_near(sums[COLS - 1], -7, 0);
    munmap(source.data, (size_t)(ROWS * FAR * 2));
    munmap(result.data, (size_t)(ROWS * FAR * 2));
    munmap(copy.codes, (size_t)(ROWS * FAR));
}

static void offsets_have_64_bits(void **state) {
    (void)state;
    const int blocks[][2] = {{BLOCK_WHOLE, BLOCK_WHOLE}, {1, BLOCK_WHOLE}, {1, 128}, {2, 5}};
    for (size_t i = 0; i < COUNT_OF(blocks); i++) {
        assert_last_element_survives(F8S_ROWWISE, blocks[i][0], blocks[i][1]);
        assert_last_element_survives(F8S_COLUMNWISE, blocks[i][0], blocks[i][1]);
    }
}

static void outliers_are_ranked_across_loads_of_the_workspace(void **state) {
    (void)state;
    skip_unless_slow();
    int64_t length = LAUNCH_WORKSPACE_SIZE / sizeof(float) + 5;
    float *values = reserve(length * 4);
    values[1] = 2;
    values[length - 1] = -8;
    for (int is_row = 0; is_row < 2; is_row++) {
        struct matrix source = {values, F8S_FP32, is_row ? 1 : length, is_row ? length : 1,
                                is_row ? length : 1};
        struct summary summary = {0};
        assert_ran(launch_outliers(&launcher, &source,
                                   &(struct probe){MEASURE_OUTLIERS, .summary = &summary}));
        const struct peak expected[PEAK_COUNT] = {{length - 1, 8}, {1, 2}};
        assert_memory_equal(is_row ? summary.channels : summary.rows, expected, sizeof expected);
        assert_near(summary.channel_log_sum, is_row ? 4 : 3, 0);
    }
    munmap(values, (size_t)length * 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(offsets_have_64_bits),
        cmocka_unit_test(outliers_are_ranked_across_loads_of_the_workspace),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
