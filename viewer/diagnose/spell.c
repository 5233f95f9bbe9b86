#include "viewer/diagnose/spell.h"

#include <math.h>

enum {
    LASTING_STEPS = 5,
    LONGEST_GAP = 25 /* in samples: a symptom that comes back sooner is the same spell */
};

double spell_mean(const struct spell *spell, enum measure measure) {
    const struct tally *tally = &spell->tallies[measure];
    return tally->count ? tally->sum / (double)tally->count : NAN;
}

bool spells_overlap(const struct spell *a, const struct spell *b) {
    return a->count && b->count && a->onset.step <= b->last_step && b->onset.step <= a->last_step;
}

static double lesser(double a, double b) {
    return a < b ? a : b;
}

static double greater(double a, double b) {
    return a > b ? a : b;
}

/* Neither the least nor the greatest of four values can be the median of five. */
double tracker_usual(const struct tracker *tracker) {
    _Static_assert(SETTLED_SAMPLES == 5, "this finds the median of five");
    if (tracker->sound_count < SETTLED_SAMPLES)
        return NAN;
    const double *x = tracker->recent;
    double a = greater(lesser(x[0], x[1]), lesser(x[2], x[3]));
    double b = lesser(greater(x[0], x[1]), greater(x[2], x[3]));
    return greater(lesser(a, b), lesser(greater(a, b), x[4]));
}

static void tally_add(struct tally *tally, double value) {
    if (!isfinite(value))
        return;
    if (tally->count++ == 0)
        tally->least = tally->most = value;
    tally->sum += value;
    tally->least = lesser(value, tally->least);
    tally->most = greater(value, tally->most);
}

static void extend_spell(struct tracker *tracker, const struct sample *sample) {
    struct spell *spell = &tracker->open;
    if (spell->count == 0)
        *spell = (struct spell){.onset = *sample,
                                .past = tracker->sound_count,
                                .past_step = tracker->sound_count ? tracker->sound_step : -1,
                                .usual = tracker_usual(tracker)};
    spell->has_gaps |= spell->count > 0 && tracker->calm > 0;
    spell->count++;
    spell->last_step = sample->step;
    for (int measure = 0; measure < MEASURE_COUNT; measure++)
        tally_add(&spell->tallies[measure], sample->values[measure]);

    /* Two samples in a row of a sparse series stand for the steps between them. */
    bool spans_enough = !spell->has_gaps && sample->step - spell->onset.step + 1 >= LASTING_STEPS;
    spell->is_lasting |= tracker->is_instant || spell->count >= LASTING_STEPS || spans_enough;
    tracker->calm = 0;
}

static void close_spell(struct tracker *tracker) {
    if (tracker->open.is_lasting || tracker->open.count > tracker->kept.count)
        tracker->kept = tracker->open;
    tracker->open.count = 0;
    tracker->open.is_lasting = false;
}

void tracker_add(struct tracker *tracker, const struct sample *sample, double value, bool shows) {
    if (tracker->kept.is_lasting)
        return;
    if (shows) {
        extend_spell(tracker, sample);
        return;
    }
    tracker->recent[tracker->sound_count++ % SETTLED_SAMPLES] = value;
    tracker->sound_step = sample->step;

    /* No gap may be longer than the past, so that a rough start is not joined to a later fault. */
    tracker->calm++;
    if (tracker->open.count && (tracker->calm > LONGEST_GAP || tracker->calm > tracker->open.past))
        close_spell(tracker);
}

void tracker_cut_short(struct tracker *tracker) {
    struct spell *spell = &tracker->open;
    spell->is_lasting |=
        spell->count > 1 && spell->past > 0 && tracker->calm == 0 && !spell->has_gaps;
}

/* A spell that the run's end cut short counts if it is the whole run, a break from the past, or the
 * last word of a series that is seldom logged. */
void tracker_finish(struct tracker *tracker, bool starts_badly) {
    struct spell *spell = &tracker->open;
    if (spell->count == 0)
        return;
    if (tracker->calm == 0 && !spell->has_gaps) {
        bool is_break = spell->past >= SETTLED_SAMPLES && spell->count > 1;
        bool is_sparse = spell->onset.step - spell->past_step >= LASTING_STEPS;
        spell->is_lasting |= spell->past == 0 ? !starts_badly : is_break || is_sparse;
    }
    close_spell(tracker);
}
