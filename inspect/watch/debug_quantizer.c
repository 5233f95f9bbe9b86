/* The debug quantizer. It stands where a layer's quantizer stood, and does what is due around the
 * cast: looking before it, as a result may be rounded in place, and keeping what it made after. */
#include <stdlib.h>

#include "core/host_copy.h"
#include "inspect/site.h"
#include "inspect/watch/watcher.h"

/* The site of an `inspect` callback. */
struct inspect_site {
    struct site site;
    struct watcher *watcher;
};

static f8s_status note_at(const f8s_site *site, struct note note) {
    return notes_add(&open_journal(((const struct inspect_site *)site)->watcher)->notes, note);
}

static f8s_status log_value(const f8s_site *site, const char *name, double value) {
    if (!name || !*name)
        return FAIL(F8S_ERROR_ARGUMENT, "log_value needs a name");
    return note_at(site, (struct note){NOTE_VALUE, .number = {site->layer, role_name(site->role),
                                                              name, value}});
}

static f8s_status log_event(const f8s_site *site, const char *kind, const char *message) {
    if (!kind || !message)
        return FAIL(F8S_ERROR_ARGUMENT, "log_event needs a kind and a message");
    return note_at(site, (struct note){NOTE_EVENT, .event = {site->layer, role_name(site->role),
                                                             kind, message}});
}

static f8s_status call_inspect(struct watched_tensor *tensor, const struct rule *rule,
                               uint32_t micro_batch, const struct matrix *host) {
    struct watcher *watcher = tensor->owner->watcher;
    f8s_services services = site_services();
    services.log_value = log_value;
    services.log_event = log_event;
    struct inspect_site site = {
        site_make(rule, &services, tensor->owner->name, watcher->context->step), watcher};
    site.site.base.role = tensor->role;
    site.site.base.micro_batch = (int32_t)micro_batch;
    f8s_tensor view = f8s_tensor_dense(host->dtype, host->data, host->rows, host->cols);
    return site_finish(&site.site, rule->feature->inspect(&site.site.base, &view));
}

/* Leaves contiguous values in *host, and in *owned any memory that they took. */
static f8s_status show_on_host(struct watched_tensor *tensor, uint32_t micro_batch,
                               const struct matrix *values, struct matrix *host, void **owned) {
    struct device *device = tensor->owner->watcher->context->device;
    const struct tensor_agenda *agenda = tensor->agenda;
    *host = *values;
    if (has_due(agenda, TASK_DUMP) || !device->is_host || values->stride != values->cols) {
        TRY(matrix_to_host(device, values, host));
        *owned = host->data;
    }
    for (size_t i = 0; i < agenda->tasks.count; i++)
        if (agenda->tasks.items[i].kind == TASK_INSPECT && agenda->tasks.items[i].is_due)
            TRY(call_inspect(tensor, agenda->tasks.items[i].rule, micro_batch, host));
    return F8S_OK;
}

static f8s_status look_before_cast(struct watched_tensor *tensor, struct cast_request *request,
                                   bool in_graph, struct matrix *host, void **owned) {
    struct matrix values;
    TRY(request_values(&tensor->owner->watcher->context->scratch, request, &values));
    if (has_due(tensor->agenda, TASK_DUMP) || has_due(tensor->agenda, TASK_INSPECT))
        TRY(show_on_host(tensor, request->micro_batch, &values, host, owned));
    return measure_tensor(tensor, request, &values, in_graph);
}

static f8s_status look_after_cast(struct watched_tensor *tensor, const struct cast_request *request,
                                  const struct matrix *host) {
    const struct tensor_agenda *agenda = tensor->agenda;
    for (size_t i = 0; i < agenda->tasks.count; i++)
        if (agenda->tasks.items[i].kind == TASK_DUMP && agenda->tasks.items[i].is_due)
            dump_tensor(tensor, agenda->tasks.items[i].order, request, host);
    if (!has_due(agenda, TASK_TRIGGER))
        return F8S_OK;
    TRY(triggers_check(tensor));
    struct watched_layer *layer = tensor->owner;
    bool is_whole_pass = layer->layer->kind != LAYER_LINEAR;
    return is_whole_pass && layer->anomaly.task ? anomaly_report(layer, NULL) : F8S_OK;
}

static f8s_status cast(struct watched_tensor *tensor, struct cast_request *request) {
    struct store_span span = span_begin(tensor->owner, "cast", role_name(tensor->role));
    return span_end(tensor->owner, &span, tensor->inner->quantize(tensor->inner, request));
}

static f8s_status watch_cast(struct watched_tensor *tensor, struct cast_request *request,
                             bool in_graph) {
    struct watched_layer *layer = tensor->owner;
    struct scratch *scratch = &layer->watcher->context->scratch;
    struct scratch_mark mark = scratch->top;
    struct matrix host = {0};
    void *owned = NULL;

    struct store_span span = span_begin(layer, "inspect", role_name(tensor->role));
    f8s_status status = look_before_cast(tensor, request, in_graph, &host, &owned);
    status = span_end(layer, &span, status);
    if (status == F8S_OK)
        status = cast(tensor, request);
    if (status == F8S_OK &&
        (has_due(tensor->agenda, TASK_DUMP) || has_due(tensor->agenda, TASK_TRIGGER))) {
        span = span_begin(layer, "inspect", role_name(tensor->role));
        status = span_end(layer, &span, look_after_cast(tensor, request, &host));
    }
    free(owned);
    scratch->top = mark;
    return status;
}

f8s_status debug_quantize(struct quantizer *self, struct cast_request *request) {
    struct watched_tensor *tensor = (struct watched_tensor *)self;
    if (!tensor->is_attentive)
        return tensor->inner->quantize(tensor->inner, request);
    if (request->mode != PASS_TRAINING)
        return cast(tensor, request);
    bool in_graph;
    TRY(graph_admit(tensor, &in_graph));
    bool has_work = in_graph ? tensor->agenda->gauges.count > 0
                             : (tensor->agenda->due_kinds & ~(1U << TASK_TRACE)) != 0;
    if (has_work && request->was_shown)
        TRY(measure_tensor(tensor, request, &request->source, in_graph));
    return has_work && !request->was_shown ? watch_cast(tensor, request, in_graph)
                                           : cast(tensor, request);
}
