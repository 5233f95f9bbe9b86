/* The model's memory, its layers' names and its first parameters. */
#include "model.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "support.h"

/* A pool that has no memory yet only counts. */
static struct matrix pool_take(struct pool *pool, int64_t rows, int64_t cols) {
    struct matrix matrix = {.rows = rows, .cols = cols};
    if (pool->has_memory) {
        matrix.value = pool->value + pool->count;
        matrix.grad = pool->grad + pool->count;
    }
    pool->count += rows * cols;
    return matrix;
}

static void pool_allocate(struct pool *pool) {
    pool->value = allocate(2 * (size_t)pool->count, sizeof(float));
    pool->grad = pool->value + pool->count;
    pool->count = 0;
    pool->has_memory = true;
}

static struct matrix take_activation(struct model *model, int64_t width) {
    return pool_take(&model->activations, model->shape.batch * model->shape.context, width);
}

static void place_linear(struct model *model, struct linear *linear, int64_t in, int64_t out) {
    linear->weight = pool_take(&model->parameters, out, in);
    linear->bias = pool_take(&model->parameters, 1, out);
}

static void place_branch(struct model *model, struct branch *branch, struct matrix input,
                         int64_t wide, int64_t mixed) {
    int64_t width = input.cols;
    branch->gain = pool_take(&model->parameters, 1, width);
    place_linear(model, &branch->first, width, wide);
    place_linear(model, &branch->last, mixed, width);
    branch->input = input;
    branch->normed = take_activation(model, width);
    branch->wide = take_activation(model, wide);
    branch->mixed = take_activation(model, mixed);
    branch->output = take_activation(model, width);
    branch->output.grad = input.grad; /* the residual stream has one gradient, which norms add to */
}

static void place_matrices(struct model *model) {
    int64_t width = model->shape.width, context = model->shape.context;
    model->byte_embedding = pool_take(&model->parameters, VOCABULARY, width);
    model->place_embedding = pool_take(&model->parameters, context, width);
    struct matrix stream = model->embedded = take_activation(model, width);
    for (int64_t i = 0; i < model->shape.blocks; i++) {
        struct block *block = &model->blocks[i];
        place_branch(model, &block->attention, stream, 3 * width, width);
        place_branch(model, &block->mlp, block->attention.output, 4 * width, 4 * width);
        block->attention_weights =
            pool_take(&model->activations, stream.rows * (width / HEAD_WIDTH), context);
        stream = block->mlp.output;
    }
    model->gain = pool_take(&model->parameters, 1, width);
    place_linear(model, &model->head, width, VOCABULARY);
    model->normed = take_activation(model, width);
    model->logits = take_activation(model, VOCABULARY);
}

static void fill(struct matrix matrix, float value) {
    for (int64_t i = 0; i < matrix.rows * matrix.cols; i++)
        matrix.value[i] = value;
}

static void rescale(struct matrix matrix, float factor) {
    for (int64_t i = 0; i < matrix.rows * matrix.cols; i++)
        matrix.value[i] *= factor;
}

static void start_linear(const struct model *model, f8s_context *context, struct linear *linear,
                         const char *name) {
    f8s_linear_options options = {.size = sizeof options,
                                  .in_features = linear->weight.cols,
                                  .out_features = linear->weight.rows,
                                  .ranks = model->ranks};
    must(f8s_linear_create(context, name, &options, &linear->handle));
    fill(linear->bias, 0);
}

/* As in GPT-2, what writes to the residual stream starts smaller in a deeper model. */
static void start_branch(struct model *model, f8s_context *context, struct branch *branch,
                         int block, const char *first, const char *last) {
    char name[64];
    snprintf(name, sizeof name, "blocks.%d.%s", block, first);
    start_linear(model, context, &branch->first, name);
    snprintf(name, sizeof name, "blocks.%d.%s", block, last);
    start_linear(model, context, &branch->last, name);
    rescale(branch->last.weight, 1 / sqrtf(2 * (float)model->shape.blocks));
    fill(branch->gain, 1);
}

void model_create(struct model *model, f8s_context *context, struct model_shape shape,
                  uint64_t seed, const f8s_ranks *ranks) {
    *model = (struct model){.shape = shape, .ranks = ranks};
    model->blocks = allocate((size_t)shape.blocks, sizeof *model->blocks);
    place_matrices(model); /* once to count, and again to hand out the memory */
    pool_allocate(&model->parameters);
    pool_allocate(&model->activations);
    place_matrices(model);

    for (int64_t i = 0; i < model->parameters.count; i++)
        model->parameters.value[i] = 0.02F * random_gaussian(seed, (uint64_t)i);
    for (int i = 0; i < shape.blocks; i++) {
        start_branch(model, context, &model->blocks[i].attention, i, "attn.qkv", "attn.proj");
        start_branch(model, context, &model->blocks[i].mlp, i, "mlp.fc1", "mlp.fc2");
    }
    fill(model->gain, 1);
    start_linear(model, context, &model->head, "head");
}

static void destroy_linear(struct linear *linear) {
    f8s_linear_destroy(linear->handle);
    free(linear->saved);
}

void model_destroy(struct model *model) {
    for (int64_t i = 0; i < model->shape.blocks; i++) {
        destroy_linear(&model->blocks[i].attention.first);
        destroy_linear(&model->blocks[i].attention.last);
        destroy_linear(&model->blocks[i].mlp.first);
        destroy_linear(&model->blocks[i].mlp.last);
    }
    destroy_linear(&model->head);
    free(model->blocks);
    free(model->parameters.value);
    free(model->activations.value);
}
