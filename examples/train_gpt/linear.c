/* All that a trainer has to write to put a Linear under fp8scope. */
#include "layers.h"

#include <stdlib.h>

#include "support.h"

static f8s_tensor value_of(struct matrix matrix) {
    return f8s_tensor_dense(F8S_FP32, matrix.value, matrix.rows, matrix.cols);
}

static f8s_tensor grad_of(struct matrix matrix) {
    return f8s_tensor_dense(F8S_FP32, matrix.grad, matrix.rows, matrix.cols);
}

void linear_forward(struct linear *linear, struct matrix input, struct matrix output) {
    f8s_tensor x = value_of(input), y = value_of(output);
    f8s_tensor weight = value_of(linear->weight), bias = value_of(linear->bias);
    f8s_forward_args args = {
        .size = sizeof args, .input = &x, .weight = &weight, .bias = &bias, .output = &y};

    /* A config may change the layer's plan, and so what it saves, at any step. */
    must(f8s_linear_saved_size(linear->handle, &args, &linear->saved_size));
    if (linear->saved_size > linear->saved_capacity) {
        free(linear->saved);
        linear->saved = allocate(linear->saved_size, 1);
        linear->saved_capacity = linear->saved_size;
    }
    args.saved = linear->saved;
    args.saved_size = linear->saved_size;
    must(f8s_linear_forward(linear->handle, &args));
}

void linear_backward(struct linear *linear, struct matrix input, struct matrix output) {
    f8s_tensor grad_output = grad_of(output), grad_input = grad_of(input);
    f8s_tensor grad_weight = grad_of(linear->weight), grad_bias = grad_of(linear->bias);
    f8s_backward_args args = {.size = sizeof args,
                              .grad_output = &grad_output,
                              .grad_input = &grad_input,
                              .grad_weight = &grad_weight,
                              .grad_bias = &grad_bias,
                              .saved = linear->saved,
                              .saved_size = linear->saved_size};
    must(f8s_linear_backward(linear->handle, &args));
}
