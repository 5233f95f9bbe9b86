/* The host's spans of the timeline. On a GPU they time the launches, not the kernels. */
#include <time.h>
#include <unistd.h>

#include "inspect/watch/watcher.h"

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

struct store_span span_begin(struct watched_layer *layer, const char *kind, const char *name) {
    if (!layer->is_traced)
        return (struct store_span){0};
    return (struct store_span){.layer = layer->name,
                               .kind = kind,
                               .name = name,
                               .id = ++layer->watcher->span_count,
                               .track = gettid(),
                               .start_ns = now_ns()};
}

f8s_status span_end(struct watched_layer *layer, const struct store_span *span, f8s_status status) {
    if (span->id == 0 || status != F8S_OK)
        return status;
    struct note note = {NOTE_SPAN, .span = *span};
    note.span.end_ns = now_ns();
    return notes_add(&open_journal(layer->watcher)->notes, note);
}
