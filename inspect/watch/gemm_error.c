/* A GEMM's error: its product against that of the unquantized operands. Both are FP32, without
 * bias or accumulation, and the error of micro-batches adds up. */
#include "inspect/watch/watcher.h"

struct comparison {
    struct watched_tensor *result;
    f8s_context *context;
    const struct layer_gemm *gemm;
    struct matrix exact; /* no data until a gauge needs it */
};

static f8s_status multiply(const struct comparison *c, const struct copy *a, const struct copy *b,
                           bool fast_accumulation, struct matrix *product) {
    TRY(scratch_matrix(&c->context->scratch, F8S_FP32, a->lines, b->lines, product));
    struct gemm_job job = {
        .a = a, .b = b, .result = *product, .fast_accumulation = fast_accumulation};
    return DEVICE_CALL(c->context->device, gemm, &job);
}

static f8s_status multiply_originals(struct comparison *c) {
    const struct gemm_shape *shape = &gemm_shapes[c->gemm->kind];
    struct copy a = copy_of_matrix(c->gemm->original_a, shape->a.orientation);
    struct copy b = copy_of_matrix(c->gemm->original_b, shape->b.orientation);
    return multiply(c, &a, &b, false, &c->exact);
}

static f8s_status cast_what_if(const struct comparison *c, const struct plan *plan,
                               struct place place, const struct matrix *original,
                               struct copy *copy) {
    struct cast_request like = {.role = place.role,
                                .micro_batch = c->gemm->micro_batch,
                                .earlier = DELAYED_LIVE,
                                .source = *original,
                                .uses = plan->uses[place.role]};
    return cast_aside(c->result->owner->layer, &like, original, &like.uses[place.orientation],
                      place.orientation, NULL, copy);
}

static f8s_status approximate(const struct comparison *c, const struct plan *what_if,
                              struct matrix *product) {
    const struct gemm_job *job = &c->gemm->job;
    if (what_if) {
        const struct gemm_shape *shape = &gemm_shapes[c->gemm->kind];
        struct copy a, b;
        TRY(cast_what_if(c, what_if, shape->a, c->gemm->original_a, &a));
        TRY(cast_what_if(c, what_if, shape->b, c->gemm->original_b, &b));
        return multiply(c, &a, &b, job->fast_accumulation, product);
    }
    if (c->gemm->foreign || job->bias || job->accumulate || job->result.dtype != F8S_FP32)
        return multiply(c, job->a, job->b, job->fast_accumulation, product);
    *product = job->result;
    return F8S_OK;
}

static f8s_status compare(struct comparison *c, const struct gauge *gauge, bool in_graph) {
    if (!c->exact.data)
        TRY(multiply_originals(c));
    struct scratch_mark mark = c->context->scratch.top;
    struct matrix product;
    struct probe probe = gauge_probe(c->result->owner->watcher, gauge, 0, in_graph);
    TRY(approximate(c, gauge_what_if(gauge), &product));
    TRY(DEVICE_CALL(c->context->device, compare, &c->exact, &product, &probe));
    c->context->scratch.top = mark;
    return F8S_OK;
}

f8s_status measure_gemm(struct watched_tensor *result, const struct layer_gemm *gemm,
                        bool in_graph) {
    if (!gemm->original_a || !gemm->original_b)
        return F8S_OK;
    struct comparison comparison = {result, result->owner->watcher->context, gemm, {0}};
    struct scratch_mark mark = comparison.context->scratch.top;
    f8s_status status = F8S_OK;
    for (size_t i = 0; status == F8S_OK && i < result->agenda->gauges.count; i++) {
        const struct gauge *gauge = &result->agenda->gauges.items[i];
        if (gauge->kind != GAUGE_GEMM ||
            !(in_graph ? graph_holds_gemm_gauge(result, gauge) : gauge->due.parts != 0))
            continue;
        if (!in_graph)
            TRY(journal_list(result));
        struct store_span span = span_begin(result->owner, "inspect", gemm_shapes[gemm->kind].name);
        status = span_end(result->owner, &span, compare(&comparison, gauge, in_graph));
    }
    comparison.context->scratch.top = mark;
    return status;
}
