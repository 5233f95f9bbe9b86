/* Teaches an FP8 Linear to imitate a random one, on the CPU or on a GPU:
 *
 *     any_device [DEVICE [RECIPE]]        as in: FP8SCOPE_DB=run.db any_device cuda block
 *
 * Only allocate() and copy() know the difference. The rest of the arithmetic is done by f8s_gemm,
 * where a real trainer has kernels of its own. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include <fp8scope/fp8scope.h>
#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

enum { ROWS = 128, WIDTH = 32, STEPS = 40 };
static int on_gpu;

static void require(int condition, const char *message) {
    if (!condition) {
        fprintf(stderr, "any_device: %s\n", message);
        exit(1);
    }
}

static void check(f8s_status status) {
    require(status == F8S_OK, f8s_last_error());
}

static void *allocate(size_t size) {
    void *memory = on_gpu ? NULL : malloc(size);
#ifdef WITH_CUDA
    require(!on_gpu || cudaMalloc(&memory, size) == cudaSuccess, "cudaMalloc failed");
#endif
    require(memory != NULL, on_gpu ? "this example was built without CUDA" : "out of memory");
    return memory;
}

static void copy(void *to, const void *from, size_t size) {
    if (!on_gpu)
        memcpy(to, from, size);
#ifdef WITH_CUDA
    require(!on_gpu || cudaMemcpy(to, from, size, cudaMemcpyDefault) == cudaSuccess,
            "cudaMemcpy failed");
#endif
}

/* A matrix of `noise` times uniform numbers, plus `diagonal` times the identity. */
static f8s_tensor make_matrix(int rows, float noise, float diagonal) {
    static float values[ROWS * WIDTH];
    for (int i = 0; i < rows * WIDTH; i++) {
        float uniform = 2 * (float)rand() / (float)RAND_MAX - 1;
        values[i] = noise * uniform + (i / WIDTH == i % WIDTH ? diagonal : 0);
    }
    size_t size = (size_t)rows * WIDTH * sizeof(float);
    f8s_tensor tensor = f8s_tensor_dense(F8S_FP32, allocate(size), rows, WIDTH);
    copy(tensor.data, values, size);
    return tensor;
}

/* result += a * b */
static void add_product(f8s_context *context, const f8s_tensor *a, const f8s_tensor *b,
                        const f8s_tensor *result) {
    f8s_gemm_args args = {
        .size = sizeof args, .flags = F8S_ACCUMULATE, .a = a, .b = b, .result = result};
    check(f8s_gemm(context, &args));
}

static double mean_square(const f8s_tensor *error) {
    static float values[ROWS * WIDTH];
    copy(values, error->data, sizeof values);
    double sum = 0;
    for (int i = 0; i < ROWS * WIDTH; i++)
        sum += values[i] * values[i];
    return sum / (ROWS * WIDTH);
}

/* Static, like the tensors of a model: they last as long as the program. */
static f8s_tensor input, teacher, weight, grad_weight, error, descent;
static f8s_forward_args forward = {
    .size = sizeof forward, .input = &input, .weight = &weight, .output = &error};

static void train_step(f8s_context *context, f8s_linear *layer) {
    check(f8s_linear_forward(layer, &forward));
    add_product(context, &input, &teacher, &error); /* less the teacher's answer */

    f8s_backward_args backward = {.size = sizeof backward,
                                  .grad_output = &error,
                                  .grad_weight = &grad_weight,
                                  .saved = forward.saved,
                                  .saved_size = forward.saved_size};
    check(f8s_linear_backward(layer, &backward));
    add_product(context, &descent, &grad_weight, &weight);
}

int main(int argc, char **argv) {
    f8s_options options = {.size = sizeof options,
                           .device = argc > 1 ? argv[1] : "cpu",
                           .recipe = argc > 2 ? argv[2] : "current"};
    f8s_linear_options shape = {.size = sizeof shape, .in_features = WIDTH, .out_features = WIDTH};
    f8s_context *context;
    f8s_linear *layer;
    check(f8s_open(&options, &context));
    check(f8s_linear_create(context, "student", &shape, &layer));
    on_gpu = strncasecmp(options.device, "cuda", 4) == 0;
#ifdef WITH_CUDA
    if (on_gpu && options.device[4] == ':')
        cudaSetDevice((int)strtol(options.device + 5, NULL, 10));
#endif

    input = make_matrix(ROWS, 1, 0);
    teacher = make_matrix(WIDTH, 1, 0);
    weight = make_matrix(WIDTH, 0, 0);
    grad_weight = make_matrix(WIDTH, 0, 0);
    error = make_matrix(ROWS, 0, 0);
    descent = make_matrix(WIDTH, 0, -1.0F / ROWS);
    forward.saved_size = 1 << 20; /* room for whatever plan a config may choose */
    forward.saved = allocate(forward.saved_size);

    for (int step = 0; step < STEPS; step++) {
        train_step(context, layer);
        double loss = mean_square(&error);
        check(f8s_log_scalar(context, "loss", loss));
        check(f8s_step(context));
        if (step % 13 == 0)
            printf("step %2d  loss %.4f\n", step, loss);
    }
    check(f8s_close(context));
}
