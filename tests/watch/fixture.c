#include "tests/watch/fixture.h"

static char warning_lines[8192];

static void keep_warning(void *user, const char *message) {
    (void)user;
    size_t length = strlen(warning_lines);
    snprintf(warning_lines + length, sizeof warning_lines - length, "%s\n", message);
}

const char *warnings(void) {
    return warning_lines;
}

f8s_options watched_options(const char *recipe, const char *config) {
    warning_lines[0] = '\0';
    if (config)
        write_text("config.yaml", config);
    return (f8s_options){.size = sizeof(f8s_options),
                         .recipe = recipe,
                         .config = config ? "config.yaml" : NULL,
                         .database = DATABASE,
                         .run = "run",
                         .log = keep_warning};
}

f8s_context *open_watched(const char *recipe, const char *config) {
    f8s_options options = watched_options(recipe, config);
    f8s_context *context;
    assert_ok(f8s_open(&options, &context));
    return context;
}

void observe(f8s_context *context, const float *values, int64_t rows, int64_t cols) {
    f8s_tensor tensor = f8s_tensor_dense(F8S_FP32, values, rows, cols);
    assert_ok(f8s_observe(context, "t", F8S_INPUT, &tensor));
}

void train_step(struct rig *rig) {
    rig_forward(rig, 0);
    rig_backward(rig, 0);
    assert_ok(f8s_step(rig->context));
}

void finish(struct rig *rig) {
    assert_ok(f8s_close(rig->context));
    rig_free(rig);
}

const char *rows_of(const char *query, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, query);
    vsnprintf(text, sizeof text, query, arguments);
    va_end(arguments);
    return sql_text(DATABASE, text);
}

double logged(const char *tensor, const char *stat) {
    char query[256];
    snprintf(query, sizeof query, "SELECT value FROM stats WHERE tensor = '%s' AND stat = '%s'",
             tensor, stat);
    return sql_number(DATABASE, query);
}
