#include "inspect/watch/tally.h"

#include <search.h>
#include <stdlib.h>

static size_t payload_size(const struct record *record) {
    return record->kind == RECORD_SUMMARY     ? sizeof(struct ranked_summary)
           : record->kind == RECORD_HISTOGRAM ? HISTOGRAM_BINS * sizeof(uint64_t)
                                              : sizeof(struct note);
}

f8s_status tallies_find(tally_list *tallies, int64_t step, struct tally **tally) {
    size_t place = tallies->count;
    while (place > 0 && tallies->items[place - 1].step >= step)
        place--;
    if (place == tallies->count || tallies->items[place].step != step) {
        TRY(ARRAY_RESERVE(tallies, 1));
        memmove(&tallies->items[place + 1], &tallies->items[place],
                (tallies->count++ - place) * sizeof(struct tally));
        tallies->items[place] = (struct tally){.step = step};
    }
    *tally = &tallies->items[place];
    return F8S_OK;
}

static int compare_items(const void *left, const void *right) {
    const struct item *a = left, *b = right;
    size_t start = offsetof(struct record, part), end = offsetof(struct record, first_rank);
    int order =
        memcmp((const char *)&a->record + start, (const char *)&b->record + start, end - start);
    return order != 0 ? order : memcmp(a->text, b->text, a->record.text_size);
}

static struct item *find(const struct tally *tally, const struct record *record, const char *text) {
    struct item key = {.text = text, .record = *record};
    struct item *const *node = tfind(&key, &tally->tree, compare_items);
    return node ? *node : NULL;
}

static int list_of(const struct record *record) {
    if (record->kind == RECORD_NOTE)
        return NOTE_LIST;
    bool is_forward =
        record->role == F8S_INPUT || record->role == F8S_WEIGHT || record->role == F8S_OUTPUT;
    return is_forward ? FORWARD_LIST : BACKWARD_LIST;
}

/* Links a new item in after its list's cursor. */
static f8s_status insert(struct tally *tally, const struct record *record, const void *payload,
                         const char *text) {
    size_t size = payload_size(record);
    struct item *item = malloc(sizeof *item + size + record->text_size);
    if (!item)
        return FAIL_MEMORY();
    *item = (struct item){.text = (char *)item->payload + size, .record = *record};
    memcpy(item->payload, payload, size);
    memcpy((char *)item->payload + size, text, record->text_size);
    if (!tsearch(item, &tally->tree, compare_items)) {
        free(item);
        return FAIL_MEMORY();
    }
    int list = list_of(record);
    struct item *cursor = tally->lists[list].cursor;
    struct item **link = cursor ? &cursor->next : &tally->lists[list].first;
    item->next = *link;
    *link = tally->lists[list].cursor = item;
    if (!item->next)
        tally->lists[list].last = item;
    tally->is_stored = false;
    return F8S_OK;
}

f8s_status tally_put(struct tally *tally, const struct record *record, const void *payload,
                     const char *text) {
    struct item *item = find(tally, record, text);
    if (!item) {
        tally->lists[list_of(record)].cursor = tally->lists[list_of(record)].last;
        return insert(tally, record, payload, text);
    }
    memcpy(item->payload, payload, payload_size(record));
    tally->is_stored = false;
    return F8S_OK;
}

static float amax_of(const struct summary *summary) {
    return summary_finite_count(summary) > 0 ? fmaxf(-summary->min, summary->max) : -1;
}

/* Of two replicas, one that has gone bad is the one worth seeing. */
static void merge_summaries(struct ranked_summary *ours, const struct ranked_summary *theirs,
                            bool are_replicas) {
    bool theirs_is_first =
        theirs->nonfinite_ranks > 0 &&
        (ours->nonfinite_ranks == 0 || theirs->nonfinite_rank < ours->nonfinite_rank);
    if (!are_replicas) {
        if (amax_of(&theirs->summary) > amax_of(&ours->summary))
            ours->amax_rank = theirs->amax_rank;
        summary_merge(&ours->summary, &theirs->summary);
    } else if (ours->summary.count == 0 || theirs_is_first) {
        ours->summary = theirs->summary;
        ours->amax_rank = theirs->amax_rank;
    }
    if (theirs_is_first)
        ours->nonfinite_rank = theirs->nonfinite_rank;
    ours->nonfinite_ranks += theirs->nonfinite_ranks;
}

