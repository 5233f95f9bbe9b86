/* A program as a user of this release wrote it. It trains for three steps under config.yaml, and
 * stores run.db and state.safetensors. Given a checkpoint, it resumes from that instead. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <fp8scope/fp8scope.h>

#define EXPECT(condition) expect(condition, #condition)
#define OK(call) expect((call) == F8S_OK, #call)

static void expect(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "failed: %s (%s)\n", what, f8s_last_error());
        exit(1);
    }
}

static int near(float value, float expected) {
    return fabsf(value - expected) <= 1e-5F * fabsf(expected);
}

static f8s_context *context;
static _Alignas(16) char saved[1 << 14];
static const f8s_linear_options shape = {.size = sizeof shape, .in_features = 2, .out_features = 2};
static float identity[] = {1, 0, 0, 1};

static f8s_tensor matrix(const float *values, int64_t rows) {
    return f8s_tensor_dense(F8S_FP32, values, rows, 2);
}

/* Runs [x, -x] through the identity, and returns the first output. */
static float train_step(f8s_linear *linear, float x) {
    float in[] = {x, -x}, ones[] = {1, 1}, out[2], grad_in[2], grad_w[4], grad_b[2];
    f8s_tensor input = matrix(in, 1), weight = matrix(identity, 2), bias = matrix(ones, 1),
               output = matrix(out, 1);
    f8s_tensor grad_input = matrix(grad_in, 1), grad_weight = matrix(grad_w, 2),
               grad_bias = matrix(grad_b, 1);
    f8s_forward_args forward = {.size = sizeof forward,
                                .input = &input,
                                .weight = &weight,
                                .bias = &bias,
                                .output = &output,
                                .saved = saved};
    OK(f8s_linear_saved_size(linear, &forward, &forward.saved_size));
    EXPECT(forward.saved_size <= sizeof saved);
    OK(f8s_linear_forward(linear, &forward));
    forward.flags = F8S_RECOMPUTE | F8S_WEIGHT_UNCHANGED;
    OK(f8s_linear_forward(linear, &forward));
    f8s_backward_args backward = {.size = sizeof backward,
                                  .grad_output = &bias,
                                  .grad_input = &grad_input,
                                  .grad_weight = &grad_weight,
                                  .grad_bias = &grad_bias,
                                  .saved = saved,
                                  .saved_size = forward.saved_size};
    OK(f8s_linear_backward(linear, &backward));
    EXPECT(near(grad_in[1], 1) && near(grad_w[0], out[0] - 1) && grad_b[1] == 1);
    OK(f8s_log_scalar(context, "loss", x));
    OK(f8s_observe(context, "norm", F8S_OUTPUT, &output));
    OK(f8s_step(context));
    return out[0] - 1;
}

static void run_experts(f8s_grouped *experts) {
    float in[] = {1, 2}, out[2], grad_in[2];
    const int64_t rows[] = {0, 1};
    f8s_tensor input = matrix(in, 1), output = matrix(out, 1), grad_input = matrix(grad_in, 1);
    f8s_tensor weights[] = {matrix(identity, 2), matrix(identity, 2)};
    f8s_forward_args forward = {.size = sizeof forward,
                                .input = &input,
                                .weight = weights,
                                .output = &output,
                                .saved = saved};
    OK(f8s_grouped_saved_size(experts, &forward, rows, &forward.saved_size));
    EXPECT(forward.saved_size <= sizeof saved);
    OK(f8s_grouped_forward(experts, &forward, rows));
    f8s_backward_args backward = {.size = sizeof backward,
                                  .grad_output = &output,
                                  .grad_input = &grad_input,
                                  .saved = saved,
                                  .saved_size = forward.saved_size};
    OK(f8s_grouped_backward(experts, &backward, rows));
    EXPECT(near(grad_in[0], 1) && near(grad_in[1], 2));
}

static void cast_and_multiply(void) {
    float values[] = {-8, 1}, results[2];
    f8s_tensor source = matrix(values, 1), result = matrix(results, 1),
               weight = matrix(identity, 2);
    f8s_quantizer_options schemes = {.size = sizeof schemes, .rowwise = "e4m3/tensor"};
    f8s_quantizer *quantizer;
    f8s_quantized *quantized;
    f8s_copy copy = {.size = sizeof copy};
    OK(f8s_quantizer_create(context, NULL, &schemes, &quantizer));
    OK(f8s_quantized_create(context, &quantized));
    OK(f8s_quantize(quantizer, &source, quantized));
    OK(f8s_quantized_get(quantized, F8S_ROWWISE, &copy));
    EXPECT(copy.codes_size == 2 && memcmp(copy.codes, "\xFE\x66", 2) == 0);
    OK(f8s_quantized_set(quantized, &copy, NULL));
    OK(f8s_quantized_set_layout(quantized, F8S_GEMM_READY));
    OK(f8s_dequantize(quantized, F8S_ROWWISE, &result));
    f8s_tensor codes = f8s_tensor_quantized(quantized);
    f8s_gemm_args gemm = {.size = sizeof gemm,
                          .flags = F8S_TRANSPOSE_B | F8S_ACCUMULATE,
                          .a = &codes,
                          .b = &weight,
                          .result = &result};
    OK(f8s_gemm(context, &gemm));
    EXPECT(near(results[0], -16) && near(results[1], 2));
    f8s_quantized_destroy(quantized);
    f8s_quantizer_destroy(quantizer);
}

int main(int argc, char **argv) {
    f8s_options options = {.size = sizeof options,
                           .recipe = "fp32",
                           .device = "cpu",
                           .seed = 7,
                           .config = "config.yaml",
                           .database = "run.db",
                           .run = "first"};
    f8s_recipe recipe = {.size = sizeof recipe, .base = "delayed+history=4"};
    f8s_linear *linear;
    f8s_grouped *experts;
    OK(f8s_open(&options, &context));
    OK(f8s_set_stream(context, NULL));
    OK(f8s_linear_create(context, "blocks.0.fc1", &shape, &linear));
    OK(f8s_grouped_create(context, "moe", &shape, 2, &experts));
    if (argc > 1) {
        OK(f8s_load_state(context, argv[1]));
        EXPECT(f8s_get_step(context) == 3);
        EXPECT(near(train_step(linear, 100), 8)); /* clipped at the largest amax of the history */
    } else {
        OK(f8s_set_recipe(context, &recipe));
        OK(f8s_set_step(context, 0));
        OK(f8s_update_scales(context));
        run_experts(experts);
        cast_and_multiply();
        EXPECT(near(train_step(linear, 8), 8));
        EXPECT(near(train_step(linear, 4), 4));
        EXPECT(near(train_step(linear, 2), 2));
        OK(f8s_save_state(context, "state.safetensors"));
    }
    OK(f8s_flush(context));
    f8s_grouped_destroy(experts);
    f8s_linear_destroy(linear);
    OK(f8s_close(context));
    EXPECT(f8s_step(NULL) == F8S_ERROR_ARGUMENT && *f8s_version());
}
