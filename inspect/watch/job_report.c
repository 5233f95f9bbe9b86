/* What report.c does for one rank, in two halves with the merging of ranks between them. */
#include <stdio.h>

#include "inspect/watch/watcher.h"

/* Where a journal's records go. */
struct intake {
    struct watcher *watcher;
    const struct journal *journal;
    struct tally *tally;
    struct record record; /* what all the records of the tensor at hand have in common */
};

static f8s_status text_add(struct job *job, const char *string) {
    return bytes_append(&job->text, string, strlen(string) + 1);
}

static f8s_status put(const struct intake *intake, enum record_kind kind, bool adds_up,
                      const void *payload) {
    const byte_array *text = &intake->watcher->job->text;
    struct record record = intake->record;
    record.kind = kind;
    record.part = adds_up ? PART_OF_ITS_OWN : record.part;
    record.text_size = (uint32_t)text->count;
    return tally_put(intake->tally, &record, payload, text->items);
}

/* Outliers are named by their place in the whole tensor. */
static struct ranked_summary rank_summary(const struct summary *summary,
                                          const struct watched_tensor *tensor, int rank) {
    struct ranked_summary ranked = {*summary, rank, rank,
                                    summary->nan_count + summary->inf_count > 0};
    for (int i = 0; i < PEAK_COUNT; i++) {
        ranked.summary.rows[i].index += tensor->place.first_row;
        ranked.summary.channels[i].index += tensor->place.first_col;
    }
    return ranked;
}

/* One of a gauge's summaries, with the statistics that are due from it. */
static f8s_status take_summary(const struct intake *intake, const struct watched_tensor *tensor,
                               int gauge_index, f8s_orientation orientation) {
    struct watcher *watcher = intake->watcher;
    const struct tensor_agenda *agenda = tensor->agenda;
    const struct gauge *gauge = &agenda->gauges.items[gauge_index];
    bool is_of_values = gauge_index == 0 && orientation == F8S_ROWWISE, is_due = is_of_values;
    watcher->job->text.count = 0;
    TRY(text_add(watcher->job, tensor->owner->name));
    for (size_t i = 0; is_of_values && i < COUNT_OF(watcher->counts); i++)
        TRY(text_add(watcher->job, watcher->counts[i]->name));
    for (size_t i = 0; i < agenda->tasks.count; i++) {
        const struct task *task = &agenda->tasks.items[i];
        if (task->statistic && task->gauge == gauge_index &&
            task->statistic->request.columnwise == orientation &&
            rule_is_due(task->rule, intake->journal->step)) {
            TRY(text_add(watcher->job, task->statistic->name));
            is_due = true;
        }
    }
    if (!is_due)
        return F8S_OK;
    struct summary merged;
    struct ranked_summary ranked =
        rank_summary(gauge_summary(watcher, intake->journal, gauge, orientation, &merged), tensor,
                     watcher->rank);
    if (ranked.summary.count == 0 && gauge->kind >= GAUGE_CAST)
        return F8S_OK;
    return put(intake, RECORD_SUMMARY, gauge->kind == GAUGE_GEMM, &ranked);
}

static f8s_status take_tensor(struct intake *intake, const struct watched_tensor *tensor) {
    if (!tensor_has_run(intake->watcher, intake->journal, tensor))
        return F8S_OK;
    intake->record.role = tensor->role;
    intake->record.part = tensor->place.is_replicated ? tensor->place.shard : PART_OF_ITS_OWN;
    for (size_t i = 0; i < tensor->agenda->gauges.count; i++)
        for (int orientation = 0; orientation < ORIENTATION_COUNT; orientation++)
            TRY(take_summary(intake, tensor, (int)i, orientation));
    const uint64_t *counts = tensor_histogram(intake->watcher, intake->journal, tensor);
    if (!counts)
        return F8S_OK;
    intake->watcher->job->text.count = 0;
    TRY(text_add(intake->watcher->job, tensor->owner->name));
    return put(intake, RECORD_HISTOGRAM, false, counts);
}

/* Each rank numbers its spans and its tracks from the start, so they are dealt apart. */
static void deal_span(struct store_span *span, const struct group *group) {
    span->id = span->id * group->size + group->rank;
    span->parent = span->parent ? span->parent * group->size + group->rank : 0;
    span->track = span->track * group->size + group->rank;
}

static f8s_status take_notes(struct intake *intake) {
    const struct notes *notes = &intake->journal->notes;
    const char *text = notes->text.items;
    for (size_t i = 0; i < notes->list.count; i++) {
        const char *start = text;
        struct note note = notes->list.items[i];
        (void)note_restore(note, &text);
        if (note.kind == NOTE_SPAN)
            deal_span(&note.span, intake->watcher->job->group);
        struct record record = intake->record;
        record.kind = RECORD_NOTE;
        record.role = note.kind;
        record.part = note.kind == NOTE_SPAN ? note.span.id : 0;
        record.text_size = (uint32_t)(text - start);
        TRY(tally_put(intake->tally, &record, &note, start));
    }
    return F8S_OK;
}

