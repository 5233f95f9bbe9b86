/* A feature of your own. LogDeadRows counts the rows of a tensor that hold nothing above a floor,
 * such as tokens whose gradient has vanished:
 *
 *     vanished:
 *       LogDeadRows: {tensors: [grad_output], floor: 1e-9, freq: 10}
 *
 * Load it with FP8SCOPE_PLUGINS=build/lib/dead_rows.so, or compile it into your program and set
 * f8s_options.features to f8s_plugin_features(). */
#include <math.h>
#include <stdbool.h>

#include <fp8scope/feature.h>

static const f8s_parameter floor_parameter = {
    .size = sizeof(f8s_parameter),
    .type = F8S_PARAMETER_NUMBER,
    .name = "floor",
    .help = "the largest magnitude that counts as nothing",
    .fallback = "0",
    .maximum = HUGE_VAL,
};

static const f8s_parameter *const parameters[] = {&floor_parameter, NULL};

/* Built-in statistics come out of the casting pass; a feature only has to ask. */
static f8s_status watch(const f8s_site *site) {
    return site->services->log_statistic(site, "zeros%");
}

static bool row_is_dead(const f8s_tensor *tensor, int64_t row, double limit) {
    const float *values = tensor->data;
    for (int64_t col = 0; col < tensor->cols; col++)
        if (!(fabsf(values[row * tensor->cols + col]) <= limit))
            return false;
    return true;
}

static f8s_status inspect(const f8s_site *site, const f8s_tensor *tensor) {
    const f8s_services *services = site->services;
    if (tensor->dtype != F8S_FP32)
        return services->fail(site, "only FP32 tensors can be read");
    double limit = services->number(site, floor_parameter.name);
    int64_t dead = 0;
    for (int64_t row = 0; row < tensor->rows; row++)
        dead += row_is_dead(tensor, row, limit);

    f8s_status status = services->log_value(site, "dead_rows", (double)dead);
    if (status == F8S_OK && dead > 0 && dead == tensor->rows)
        status =
            services->log_event(site, "all_rows_dead", "no row holds anything above the floor");
    return status;
}

static const f8s_feature log_dead_rows = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_TENSOR,
    .name = "LogDeadRows",
    .help = "Counts the rows of the step's last micro-batch that hold nothing above a floor",
    .parameters = parameters,
    .watch = watch,
    .inspect = inspect,
};

const f8s_feature *const *f8s_plugin_features(void) {
    static const f8s_feature *const features[] = {&log_dead_rows, NULL};
    return features;
}
