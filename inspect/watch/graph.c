/* Watching from inside a CUDA graph. A replay runs no host code, so a graph holds every probe that
 * is ever due, each under a mask in device memory that the host sets between steps. */
#include <limits.h>

#include "inspect/watch/watcher.h"

f8s_status graph_take_mask(struct watcher *watcher, struct gauge *gauge) {
    struct graph_state *graph = &watcher->graph;
    if (watcher->context->device->is_host)
        return F8S_OK;
    TRY(ARRAY_RESERVE(&graph->host_masks, 1));
    TRY(ledger_take(&graph->masks, &gauge->mask));
    graph->host_masks.count = (size_t)graph->masks.cell_count;
    graph->host_masks.items[gauge->mask] = 0;
    return F8S_OK;
}

void graph_set_masks(struct watched_layer *layer) {
    struct graph_state *graph = &layer->watcher->graph;
    for (int role = 0; role < ROLE_COUNT; role++) {
        const struct tensor_agenda *agenda = &layer->agenda.tensors[role];
        for (size_t i = 0; i < agenda->gauges.count; i++) {
            const struct gauge *gauge = &agenda->gauges.items[i];
            if (gauge->mask == NO_CELL)
                continue;
            graph->host_masks.items[gauge->mask] = gauge->due.parts;
            if (gauge->mask < graph->first_stale_mask)
                graph->first_stale_mask = gauge->mask;
        }
    }
}

/* A write that entered a graph would be replayed with it, so under capture it is put off. */
f8s_status graph_upload_masks(struct watcher *watcher) {
    struct graph_state *graph = &watcher->graph;
    struct device *device = watcher->context->device;
    if (graph->first_stale_mask == INT_MAX || device->backend->is_capturing(device))
        return F8S_OK;
    TRY(ledger_upload(&graph->masks, graph->host_masks.items, graph->first_stale_mask));
    graph->first_stale_mask = INT_MAX;
    return F8S_OK;
}

static bool is_steady(const struct rule *rule, int64_t step) {
    return rule_next_change(rule, step) == INT64_MAX;
}

static bool is_over(const struct rule *rule, int64_t step) {
    return !rule_is_due(rule, step) && is_steady(rule, step);
}

static bool compares_gemm(const struct task *task) {
    return task->statistic && task->statistic->request.statistic->subject == OF_GEMM;
}

bool graph_holds_gemm_gauge(const struct watched_tensor *result, const struct gauge *gauge) {
    const struct tensor_agenda *agenda = result->agenda;
    for (size_t i = 0; i < agenda->tasks.count; i++) {
        const struct task *task = &agenda->tasks.items[i];
        if (task->statistic && &agenda->gauges.items[task->gauge] == gauge && task->is_due &&
            is_steady(task->rule, result->owner->watcher->context->step))
            return true;
    }
    return false;
}

static f8s_status refuse(const struct rule *rule, const char *why) {
    return FAIL(F8S_ERROR_UNSUPPORTED,
                "%s:%d: %s %s, which a CUDA graph cannot do; capture after its last step, or take "
                "it out of the config",
                rule->file, rule->line, rule->feature->name, why);
}

static f8s_status admit_task(const struct task *task, int64_t step) {
    if (is_over(task->rule, step))
        return F8S_OK;
    if (task->kind == TASK_DUMP || task->kind == TASK_TRIGGER || task->kind == TASK_INSPECT ||
        task->kind == TASK_TRACE)
        return refuse(task->rule, "waits for the device");
    /* Nobody chose the built-in config's comparisons, so a graph just goes without them. */
    if (compares_gemm(task) && !is_steady(task->rule, step) &&
        strcmp(task->rule->file, "default") != 0)
        return refuse(task->rule, "runs more GEMMs at some steps than at others");
    return F8S_OK;
}

static f8s_status admit_layer(const struct watched_layer *layer) {
    const struct agenda *agenda = &layer->agenda;
    int64_t step = layer->watcher->context->step;
    for (size_t i = 0; i < agenda->rules.count; i++)
        if (agenda->rules.items[i]->feature->plan && !is_steady(agenda->rules.items[i], step))
            return refuse(agenda->rules.items[i], "changes the plan at a later step");
    for (int role = 0; role < ROLE_COUNT; role++)
        for (size_t i = 0; i < agenda->tensors[role].tasks.count; i++)
            TRY(admit_task(&agenda->tensors[role].tasks.items[i], step));
    return F8S_OK;
}

f8s_status graph_admit(struct watched_tensor *tensor, bool *in_graph) {
    struct watcher *watcher = tensor->owner->watcher;
    struct device *device = watcher->context->device;
    *in_graph = !device->is_host && device->backend->is_capturing(device);
    if (!*in_graph)
        return F8S_OK;
    TRY(admit_layer(tensor->owner));
    watcher->graph.was_captured = true;
    if (tensor->is_in_graph || tensor->agenda->gauges.count == 0)
        return F8S_OK;
    TRY(ARRAY_PUSH(&watcher->graph.tensors, tensor));
    tensor->is_in_graph = true;
    return F8S_OK;
}
