/* What all commands share: flags, help, exit codes, and rows that keep any name plain text. */
#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/logbook.h"
#include "tests/support/sandbox.h"

static void assert_error(struct outcome outcome, const char *words) {
    assert_int_equal(outcome.status, 2);
    assert_string_equal(outcome.out, "");
    assert_contains(outcome.err, words);
}

static void assert_plain_and_narrow(const char *text) {
    assert_null(strpbrk(text, "\033\a\r"));
    for (size_t length; *text; text += length + 1) {
        length = strcspn(text, "\n");
        if (length > 80 || (length > 0 && text[length - 1] == ' '))
            fail_msg("too wide, or ends in a space: '%.*s'", (int)length, text);
    }
}

static void every_command_has_help_with_an_example(void **state) {
    (void)state;
    const char *overview = FP8SCOPE("--help").out;
    assert_plain_and_narrow(overview);
    static const char *const names[] = {
#define HEADING(text)
#define COMMAND(name) #name,
#include "viewer/commands/list.h"
    };
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        assert_contains(overview, names[i]);
        struct outcome brief = FP8SCOPE(names[i], "-h"), full = FP8SCOPE("help", names[i]);
        assert_int_equal(brief.status, 0);
        assert_contains(brief.out, "Example:\n  ");
        assert_true(strlen(full.out) > strlen(brief.out));
    }
    assert_plain_and_narrow(FP8SCOPE("plot", "--help").out);
    assert_contains(FP8SCOPE("--version").out, f8s_version());
}

static void mistakes_are_named_with_a_remedy(void **state) {
    (void)state;
    struct store *store = logbook_open("a.db", "first");
    logbook_value(store, "fc1", "input", "cur_amax", 1);
    logbook_step(store, 0, 1);
    assert_ok(store_close(store));

    assert_error(FP8SCOPE("sumary"), "did you mean 'summary'?");
    assert_error(FP8SCOPE("query", "a.db", "--layr", "x"), "did you mean --layer?");
    assert_error(FP8SCOPE("query"), "query needs DB");
    assert_error(FP8SCOPE("query", "a.db", "b.db"), "unexpected argument 'b.db'");
    assert_error(FP8SCOPE("query", "a.db", "--steps"), "--steps needs a value");
    assert_error(FP8SCOPE("query", "a.db", "--steps=5:2"), "not '5:2'");
    assert_error(FP8SCOPE("query", "a.db", "--format", "xml"), "table|csv|json");
    assert_error(FP8SCOPE("top", "a.db", "-n-1"), "0 or more");
    assert_error(FP8SCOPE("plot", "a.db", "--log=1"), "takes no value");
    assert_error(FP8SCOPE("query", "a.db", "--run", "frist"), "did you mean 'first'?");
    assert_error(FP8SCOPE("query", "a.db", "--tensor", "inptu"), "input");
    assert_error(FP8SCOPE("query", "a.db", "--rank", "1"), "rank 1");
    assert_error(FP8SCOPE("query", "missing.db"), "missing.db: No such file");
    assert_int_not_equal(access("missing.db", F_OK), 0);

    struct outcome outcome = FP8SCOPE("query", "a.db", "--stat", "cur_max", "--format", "json");
    assert_int_equal(outcome.status, 1);
    assert_string_equal(outcome.out, "[]\n");
    assert_contains(outcome.err, "the nearest is 'cur_amax'");

    store = logbook_open("b.db", "r");
    logbook_value(store, "head", "input", "mean", 1);
    logbook_value(store, "blocks.0.attn.qkv", "input", "mean", 1);
    logbook_step(store, 0, 0);
    assert_ok(store_close(store));
    assert_contains(FP8SCOPE("query", "b.db", "--layer=qkv").err, "is 'blocks.0.attn.qkv'");
}

static void nan_inf_and_missing_stay_apart(void **state) {
    (void)state;
    struct store *store = logbook_open("a.db", "r");
    const double losses[] = {0.1 + 0.2, NAN, INFINITY, -INFINITY};
    for (int step = 0; step < 4; step++)
        logbook_step(store, step, losses[step]);
    assert_ok(store_close(store));
    assert_string_equal(FP8SCOPE("query", "a.db", "--scalar", "loss").out,
                        "step  name  value\n   0  loss    0.3\n   1  loss    NaN\n"
                        "   2  loss    Inf\n   3  loss   -Inf\n");
    assert_string_equal(FP8SCOPE("query", "a.db", "--scalar", "loss", "--format=csv").out,
                        "run,rank,step,name,value\nr,,0,loss,0.30000000000000004\nr,,1,loss,NaN\n"
                        "r,,2,loss,Inf\nr,,3,loss,-Inf\n");
    assert_string_equal(
        FP8SCOPE("query", "a.db", "--scalar", "loss", "--format=json", "--steps=1").out,
        "[\n  {\"run\": \"r\", \"rank\": null, \"step\": 1, \"name\": \"loss\", \"value\": "
        "\"NaN\"}\n]\n");
}

