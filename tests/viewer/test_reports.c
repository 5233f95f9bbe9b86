/* query, top, summary, runs, sql, diff and plot, on databases whose every value is known. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/logbook.h"
#include "tests/support/samples.h"
#include "tests/support/sandbox.h"

/* The rows of a report's CSV, without the heading. */
#define CSV(...) (strchr(FP8SCOPE(__VA_ARGS__, "--format=csv").out, '\n') + 1)

/* The model is z, a, m, and backward runs through it in reverse. From step 2 on, `fault` changes
 * the gradients of a and z, and the loss. */
static void write_model(struct store *store, double fault) {
    static const char *const layers[] = {"z", "a", "m"};
    for (int step = 0; step < 4; step++) {
        for (int i = 0; i < 3; i++)
            logbook_value(store, layers[i], "input", "sqnr_db", i == 2 && step == 1 ? 10 : 31 + i);
        for (int i = 2; i >= 0; i--)
            logbook_value(store, layers[i], "grad_output", "sqnr_db",
                          24 + i + (step >= 2 && i < 2 ? fault : 0));
        logbook_step(store, step, 4 - step + (step >= 2 ? fault : 0));
    }
    assert_ok(store_close(store));
}

static void query_filters_in_the_models_order(void **state) {
    (void)state;
    write_model(logbook_open("a.db", "old"), 1);
    write_model(logbook_open("a.db", "new"), 0);
    assert_string_equal(
        CSV("query", "a.db", "--tensor", "Activation", "--steps", "3:"),
        "new,,3,z,input,sqnr_db,31\nnew,,3,a,input,sqnr_db,32\nnew,,3,m,input,sqnr_db,33\n");
    assert_string_equal(CSV("query", "a.db", "--run=old", "--layer=[ab]", "--tensor=gradient",
                            "--stat=SQNR*", "--steps=1:2"),
                        "old,,1,a,grad_output,sqnr_db,25\nold,,2,a,grad_output,sqnr_db,26\n");
    assert_int_equal(FP8SCOPE("query", "a.db", "--steps", "9").status, 1);
}

/* Attempts overlap at random, with gaps, and the two statistics lie on different pages. */
static void each_step_shows_its_latest_attempt(void **state) {
    (void)state;
    enum { STEP_COUNT = 900 };
    int latest[STEP_COUNT] = {0};
    uint64_t seed = 5;
    for (int attempt = 1; attempt <= 6; attempt++) {
        struct store *store = logbook_open("a.db", "r");
        for (int i = 0; i < 10 * attempt; i++) {
            char name[16];
            snprintf(name, sizeof name, "unused%d", i);
            assert_ok(store_statistic(store, i == 3 ? "every" : name, &(int){0}));
        }
        int first = attempt == 1 ? 0 : (int)sample_between(&seed, 300, 800);
        int end = attempt == 1 ? 850 : first + (int)sample_between(&seed, 1, 100);
        for (int step = first;
             step<end; step += attempt> 1 && sample_uniform(&seed) < 0.1 ? 4 : 1) {
            logbook_value(store, "fc", "input", "every", attempt);
            if (step % 3 == 0)
                logbook_value(store, "fc", "input", "third", -attempt);
            logbook_step(store, step, 0);
            latest[step] = attempt;
        }
        assert_ok(store_close(store));
    }

    static char expected[STEP_COUNT * 64];
    char *end = expected;
    for (int step = 0; step < STEP_COUNT; step++) {
        if (latest[step])
            end += sprintf(end, "r,,%d,fc,input,every,%d\n", step, latest[step]);
        if (latest[step] && step % 3 == 0)
            end += sprintf(end, "r,,%d,fc,input,third,%d\n", step, -latest[step]);
    }
    assert_string_equal(CSV("query", "a.db"), expected);
    assert_string_equal(CSV("sql", "a.db", "SELECT * FROM stats ORDER BY step, stat"), expected);
}

static void top_knows_which_way_is_worse(void **state) {
    (void)state;
    write_model(logbook_open("a.db", "r"), 0);
    assert_string_equal(CSV("top", "a.db", "-n", "2"),
                        "m,input,,sqnr_db,10,1,27.25,33\nz,grad_output,,sqnr_db,24,0,24,24\n");
    assert_string_equal(CSV("top", "a.db", "-n1", "--by=mean"),
                        "z,grad_output,,sqnr_db,24,0,24,24\n");

    struct store *store = logbook_open("a.db", "s");
    const double values[] = {NAN, 1.5, 0.25};
    for (int i = 0; i < 3; i++) {
        logbook_value(store, (char[]){(char)('a' + i), '\0'}, "output", "gemm_norm_ratio",
                      values[i]);
        logbook_value(store, (char[]){(char)('a' + i), '\0'}, "output", "max", values[i]);
    }
    logbook_step(store, 0, 0);
    assert_ok(store_close(store));
    assert_string_equal(CSV("top", "a.db", "--stat=max"),
                        "b,output,,max,1.5,0,1.5,1.5\nc,output,,max,0.25,0,0.25,0.25\na,output,,"
                        "max,NaN,,NaN,NaN\n");
    assert_memory_equal(CSV("top", "a.db", "--stat=gemm_norm_ratio"), "c,", 2);
}

