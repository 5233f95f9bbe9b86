/* cmocka, and the assertions that most tests share. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <fp8scope/status.h>

/* A failed assertion does not return, which cmocka's header does not tell the static analyser. */
#ifdef __clang_analyzer__
#undef assert_true
#undef assert_non_null
#undef fail_msg
#define assert_true(condition) ((condition) ? (void)0 : __builtin_trap())
#define assert_non_null(pointer) assert_true((pointer) != NULL)
#define fail_msg(...) (print_error(__VA_ARGS__), __builtin_trap())
#endif

#define assert_ok(call)                                  \
    do {                                                 \
        if ((call) != F8S_OK)                            \
            fail_msg("%s: %s", #call, f8s_last_error()); \
    } while (0)

/* The call gives `status`, with a message that holds `words`. */
#define assert_refused(call, status, words)       \
    do {                                          \
        assert_int_equal(call, status);           \
        assert_contains(f8s_last_error(), words); \
    } while (0)

#define assert_contains(text, words) check_contains(text, words, __FILE__, __LINE__)
void check_contains(const char *text, const char *words, const char *file, int line);

/* |actual - expected| <= tolerance * |expected|, or both are the same NaN or Inf. */
#define assert_near(actual, expected, tolerance) \
    check_near(actual, expected, tolerance, __FILE__, __LINE__)
void check_near(double actual, double expected, double tolerance, const char *file, int line);
