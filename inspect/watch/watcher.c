/* The inspector's table: what happens as layers come and go and steps begin and end. */
#include "inspect/watch/watcher.h"

#include <limits.h>
#include <stdlib.h>

#include "inspect/launcher.h"
#include "inspect/watch/watch.h"

void watched_layer_schedule(struct watched_layer *layer) {
    f8s_context *context = layer->watcher->context;
    if (!agenda_schedule(&layer->agenda, context->step))
        return;
    layer->is_traced = false;
    for (int role = 0; role < ROLE_COUNT; role++)
        layer->is_traced |= has_due(&layer->agenda.tensors[role], TASK_TRACE);
    /* A graph that is captured now must also serve the steps at which something is due. */
    bool may_be_captured = !context->device->is_host && layer->agenda.rules.count > 0;
    for (struct watched_tensor *tensor = layer->tensors; tensor < layer->tensors + ROLE_COUNT;
         tensor++)
        tensor->is_attentive = tensor->agenda->due_kinds || layer->is_traced || may_be_captured;
    graph_set_masks(layer);
}

static void watched_layer_free(struct watched_layer *layer) {
    struct watcher *watcher = layer->watcher;
    for (int role = 0; role < ROLE_COUNT; role++)
        ledger_give_back(&watcher->ledgers[LEDGER_SCALES], &layer->tensors[role].scale);
    agenda_release(watcher, &layer->agenda);
    free(layer->name);
    free(layer);
}

static f8s_status watched_layer_start(struct watched_layer *watched, const char *name) {
    struct watcher *watcher = watched->watcher;
    watched->name = strdup(name);
    if (!watched->name)
        return FAIL_MEMORY();
    TRY(agenda_make(watcher, watcher->config, name, &watched->agenda));
    TRY(rules_rehearse(&watched->agenda.rules, name, watcher->context->step,
                       watched->layer->recipe));
    watched_layer_schedule(watched);
    TRY(graph_upload_masks(watcher));
    if (watcher->store)
        TRY(store_add_layer(watcher->store, name));
    return ARRAY_PUSH(&watcher->layers, watched);
}

static f8s_status add_layer(struct inspector *self, struct layer *layer) {
    struct watched_layer *watched = calloc(1, sizeof *watched);
    if (!watched)
        return FAIL_MEMORY();
    watched->watcher = (struct watcher *)self;
    watched->layer = layer;
    watched->record_is_stale = true;
    for (int role = 0; role < ROLE_COUNT; role++)
        watched->tensors[role] = (struct watched_tensor){.quantizer = {debug_quantize},
                                                         .inner = layer->quantizers[role],
                                                         .role = role,
                                                         .owner = watched,
                                                         .agenda = &watched->agenda.tensors[role],
                                                         .series = -1,
                                                         .scale = NO_CELL};
    f8s_status status = watched_layer_start(watched, layer->name);
    if (status != F8S_OK) {
        watched_layer_free(watched);
        return status;
    }
    for (int role = 0; role < ROLE_COUNT; role++)
        layer->quantizers[role] = &watched->tensors[role].quantizer;
    layer->inspection = watched;
    return F8S_OK;
}

static void remove_layer(struct inspector *self, struct layer *layer) {
    struct watcher *watcher = (struct watcher *)self;
    struct watched_layer *watched = layer->inspection;
    if (layer->forwards > 0) {
        /* There is no one to tell of a failure, and the statistics stand without these. */
        (void)plan_record(watched);
        (void)scales_read(watched, open_journal(watcher));
    }
    watched->layer = NULL;
    watcher->has_destroyed_layers = true;
}

static void free_destroyed_layers(struct watcher *watcher) {
    size_t kept = 0;
    for (size_t i = 0; i < watcher->graph.tensors.count; i++)
        if (watcher->graph.tensors.items[i]->owner->layer)
            watcher->graph.tensors.items[kept++] = watcher->graph.tensors.items[i];
    watcher->graph.tensors.count = kept;

    kept = 0;
    watcher->has_destroyed_layers = false;
    for (size_t i = 0; i < watcher->layers.count; i++) {
        struct watched_layer *layer = watcher->layers.items[i];
        if (!layer->layer && layer->journal < watcher->oldest_journal) {
            watched_layer_free(layer);
            continue;
        }
        watcher->has_destroyed_layers |= !layer->layer;
        watcher->layers.items[kept++] = layer;
    }
    watcher->layers.count = kept;
}