/* A number becomes its mean over the ranks that logged it. Gives whether that changes the note. */
static bool merge_notes(struct note *ours, const struct note *theirs, double their_share) {
    if (ours->kind > NOTE_VALUE || ours->number.value == theirs->number.value)
        return false;
    ours->number.value =
        ours->number.value * (1 - their_share) + theirs->number.value * their_share;
    return true;
}

/* `payload` need not be aligned. */
static f8s_status merge(struct tally *tally, const struct record *record, const void *payload,
                        const char *text) {
    struct item *item = find(tally, record, text);
    if (!item)
        return insert(tally, record, payload, text);
    tally->lists[list_of(record)].cursor = item;
    item->record.rank_count += record->rank_count;
    union {
        struct ranked_summary summary;
        uint64_t counts[HISTOGRAM_BINS];
        struct note note;
    } theirs;
    memcpy(&theirs, payload, payload_size(record));
    bool are_replicas = record->part != PART_OF_ITS_OWN, has_changed = true;
    if (record->kind == RECORD_SUMMARY)
        merge_summaries((struct ranked_summary *)item->payload, &theirs.summary, are_replicas);
    else if (record->kind == RECORD_NOTE)
        has_changed = merge_notes((struct note *)item->payload, &theirs.note,
                                  (double)record->rank_count / item->record.rank_count);
    else if (!are_replicas)
        for (int i = 0; i < HISTOGRAM_BINS; i++)
            item->payload[i] += theirs.counts[i];
    tally->is_stored &= !has_changed;
    return F8S_OK;
}

f8s_status tallies_pack(const tally_list *tallies, byte_array *bytes) {
    for (size_t i = 0; i < tallies->count; i++) {
        for (int list = 0; list < LIST_COUNT; list++) {
            for (const struct item *at = tallies->items[i].lists[list].first; at; at = at->next) {
                size_t size = payload_size(&at->record) + at->record.text_size;
                TRY(bytes_append(bytes, &at->record, sizeof at->record));
                TRY(bytes_append(bytes, at->payload, size));
            }
        }
    }
    return F8S_OK;
}

/* A tensor that only the later ranks have goes where it went among theirs. With nothing to go by
 * they are a later stage of a pipeline, whose forward follows ours and whose backward precedes it.
 */
static void rewind_cursors(struct tally *tally) {
    for (int list = 0; list < LIST_COUNT; list++)
        tally->lists[list].cursor = list == BACKWARD_LIST ? NULL : tally->lists[list].last;
}

f8s_status tallies_absorb(tally_list *tallies, const char *bytes, size_t size) {
    struct tally *tally = NULL;
    for (const char *end = bytes + size; bytes < end;) {
        struct record record = {0};
        size_t left = (size_t)(end - bytes);
        memcpy(&record, bytes, left < sizeof record ? left : sizeof record);
        size_t text_offset = sizeof record + payload_size(&record);
        if (left < text_offset + record.text_size)
            return FAIL(F8S_ERROR_COMM, "another rank's statistics arrived cut short");
        if (!tally || tally->step != record.step) {
            TRY(tallies_find(tallies, record.step, &tally));
            rewind_cursors(tally);
        }
        TRY(merge(tally, &record, bytes + sizeof record, bytes + text_offset));
        bytes += text_offset + record.text_size;
    }
    return F8S_OK;
}

f8s_status tally_join_parts(const struct tally *tally, struct tally *joined) {
    *joined = (struct tally){.step = tally->step};
    for (int list = FORWARD_LIST; list <= BACKWARD_LIST; list++) {
        for (const struct item *at = tally->lists[list].first; at; at = at->next) {
            struct record record = at->record;
            record.part = PART_OF_ITS_OWN;
            joined->lists[list].cursor = joined->lists[list].last;
            TRY(merge(joined, &record, at->payload, at->text));
        }
    }
    return F8S_OK;
}

void tally_release(struct tally *tally) {
    tdestroy(tally->tree, free);
}

void tallies_clear(tally_list *tallies) {
    for (size_t i = 0; i < tallies->count; i++)
        tally_release(&tallies->items[i]);
    tallies->count = 0;
}
