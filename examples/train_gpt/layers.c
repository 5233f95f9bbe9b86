/* The layers that treat each token by itself. */
#include "layers.h"

#include <math.h>

#include "vector.h"

static float inverse_rms(const float *row, int64_t width) {
    return 1 / sqrtf(dot(row, row, width) / (float)width + 1e-5F);
}

void norm_forward(struct matrix gain, struct matrix input, struct matrix output) {
    int64_t width = input.cols;
    for (int64_t token = 0; token < input.rows; token++) {
        const float *x = input.value + token * width;
        float *y = output.value + token * width;
        float scale = inverse_rms(x, width);
        for (int64_t i = 0; i < width; i++)
            y[i] = x[i] * scale * gain.value[i];
    }
}

void norm_backward(struct matrix gain, struct matrix input, struct matrix output) {
    int64_t width = input.cols;
    memset(gain.grad, 0, (size_t)width * sizeof(float));
    for (int64_t token = 0; token < input.rows; token++) {
        const float *x = input.value + token * width;
        const float *y = output.value + token * width, *dy = output.grad + token * width;
        float *dx = input.grad + token * width;
        float scale = inverse_rms(x, width);
        float along_x = dot(dy, y, width) / (float)width * scale;
#pragma omp simd
        for (int64_t i = 0; i < width; i++) {
            dx[i] += scale * (dy[i] * gain.value[i] - x[i] * along_x);
            gain.grad[i] += dy[i] * x[i] * scale;
        }
    }
}

/* GELU in its sigmoid form: x * sigmoid(1.702 x). */
static const float gelu_slope = 1.702F;

static inline float gelu_gate(float x) {
    return 1 / (1 + exponential(-gelu_slope * x));
}

void gelu_forward(struct matrix input, struct matrix output) {
#pragma omp parallel for simd
    for (int64_t i = 0; i < input.rows * input.cols; i++)
        output.value[i] = input.value[i] * gelu_gate(input.value[i]);
}

void gelu_backward(struct matrix input, struct matrix output) {
#pragma omp parallel for simd
    for (int64_t i = 0; i < input.rows * input.cols; i++) {
        float x = input.value[i], gate = gelu_gate(x);
        input.grad[i] = output.grad[i] * gate * (1 + gelu_slope * x * (1 - gate));
    }
}

double cross_entropy(struct matrix logits, const uint8_t *targets) {
    double loss = 0;
    for (int64_t token = 0; token < logits.rows; token++) {
        const float *scores = logits.value + token * logits.cols;
        float *grad = logits.grad + token * logits.cols;
        memcpy(grad, scores, (size_t)logits.cols * sizeof(float));
        struct softmax_terms terms = softmax(grad, logits.cols);
        loss += log((double)terms.sum) + terms.peak - scores[targets[token]];
        grad[targets[token]] -= 1;
        for (int64_t i = 0; i < logits.cols; i++)
            grad[i] /= (float)logits.rows;
    }
    return loss / (double)logits.rows;
}
