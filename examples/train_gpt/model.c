/* The forward and backward passes. */
#include "model.h"

#include "vector.h"

static void clear_grad(struct matrix matrix) {
    memset(matrix.grad, 0, (size_t)(matrix.rows * matrix.cols) * sizeof(float));
}

static void embed_forward(struct model *model, const uint8_t *inputs) {
    int64_t width = model->shape.width;
    for (int64_t token = 0; token < model->embedded.rows; token++) {
        const float *byte = model->byte_embedding.value + inputs[token] * width;
        const float *place = model->place_embedding.value + token % model->shape.context * width;
        for (int64_t i = 0; i < width; i++)
            model->embedded.value[token * width + i] = byte[i] + place[i];
    }
}

static void embed_backward(struct model *model, const uint8_t *inputs) {
    int64_t width = model->shape.width;
    clear_grad(model->byte_embedding);
    clear_grad(model->place_embedding);
    for (int64_t token = 0; token < model->embedded.rows; token++) {
        const float *grad = model->embedded.grad + token * width;
        int64_t place = token % model->shape.context;
        add_scaled(model->byte_embedding.grad + inputs[token] * width, 1, grad, width);
        add_scaled(model->place_embedding.grad + place * width, 1, grad, width);
    }
}

static void widen_forward(struct branch *branch) {
    norm_forward(branch->gain, branch->input, branch->normed);
    linear_forward(&branch->first, branch->normed, branch->wide);
}

static void widen_backward(struct branch *branch) {
    linear_backward(&branch->first, branch->normed, branch->wide);
    norm_backward(branch->gain, branch->input, branch->normed);
}

static void rejoin_forward(struct branch *branch) {
    struct matrix output = branch->output;
    linear_forward(&branch->last, branch->mixed, output);
    add_scaled(output.value, 1, branch->input.value, output.rows * output.cols);
}

static void rejoin_backward(struct branch *branch) {
    linear_backward(&branch->last, branch->mixed, branch->output);
}

static void block_forward(struct block *block) {
    struct branch *attention = &block->attention, *mlp = &block->mlp;
    widen_forward(attention);
    attention_forward(attention->wide, block->attention_weights, attention->mixed);
    rejoin_forward(attention);
    widen_forward(mlp);
    gelu_forward(mlp->wide, mlp->mixed);
    rejoin_forward(mlp);
}

static void block_backward(struct block *block) {
    struct branch *attention = &block->attention, *mlp = &block->mlp;
    rejoin_backward(mlp);
    gelu_backward(mlp->wide, mlp->mixed);
    widen_backward(mlp);
    rejoin_backward(attention);
    attention_backward(attention->wide, block->attention_weights, attention->mixed);
    widen_backward(attention);
}

static struct matrix last_stream(const struct model *model) {
    return model->blocks[model->shape.blocks - 1].mlp.output;
}

double model_forward(struct model *model, const uint8_t *inputs, const uint8_t *targets) {
    embed_forward(model, inputs);
    for (int64_t i = 0; i < model->shape.blocks; i++)
        block_forward(&model->blocks[i]);
    norm_forward(model->gain, last_stream(model), model->normed);
    linear_forward(&model->head, model->normed, model->logits);
    return cross_entropy(model->logits, targets);
}

void model_backward(struct model *model, const uint8_t *inputs) {
    linear_backward(&model->head, model->normed, model->logits);
    clear_grad(last_stream(model));
    norm_backward(model->gain, last_stream(model), model->normed);
    for (int64_t i = model->shape.blocks - 1; i >= 0; i--)
        block_backward(&model->blocks[i]);
    embed_backward(model, inputs);
}
