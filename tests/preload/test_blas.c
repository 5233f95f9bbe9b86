/* `fp8scope run` and the preload library, on C programs with a BLAS of their own. */
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "tests/preload/watched/values.h"
#include "tests/preload/watching.h"

#define USER WATCHED("blas_user")
#define PRELOAD "LD_PRELOAD=" BUILD_DIR "/lib/libfp8scope_preload.so"

static void every_layout_is_read_and_keeps_its_bits(void **state) {
    (void)state;
    struct outcome outcome = succeeded(FP8SCOPE("run", "--", USER, "exact"));
    assert_string_equal(outcome.out, "done\n");
    assert_contains(outcome.err, "logged 20 GEMM calls");
    assert_string_equal(sql_text(DB, "SELECT layer, count(*), max(value) FROM stats WHERE tensor = "
                                     "'output' AND stat = 'nan_count' GROUP BY 1"),
                        "gemm_5x3.0|12|0.0\ngemm_7x3.0|8|0.0\n");
    double sum = 0;
    for (int i = 0; i < 5 * 3; i++)
        sum += operand_value(0, i / 3, i % 3, true);
    /* A is the weight of a column-major call, and the input of a row-major one. */
    assert_near(sql_number(DB, "SELECT DISTINCT round(value, 6) FROM stats WHERE stat = 'mean' AND "
                               "layer || tensor IN ('gemm_5x3.0weight', 'gemm_7x3.0input')"),
                sum / 15, 1e-5);
}

static void every_layout_can_be_rounded(void **state) {
    (void)state;
    write_text("round.yaml", ROUND_TO_E4M3);
    succeeded(FP8SCOPE("run", "--config", "round.yaml", "--", USER, "rounded"));
    assert_int_equal(FP8SCOPE("run", "--", USER, "rounded").status, 1);
    assert_int_equal(FP8SCOPE("run", "--recipe", "mxfp4", "--", USER, "exact").status, 1);
}

static void a_what_if_measures_and_changes_nothing(void **state) {
    (void)state;
    write_text("all.yaml",
               ROUND_TO_E4M3 "log: {LogFp8TensorStats: {tensors: input, stats: mse}}\n"
                             "out: {FakeQuant: {tensors: output, quant_format: e2m1}}\n");
    succeeded(FP8SCOPE("run", "--what-if", "current", "--config", "all.yaml", "--", USER, "exact"));
    assert_near(sql_number(DB, "SELECT DISTINCT value FROM stats WHERE stat = 'mse'"), 0x1p-12, 0);
}

static void scopes_and_order_name_layers(void **state) {
    (void)state;
    assert_string_equal(succeeded(RUN(USER, "scopes")).out, "done\n");
    succeeded(FP8SCOPE("run", "--", USER, "scopes"));
    assert_string_equal(
        sql_text(DB, "SELECT layer, count(*), max(value) FROM stats WHERE tensor = 'input' AND "
                     "stat = 'numel' GROUP BY 1"),
        "block|2|45.0\nblock.fc1|2|45.0\nblock.gemm.1|2|45.0\ngemm_7x3.0|2|15.0\ngemm_7x3.1|2|15."
        "0\n");
    assert_string_equal(sql_text(DB, "SELECT step, value FROM scalars WHERE name = 'loss'"),
                        "0|10.0\n1|11.0\n");
    assert_string_equal(sql_text(DB, "SELECT kind FROM events"), "");
}

static void steps_can_be_counted_in_calls(void **state) {
    (void)state;
    succeeded(FP8SCOPE("run", "--step-calls", "2", "--", USER, "six"));
    assert_string_equal(sql_text(DB, "SELECT max(step), count(DISTINCT layer) FROM stats"),
                        "2|2\n");
}

static void threads_are_logged_and_forks_passed_on(void **state) {
    (void)state;
    struct outcome outcome = succeeded(FP8SCOPE("run", "--", USER, "threads"));
    assert_contains(outcome.err, "3 of 204 GEMM calls passed on: made in a forked child");
    assert_string_equal(sql_text(DB, "SELECT layer, value FROM stats WHERE tensor = 'input' AND "
                                     "stat = 'numel' AND length(layer) = 1 ORDER BY 1"),
                        "a|750.0\nb|750.0\nc|750.0\nd|750.0\n");
}

static void children_get_runs_in_one_database(void **state) {
    (void)state;
    succeeded(FP8SCOPE("run", "--run", "job", "--", "sh", "-c",
                       "mkdir away; cd away; \"$0\" & \"$0\" & \"$0\"; wait", USER));
    assert_string_equal(sql_text(DB, "SELECT DISTINCT run FROM stats ORDER BY 1"),
                        "job\njob.2\njob.3\n");
}

