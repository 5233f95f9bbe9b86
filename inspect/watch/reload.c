/* The config as a whole: sections that match nothing, and edits during a run. */
#include <stdlib.h>

#include "inspect/watch/watcher.h"

bool *find_matched_sections(const struct watcher *watcher) {
    bool *matched = calloc((size_t)config_section_count(watcher->config) + 1, sizeof *matched);
    for (size_t i = 0; matched && i < watcher->layers.count; i++) {
        const struct rule_list *rules = &watcher->layers.items[i]->agenda.rules;
        for (size_t j = 0; j < rules->count; j++)
            matched[rules->items[j]->section] = true;
    }
    return matched;
}

void warn_of_sections(struct watcher *watcher, const bool *matched) {
    if (watcher->layers.count == 0 && strcmp(watcher->config_paths, "default") == 0)
        return;
    for (int section = 0; section < config_section_count(watcher->config); section++)
        if (!matched[section] && config_section_is_enabled(watcher->config, section))
            context_warn(watcher->context, NULL, NULL, "unmatched_section",
                         "the config's section '%s' has matched no layer; `fp8scope check` shows "
                         "what each layer gets",
                         config_section_name(watcher->config, section));
}

void warn_of_unmatched_sections(struct watcher *watcher) {
    if (watcher->sections_are_checked || watcher->job) /* whose ranks find out together */
        return;
    bool *matched = find_matched_sections(watcher);
    if (!matched)
        return; /* until the next step */
    watcher->sections_are_checked = true;
    warn_of_sections(watcher, matched);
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

static f8s_status prepare(struct watcher *watcher, struct config **config, struct agenda *agendas) {
    if (watcher->graph.was_captured)
        return FAIL(F8S_ERROR_UNSUPPORTED, "a captured CUDA graph has frozen the plan");
    TRY(journals_drain(watcher)); /* they point into the old agendas */
    struct config *loaded;
    TRY(config_load(watcher->registry, watcher->config_paths, &loaded));
    *config = loaded;
    for (size_t i = 0; i < watcher->layers.count; i++)
        TRY(prepare_agenda(watcher->layers.items[i], loaded, &agendas[i]));
    return F8S_OK;
}

/* Every layer of every rank takes the new config, or none does. */
static f8s_status reload(struct watcher *watcher) {
    struct config *config = NULL;
    struct agenda *agendas = calloc(watcher->layers.count + 1, sizeof *agendas);
    f8s_status status = agendas ? prepare(watcher, &config, agendas) : FAIL_MEMORY();
    if (watcher->job)
        status = job_agree(watcher->job->group, status, job_digest(watcher, config));
    for (size_t i = 0; agendas && i < watcher->layers.count; i++) {
        if (status == F8S_OK)
            swap_agenda(watcher->layers.items[i], &agendas[i]);
        agenda_release(watcher, &agendas[i]);
    }
    free(agendas);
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
    if (watcher->job ? !watcher->job->has_edit : stamp == watcher->config_stamp)
        return;
    if (watcher->job)
        watcher->job->has_edit = false;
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