static const char hostile_run[] = "=cmd|' /C calc'!A0";
static const char hostile_layer[] = "a\"b,<c>\033[2J\r\n\xc2\x9b\xe2\x80\xae\\[x]";

static void write_hostile_run(const char *run, double value) {
    struct store *store = logbook_open("a.db", run);
    for (int step = 0; step < 2; step++) {
        logbook_value(store, hostile_layer, "input", "sqnr_db", value);
        assert_ok(store_event(store, hostile_layer, NULL, "\033]0;x\a", "\xff\033[31m"));
        assert_ok(store_scalar(store, hostile_layer, step));
        assert_ok(store_end_step(store, step, true));
    }
    assert_ok(store_close(store));
}

static void hostile_names_stay_plain_text(void **state) {
    (void)state;
    write_hostile_run(hostile_layer, 1);
    write_hostile_run(hostile_run, 2);
    const char *const commands[][3] = {{"summary"},
                                       {"runs"},
                                       {"runs", "--attempts"},
                                       {"top"},
                                       {"query"},
                                       {"plot"},
                                       {"sql", "SELECT *, 1 AS \"\033[1m\" FROM events"},
                                       {"diff", hostile_run, hostile_layer}};
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        const char *const *words = commands[i];
        struct outcome table = FP8SCOPE(words[0], "a.db", words[1], words[2]);
        assert_plain_and_narrow(table.out);
        assert_contains(table.out, "\\x1b");
        assert_null(strpbrk(FP8SCOPE(words[0], "a.db", "--format=csv", words[1], words[2]).out,
                            "\033\a\r\x9b\xff"));
        const char *text = FP8SCOPE(words[0], "a.db", "--format=json", words[1], words[2]).out;
        assert_null(strpbrk(text, "\033\a\r\x9b\xff"));
        json_t *rows = json_loads(text, 0, NULL);
        assert_true(json_is_object(json_array_get(rows, 0)));
        json_decref(rows);
    }

    assert_contains(
        FP8SCOPE("query", "a.db", "--format=csv").out,
        "\n'=cmd|' /C "
        "calc'!A0,,0,\"a\"\"b,<c>\\x1b[2J\\x0d\n\\xc2\\x9b\\xe2\\x80\\xae\\[x]\",input,");
    json_t *rows =
        json_loads(FP8SCOPE("query", "a.db", "--format=json", "--layer", "a\"b\\,*").out, 0, NULL);
    assert_string_equal(json_string_value(json_object_get(json_array_get(rows, 0), "layer")),
                        hostile_layer);
    assert_string_equal(json_string_value(json_object_get(json_array_get(rows, 0), "run")),
                        hostile_run);
    json_decref(rows);
    assert_null(strchr(FP8SCOPE("query", "a.db", "--run", "\033[2J").err, '\033'));
}

static void a_wide_table_fits_and_loses_nothing(void **state) {
    (void)state;
    assert_ok(store_close(logbook_open("a.db", "r")));
    const char *out = FP8SCOPE("sql", "a.db", "SELECT printf('%.150c', 'Q') AS name, 1 AS n").out;
    assert_plain_and_narrow(out);
    int count = 0;
    for (; *out; out++)
        count += *out == 'Q';
    assert_int_equal(count, 150);

    char query[1024] = "SELECT 'key'";
    for (int i = 0; i < 30; i++)
        sprintf(query + strlen(query), ", %d", 1000000 + i);
    out = FP8SCOPE("sql", "a.db", query).out;
    assert_plain_and_narrow(out);
    assert_contains(out, "key    1000024  1000025  1000026  1000027  1000028  1000029\n");
}

static void a_closed_pipe_is_quiet_and_a_full_disk_is_not(void **state) {
    (void)state;
    assert_ok(store_close(logbook_open("a.db", "r")));
    const char *endless =
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n";
    const char *command = BUILD_DIR "/bin/fp8scope";
    struct outcome outcome =
        RUN("bash", "-o", "pipefail", "-c", "\"$0\" sql a.db \"$1\" | head -n 2", command, endless);
    assert_int_equal(outcome.status, 0);
    assert_string_equal(outcome.out, "   i\n   1\n");
    assert_string_equal(outcome.err, "");
    assert_error(RUN("sh", "-c", "\"$0\" runs a.db > /dev/full", command),
                 "cannot write the output");
}

int main(void) {
    unsetenv("COLUMNS");
    const struct CMUnitTest tests[] = {
        sandboxed_test(every_command_has_help_with_an_example),
        sandboxed_test(mistakes_are_named_with_a_remedy),
        sandboxed_test(nan_inf_and_missing_stay_apart),
        sandboxed_test(hostile_names_stay_plain_text),
        sandboxed_test(a_wide_table_fits_and_loses_nothing),
        sandboxed_test(a_closed_pipe_is_quiet_and_a_full_disk_is_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
