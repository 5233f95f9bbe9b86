/* Files and commands for a test, in a temporary folder of its own. Each call fails the test if it
 * cannot do its work. Text that a call returns lasts until sandbox_leave. */
#pragma once

#include <stddef.h>

/* cmocka's setup and teardown: they enter a new folder with no FP8SCOPE_* variable set, and remove
 * it. */
int sandbox_enter(void **state);
int sandbox_leave(void **state);
#define sandboxed_test(test) cmocka_unit_test_setup_teardown(test, sandbox_enter, sandbox_leave)

void write_text(const char *path, const char *text);

/* The file's bytes and a final NUL. `size` may be NULL. */
char *read_file(const char *path, size_t *size);

struct outcome {
    int status; /* the exit status, or 128 plus the signal */
    const char *out, *err;
};

/* Runs a program with no shell between. The arguments end in NULL. */
struct outcome run_program(const char *const *arguments);
#define RUN(...) run_program((const char *const[]){__VA_ARGS__, NULL})
#define FP8SCOPE(...) RUN((BUILD_DIR "/bin/fp8scope"), __VA_ARGS__)

/* The rows of a query, as "a|b\n" with NULL spelled out. */
const char *sql_text(const char *database, const char *query);

/* The single value of a query; NaN for NULL. */
double sql_number(const char *database, const char *query);
