/* Filling a tensor's gauges. Whatever can rides on the cast that is about to run; the rest takes a
 * pass of its own. */
#include "inspect/watch/watcher.h"

enum { ROWWISE_BIT = 1 << F8S_ROWWISE, BOTH_BITS = ROWWISE_BIT | 1 << F8S_COLUMNWISE };

struct measurement {
    struct watched_tensor *tensor;
    struct watcher *watcher;
    struct cast_request *request;
    const struct matrix *values;
    bool in_graph;
};

struct probe gauge_probe(const struct watcher *watcher, const struct gauge *gauge, int cell,
                         bool in_graph) {
    struct probe probe = {
        .parts = in_graph ? gauge->ever.parts : gauge->due.parts,
        .summary = ledger_address(&watcher->ledgers[LEDGER_SUMMARIES], gauge->summaries[cell]),
        .due = in_graph ? ledger_address(&watcher->graph.masks, gauge->mask) : NULL,
    };
    if (probe.parts & MEASURE_HISTOGRAM)
        probe.histogram = ledger_address(&watcher->ledgers[LEDGER_HISTOGRAMS], gauge->histogram);
    return probe;
}

/* grad_weight counts as the last backward left it. The weight counts once, and a graph cannot know
 * whether it is the step's first. */
static f8s_status gauge_restart(const struct measurement *m, const struct gauge *gauge) {
    f8s_role role = m->tensor->role;
    if (role != F8S_GRAD_WEIGHT && !(role == F8S_WEIGHT && m->in_graph))
        return F8S_OK;
    struct ledger *ledgers = m->watcher->ledgers;
    for (int i = 0; i < GAUGE_CELL_COUNT; i++)
        TRY(ledger_clear_cell(&ledgers[LEDGER_SUMMARIES], gauge->summaries[i]));
    return ledger_clear_cell(&ledgers[LEDGER_HISTOGRAMS], gauge->histogram);
}

static f8s_status measure_values(const struct measurement *m, const struct gauge *gauge) {
    struct device *device = m->watcher->context->device;
    struct probe probe = gauge_probe(m->watcher, gauge, 0, m->in_graph);
    if (probe.parts & MEASURE_OUTLIERS) {
        struct probe outliers = probe;
        outliers.parts = MEASURE_OUTLIERS;
        TRY(DEVICE_CALL(device, outliers, m->values, &outliers));
    }
    probe.parts &= ~(uint32_t)MEASURE_OUTLIERS;
    if (m->request->arrived_quantized) /* so there is no cast to ride on */
        return DEVICE_CALL(device, cast, &(struct cast_job){.source = *m->values, .probe = probe});
    m->request->probe = probe;
    return F8S_OK;
}

/* As in TransformerEngine, the input's and the weight's runs lie both ways. */
static f8s_status measure_block_range(const struct measurement *m, const struct gauge *gauge) {
    struct device *device = m->watcher->context->device;
    struct probe probe = gauge_probe(m->watcher, gauge, 0, m->in_graph);
    int64_t size = gauge->like->request.block_size;
    if (gauge->like->request.block_dims == 2)
        return DEVICE_CALL(device, block_range, m->values, size, size, &probe);
    if (m->tensor->role == F8S_INPUT || m->tensor->role == F8S_WEIGHT)
        TRY(DEVICE_CALL(device, block_range, m->values, size, 1, &probe));
    return DEVICE_CALL(device, block_range, m->values, 1, size, &probe);
}

/* A recipe has no scheme for a result, so a what-if casts it as the next layer would. */
static const struct use *gauge_uses(const struct measurement *m, const struct gauge *gauge) {
    const struct plan *what_if = gauge_what_if(gauge);
    f8s_role role = m->tensor->role;
    if (!what_if)
        return m->request->uses;
    if (role_is_result(role))
        role = role == F8S_OUTPUT ? F8S_INPUT : F8S_GRAD_OUTPUT;
    return what_if->uses[role];
}

/* The orientations in which this call rounds the tensor, or a what-if would. */
static uint32_t cast_orientations(const struct measurement *m, const struct gauge *gauge) {
    const struct use *uses = gauge_uses(m, gauge);
    uint32_t orientations = 0;
    for (int way = 0; way < ORIENTATION_COUNT; way++) {
        enum copy_origin origin = m->request->operand->origins[way];
        bool is_made = origin == COPY_CAST || origin == COPY_SHARED;
        if ((is_made || gauge_what_if(gauge)) && use_is_cast(&uses[way], m->values->dtype))
            orientations |= 1U << way;
    }
    return orientations;
}

static f8s_status measure_copy(const struct measurement *m, const struct gauge *gauge,
                               f8s_orientation way, int cell) {
    struct probe probe = gauge_probe(m->watcher, gauge, cell, m->in_graph);
    if (!gauge_what_if(gauge)) {
        bool is_shared = m->request->operand->origins[way] == COPY_SHARED;
        m->request->cast_probes[is_shared ? F8S_ROWWISE : way] = probe;
        return F8S_OK;
    }
    struct scratch *scratch = &m->watcher->context->scratch;
    struct scratch_mark mark = scratch->top;
    struct copy copy;
    f8s_status status = cast_aside(m->tensor->owner->layer, m->request, m->values,
                                   &gauge_uses(m, gauge)[way], way, &probe, &copy);
    scratch->top = mark;
    return status;
}

static f8s_status measure_cast(const struct measurement *m, const struct gauge *gauge,
                               uint32_t orientations) {
    if (orientations == BOTH_BITS && uses_agree(gauge_uses(m, gauge)))
        return measure_copy(m, gauge, F8S_ROWWISE, BOTH_ORIENTATIONS);
    for (int way = 0; way < ORIENTATION_COUNT; way++)
        if (orientations >> way & 1)
            TRY(measure_copy(m, gauge, way, way));
    return F8S_OK;
}

static f8s_status measure_gauge(const struct measurement *m, struct gauge *gauge) {
    uint32_t wanted =
        m->in_graph ? gauge->ever.orientations : gauge->due.orientations & ~gauge->done;
    if (gauge->kind == GAUGE_CAST)
        wanted &= cast_orientations(m, gauge);
    bool is_real_cast = gauge->kind == GAUGE_CAST && !gauge_what_if(gauge);
    if (!wanted || gauge->kind == GAUGE_GEMM || (m->request->was_shown && !is_real_cast))
        return F8S_OK;
    if (m->tensor->role == F8S_WEIGHT && !m->in_graph)
        gauge->done |= wanted;
    TRY(gauge_restart(m, gauge));
    if (gauge->kind == GAUGE_CAST)
        return measure_cast(m, gauge, wanted);
    return gauge->kind == GAUGE_VALUES ? measure_values(m, gauge) : measure_block_range(m, gauge);
}

f8s_status measure_tensor(struct watched_tensor *tensor, struct cast_request *request,
                          const struct matrix *values, bool in_graph) {
    const struct tensor_agenda *agenda = tensor->agenda;
    if (agenda->gauges.count == 0)
        return F8S_OK;
    if (!in_graph && agenda->gauges.items[0].due.parts)
        TRY(journal_list(tensor));
    if (!request->was_shown)
        tensor->place = (struct shard_place){request->first_row, request->first_col,
                                             request->shard_of ? request->shard_of->rank : 0,
                                             request->is_replicated || tensor->role == F8S_WEIGHT};
    struct measurement measurement = {tensor, tensor->owner->watcher, request, values, in_graph};
    for (size_t i = 0; i < agenda->gauges.count; i++)
        TRY(measure_gauge(&measurement, &agenda->gauges.items[i]));
    return F8S_OK;
}