static f8s_status edit_plan(struct inspector *self, struct layer *layer, struct plan *plan) {
    struct watcher *watcher = (struct watcher *)self;
    struct watched_layer *watched = layer->inspection;
    struct plan_sources sources = {0};
    TRY(rules_edit_plan(&watched->agenda.rules, layer->name, watcher->context->step, plan,
                        &sources));
    /* A gathered operand has an original only if that is gathered too, in forward as well. */
    plan->keep_originals =
        watched->agenda.needs_originals ||
        (watched->agenda.compares_fprop && (sharding_gathers(&layer->sharding, F8S_INPUT) ||
                                            sharding_gathers(&layer->sharding, F8S_WEIGHT)));
    watched->record_is_stale |= memcmp(&sources, &watched->sources, sizeof sources) != 0;
    watched->sources = sources;
    if (watcher->graph.was_captured && !recipe_equal(&plan->recipe, &layer->plan.recipe))
        context_warn(watcher->context, NULL, NULL, "graph",
                     "a CUDA graph keeps the recipe that it was captured with; capture it again");
    return F8S_OK;
}

static f8s_status multiply(struct device *device, const struct layer_gemm *gemm) {
    if (!gemm->foreign)
        return DEVICE_CALL(device, gemm, &gemm->job);
    gemm->foreign->run(gemm->foreign);
    return F8S_OK;
}

static f8s_status run_gemm(struct inspector *self, struct layer *layer,
                           const struct layer_gemm *gemm) {
    struct device *device = ((struct watcher *)self)->context->device;
    struct watched_layer *watched = layer->inspection;
    const struct gemm_shape *shape = &gemm_shapes[gemm->kind];
    struct watched_tensor *result = &watched->tensors[shape->result];
    watched->record_is_stale |= watched->compute != gemm->compute;
    watched->compute = gemm->compute;
    result->was_accumulated = gemm->job.accumulate;
    if (!result->is_attentive)
        return multiply(device, gemm);

    struct store_span span = span_begin(watched, "gemm", shape->name);
    TRY(span_end(watched, &span, multiply(device, gemm)));
    if (gemm->mode != PASS_TRAINING)
        return F8S_OK;
    bool in_graph;
    TRY(graph_admit(result, &in_graph));
    return measure_gemm(result, gemm, in_graph);
}

static f8s_status end_pass(struct inspector *self, struct layer *layer,
                           const struct layer_pass *pass) {
    (void)self;
    struct watched_layer *watched = layer->inspection;
    return watched->anomaly.task ? anomaly_report(watched, pass) : F8S_OK;
}

static f8s_status end_step(struct inspector *self) {
    struct watcher *watcher = (struct watcher *)self;
    warn_of_unmatched_sections(watcher);
    struct first_failure failure = {0};
    first_failure_note(&failure, journal_end_step(watcher, watcher->context->step));
    if (watcher->job)
        first_failure_note(&failure, job_end_step(watcher));
    if (watcher->has_destroyed_layers)
        free_destroyed_layers(watcher);
    return first_failure_status(&failure);
}

static f8s_status begin_step(struct inspector *self) {
    struct watcher *watcher = (struct watcher *)self;
    struct journal *journal = open_journal(watcher);
    /* What was measured before a step was renumbered followed the old number's schedule. */
    struct first_failure failure = {0};
    if (journal->tensors.count > 0 && journal->step != watcher->context->step)
        first_failure_note(&failure, journal_end_step(watcher, journal->step));
    if (watcher->job)
        first_failure_note(&failure, job_begin_step(watcher));
    open_journal(watcher)->step = watcher->context->step;
    if (watcher->reloads && open_journal(watcher)->tensors.count == 0)
        config_reload_if_edited(watcher);
    for (size_t i = 0; i < watcher->layers.count; i++)
        watched_layer_schedule(watcher->layers.items[i]);
    TRY(graph_upload_masks(watcher));
    return first_failure_status(&failure);
}

static f8s_status log_scalar(struct inspector *self, const char *name, double value) {
    struct note note = {NOTE_SCALAR, .number = {.name = name, .value = value}};
    return notes_add(&open_journal((struct watcher *)self)->notes, note);
}

void watcher_event(struct watcher *watcher, const char *layer, const char *tensor, const char *kind,
                   const char *message) {
    /* Without memory for it, an event is not worth failing the call that raised it. */
    (void)notes_add(&open_journal(watcher)->notes,
                    (struct note){NOTE_EVENT, .event = {layer, tensor, kind, message}});
}

static void log_event(struct inspector *self, const char *layer, const char *tensor,
                      const char *kind, const char *message) {
    watcher_event((struct watcher *)self, layer, tensor, kind, message);
}

static f8s_status flush(struct inspector *self) {
    struct watcher *watcher = (struct watcher *)self;
    struct first_failure failure = {0};
    first_failure_note(&failure, journals_flush(watcher));
    if (watcher->job)
        first_failure_note(&failure, job_flush(watcher));
    if (watcher->store)
        first_failure_note(&failure, store_flush(watcher->store));
    return first_failure_status(&failure);
}