static void summary_finds_the_harm_and_the_first_nan(void **state) {
    (void)state;
    write_model(logbook_open("a.db", "r"), 0);
    struct store *store = logbook_open("a.db", "r");
    assert_ok(store_add_layer(store, "z"));
    logbook_value(store, "m", "grad_output", "inf_count", 2);
    logbook_value(store, "z", "grad_output", "nan_count", 9);
    assert_ok(store_scalar(store, "loss", NAN));
    assert_ok(store_end_step(store, 4, false));
    assert_ok(store_close(store));

    const char *rows = CSV("summary", "a.db", "-n1");
    assert_contains(rows, "run,steps,,,,4,5,\nrun,attempts,,,,,2,\n");
    assert_contains(rows, "scalar,loss,,,,4,NaN,\nnonfinite,elements,m,grad_output,,4,2,\n"
                          "tensor,sqnr_db,z,grad_output,,0,24,\nevent,partial,,,,4,1,");
    const char *page = FP8SCOPE("summary", "a.db").out;
    assert_contains(page, "0 to 4, in 2 attempts");
    assert_contains(page, "casting hurts most, by sqnr_db");
    assert_contains(page, "this step did not finish");
    assert_contains(CSV("runs", "a.db"), ",closed,5,current,NaN,2,1\n");
    assert_contains(CSV("runs", "a.db", "--attempts"), ",closed,4,4,current,cpu,");
}

static void a_run_with_no_steps_is_no_error(void **state) {
    (void)state;
    struct store *store;
    assert_ok(store_open(&(struct store_options){.path = "a.db",
                                                 .rank = STORE_WHOLE_JOB,
                                                 .config_text = "a:\n\n  b: 1\n"},
                         &store));
    assert_contains(FP8SCOPE("summary", "a.db").out, "still running, or killed\nsteps     none\n");
    assert_string_equal(FP8SCOPE("runs", "a.db", "--config").out, "a:\n\n  b: 1\n");
    assert_int_equal(FP8SCOPE("top", "a.db").status, 1);
    assert_int_equal(FP8SCOPE("plot", "a.db").status, 1);
    assert_ok(store_close(store));
}

static void diff_follows_the_order_of_execution(void **state) {
    (void)state;
    write_model(logbook_open("a.db", "good"), 0);
    write_model(logbook_open("a.db", "bad"), 1);
    write_model(logbook_open("b.db", "same"), 0);
    assert_int_equal(FP8SCOPE("diff", "a.db", "good", "bad").status, 1);
    assert_string_equal(FP8SCOPE("diff", "a.db", "good", "bad", "--format=csv").out,
                        "step,layer,tensor,stat,a,b\n2,a,grad_output,sqnr_db,25,26\n"
                        "2,z,grad_output,sqnr_db,24,25\n2,,,loss,2,3\n");
    assert_string_equal(CSV("diff", "a.db", "good", "bad", "--tolerance=40"), "3,,,loss,1,2\n");
    struct outcome same = FP8SCOPE("diff", "a.db", "good", "same", "--other=b.db");
    assert_int_equal(same.status, 0);
    assert_contains(same.err, "agree on all 28 values");
    assert_int_equal(FP8SCOPE("diff", "a.db", "good", "bad", "--steps=9:").status, 2);

    write_model(logbook_open("a.db", "close"), 0x1p-30);
    assert_contains(FP8SCOPE("diff", "a.db", "good", "close").out, "25.0000000009");
    write_model(logbook_open("a.db", "nan"), NAN);
    assert_int_equal(FP8SCOPE("diff", "a.db", "nan", "nan").status, 0);
    assert_int_equal(FP8SCOPE("diff", "a.db", "good", "nan", "--tolerance=1000").status, 1);
}

