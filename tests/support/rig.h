/* A Linear with FP32 buffers of its own, driven through the public API. Each call fails the test if
 * the library refuses it. To try other types or strides, edit the views before the call. */
#pragma once

#include <fp8scope/fp8scope.h>

struct rig {
    f8s_context *context;
    f8s_linear *linear;
    f8s_tensor input, weight, bias, grad_output; /* Gaussian at first, but for a bias of zeros */
    f8s_tensor output, grad_input, grad_weight, grad_bias; /* NaN at first */
    void *saved;
    size_t saved_size;
    float *memory;
};

/* A context that ignores the environment and keeps its warnings in last_warning(). */
f8s_context *open_context(const char *recipe);
const char *last_warning(void);
int warning_count(void); /* since the last open_context() */

/* The process's, in bytes, once the context has stored all that it holds. */
size_t heap_in_use(f8s_context *context);

struct rig rig_create(f8s_context *context, const char *name, int64_t rows, int64_t in_features,
                      int64_t out_features);
/* Frees the buffers; the layer goes with its context. */
void rig_free(struct rig *rig);

/* The arguments of a whole pass. The first also sizes rig->saved. */
f8s_forward_args rig_forward_args(struct rig *rig, uint32_t flags);
f8s_backward_args rig_backward_args(struct rig *rig, uint32_t flags);
void rig_forward(struct rig *rig, uint32_t flags);
void rig_backward(struct rig *rig, uint32_t flags);

/* Element (row, col) of a dense tensor of any type. */
float tensor_at(const f8s_tensor *tensor, int64_t row, int64_t col);
void tensor_fill(const f8s_tensor *tensor, float value);
void assert_same_bits(const f8s_tensor *a, const f8s_tensor *b);

/* Casts with a quantizer of its own. Either scheme may be NULL. The context owns the result. */
f8s_quantized *quantize_as(f8s_context *context, const f8s_tensor *source, const char *rowwise,
                           const char *columnwise, f8s_layout layout);
f8s_copy copy_in(const f8s_quantized *quantized, f8s_orientation orientation);
