/* Where a finished step's summaries become statistics. Each comes through gauge_summary(), keyed by
 * its layer, tensor and gauge, and whole: every thread and micro-batch has been merged into it. */
#include "inspect/watch/watcher.h"

static const void *cell_of(const struct watcher *watcher, const struct journal *journal,
                           enum ledger_kind kind, int cell) {
    return snapshot_cell(&journal->snapshots[kind], &watcher->ledgers[kind], cell);
}

const struct summary *gauge_summary(const struct watcher *watcher, const struct journal *journal,
                                    const struct gauge *gauge, f8s_orientation orientation,
                                    struct summary *merged) {
    const struct summary *own =
        cell_of(watcher, journal, LEDGER_SUMMARIES, gauge->summaries[orientation]);
    if (gauge->kind != GAUGE_CAST)
        return own;
    const struct summary *shared =
        cell_of(watcher, journal, LEDGER_SUMMARIES, gauge->summaries[BOTH_ORIENTATIONS]);
    if (own->count == 0 || shared->count == 0)
        return own->count == 0 ? shared : own;
    *merged = *own;
    summary_merge(merged, shared);
    return merged;
}

bool tensor_has_run(const struct watcher *watcher, const struct journal *journal,
                    const struct watched_tensor *tensor) {
    const struct summary *values =
        cell_of(watcher, journal, LEDGER_SUMMARIES, tensor->agenda->gauges.items[0].summaries[0]);
    return !tensor->is_in_graph || values->count > 0;
}

const uint64_t *tensor_histogram(const struct watcher *watcher, const struct journal *journal,
                                 const struct watched_tensor *tensor) {
    const struct tensor_agenda *agenda = tensor->agenda;
    for (size_t i = 0; i < agenda->tasks.count; i++)
        if (agenda->tasks.items[i].kind == TASK_HISTOGRAM &&
            rule_is_due(agenda->tasks.items[i].rule, journal->step))
            return cell_of(watcher, journal, LEDGER_HISTOGRAMS, agenda->gauges.items[0].histogram);
    return NULL;
}

static void row_add(struct watcher *watcher, const struct named_statistic *statistic,
                    const struct summary *summary) {
    /* A copy that was not cast, or a GEMM that was not compared, has no value. */
    if (statistic->request.statistic->subject == OF_TENSOR || summary->count > 0)
        watcher->row.items[watcher->row.count++] =
            (struct store_value){statistic->id, statistic_value(&statistic->request, summary)};
}

static f8s_status report_tensor(struct watcher *watcher, const struct journal *journal,
                                struct watched_tensor *tensor, bool *any) {
    enum { COUNTS = sizeof watcher->counts / sizeof(void *) };
    const struct tensor_agenda *agenda = tensor->agenda;
    const struct gauge *gauges = agenda->gauges.items;
    struct summary merged;
    const struct summary *values = gauge_summary(watcher, journal, gauges, F8S_ROWWISE, &merged);
    if (!tensor_has_run(watcher, journal, tensor))
        return F8S_OK;
    *any = true;

    watcher->row.count = 0;
    TRY(ARRAY_RESERVE(&watcher->row, COUNTS + agenda->tasks.count));
    for (int i = 0; i < COUNTS; i++)
        row_add(watcher, watcher->counts[i], values);
    for (size_t i = 0; i < agenda->tasks.count; i++) {
        const struct task *task = &agenda->tasks.items[i];
        if (task->statistic && rule_is_due(task->rule, journal->step))
            row_add(watcher, task->statistic,
                    gauge_summary(watcher, journal, &gauges[task->gauge],
                                  task->statistic->request.columnwise, &merged));
    }

    if (tensor->series < 0)
        TRY(store_series(watcher->store, tensor->owner->name, role_name(tensor->role),
                         &tensor->series));
    TRY(store_values(watcher->store, tensor->series, watcher->row.items, watcher->row.count));
    const uint64_t *counts = tensor_histogram(watcher, journal, tensor);
    return counts ? store_histogram(watcher->store, tensor->series, counts) : F8S_OK;
}

f8s_status report_tensors(struct watcher *watcher, const struct journal *journal, bool *any) {
    for (size_t i = 0; i < journal->tensors.count; i++)
        TRY(report_tensor(watcher, journal, journal->tensors.items[i], any));
    return F8S_OK;
}
