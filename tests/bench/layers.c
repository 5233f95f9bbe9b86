/* Whether time and memory grow in step with the number of layers. The layers are small, so that
 * what is timed is the keeping of them, under the built-in config and with the store. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/bench/bench.h"
#include "tests/support/rig.h"

enum { SIDE = 64, MANY = 10000, FEW = 1000, STEPS = 20 };

struct cost {
    double first_step, later_step; /* in seconds; the first includes creating the layers */
    double heap_bytes;
};

/* Every layer works on the rig's tensors. */
static void step(struct rig rig, f8s_linear **layers, int count) {
    rig.saved = NULL;
    for (int i = 0; i < count; i++) {
        rig.linear = layers[i];
        rig_forward(&rig, 0);
        rig_backward(&rig, 0);
    }
    bench_check(f8s_step(rig.context));
    free(rig.saved);
}

static struct cost train(const struct bench *bench, int count) {
    f8s_options options = {
        .size = sizeof options, .device = bench_device(bench), .config = "default"};
    f8s_linear_options shape = {.size = sizeof shape, .in_features = SIDE, .out_features = SIDE};
    f8s_linear **layers = bench_allocate((size_t)count * sizeof(f8s_linear *));
    f8s_context *context;
    bench_check(f8s_open(&options, &context));
    struct rig rig = rig_create(context, "blocks.0.fc", SIDE, SIDE, SIDE);
    layers[0] = rig.linear;

    size_t heap_before = heap_in_use(context);
    double start = bench_now();
    for (int i = 1; i < count; i++) {
        char name[32];
        snprintf(name, sizeof name, "blocks.%d.fc", i);
        bench_check(f8s_linear_create(context, name, &shape, &layers[i]));
    }
    step(rig, layers, count);
    double first_done = bench_now();
    for (int i = 0; i < STEPS; i++)
        step(rig, layers, count);
    size_t heap_after = heap_in_use(context);
    struct cost cost = {first_done - start, (bench_now() - first_done) / STEPS,
                        (double)(heap_after - heap_before)};

    bench_check(f8s_close(context));
    rig_free(&rig);
    free((void *)layers);
    return cost;
}

void bench_layers(struct bench *bench) {
    static const char baseline[] = "ten times that of 1,000";
    static const struct figure first = {.name = "first step of 10,000", .baseline = baseline};
    static const struct figure later = {.name = "later step of 10,000", .baseline = baseline};
    static const struct figure heap = {.name = "memory of 10,000", .baseline = baseline};
    bool wanted = bench_wants(bench, first.name);
    wanted |= bench_wants(bench, later.name);
    wanted |= bench_wants(bench, heap.name);
    if (!wanted)
        return;
    struct cost few = train(bench, FEW), many = train(bench, MANY);
    double times = (double)MANY / FEW;
    bench_report(bench, &first, many.first_step, times * few.first_step, "s");
    bench_report(bench, &later, many.later_step, times * few.later_step, "s");
    bench_report(bench, &heap, many.heap_bytes, times * few.heap_bytes, "B");
}
