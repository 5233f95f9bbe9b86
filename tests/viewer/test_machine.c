/* `info` and `selftest` where no GPU can be used, with the CUDA module or without it. */
#include <stdlib.h>
#include <string.h>

#include "tests/support/check.h"
#include "tests/support/sandbox.h"

static void info_says_why_there_is_no_gpu(void **state) {
    (void)state;
    struct outcome outcome = FP8SCOPE("info", "--format", "csv");
    assert_int_equal(outcome.status, 0);
    assert_contains(outcome.out, "device,usable,native,note\n");
    assert_contains(outcome.out, "cpu:reference,yes,fp32,");
    assert_contains(outcome.out, "\ncuda,no,,");
    assert_true(strstr(outcome.out, "no CUDA module") || strstr(outcome.out, "NVIDIA driver") ||
                strstr(outcome.out, "no GPU is visible"));
}

static void selftest_tests_the_cpu_and_says_what_it_skipped(void **state) {
    (void)state;
    struct outcome outcome = FP8SCOPE("selftest", "--trials", "3", "--format", "csv");
    assert_int_equal(outcome.status, 0);
    assert_contains(outcome.out, ",gemm,passed,");
    assert_contains(outcome.err, "skipped device 'cuda:0'");
}

static void a_gpu_that_was_asked_for_is_never_replaced_by_the_cpu(void **state) {
    (void)state;
    struct outcome outcome = FP8SCOPE("selftest", "--device", "cuda");
    assert_int_equal(outcome.status, 2);
    assert_string_equal(outcome.out, "");
    assert_contains(outcome.err, "device 'cuda': ");
}

int main(void) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    const struct CMUnitTest tests[] = {
        sandboxed_test(info_says_why_there_is_no_gpu),
        sandboxed_test(selftest_tests_the_cpu_and_says_what_it_skipped),
        sandboxed_test(a_gpu_that_was_asked_for_is_never_replaced_by_the_cpu),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
