/* A training run. A step has two halves, so that a caller can work on the gradients between them.
 */
#pragma once

#include "adamw.h"
#include "corpus.h"
#include "model.h"
#include "team.h"

struct trainer_options {
    struct model_shape shape;
    const char *text; /* a path, or NULL for the built-in text */
    uint64_t seed;
    float learning_rate; /* at its peak */
    struct team team;    /* with `ranks`, each takes a share of the batch */
};

struct trainer {
    struct trainer_options options;
    f8s_context *context;
    struct corpus corpus;
    struct model model;
    struct adamw adamw;
    uint8_t *inputs, *targets;
};

/* The context must outlive the trainer. */
void trainer_create(struct trainer *trainer, f8s_context *context, struct trainer_options options);
void trainer_destroy(struct trainer *trainer);

/* Where a sequence starts depends only on the seed, the step and its number in the batch. */
void trainer_draw_batch(struct trainer *trainer);

/* Draws the step's batch, fills the gradients and gives the loss. */
double trainer_differentiate(struct trainer *trainer);

/* Logs the loss, updates the parameters and ends the step. */
void trainer_update(struct trainer *trainer, double loss);
