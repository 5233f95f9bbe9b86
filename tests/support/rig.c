#include "tests/support/rig.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/matrix.h"
#include "tests/support/check.h"
#include "tests/support/samples.h"

static char warning[1024];
static int warnings;

static void keep_warning(void *user, const char *message) {
    (void)user;
    snprintf(warning, sizeof warning, "%s", message);
    warnings++;
}

const char *last_warning(void) {
    return warning;
}

int warning_count(void) {
    return warnings;
}

f8s_context *open_context(const char *recipe) {
    warnings = 0;
    warning[0] = '\0';
    f8s_options options = {.size = sizeof options,
                           .flags = F8S_IGNORE_ENVIRONMENT,
                           .recipe = recipe,
                           .log = keep_warning};
    f8s_context *context;
    assert_ok(f8s_open(&options, &context));
    return context;
}

size_t heap_in_use(f8s_context *context) {
    assert_ok(f8s_flush(context));
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

static f8s_tensor carve(float **next, int64_t rows, int64_t cols, float value) {
    f8s_tensor tensor = f8s_tensor_dense(F8S_FP32, *next, rows, cols);
    *next += rows * cols;
    tensor_fill(&tensor, value);
    return tensor;
}

struct rig rig_create(f8s_context *context, const char *name, int64_t rows, int64_t in_features,
                      int64_t out_features) {
    struct rig rig = {.context = context};
    f8s_linear_options options = {
        .size = sizeof options, .in_features = in_features, .out_features = out_features};
    assert_ok(f8s_linear_create(context, name, &options, &rig.linear));

    size_t operands = (size_t)(rows * (in_features + out_features) + out_features * in_features);
    float *next = rig.memory = calloc(2 * (operands + (size_t)out_features) + 1, sizeof(float));
    assert_non_null(next);
    rig.input = carve(&next, rows, in_features, 0);
    rig.weight = carve(&next, out_features, in_features, 0);
    rig.grad_output = carve(&next, rows, out_features, 0);
    rig.bias = carve(&next, 1, out_features, 0);
    rig.output = carve(&next, rows, out_features, NAN);
    rig.grad_input = carve(&next, rows, in_features, NAN);
    rig.grad_weight = carve(&next, out_features, in_features, NAN);
    rig.grad_bias = carve(&next, 1, out_features, NAN);
    fill_gaussian(&(uint64_t){1}, rig.memory, operands);
    return rig;
}

void rig_free(struct rig *rig) {
    free(rig->memory);
    free(rig->saved);
}

f8s_forward_args rig_forward_args(struct rig *rig, uint32_t flags) {
    f8s_forward_args args = {.size = sizeof args,
                             .flags = flags,
                             .input = &rig->input,
                             .weight = &rig->weight,
                             .bias = &rig->bias,
                             .output = &rig->output};
    assert_ok(f8s_linear_saved_size(rig->linear, &args, &rig->saved_size));
    free(rig->saved);
    args.saved = rig->saved = malloc(rig->saved_size);
    args.saved_size = rig->saved_size;
    return args;
}

f8s_backward_args rig_backward_args(struct rig *rig, uint32_t flags) {
    return (f8s_backward_args){.size = sizeof(f8s_backward_args),
                               .flags = flags,
                               .grad_output = &rig->grad_output,
                               .grad_input = &rig->grad_input,
                               .grad_weight = &rig->grad_weight,
                               .grad_bias = &rig->grad_bias,
                               .saved = rig->saved,
                               .saved_size = rig->saved_size};
}

void rig_forward(struct rig *rig, uint32_t flags) {
    f8s_forward_args args = rig_forward_args(rig, flags);
    assert_ok(f8s_linear_forward(rig->linear, &args));
}

void rig_backward(struct rig *rig, uint32_t flags) {
    f8s_backward_args args = rig_backward_args(rig, flags);
    assert_ok(f8s_linear_backward(rig->linear, &args));
}

static int64_t index_of(const f8s_tensor *tensor, int64_t row, int64_t col) {
    return row * (tensor->row_stride ? tensor->row_stride : tensor->cols) + col;
}

float tensor_at(const f8s_tensor *tensor, int64_t row, int64_t col) {
    return dense_load(tensor->data, (f8s_dtype)tensor->dtype, index_of(tensor, row, col));
}

void tensor_fill(const f8s_tensor *tensor, float value) {
    for (int64_t row = 0; row < tensor->rows; row++)
        for (int64_t col = 0; col < tensor->cols; col++)
            dense_store(tensor->data, (f8s_dtype)tensor->dtype, index_of(tensor, row, col), value);
}

void assert_same_bits(const f8s_tensor *a, const f8s_tensor *b) {
    assert_true(a->rows == b->rows && a->cols == b->cols);
    for (int64_t row = 0; row < a->rows; row++)
        for (int64_t col = 0; col < a->cols; col++)
            if (float_bits(tensor_at(a, row, col)) != float_bits(tensor_at(b, row, col)))
                fail_msg("at (%d, %d), %.9g is not %.9g", (int)row, (int)col,
                         tensor_at(a, row, col), tensor_at(b, row, col));
}

f8s_quantized *quantize_as(f8s_context *context, const f8s_tensor *source, const char *rowwise,
                           const char *columnwise, f8s_layout layout) {
    f8s_quantizer_options options = {.size = sizeof options,
                                     .layout = (int32_t)layout,
                                     .rowwise = rowwise,
                                     .columnwise = columnwise};
    f8s_quantizer *quantizer;
    f8s_quantized *quantized;
    assert_ok(f8s_quantizer_create(context, NULL, &options, &quantizer));
    assert_ok(f8s_quantized_create(context, &quantized));
    assert_ok(f8s_quantize(quantizer, source, quantized));
    f8s_quantizer_destroy(quantizer);
    return quantized;
}

f8s_copy copy_in(const f8s_quantized *quantized, f8s_orientation orientation) {
    f8s_copy copy = {.size = sizeof copy};
    assert_ok(f8s_quantized_get(quantized, orientation, &copy));
    return copy;
}
