/* A GPT over bytes: embeddings, pre-norm blocks of attention and an MLP, a last norm and a head. */
#pragma once

#include <stdbool.h>

#include "layers.h"

enum { VOCABULARY = 256 };

struct model_shape {
    int64_t blocks;
    int64_t width;          /* a multiple of HEAD_WIDTH */
    int64_t batch, context; /* the sequences in a step, and the bytes in each */
};

/* One half of a block: output = input + last(mix(first(norm(input)))), where `mix` is attention
 * between qkv and proj, or GELU between fc1 and fc2. */
struct branch {
    struct matrix gain;
    struct linear first, last;
    struct matrix input, normed, wide, mixed, output;
};

struct block {
    struct branch attention, mlp;
    struct matrix attention_weights;
};

/* Many matrices in one allocation. */
struct pool {
    float *value, *grad;
    int64_t count;
    bool has_memory;
};

struct model {
    struct model_shape shape;
    const f8s_ranks *ranks;
    struct pool parameters; /* one array, for the optimizer and for a sum over ranks */
    struct pool activations;

    struct matrix byte_embedding, place_embedding, embedded;
    struct block *blocks;
    struct matrix gain, normed, logits;
    struct linear head;
};

/* `ranks`, which may be NULL, train copies of the model, and share its amaxes. */
void model_create(struct model *model, f8s_context *context, struct model_shape shape,
                  uint64_t seed, const f8s_ranks *ranks);
void model_destroy(struct model *model);

/* The mean loss. `inputs` and `targets` each hold batch * context bytes. */
double model_forward(struct model *model, const uint8_t *inputs, const uint8_t *targets);

/* Overwrites the parameters' gradients with those of the last forward's loss. */
void model_backward(struct model *model, const uint8_t *inputs);
