/* What inspection adds to a step of a wide Linear, the store included. */
#include <stdlib.h>

#include "tests/bench/bench.h"
#include "tests/support/rig.h"
#include "tests/support/sandbox.h"

enum { TOKENS = 2048, WIDTH = 1024 };

struct trainer {
    struct rig rig;
    size_t saved_capacity;
};

static struct trainer trainer_open(const char *config) {
    f8s_options options = {.size = sizeof options, .config = config};
    f8s_context *context;
    bench_check(f8s_open(&options, &context));
    return (struct trainer){.rig = rig_create(context, "fc", TOKENS, WIDTH, WIDTH)};
}

static void trainer_close(struct trainer *trainer) {
    bench_check(f8s_close(trainer->rig.context));
    rig_free(&trainer->rig);
}

static void train(void *state) {
    struct trainer *trainer = state;
    struct rig *rig = &trainer->rig;
    f8s_forward_args args = {.size = sizeof args,
                             .input = &rig->input,
                             .weight = &rig->weight,
                             .bias = &rig->bias,
                             .output = &rig->output};
    bench_check(f8s_linear_saved_size(rig->linear, &args, &rig->saved_size));
    if (rig->saved_size > trainer->saved_capacity) {
        free(rig->saved);
        rig->saved = bench_allocate(rig->saved_size);
        trainer->saved_capacity = rig->saved_size;
    }
    args.saved = rig->saved;
    args.saved_size = rig->saved_size;
    bench_check(f8s_linear_forward(rig->linear, &args));
    rig_backward(rig, 0);
    bench_check(f8s_step(rig->context));
}

static void time_config(struct bench *bench, const char *name, double target, const char *text) {
    if (!bench_wants(bench, name))
        return;
    write_text("config.yaml", text);
    struct trainer watched = trainer_open("config.yaml"), plain = trainer_open(NULL);
    bench_time(bench,
               &(struct figure){name, "unwatched", target, {train, &watched}, {train, &plain}, 0});
    trainer_close(&watched);
    trainer_close(&plain);
}

static double time_step(struct trainer *trainer, int64_t step) {
    bench_check(f8s_set_step(trainer->rig.context, step));
    double start = bench_now();
    train(trainer);
    return bench_now() - start;
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The built-in config has four kinds of step. A median over steps would miss the costly ones, so
 * each kind is timed apart and weighted by how often it comes in a long run. */
static void time_built_in(struct bench *bench) {
    enum { PERIOD = 200, KINDS = 4, SAMPLES = 15 };
    static const int offsets[KINDS] = {0, 1, 10, 50}, counts[KINDS] = {1, 180, 16, 3};
    struct figure figure = {.name = "built-in config", .baseline = "unwatched", .target = 1.05};
    if (!bench_wants(bench, figure.name))
        return;
    struct trainer watched = trainer_open("default"), plain = trainer_open(NULL);
    double ratios[KINDS][SAMPLES], base = 0, ratio = 0;
    time_step(&watched, 0);
    time_step(&plain, 0);
    for (int sample = 0; sample < SAMPLES; sample++) {
        for (int kind = 0; kind < KINDS; kind++) {
            int64_t step = (sample + 1) * PERIOD + offsets[kind];
            double unwatched = time_step(&plain, step);
            ratios[kind][sample] = time_step(&watched, step) / unwatched;
            base += unwatched / (KINDS * SAMPLES);
        }
    }
    for (int kind = 0; kind < KINDS; kind++) {
        qsort(ratios[kind], SAMPLES, sizeof(double), compare_doubles);
        ratio += ratios[kind][SAMPLES / 2] * counts[kind] / PERIOD;
    }
    bench_report(bench, &figure, ratio * base, base, "s");
    trainer_close(&watched);
    trainer_close(&plain);
}

void bench_watching(struct bench *bench) {
    time_config(bench, "nothing due", 1.01, "later: {LogTensorStats: {start_step: 1e9}}");
    time_config(
        bench, "statistics on six tensors", 1.03,
        "all:\n"
        "  LogTensorStats: {stats: [min, max, mean, std, l1_norm, l2_norm, dynamic_range]}\n"
        "  LogFp8TensorStats: {stats: [underflows%, mse]}\n");
    time_built_in(bench);
}