f8s_status job_take_journal(struct watcher *watcher, const struct journal *journal, bool complete) {
    if (!complete && journal->tensors.count == 0 && journal->notes.list.count == 0)
        return F8S_OK;
    struct intake intake = {
        .watcher = watcher,
        .journal = journal,
        .record = {.step = journal->step, .first_rank = watcher->rank, .rank_count = 1}};
    TRY(tallies_find(&watcher->job->tallies, journal->step, &intake.tally));
    intake.tally->is_complete = complete;
    intake.tally->is_stored = false;
    for (size_t i = 0; i < journal->tensors.count; i++)
        TRY(take_tensor(&intake, journal->tensors.items[i]));
    return take_notes(&intake);
}

static f8s_status row_add(struct watcher *watcher, const char *name, double value) {
    struct store_value stored = {.value = value};
    TRY(store_statistic(watcher->store, name, &stored.statistic));
    return ARRAY_PUSH(&watcher->row, stored);
}

static f8s_status row_add_ranks(struct watcher *watcher, const struct ranked_summary *ranked) {
    if (summary_finite_count(&ranked->summary) > 0)
        TRY(row_add(watcher, "amax_rank", ranked->amax_rank));
    if (ranked->nonfinite_ranks == 0)
        return F8S_OK;
    TRY(row_add(watcher, "nonfinite_rank", ranked->nonfinite_rank));
    return row_add(watcher, "nonfinite_ranks", ranked->nonfinite_ranks);
}

static f8s_status store_measurement(struct watcher *watcher, const struct item *item) {
    int series;
    TRY(store_series(watcher->store, item->text, role_name(item->record.role), &series));
    if (item->record.kind == RECORD_HISTOGRAM)
        return store_histogram(watcher->store, series, item->payload);
    const struct ranked_summary *ranked = (const struct ranked_summary *)item->payload;
    const char *end = item->text + item->record.text_size;
    watcher->row.count = 0;
    for (const char *name = strchr(item->text, '\0') + 1; name < end; name += strlen(name) + 1) {
        const struct named_statistic *statistic;
        TRY(named_statistic_get(watcher, name, &statistic));
        TRY(row_add(watcher, name, statistic_value(&statistic->request, &ranked->summary)));
        if (statistic == watcher->counts[0])
            TRY(row_add_ranks(watcher, ranked));
    }
    return store_values(watcher->store, series, watcher->row.items, watcher->row.count);
}

/* An event that not every rank had says which did. */
static f8s_status store_item_note(struct watcher *watcher, const struct item *item) {
    const char *text = item->text;
    struct note note = note_restore(*(const struct note *)item->payload, &text);
    const struct group *group = watcher->job->group;
    int count = item->record.rank_count;
    char message[MESSAGE_SIZE + 64], others[32] = "";
    if (note.kind == NOTE_EVENT && count < group->size && group->rank == 0 &&
        strlen(note.event.message) < MESSAGE_SIZE) {
        if (count > 1)
            snprintf(others, sizeof others, " and %d more", count - 1);
        snprintf(message, sizeof message, "on rank %d%s: %s", item->record.first_rank, others,
                 note.event.message);
        note.event.message = message;
    }
    return note_store(&note, watcher->store);
}

static f8s_status store_measurements(struct watcher *watcher, const struct tally *joined) {
    for (int list = FORWARD_LIST; list <= BACKWARD_LIST; list++)
        for (const struct item *item = joined->lists[list].first; item; item = item->next)
            TRY(store_measurement(watcher, item));
    return F8S_OK;
}

f8s_status job_store_tally(struct watcher *watcher, struct tally *tally) {
    struct first_failure failure = {0};
    struct tally joined;
    first_failure_note(&failure, tally_join_parts(tally, &joined));
    first_failure_note(&failure, store_measurements(watcher, &joined));
    tally_release(&joined);
    for (struct item *item = tally->lists[NOTE_LIST].first; item; item = item->next) {
        /* The store still has what it was given of an unfinished step, and replaces only numbers.
         */
        if (!item->is_stored || !watcher->job->store_has_part || item->record.role <= NOTE_VALUE)
            first_failure_note(&failure, store_item_note(watcher, item));
        item->is_stored = true;
    }
    first_failure_note(&failure, store_end_step(watcher->store, tally->step, tally->is_complete));
    return first_failure_status(&failure);
}
