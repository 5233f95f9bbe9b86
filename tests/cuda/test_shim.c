/* The shim notices the faults that it is there to find. */
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/cuda/shim/grid.h"
#include "tests/support/check.h"

static const struct grid_shape two_warps = {1, 2 * GRID_WARP, 32};
static int seen;

/* The first thread hands a value to the last. */
static void hand_over(const void *has_barrier) {
    int *slot = (int *)grid_place.shared;
    if (grid_place.thread.x == 0)
        *slot = 7;
    if (*(const bool *)has_barrier)
        grid_block_barrier();
    if (grid_place.thread.x == 2 * GRID_WARP - 1)
        seen = *slot;
}

static int hand_over_in_order(bool descending, bool has_barrier) {
    shim_set_descending(descending);
    grid_run(two_warps, hand_over, &has_barrier);
    return seen;
}

static void one_of_the_orders_exposes_a_missing_barrier(void **state) {
    (void)state;
    assert_int_equal(hand_over_in_order(false, true), 7);
    assert_int_equal(hand_over_in_order(true, true), 7);
    assert_int_equal(hand_over_in_order(false, false), 7);
    assert_int_not_equal(hand_over_in_order(true, false), 7);
}

static _Alignas(16) const int sevens[8] = {7, 7, 7, 7, 7, 7, 7, 7};

static void copy_and_read(const void *waits_first) {
    if (grid_place.thread.x != 0)
        return;
    grid_copy_later(grid_place.shared, sevens);
    if (*(const bool *)waits_first)
        grid_wait_for_copies();
    seen = *(int *)grid_place.shared;
    grid_wait_for_copies();
}

static void a_copy_arrives_only_when_it_is_waited_for(void **state) {
    (void)state;
    grid_run(two_warps, copy_and_read, &(bool){true});
    assert_int_equal(seen, 7);
    grid_run(two_warps, copy_and_read, &(bool){false});
    assert_int_not_equal(seen, 7);
}

static void shuffle_in_half_a_warp(const void *unused) {
    (void)unused;
    if (grid_place.thread.x % 2)
        grid_warp_exchange(0);
}

static void wait_in_half_a_block(const void *unused) {
    (void)unused;
    if (grid_place.thread.x < GRID_WARP)
        grid_block_barrier();
}

static void copy_misaligned(const void *unused) {
    (void)unused;
    grid_copy_later(grid_place.shared, sevens + 1);
    grid_wait_for_copies();
}

static void assert_aborts(void (*thread)(const void *closure)) {
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        grid_run(two_warps, thread, NULL);
        _exit(0);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
}

static void what_would_hang_or_fault_a_gpu_aborts(void **state) {
    (void)state;
    assert_aborts(shuffle_in_half_a_warp);
    assert_aborts(wait_in_half_a_block);
    assert_aborts(copy_misaligned);
}

static void a_launch_beyond_the_limits_is_refused(void **state) {
    (void)state;
    assert_int_equal(grid_check((struct grid_shape){1, 1024, 96 << 10}, 4096), cudaSuccess);
    assert_int_not_equal(grid_check((struct grid_shape){0, 256, 0}, 8), cudaSuccess);
    assert_int_not_equal(grid_check((struct grid_shape){1, 2048, 0}, 8), cudaSuccess);
    assert_int_not_equal(grid_check((struct grid_shape){1, 256, 100 << 10}, 8), cudaSuccess);
    assert_int_not_equal(grid_check((struct grid_shape){1, 256, 0}, 4097), cudaSuccess);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_of_the_orders_exposes_a_missing_barrier),
        cmocka_unit_test(a_copy_arrives_only_when_it_is_waited_for),
        cmocka_unit_test(what_would_hang_or_fault_a_gpu_aborts),
        cmocka_unit_test(a_launch_beyond_the_limits_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