static void sql_only_reads(void **state) {
    (void)state;
    write_model(logbook_open("a.db", "one"), 0);
    write_model(logbook_open("a.db", "two"), 0);
    assert_string_equal(CSV("sql", "a.db", "SELECT count(*) FROM stats; -- both"), "48\n");
    assert_string_equal(CSV("sql", "a.db", "SELECT DISTINCT run FROM stats", "--run=one"), "one\n");
    const char *refused[] = {"DELETE FROM samples",
                             "VACUUM INTO 'copy.db'",
                             "ATTACH 'copy.db' AS c",
                             "PRAGMA user_version = 9",
                             "SELECT 1; SELECT 2",
                             "SELEC",
                             ""};
    for (size_t i = 0; i < sizeof refused / sizeof *refused; i++)
        assert_int_equal(FP8SCOPE("sql", "a.db", refused[i]).status, 2);
    assert_int_not_equal(access("copy.db", F_OK), 0);
    assert_string_equal(CSV("sql", "a.db", "SELECT count(*) FROM stats"), "48\n");
}

static void rank_files_open_as_one_run(void **state) {
    (void)state;
    for (int rank = 0; rank < 2; rank++)
        write_model(logbook_open_rank("a.db", "r", rank), -8 * rank);
    assert_string_equal(CSV("query", "a.db", "--layer=a", "--tensor=gradient", "--steps=3"),
                        "r,0,3,a,grad_output,sqnr_db,25\nr,1,3,a,grad_output,sqnr_db,17\n");
    assert_string_equal(CSV("query", "a.db", "--scalar=loss", "--steps=3", "--rank=1"),
                        "r,1,3,loss,-7\n");
    assert_string_equal(CSV("top", "a.db", "-n1", "--by=last"),
                        "z,grad_output,1,sqnr_db,16,2,20,16\n");
    assert_contains(FP8SCOPE("plot", "a.db").out, "o  rank 1");
    assert_contains(FP8SCOPE("summary", "a.db").out, "on 2 ranks");
    assert_int_equal(FP8SCOPE("summary", "a.db", "--rank=2").status, 2);

    const char *count = "SELECT count(DISTINCT rank), count(*) FROM scalars";
    assert_string_equal(CSV("sql", "a.db", count), "2,8\n");
    for (int rank = 2; rank < 13; rank++) /* more than SQLite attaches at once */
        write_model(logbook_open_rank("a.db", "r", rank), 0);
    assert_string_equal(CSV("sql", "a.db", count), "13,52\n");
    assert_string_equal(CSV("sql", "a.db", count, "--rank=12"), "1,4\n");
}

static void a_plot_keeps_spikes_and_marks_nans(void **state) {
    (void)state;
    struct store *store = logbook_open("a.db", "r");
    for (int step = 0; step <= 6700; step++) /* a hundred steps to a column */
        logbook_step(store, step, step == 1001 ? 9 : step == 2001 ? NAN : 1);
    assert_ok(store_close(store));
    assert_contains(
        FP8SCOPE("plot", "a.db", "--height=3").out,
        "         9 +          *\n"
        "           |          *\n"
        "         1 +********************************************************************\n"
        "  NaN, Inf |                    !\n");
    assert_contains(FP8SCOPE("plot", "a.db").out, "  9     2001\n");
    assert_contains(FP8SCOPE("plot", "a.db", "--steps=2001").out, "NaN, Inf |!\n");
}

static void a_plot_overlays_runs_and_layers(void **state) {
    (void)state;
    write_model(logbook_open("a.db", "good"), 0);
    write_model(logbook_open("a.db", "bad"), 1e308);
    const char *runs = FP8SCOPE("plot", "a.db", "--run=good,bad").out;
    assert_memory_equal(runs, "loss\n", 5);
    assert_contains(runs, "*  good");
    assert_contains(runs, "1e+308 +");
    const char *layers = FP8SCOPE("plot", "a.db", "--stat=sqnr_db", "--tensor=input", "--log").out;
    assert_contains(layers, "bad input sqnr_db\n        33 +#oo");
    assert_contains(layers, "\nx  m ");
    assert_string_equal(CSV("plot", "a.db", "--run=good", "--steps=3"), "good,,3,,,loss,1\n");
}

int main(void) {
    unsetenv("COLUMNS");
    const struct CMUnitTest tests[] = {
        sandboxed_test(query_filters_in_the_models_order),
        sandboxed_test(each_step_shows_its_latest_attempt),
        sandboxed_test(top_knows_which_way_is_worse),
        sandboxed_test(summary_finds_the_harm_and_the_first_nan),
        sandboxed_test(a_run_with_no_steps_is_no_error),
        sandboxed_test(diff_follows_the_order_of_execution),
        sandboxed_test(sql_only_reads),
        sandboxed_test(rank_files_open_as_one_run),
        sandboxed_test(a_plot_keeps_spikes_and_marks_nans),
        sandboxed_test(a_plot_overlays_runs_and_layers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
