/* One step of a job, as ranks merge it: a list of records, each known by names alone. So ranks need
 * not have the same layers, and a list grows with the model and not with the number of ranks. */
#pragma once

#include "core/ranks/group.h"
#include "inspect/watch/notes.h"
#include "kernels/summary.h"

enum record_kind {
    RECORD_SUMMARY,   /* a ranked_summary; its text is the layer, then the statistics to derive */
    RECORD_HISTOGRAM, /* HISTOGRAM_BINS counts; its text is the layer */
    RECORD_NOTE       /* a note and its text, as struct notes keeps them */
};

struct ranked_summary {
    struct summary summary;
    int32_t amax_rank;                       /* the first that held the largest magnitude */
    int32_t nonfinite_rank, nonfinite_ranks; /* the first that held a NaN or an Inf, and how many */
};

/* What ranks measure of a tensor adds up, unless they say that they hold the same part of it. */
enum { PART_OF_ITS_OWN = -1 };

/* A record travels as this header, its payload and its text, which is a run of strings. */
struct record {
    int64_t step;
    int64_t part; /* or a span's id */
    uint16_t kind, role;
    uint32_t text_size;
    int32_t first_rank, rank_count; /* that gave it */
};

struct item {
    struct item *next;
    bool is_stored;
    const char *text;
    struct record record;
    uint64_t payload[];
};

/* Each list is in the order of execution. */
enum { FORWARD_LIST, BACKWARD_LIST, NOTE_LIST, LIST_COUNT };

struct tally {
    int64_t step;
    bool is_complete; /* the step has ended */
    bool is_stored;   /* as it is now */
    struct {
        struct item *first, *last;
        struct item *cursor; /* the last that the message being merged has mentioned */
    } lists[LIST_COUNT];
    void *tree;
};

/* The steps that have not been exchanged yet, in order. All zeros is none. */
typedef ARRAY(struct tally) tally_list;

/* Adds the step if it is new. The pointer lasts until the next call. */
f8s_status tallies_find(tally_list *tallies, int64_t step, struct tally **tally);

/* Enters a record of this rank's, in place of any that it repeats. */
f8s_status tally_put(struct tally *tally, const struct record *record, const void *payload,
                     const char *text);

f8s_status tallies_pack(const tally_list *tallies, byte_array *bytes);
/* Merges what later ranks have packed. */
f8s_status tallies_absorb(tally_list *tallies, const char *bytes, size_t size);

/* Makes a tally in which the parts of each tensor have become one. Release it even on failure. */
f8s_status tally_join_parts(const struct tally *tally, struct tally *joined);

void tally_release(struct tally *tally);
/* Keeps the array. */
void tallies_clear(tally_list *tallies);
