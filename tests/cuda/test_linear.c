/* A Linear on the GPU, through the public API. */
#include <stdlib.h>

#include "core/recipes/recipe.h"
#include "tests/cuda/gpu_rig.h"
#include "tests/support/vectors.h"

static void load(const f8s_tensor *tensor, const char *path, const char *name) {
    struct vector vector = vector_get(path, "%s", name);
    memcpy(tensor->data, vector.data, vector.size);
}

static void expect(const f8s_tensor *actual, const char *path, const char *recipe, const char *name,
                   uint32_t flags) {
    double error = vector_error(actual->data, vector_get(path, "%s.%s", recipe, name));
    if (!(error < gemm_tolerance(flags)))
        fail_msg("%s.%s is off by %g", recipe, name, error);
}

static void match_vectors(const char *recipe, const char *expected, uint32_t flags) {
    const char *path = strstr(recipe, "fp4") ? VECTORS("linear-fp4") : VECTORS("linear");
    f8s_tensor input = vector_tensor(path, "input"), weight = vector_tensor(path, "weight");
    f8s_context *context = open_gpu((f8s_options){.recipe = recipe, .flags = flags});
    struct gpu_rig rig =
        gpu_rig_create(context, NULL, "layer", input.rows, input.cols, weight.rows);
    load(&rig.host.input, path, "input");
    load(&rig.host.weight, path, "weight");
    load(&rig.host.grad_output, path, "grad_output");
    gpu_rig_upload(&rig);
    assert_ok(gpu_rig_pass(&rig));
    gpu_rig_download(&rig);

    expect(&rig.host.output, path, expected, "output", flags);
    if (strcmp(recipe, "nvfp4") != 0) { /* whose gradients are rounded at random */
        expect(&rig.host.grad_input, path, expected, "grad_input", flags);
        expect(&rig.host.grad_weight, path, expected, "grad_weight", flags);
    }
    assert_ok(f8s_close(context));
    gpu_rig_free(&rig);
}

static void match_all_vectors(uint32_t flags) {
    const char *recipe;
    for (int i = 0; (recipe = recipe_builtin_name(i)); i++) {
        if (strcmp(recipe, "delayed") == 0)
            match_vectors("delayed+seeded", "current", flags); /* at its first step */
        else
            match_vectors(recipe, recipe, flags);
    }
}

static void every_recipe_gives_the_peers_results_on_every_gpu(void **state) {
    (void)state;
    for (int gpu = 0; select_gpu(gpu); gpu++)
        match_all_vectors(0);
}

static void and_without_tensor_cores(void **state) {
    (void)state;
    match_all_vectors(F8S_EMULATE);
}

/* Two steps, so that delayed scales move and stochastic rounding draws again. */
static void match_cpu(const char *recipe, const int64_t shape[3]) {
    f8s_context *context = open_gpu((f8s_options){.recipe = recipe});
    struct gpu_rig rig = gpu_rig_create(context, NULL, "layer", shape[0], shape[1], shape[2]);
    struct rig cpu = rig_create(open_context(recipe), "layer", shape[0], shape[1], shape[2]);
    tensor_fill(&cpu.bias, 1 + 0x1p-10F); /* which BF16 cannot hold */
    tensor_fill(&rig.host.bias, 1 + 0x1p-10F);
    gpu_rig_upload(&rig);
    for (int step = 0; step < 2; step++) {
        assert_ok(gpu_rig_pass(&rig));
        assert_ok(f8s_step(context));
        rig_forward(&cpu, 0);
        rig_backward(&cpu, 0);
        assert_ok(f8s_step(cpu.context));
    }
    gpu_rig_download(&rig);
    double distance = tensor_distance(&rig.host.output, &cpu.output) +
                      tensor_distance(&rig.host.grad_input, &cpu.grad_input) +
                      tensor_distance(&rig.host.grad_weight, &cpu.grad_weight) +
                      tensor_distance(&rig.host.grad_bias, &cpu.grad_bias);
    if (!(distance < gemm_tolerance(0)))
        fail_msg("%s on %d x %d x %d is off by %g", recipe, (int)shape[0], (int)shape[1],
                 (int)shape[2], distance);
    assert_ok(f8s_close(context));
    assert_ok(f8s_close(cpu.context));
    gpu_rig_free(&rig);
    rig_free(&cpu);
}

static void odd_and_empty_shapes_give_the_cpus_results(void **state) {
    (void)state;
    static const int64_t shapes[][3] = {{33, 131, 12}, {1, 1, 1}, {0, 7, 5}, {9, 0, 5}};
    const char *recipe;
    for (int gpu = 0; select_gpu(gpu); gpu++)
        for (int i = 0; (recipe = recipe_builtin_name(i)); i++)
            for (size_t shape = 0; shape < COUNT_OF(shapes); shape++)
                if (shape == 0 || !is_emulated() || (size_t)(gpu + i) % 3 + 1 == shape)
                    match_cpu(recipe, shapes[shape]);
}

