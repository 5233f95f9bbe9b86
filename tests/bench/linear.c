/* A Linear's forward and backward, against the three sgemm calls that it stands for. */
#include <cblas.h>
#include <stdio.h>
#include <stdlib.h>

#include <fp8scope/fp8scope.h>

#include "kernels/portable.h"
#include "tests/bench/bench.h"

enum { ROLE_COUNT = 6 };

struct shape {
    int tokens, features;
};

/* The tensors, which both sides of a figure share. */
struct tensors {
    struct shape shape;
    f8s_tensor of[ROLE_COUNT];
    void *saved;
};

struct trainer {
    const struct tensors *tensors;
    f8s_context *context;
    f8s_linear *linear;
};

static size_t saved_capacity(struct shape shape) {
    return (size_t)(shape.tokens + shape.features + 256) * (size_t)shape.features * sizeof(float);
}

static struct tensors tensors_make(struct shape shape) {
    struct tensors tensors = {shape, .saved = bench_allocate(saved_capacity(shape))};
    for (int role = 0; role < ROLE_COUNT; role++) {
        int64_t rows =
            role == F8S_WEIGHT || role == F8S_GRAD_WEIGHT ? shape.features : shape.tokens;
        tensors.of[role] = f8s_tensor_dense(
            F8S_FP32, bench_gaussian((size_t)(rows * shape.features)), rows, shape.features);
    }
    return tensors;
}

static void tensors_free(struct tensors *tensors) {
    for (int role = 0; role < ROLE_COUNT; role++)
        free(tensors->of[role].data);
    free(tensors->saved);
}

static void three_sgemms(void *state) {
    const struct tensors *tensors = state;
    const f8s_tensor *of = tensors->of;
    int t = tensors->shape.tokens;
    int f = tensors->shape.features;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, t, f, f, 1, of[F8S_INPUT].data, f,
                of[F8S_WEIGHT].data, f, 0, of[F8S_OUTPUT].data, f);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, t, f, f, 1, of[F8S_GRAD_OUTPUT].data, f,
                of[F8S_WEIGHT].data, f, 0, of[F8S_GRAD_INPUT].data, f);
    cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, f, f, t, 1, of[F8S_GRAD_OUTPUT].data, f,
                of[F8S_INPUT].data, f, 0, of[F8S_GRAD_WEIGHT].data, f);
}

static struct trainer trainer_open(const struct bench *bench, const struct tensors *tensors,
                                   const char *recipe) {
    struct trainer trainer = {.tensors = tensors};
    f8s_options options = {sizeof options, .recipe = recipe, .device = bench_device(bench)};
    f8s_linear_options layer = {sizeof layer, .in_features = tensors->shape.features,
                                .out_features = tensors->shape.features};
    bench_check(f8s_open(&options, &trainer.context));
    bench_check(f8s_linear_create(trainer.context, "layer", &layer, &trainer.linear));
    return trainer;
}

static void train_step(void *state) {
    const struct trainer *trainer = state;
    const f8s_tensor *of = trainer->tensors->of;
    f8s_forward_args forward = {
        .size = sizeof forward,
        .input = &of[F8S_INPUT],
        .weight = &of[F8S_WEIGHT],
        .output = &of[F8S_OUTPUT],
        .saved = trainer->tensors->saved,
        .saved_size = saved_capacity(trainer->tensors->shape),
    };
    f8s_backward_args backward = {
        .size = sizeof backward,
        .grad_output = &of[F8S_GRAD_OUTPUT],
        .grad_input = &of[F8S_GRAD_INPUT],
        .grad_weight = &of[F8S_GRAD_WEIGHT],
        .saved = forward.saved,
        .saved_size = forward.saved_size,
    };
    bench_check(f8s_linear_forward(trainer->linear, &forward));
    bench_check(f8s_linear_backward(trainer->linear, &backward));
    bench_check(f8s_step(trainer->context));
}

static const struct shape usual = {2048, 1024};

static void time_recipe(struct bench *bench, const char *name, const char *recipe,
                        struct shape shape, double target) {
    if (!bench_wants(bench, name))
        return;
    struct tensors tensors = tensors_make(shape);
    struct trainer trainer = trainer_open(bench, &tensors, recipe);
    bench_time(bench, &(struct figure){name,
                                       "three sgemm calls",
                                       target,
                                       {train_step, &trainer},
                                       .base = {three_sgemms, &tensors}});
    bench_check(f8s_close(trainer.context));
    tensors_free(&tensors);
}

void bench_linear(struct bench *bench) {
    static const struct {
        const char *name;
        double target;
    } recipes[] = {
        {"current", 1.10}, {"delayed", 1.15}, {"rowwise", 1.15}, {"rowwise_with_gw_hp", 1.15},
        {"block", 1.15},   {"mxfp8", 1.15},   {"mxfp4", 0},      {"nvfp4", 0},
        {"bf16", 0},       {"fp32", 0},
    };
    for (size_t i = 0; i < COUNT_OF(recipes); i++)
        time_recipe(bench, recipes[i].name, recipes[i].name, usual, recipes[i].target);
    time_recipe(bench, "64x64", "current", (struct shape){64, 64}, 0);
    time_recipe(bench, "ten times the tokens", "current", (struct shape){20480, 1024}, 1.10);
}
