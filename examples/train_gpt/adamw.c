#include "adamw.h"

#include <math.h>
#include <stdlib.h>

#include "support.h"
#include "vector.h"

static const float beta1 = 0.9F, beta2 = 0.95F, epsilon = 1e-8F, weight_decay = 0.01F;

void adamw_create(struct adamw *adamw, const struct pool *parameters) {
    *adamw = (struct adamw){.mean = allocate((size_t)parameters->count, sizeof(float)),
                            .square = allocate((size_t)parameters->count, sizeof(float))};
}

void adamw_destroy(struct adamw *adamw) {
    free(adamw->mean);
    free(adamw->square);
}

void adamw_update(struct adamw *adamw, const struct pool *parameters, float learning_rate) {
    float *value = parameters->value, *mean = adamw->mean, *square = adamw->square;
    const float *grad = parameters->grad;
    float clip = 1 / fmaxf(1, sqrtf(dot(grad, grad, parameters->count)));

    adamw->updates++;
    float unbias_mean = 1 / (1 - powf(beta1, (float)adamw->updates));
    float unbias_square = 1 / (1 - powf(beta2, (float)adamw->updates));
#pragma omp simd
    for (int64_t i = 0; i < parameters->count; i++) {
        float clipped = grad[i] * clip;
        mean[i] = beta1 * mean[i] + (1 - beta1) * clipped;
        square[i] = beta2 * square[i] + (1 - beta2) * clipped * clipped;
        float direction = mean[i] * unbias_mean / (sqrtf(square[i] * unbias_square) + epsilon);
        value[i] -= learning_rate * (direction + weight_decay * value[i]);
    }
}