#ifdef EXAMPLE_PLUGIN
static void a_plugin_is_found_from_another_folder(void **state) {
    (void)state;
    assert_int_equal(symlink(EXAMPLE_PLUGIN, "mine.so"), 0);
    struct outcome outcome = succeeded(FP8SCOPE("run", "--plugins", "mine.so", "--", "sh", "-c",
                                                "mkdir away; cd away; \"$0\"", USER));
    assert_contains(outcome.err, "logged 1 GEMM call ");
    outcome =
        succeeded(FP8SCOPE("run", "--plugins", "mine.so", "--", "printenv", "FP8SCOPE_PLUGINS"));
    assert_contains(outcome.out, "/mine.so\n");
}
#endif

static void a_library_that_comes_by_dlopen_is_found(void **state) {
    (void)state;
    struct outcome outcome =
        succeeded(FP8SCOPE("run", "--", WATCHED("plugin_host"), WATCHED("libblas_plugin.so")));
    assert_string_equal(outcome.out, "31\n31\n");
    assert_contains(outcome.err, "logged 2 GEMM calls");
}

static void a_gemm_that_no_library_has_ends_the_program(void **state) {
    (void)state;
    struct outcome outcome =
        FP8SCOPE("run", "--", WATCHED("plugin_host"), WATCHED("libunlinked_plugin.so"));
    assert_int_equal(outcome.status, 127);
    assert_contains(outcome.err, "called cblas_sgemm, but has loaded no library that has it");
}

static void endings_pass_through(void **state) {
    (void)state;
    struct outcome outcome = FP8SCOPE("run", "--", "sh", "-c", "echo out; echo err >&2; exit 7");
    assert_int_equal(outcome.status, 7);
    assert_string_equal(outcome.out, "out\n");
    assert_contains(outcome.err, "err\nfp8scope: no GEMM was seen. The program may");
    assert_int_equal(access(DB, F_OK), -1);
    assert_int_equal(FP8SCOPE("run", "--", "sh", "-c", "kill $$").status, 128 + SIGTERM);
    outcome =
        FP8SCOPE("run", "--", "sh", "-c", "trap 'exit 5' TERM; kill $PPID; while :; do :; done");
    assert_int_equal(outcome.status, 5);
}

static void mistakes_are_refused_before_the_program_starts(void **state) {
    (void)state;
    write_text("bad.yaml", "s: {LogTensorStat: {}}\n");
    struct outcome outcome = FP8SCOPE("run", "--config", "bad.yaml", "--", USER);
    assert_int_equal(outcome.status, 2);
    assert_string_equal(outcome.out, "");
    assert_contains(outcome.err, "bad.yaml:1:");
    assert_contains(FP8SCOPE("run", "--what-if", "mxfp9", "--", USER).err, "unknown recipe");
    assert_contains(FP8SCOPE("run", "--", "./absent").err, "cannot run ./absent");
}

static void preloading_by_hand_works(void **state) {
    (void)state;
    assert_string_equal(succeeded(RUN("env", (PRELOAD), USER)).err, "");
    assert_string_equal(sql_text(DB, "SELECT DISTINCT layer FROM stats"), "gemm_7x3.0\n");
    assert_contains(succeeded(RUN("env", (PRELOAD), USER, "empty")).err,
                    "1 of 1 GEMM calls passed on: empty");
    assert_contains(succeeded(RUN("env", (PRELOAD), USER, "none")).err, "no GEMM was seen");

    struct outcome outcome =
        succeeded(RUN("env", (PRELOAD), "FP8SCOPE_DB=no/such/folder/a.db", USER, "exact"));
    assert_contains(outcome.err, "no/such/folder/a.db");
    assert_contains(outcome.err, "20 of 20 GEMM calls passed on");
}

static void the_front_needs_none_of_our_libraries(void **state) {
    (void)state;
    const char *maps =
        succeeded(FP8SCOPE("run", "--", "grep", "-o", "lib[a-z0-9_]*", "/proc/self/maps")).out;
    assert_contains(maps, "libfp8scope_preload");
    assert_null(strstr(maps, "libsqlite3"));
    assert_null(strstr(maps, "libgomp"));
    assert_null(strstr(maps, "libcublas"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        sandboxed_test(every_layout_is_read_and_keeps_its_bits),
        sandboxed_test(every_layout_can_be_rounded),
        sandboxed_test(a_what_if_measures_and_changes_nothing),
        sandboxed_test(scopes_and_order_name_layers),
        sandboxed_test(steps_can_be_counted_in_calls),
        sandboxed_test(threads_are_logged_and_forks_passed_on),
        sandboxed_test(children_get_runs_in_one_database),
#ifdef EXAMPLE_PLUGIN
        sandboxed_test(a_plugin_is_found_from_another_folder),
#endif
        sandboxed_test(a_gemm_that_no_library_has_ends_the_program),
        sandboxed_test(a_library_that_comes_by_dlopen_is_found),
        sandboxed_test(endings_pass_through),
        sandboxed_test(mistakes_are_refused_before_the_program_starts),
        sandboxed_test(preloading_by_hand_works),
        sandboxed_test(the_front_needs_none_of_our_libraries),
    };
    return cmocka_run_group_tests(tests, allow_preloading, NULL);
}
