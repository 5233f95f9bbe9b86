/* The docs stay true: their configs load, their programs compile and their links lead somewhere. */
#include <glob.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/sandbox.h"

/* Calls `check` on each text between `open` and `close` in each page, and counts them. */
static int for_each_part(const char *open, const char *close,
                         void (*check)(const char *page, const char *part)) {
    glob_t pages;
    assert_int_equal(glob(SOURCE_DIR "/README.md", 0, NULL, &pages), 0);
    assert_int_equal(glob(SOURCE_DIR "/docs/*.md", GLOB_APPEND, NULL, &pages), 0);
    int count = 0;
    for (size_t i = 0; i < pages.gl_pathc; i++) {
        char *end = read_file(pages.gl_pathv[i], NULL);
        for (char *part; (part = strstr(end, open)); count++) {
            part += strlen(open);
            end = strstr(part, close);
            assert_non_null(end);
            *end++ = '\0';
            check(pages.gl_pathv[i], part);
        }
    }
    globfree(&pages);
    return count;
}

static void require_success(struct outcome outcome, const char *page, const char *part) {
    if (outcome.status != 0)
        fail_msg("%s: %s\nin:\n%s", page, outcome.err, part);
}

static void load_config(const char *page, const char *part) {
    write_text("shown.yaml", part);
    setenv("FP8SCOPE_PLUGINS", EXAMPLE_PLUGIN, 1);
    require_success(FP8SCOPE("check", "shown.yaml"), page, part);
}

static void every_config_loads(void **state) {
    (void)state;
    assert_true(for_each_part("```yaml\n", "```", load_config) > 0);
}

static void compile_program(const char *page, const char *part) {
    bool needs_mpi = strstr(part, "mpi.h>") != NULL;
    if (needs_mpi && !*MPI_COMPILER) {
        print_message("skipped a program in %s: this build has no MPI\n", page);
        return;
    }
    write_text("shown.c", part);
    const char *include = SOURCE_DIR "/include";
    require_success(RUN(needs_mpi ? MPI_COMPILER : C_COMPILER, "-std=c11", "-Wall", "-Wextra",
                        "-Werror", "-fsyntax-only", "-I", include, "shown.c"),
                    page, part);
}

static void every_program_compiles(void **state) {
    (void)state;
    assert_true(for_each_part("```c\n", "```", compile_program) > 0);
}

static void follow_link(const char *page, const char *target) {
    if (strstr(target, "://"))
        return;
    char path[4096];
    int folder = (int)(strrchr(page, '/') - page);
    snprintf(path, sizeof path, "%.*s/%.*s", folder, page, (int)strcspn(target, "#"), target);
    if (access(path, F_OK) != 0)
        fail_msg("%s links to %s, which is not there", page, target);
}

static void every_link_leads_somewhere(void **state) {
    (void)state;
    assert_true(for_each_part("](", ")", follow_link) > 0);
}

static void the_readme_shows_the_example_that_is_built(void **state) {
    (void)state;
    assert_contains(read_file(SOURCE_DIR "/README.md", NULL),
                    read_file(SOURCE_DIR "/examples/minimal.c", NULL));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        sandboxed_test(every_config_loads),
        sandboxed_test(every_program_compiles),
        sandboxed_test(every_link_leads_somewhere),
        sandboxed_test(the_readme_shows_the_example_that_is_built),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