/* All but the store. */
static void watcher_free(struct watcher *watcher) {
    journals_release(watcher);
    job_free(watcher->job);
    for (size_t i = 0; i < watcher->layers.count; i++)
        watched_layer_free(watcher->layers.items[i]);
    free(watcher->layers.items);
    for (int i = 0; i < LEDGER_COUNT; i++)
        ledger_release(&watcher->ledgers[i]);
    ledger_release(&watcher->graph.masks);
    free(watcher->graph.host_masks.items);
    free(watcher->graph.tensors.items);
    free(watcher->device_trace.layers.items);
    free(watcher->row.items);
    named_statistics_release(watcher->statistics);
    if (watcher->config)
        config_destroy(watcher->config);
    if (watcher->registry)
        registry_destroy(watcher->registry);
    free(watcher->config_paths);
    free(watcher);
}

static f8s_status close_watcher(struct inspector *self) {
    struct watcher *watcher = (struct watcher *)self;
    at_exit_remove(watcher);
    if (watcher->layers.count > 0 && watcher->open_journal == 1)
        warn_of_unmatched_sections(watcher);
    struct first_failure failure = {0};
    first_failure_note(&failure, journals_flush(watcher));
    if (watcher->job)
        first_failure_note(&failure, job_close(watcher));
    first_failure_note(&failure, store_close(watcher->store));
    watcher_free(watcher);
    return first_failure_status(&failure);
}

f8s_status watcher_open_store(struct watcher *watcher, struct store_options options) {
    options.config_text = config_text(watcher->config);
    options.recipe = watcher->context->recipe.name;
    options.device = watcher->context->device->name;
    return store_open(&options, &watcher->store);
}

/* Ranks that a launcher started, and that share no communicator, each write a file. */
static f8s_status open_own_store(struct watcher *watcher, const struct watch_options *options) {
    struct launch launch = launch_find();
    watcher->rank = launch.rank == STORE_WHOLE_JOB ? 0 : launch.rank;
    return watcher_open_store(watcher, (struct store_options){.path = options->database,
                                                              .run = options->run,
                                                              .rank = launch.rank,
                                                              .rank_count = launch.rank_count});
}

static f8s_status load_config(struct watcher *watcher, const struct watch_options *options) {
    watcher->config_paths = strdup(options->config_paths);
    if (!watcher->config_paths)
        return FAIL_MEMORY();
    TRY(registry_create(options->features, options->plugin_paths, &watcher->registry));
    watcher->config_stamp = config_files_stamp(options->config_paths);
    return config_load(watcher->registry, options->config_paths, &watcher->config);
}

/* The config comes first, so that a bad one leaves no database behind. */
static f8s_status watcher_start(struct watcher *watcher, const struct watch_options *options) {
    f8s_status status = load_config(watcher, options);
    if (options->group)
        status = job_agree(options->group, status, job_digest(watcher, watcher->config));
    TRY(status);
    TRY(options->group ? job_open(watcher, options->group, options->database, options->run)
                       : open_own_store(watcher, options));
    TRY(named_statistic_get(watcher, "numel", &watcher->counts[0]));
    TRY(named_statistic_get(watcher, "nan_count", &watcher->counts[1]));
    TRY(named_statistic_get(watcher, "inf_count", &watcher->counts[2]));
    return at_exit_add(watcher);
}

f8s_status watch_context(f8s_context *context, const struct watch_options *options) {
    struct watcher *watcher = malloc(sizeof *watcher);
    if (!watcher)
        return FAIL_MEMORY();
    struct device *device = context->device;
    *watcher = (struct watcher){
        .inspector = {.add_layer = add_layer,
                      .remove_layer = remove_layer,
                      .edit_plan = edit_plan,
                      .gemm = run_gemm,
                      .end_pass = end_pass,
                      .end_step = end_step,
                      .begin_step = begin_step,
                      .log_scalar = log_scalar,
                      .log_event = log_event,
                      .flush = flush,
                      .close = close_watcher},
        .context = context,
        .reloads = options->reload,
        .ledgers = {[LEDGER_SUMMARIES] = {.device = device, .cell_size = sizeof(struct summary)},
                    [LEDGER_HISTOGRAMS] = {.device = device,
                                           .cell_size = HISTOGRAM_BINS * sizeof(uint64_t)},
                    [LEDGER_SCALES] = {.device = device,
                                       .cell_size = sizeof(struct scale_reading)}},
        .oldest_journal = 1,
        .open_journal = 1,
        .graph = {.masks = {.device = device, .cell_size = sizeof(uint32_t)},
                  .first_stale_mask = INT_MAX},
    };
    open_journal(watcher)->step = context->step;
    struct first_failure failure = {0};
    first_failure_note(&failure, watcher_start(watcher, options));
    if (failure.status == F8S_OK) {
        context->inspector = &watcher->inspector;
        return F8S_OK;
    }
    if (watcher->store)
        (void)store_close(watcher->store);
    watcher_free(watcher);
    return first_failure_status(&failure);
}