/* The input's bytes, read as BF16 with gaps between the rows. */
static f8s_tensor strided_bf16(f8s_tensor tensor) {
    tensor.dtype = F8S_BF16;
    tensor.row_stride = 2 * tensor.cols - 1;
    return tensor;
}

/* Two experts share the rig's weight, and the first has no rows. */
static void run_experts(const struct rig *rig) {
    f8s_linear_options shape = {
        .size = sizeof shape, .in_features = rig->weight.cols, .out_features = rig->weight.rows};
    const int64_t rows[] = {0, rig->input.rows};
    f8s_tensor input = strided_bf16(rig->input), weights[] = {rig->weight, rig->weight};
    f8s_forward_args forward = {.size = sizeof forward,
                                .input = &input,
                                .weight = weights,
                                .output = &rig->output,
                                .saved = rig->saved,
                                .saved_size = rig->saved_size};
    f8s_backward_args backward = {.size = sizeof backward,
                                  .grad_output = &rig->grad_output,
                                  .grad_input = &rig->grad_input,
                                  .saved = rig->saved,
                                  .saved_size = rig->saved_size};
    f8s_grouped *experts;
    assert_ok(f8s_grouped_create(rig->context, "experts", &shape, 2, &experts));
    assert_ok(f8s_grouped_forward(experts, &forward, rows));
    forward.flags = F8S_RECOMPUTE | F8S_WEIGHT_UNCHANGED;
    assert_ok(f8s_grouped_forward(experts, &forward, rows));
    assert_ok(f8s_grouped_backward(experts, &backward, rows));
}

/* The weight's codes go out, come back, change their layout and are decoded into grad_weight. */
static void round_trip_codes(const struct rig *rig) {
    f8s_quantized *cast = quantize_as(rig->context, &rig->weight, NULL, "e2m1/nv", F8S_COMPACT);
    f8s_copy codes = copy_in(cast, F8S_COLUMNWISE);
    f8s_quantized *loaded;
    assert_ok(f8s_quantized_create(rig->context, &loaded));
    assert_ok(f8s_quantized_set(loaded, &codes, NULL));
    assert_ok(f8s_quantized_set_layout(loaded, F8S_GEMM_READY));
    assert_ok(f8s_dequantize(loaded, F8S_COLUMNWISE, &rig->grad_weight));
}

static void the_rest_of_the_api_gives_the_cpus_results(void **state) {
    (void)state;
    f8s_context *context = open_gpu((f8s_options){.recipe = "delayed"});
    struct gpu_rig gpu = gpu_rig_create(context, NULL, "layer", 10, 36, 20);
    struct rig cpu = rig_create(open_context("delayed"), "layer", 10, 36, 20);
    for (int64_t i = 0; i < 2 * cpu.input.rows * cpu.input.cols; i++) {
        dense_store(cpu.input.data, F8S_BF16, i, (float)(i % 37) / 7);
        dense_store(gpu.host.input.data, F8S_BF16, i, (float)(i % 37) / 7);
    }
    gpu_rig_upload(&gpu);
    cpu.saved = malloc(cpu.saved_size = gpu.device.saved_size);
    run_experts(&cpu);
    run_experts(&gpu.device);
    round_trip_codes(&cpu);
    round_trip_codes(&gpu.device);
    gpu_rig_download(&gpu);
    assert_true(tensor_distance(&gpu.host.output, &cpu.output) < gemm_tolerance(0));
    assert_true(tensor_distance(&gpu.host.grad_input, &cpu.grad_input) < gemm_tolerance(0));
    assert_same_bits(&gpu.host.grad_weight, &cpu.grad_weight);
    assert_ok(f8s_close(context));
    assert_ok(f8s_close(cpu.context));
    gpu_rig_free(&gpu);
    rig_free(&cpu);
}

static void work_moves_to_a_new_stream_in_order(void **state) {
    (void)state;
    cudaStream_t first, second;
    assert_cuda(cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking));
    assert_cuda(cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking));
    f8s_context *context = open_gpu((f8s_options){0});
    struct gpu_rig rig = gpu_rig_create(context, first, "layer", 16, 32, 16);
    assert_ok(gpu_rig_pass(&rig));
    assert_ok(f8s_set_stream(context, second));
    rig.stream = second;
    gpu_rig_download(&rig);
    assert_false(isnan(tensor_at(&rig.host.grad_weight, 0, 0))); /* as it was at first */
    assert_ok(f8s_close(context));
    gpu_rig_free(&rig);
    assert_cuda(cudaStreamDestroy(first));
    assert_cuda(cudaStreamDestroy(second));
}

int main(void) {
    require_gpu();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_recipe_gives_the_peers_results_on_every_gpu),
        cmocka_unit_test(and_without_tensor_cores),
        cmocka_unit_test(odd_and_empty_shapes_give_the_cpus_results),
        cmocka_unit_test(the_rest_of_the_api_gives_the_cpus_results),
        cmocka_unit_test(work_moves_to_a_new_stream_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
