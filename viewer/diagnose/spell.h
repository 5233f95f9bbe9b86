/* A spell is a stretch of a run during which one copy of a tensor shows a symptom. Spells are found
 * in one pass over the steps, in constant memory. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* What the rules look at. Those from UNDERFLOW_SHARE to SCALE_INV belong to one copy's cast. */
enum measure {
    NUMEL,
    NAN_COUNT,
    INF_COUNT,
    AMAX,
    L2_NORM,
    ZERO_SHARE,
    TOP_CHANNEL,
    CHANNEL_RATIO,
    GEMM_SQNR,
    GEMM_COSINE,
    GEMM_NORM_RATIO,
    UNDERFLOW_SHARE,
    OVERFLOW_SHARE,
    CAST_SQNR,
    SCALE_INV,
    HEADROOM,  /* the binades from the amax up to a per-tensor cast's largest value */
    GEMM_GAIN, /* how much of the true result survives: cosine times norm ratio */
    MEASURE_COUNT
};

/* One copy of a tensor at one step. A value is NaN if it was not logged, or is undefined. */
struct sample {
    int64_t step;
    int order; /* of execution within the step */
    double values[MEASURE_COUNT];
};

struct tally {
    int64_t count;
    double sum, least, most;
};

struct spell {
    int64_t count; /* of samples with the symptom; 0 if there is no spell */
    struct sample onset;
    int64_t last_step;
    struct tally tallies[MEASURE_COUNT]; /* over those samples */

    int64_t past;      /* the sound samples before it */
    int64_t past_step; /* the last of them, or -1 */
    double usual;      /* the symptom's measure at that time, or NaN */
    bool has_gaps;
    bool is_lasting;
};

/* NaN if the measure was not logged during the spell. */
double spell_mean(const struct spell *spell, enum measure measure);

bool spells_overlap(const struct spell *a, const struct spell *b);

/* A series needs this many sound samples before a change counts as a break from its past. */
enum { SETTLED_SAMPLES = 5 };

struct tracker {
    bool is_instant; /* one sample makes a spell lasting */
    int64_t sound_count, sound_step;
    int64_t calm;                   /* sound samples since the last with the symptom */
    double recent[SETTLED_SAMPLES]; /* a ring of the measure over sound samples */
    struct spell open;              /* under way */
    struct spell kept;              /* the first lasting one, or else the longest */
};

/* The median of the recent values, which one spike does not move; NaN while there are too few. */
double tracker_usual(const struct tracker *tracker);

void tracker_add(struct tracker *tracker, const struct sample *sample, double value, bool shows);

/* The tensor has turned non-finite. A symptom that led up to that had no time to last, and counts.
 */
void tracker_cut_short(struct tracker *tracker);

/* Closes the open spell. Delayed scaling `starts_badly`: its first steps prove nothing. */
void tracker_finish(struct tracker *tracker, bool starts_badly);
