/* The config as a whole: sections that match nothing, and edits during a run. */
#include <stdlib.h>

#include "inspect/watch/watcher.h"

void warn_of_unmatched_sections(struct watcher *watcher) {
    if (watcher->sections_are_checked)
        return;
    int count = config_section_count(watcher->config);
    bool *matched = calloc((size_t)count + 1, sizeof *matched);
    if (!matched)
        return; /* until the next step */
    watcher->sections_are_checked = true;
    for (size_t i = 0; i < watcher->layers.count; i++) {
        const struct rule_list *rules = &watcher->layers.items[i]->agenda.rules;
        for (size_t j = 0; j < rules->count; j++)
            matched[rules->items[j]->section] = true;
    }
    bool has_nothing_to_match =
        watcher->layers.count == 0 && strcmp(watcher->config_paths, "default") == 0;
    for (int section = 0; section < count && !has_nothing_to_match; section++)
        if (!matched[section] && config_section_is_enabled(watcher->config, section))
            context_warn(watcher->context, NULL, NULL, "unmatched_section",
                         "the config's section '%s' has matched no layer; `fp8scope check` shows "
                         "what each layer gets",
                         config_section_name(watcher->config, section));
    free(matched);
}

/* Also tries the new rules on the layer's plan, where two of them may clash. */
static f8s_status prepare_agenda(struct watched_layer *layer, const struct config *config,
                                 struct agenda *agenda) {
    if (!layer->layer)
        return F8S_OK;
    TRY(agenda_make(layer->watcher, config, layer->name, agenda));
    return rules_rehearse(&agenda->rules, layer->name, layer->watcher->context->step,
                          layer->layer->recipe);
}

static void swap_agenda(struct watched_layer *layer, struct agenda *other) {
    struct agenda old = layer->agenda;
    layer->agenda = *other;
    *other = old;
    layer->anomaly.task = NULL;
    layer->sources = (struct plan_sources){0};
    layer->record_is_stale = true;
}

/* Every layer takes the new config, or none does. */
static f8s_status adopt(struct watcher *watcher, const struct config *config) {
    size_t count = watcher->layers.count;
    struct agenda *agendas = calloc(count + 1, sizeof *agendas);
    if (!agendas)
        return FAIL_MEMORY();
    f8s_status status = F8S_OK;
    for (size_t i = 0; status == F8S_OK && i < count; i++)
        status = prepare_agenda(watcher->layers.items[i], config, &agendas[i]);
    for (size_t i = 0; i < count; i++) {
        if (status == F8S_OK)
            swap_agenda(watcher->layers.items[i], &agendas[i]);
        agenda_release(watcher, &agendas[i]);
    }
    free(agendas);
    return status;
}

static f8s_status reload(struct watcher *watcher) {
    if (watcher->graph.was_captured)
        return FAIL(F8S_ERROR_UNSUPPORTED, "a captured CUDA graph has frozen the plan");
    TRY(journals_drain(watcher)); /* they point into the old agendas */
    struct config *config;
    TRY(config_load(watcher->registry, watcher->config_paths, &config));
    f8s_status status = adopt(watcher, config);
    config_destroy(status == F8S_OK ? watcher->config : config);
    if (status == F8S_OK) {
        watcher->config = config;
        watcher->sections_are_checked = false;
        watcher_event(watcher, NULL, NULL, "config", config_text(config));
    }
    return status;
}

void config_reload_if_edited(struct watcher *watcher) {
    uint64_t stamp = config_files_stamp(watcher->config_paths);
    if (stamp == watcher->config_stamp)
        return;
    watcher->config_stamp = stamp;
    long long step = watcher->context->step;
    if (reload(watcher) == F8S_OK)
        context_warn(watcher->context, NULL, NULL, "reload",
                     "the edited config, %s, applies from step %lld", watcher->config_paths, step);
    else
        context_warn(watcher->context, NULL, NULL, "reload_failed",
                     "the config's edit was refused at step %lld, and the old config stays: %s",
                     step, f8s_last_error());
}
