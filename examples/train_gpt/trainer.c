#include "trainer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

void trainer_create(struct trainer *trainer, f8s_context *context, struct trainer_options options) {
    *trainer = (struct trainer){.options = options, .context = context};
    trainer->corpus = corpus_load(options.text);
    if (trainer->corpus.size <= (size_t)options.shape.context)
        die("the text has %zu bytes, and must be longer than the context of %d",
            trainer->corpus.size, (int)options.shape.context);

    model_create(&trainer->model, context, options.shape, options.seed);
    adamw_create(&trainer->adamw, &trainer->model.parameters);
    trainer->inputs = allocate((size_t)options.shape.batch, (size_t)options.shape.context);
    trainer->targets = allocate((size_t)options.shape.batch, (size_t)options.shape.context);
}

void trainer_destroy(struct trainer *trainer) {
    free(trainer->inputs);
    free(trainer->targets);
    adamw_destroy(&trainer->adamw);
    model_destroy(&trainer->model);
    corpus_free(&trainer->corpus);
}

void trainer_draw_batch(struct trainer *trainer) {
    size_t context = (size_t)trainer->options.shape.context;
    uint64_t key = random_bits(~trainer->options.seed, (uint64_t)f8s_get_step(trainer->context));
    for (size_t sequence = 0; sequence < (size_t)trainer->options.shape.batch; sequence++) {
        size_t start = random_bits(key, sequence) % (trainer->corpus.size - context);
        memcpy(trainer->inputs + sequence * context, trainer->corpus.bytes + start, context);
        memcpy(trainer->targets + sequence * context, trainer->corpus.bytes + start + 1, context);
    }
}

double trainer_differentiate(struct trainer *trainer) {
    trainer_draw_batch(trainer);
    double loss = model_forward(&trainer->model, trainer->inputs, trainer->targets);
    model_backward(&trainer->model, trainer->inputs);
    return loss;
}

/* A warm-up, then a decay that ignores the run's length: a short run is the start of a long one. */
static float learning_rate(const struct trainer *trainer) {
    const float warm_up = 10, decay = 100;
    float update = (float)trainer->adamw.updates + 1;
    return trainer->options.learning_rate * fminf(update / warm_up, 1) /
           sqrtf(fmaxf(update / decay, 1));
}

void trainer_update(struct trainer *trainer, double loss) {
    must(f8s_log_scalar(trainer->context, "loss", loss));
    adamw_update(&trainer->adamw, &trainer->model.parameters, learning_rate(trainer));
    must(f8s_step(trainer->context));
}
