/* AdamW, with the gradient's norm clipped to 1. */
#pragma once

#include "model.h"

struct adamw {
    float *mean, *square; /* running means of each gradient and of its square */
    int64_t updates;
};

void adamw_create(struct adamw *adamw, const struct pool *parameters);
void adamw_destroy(struct adamw *adamw);
void adamw_update(struct adamw *adamw, const struct pool *parameters, float learning_rate);
