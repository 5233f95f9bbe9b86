/* The timeline. Spans are timed on the host, so on a GPU they show the launches; the kernels and
 * copies themselves come from the device when the step ends, as children of those spans. */
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "inspect/watch/watcher.h"

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void warn_of_missing_work(struct watcher *watcher) {
    context_warn(watcher->context, NULL, NULL, "trace",
                 "the timeline has launches and NVTX ranges, but lacks the GPU's own work: %s",
                 watcher->context->device->error);
}

/* False if the span cannot be made. */
static bool begin_on_device(struct watched_layer *layer, const char *kind, const char *name) {
    struct watcher *watcher = layer->watcher;
    struct device_trace *trace = &watcher->device_trace;
    struct device *device = watcher->context->device;
    if (device->backend->is_capturing(device))
        return false;
    if (trace->state == DEVICE_TRACE_IDLE) {
        bool started = device->backend->trace_start(device) == F8S_OK;
        trace->state = started ? DEVICE_TRACE_RECORDING : DEVICE_TRACE_REFUSED;
        if (!started)
            warn_of_missing_work(watcher);
    }
    if (trace->state == DEVICE_TRACE_RECORDING && ARRAY_PUSH(&trace->layers, layer->name) != F8S_OK)
        return false;
    char label[256];
    snprintf(label, sizeof label, "%s %s %s", layer->name, kind, name);
    device->backend->span_begin(device, watcher->span_count + 1, label);
    return true;
}

struct store_span span_begin(struct watched_layer *layer, const char *kind, const char *name) {
    const struct backend *backend = layer->watcher->context->device->backend;
    if (!layer->is_traced || (backend->span_begin && !begin_on_device(layer, kind, name)))
        return (struct store_span){0};
    return (struct store_span){.layer = layer->name,
                               .kind = kind,
                               .name = name,
                               .id = ++layer->watcher->span_count,
                               .track = gettid(),
                               .start_ns = now_ns()};
}

f8s_status span_end(struct watched_layer *layer, const struct store_span *span, f8s_status status) {
    struct device *device = layer->watcher->context->device;
    if (span->id != 0 && device->backend->span_end)
        device->backend->span_end(device);
    if (span->id == 0 || status != F8S_OK)
        return status;
    struct note note = {NOTE_SPAN, .span = *span};
    note.span.end_ns = now_ns();
    return notes_add(&open_journal(layer->watcher)->notes, note);
}

struct collection {
    struct watcher *watcher;
    int64_t first_span, last_span;
    f8s_status status;
};

static void note_activity(void *user, const struct activity *activity) {
    struct collection *collection = user;
    struct watcher *watcher = collection->watcher;
    if (collection->status != F8S_OK || activity->span < collection->first_span ||
        activity->span > collection->last_span)
        return;
    struct store_span span = {
        .layer = watcher->device_trace.layers.items[activity->span - collection->first_span],
        .kind = activity->kind,
        .name = activity->name,
        .id = ++watcher->span_count,
        .parent = activity->span,
        .track = activity->stream,
        .start_ns = activity->start_ns,
        .end_ns = activity->end_ns};
    collection->status =
        notes_add(&open_journal(watcher)->notes, (struct note){NOTE_SPAN, .span = span});
}

f8s_status trace_collect(struct watcher *watcher) {
    struct device_trace *trace = &watcher->device_trace;
    struct device *device = watcher->context->device;
    if (trace->state != DEVICE_TRACE_RECORDING)
        return F8S_OK;
    struct collection collection = {.watcher = watcher,
                                    .first_span =
                                        watcher->span_count + 1 - (int64_t)trace->layers.count,
                                    .last_span = watcher->span_count};
    if (device->backend->trace_collect(device, note_activity, &collection) != F8S_OK)
        warn_of_missing_work(watcher);
    trace->layers.count = 0;
    trace->state = DEVICE_TRACE_IDLE;
    return collection.status;
}
