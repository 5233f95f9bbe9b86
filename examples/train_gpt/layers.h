/* The layers of a transformer. The Linear is fp8scope's; the others are plain FP32 loops. */
#pragma once

#include <fp8scope/fp8scope.h>

/* A row-major matrix, and the loss's gradient with respect to it. An activation has a row a token.
 */
struct matrix {
    float *value, *grad;
    int64_t rows, cols;
};

/* A backward pass reads the output's `grad`, and overwrites the others' unless it says otherwise.
 */

struct linear {
    f8s_linear *handle;
    struct matrix weight, bias;
    void *saved; /* the quantized operands, between forward and backward */
    size_t saved_size, saved_capacity;
};
void linear_forward(struct linear *linear, struct matrix input, struct matrix output);
void linear_backward(struct linear *linear, struct matrix input, struct matrix output);

/* RMSNorm. Its input is the residual stream, so the backward pass adds to the input's `grad`. */
void norm_forward(struct matrix gain, struct matrix input, struct matrix output);
void norm_backward(struct matrix gain, struct matrix input, struct matrix output);

void gelu_forward(struct matrix input, struct matrix output);
void gelu_backward(struct matrix input, struct matrix output);

/* Causal attention. A row of `qkv` holds a token's queries, keys and values. `weights` has a row
 * for each head of each token, and a column for each place in the context. */
enum { HEAD_WIDTH = 16 };
void attention_forward(struct matrix qkv, struct matrix weights, struct matrix output);
void attention_backward(struct matrix qkv, struct matrix weights, struct matrix output);

/* The mean cross-entropy in nats. Also fills the logits' `grad`. */
double cross_entropy(struct matrix logits, const uint8_t *targets);
