/* A step's way into the store. The host never waits for the device here unless it is asked to, or
 * has run JOURNAL_COUNT steps ahead. */
#include <stdlib.h>

#include "inspect/watch/watcher.h"

f8s_status journal_list(struct watched_tensor *tensor) {
    struct watcher *watcher = tensor->owner->watcher;
    if (tensor->journal == watcher->open_journal)
        return F8S_OK;
    TRY(ARRAY_PUSH(&open_journal(watcher)->tensors, tensor));
    tensor->journal = tensor->owner->journal = watcher->open_journal;
    return F8S_OK;
}

static bool uses_ledger(const struct journal *journal, enum ledger_kind kind) {
    if (kind == LEDGER_SCALES)
        return journal->scale_checks.count > 0;
    for (size_t i = 0; i < journal->tensors.count; i++)
        if (kind == LEDGER_SUMMARIES || has_due(journal->tensors.items[i]->agenda, TASK_HISTOGRAM))
            return true;
    return false;
}

/* Adds what is only known at the end, and sends for the device's part. */
static f8s_status journal_seal(struct watcher *watcher, struct journal *journal, bool complete) {
    TRY(trace_collect(watcher));
    for (size_t i = 0; i < watcher->graph.tensors.count; i++) {
        struct watched_tensor *tensor = watcher->graph.tensors.items[i];
        if (tensor->agenda->gauges.items[0].due.parts)
            TRY(journal_list(tensor));
    }
    for (size_t i = 0; i < watcher->layers.count; i++) {
        struct watched_layer *layer = watcher->layers.items[i];
        if (layer->layer && (complete || layer->layer->forwards > 0)) {
            TRY(plan_record(layer));
            TRY(scales_read(layer, journal));
        }
    }
    for (int kind = 0; kind < LEDGER_COUNT; kind++)
        if (uses_ledger(journal, kind))
            TRY(snapshot_take(&journal->snapshots[kind], &watcher->ledgers[kind]));
    return F8S_OK;
}

static f8s_status journal_poll(struct watcher *watcher, struct journal *journal, bool wait,
                               bool *arrived) {
    *arrived = true;
    for (int kind = 0; kind < LEDGER_COUNT; kind++)
        TRY(snapshot_poll(&journal->snapshots[kind], &watcher->ledgers[kind], wait, arrived));
    return F8S_OK;
}

static f8s_status store_alone(struct watcher *watcher, const struct journal *journal,
                              bool complete) {
    bool any = journal->notes.list.count > 0;
    struct first_failure failure = {0};
    first_failure_note(&failure, report_tensors(watcher, journal, &any));
    first_failure_note(&failure, notes_store(&journal->notes, watcher->store));
    if (complete || any)
        first_failure_note(&failure, store_end_step(watcher->store, journal->step, complete));
    return first_failure_status(&failure);
}

static f8s_status journal_store(struct watcher *watcher, struct journal *journal, bool complete) {
    struct first_failure failure = {0};
    first_failure_note(&failure, note_scale_events(watcher, journal));
    first_failure_note(&failure, watcher->job ? job_take_journal(watcher, journal, complete)
                                              : store_alone(watcher, journal, complete));
    notes_clear(&journal->notes);
    return first_failure_status(&failure);
}

static void journal_unseal(struct watcher *watcher, struct journal *journal) {
    for (int kind = 0; kind < LEDGER_COUNT; kind++)
        snapshot_drop(&journal->snapshots[kind], &watcher->ledgers[kind]);
    journal->scale_checks.count = 0;
}

/* Stores closed journals in order, waiting for all but the newest `slack`. One that fails is gone.
 */
static f8s_status store_closed(struct watcher *watcher, uint64_t slack) {
    struct first_failure failure = {0};
    for (; watcher->oldest_journal < watcher->open_journal; watcher->oldest_journal++) {
        struct journal *journal = &watcher->journals[watcher->oldest_journal % JOURNAL_COUNT];
        bool wait = watcher->open_journal - watcher->oldest_journal > slack;
        bool arrived;
        f8s_status status = journal_poll(watcher, journal, wait, &arrived);
        if (status == F8S_OK && !arrived)
            break;
        first_failure_note(&failure,
                           status == F8S_OK ? journal_store(watcher, journal, true) : status);
        journal_unseal(watcher, journal);
        notes_clear(&journal->notes);
        journal->tensors.count = 0;
    }
    return first_failure_status(&failure);
}

f8s_status journal_end_step(struct watcher *watcher, int64_t step) {
    struct journal *journal = open_journal(watcher);
    struct first_failure failure = {0};
    journal->step = step;
    first_failure_note(&failure, journal_seal(watcher, journal, true));
    bool has_summaries = uses_ledger(journal, LEDGER_SUMMARIES);
    bool has_histograms = uses_ledger(journal, LEDGER_HISTOGRAMS);
    for (size_t i = 0; i < journal->tensors.count; i++) {
        struct tensor_agenda *agenda = journal->tensors.items[i]->agenda;
        for (size_t j = 0; j < agenda->gauges.count; j++)
            agenda->gauges.items[j].done = 0;
    }
    if (failure.status != F8S_OK) { /* the notes are all that can be stored */
        journal_unseal(watcher, journal);
        journal->tensors.count = 0;
    }
    watcher->open_journal++;
    first_failure_note(&failure, store_closed(watcher, JOURNAL_COUNT - 1));
    if (has_summaries)
        first_failure_note(&failure, ledger_clear(&watcher->ledgers[LEDGER_SUMMARIES]));
    if (has_histograms)
        first_failure_note(&failure, ledger_clear(&watcher->ledgers[LEDGER_HISTOGRAMS]));
    return first_failure_status(&failure);
}

f8s_status journals_drain(struct watcher *watcher) {
    return store_closed(watcher, 0);
}

static f8s_status store_open_journal(struct watcher *watcher, struct journal *journal) {
    bool arrived;
    TRY(journal_seal(watcher, journal, false));
    TRY(journal_poll(watcher, journal, true, &arrived));
    return journal_store(watcher, journal, false);
}

f8s_status journals_flush(struct watcher *watcher) {
    struct first_failure failure = {0};
    first_failure_note(&failure, journals_drain(watcher));
    first_failure_note(&failure, store_open_journal(watcher, open_journal(watcher)));
    journal_unseal(watcher, open_journal(watcher));
    return first_failure_status(&failure);
}

void journals_release(struct watcher *watcher) {
    for (struct journal *journal = watcher->journals; journal < watcher->journals + JOURNAL_COUNT;
         journal++) {
        journal_unseal(watcher, journal);
        for (int kind = 0; kind < LEDGER_COUNT; kind++)
            free(journal->snapshots[kind].blocks.items);
        notes_release(&journal->notes);
        free(journal->tensors.items);
        free(journal->scale_checks.items);
    }
}
