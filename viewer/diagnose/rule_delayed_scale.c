/* A delayed scale that is stale, frozen or lagging. The remedy comes from replaying the logged
 * amaxes under several lengths of history. */
#include <math.h>

#include "viewer/diagnose/rules.h"
#include "viewer/render/number.h"

enum { LONGEST_HISTORY = 1024, HISTORY_COUNT = 6 };
static const int histories[HISTORY_COUNT] = {1, 4, 16, 64, 256, LONGEST_HISTORY};
static const double STALE_HEADROOM = 3; /* binades */

struct replay {
    int64_t first_step; /* the first to judge */
    int64_t count, judged;
    double amaxes[LONGEST_HISTORY]; /* a ring of log2 amax */
    double basis[HISTORY_COUNT];    /* the largest in each history */
    double margin[HISTORY_COUNT];   /* the most that an amax rose above the basis */
    double slack[HISTORY_COUNT];    /* the sum of how far each stayed below it */
};

static void remember(struct replay *replay, double amax) {
    for (int i = 0; i < HISTORY_COUNT; i++) {
        int64_t leaving = replay->count - histories[i];
        bool loses_peak =
            leaving >= 0 && replay->amaxes[leaving % LONGEST_HISTORY] == replay->basis[i];
        if (loses_peak || replay->count == 0)
            replay->basis[i] = amax;
        for (int64_t past = leaving + 1; loses_peak && past < replay->count; past++)
            replay->basis[i] = fmax(replay->basis[i], replay->amaxes[past % LONGEST_HISTORY]);
        replay->basis[i] = fmax(replay->basis[i], amax);
    }
    replay->amaxes[replay->count++ % LONGEST_HISTORY] = amax;
}

static void visit(void *user, const struct sample *sample) {
    struct replay *replay = user;
    double amax = log2(sample->values[AMAX]);
    if (!isfinite(amax))
        return;
    if (sample->step >= replay->first_step && replay->count >= SETTLED_SAMPLES) {
        replay->judged++;
        for (int i = 0; i < HISTORY_COUNT; i++) {
            replay->margin[i] = fmax(replay->margin[i], amax - replay->basis[i]);
            replay->slack[i] += fmax(replay->basis[i] - amax, 0);
        }
    }
    remember(replay, amax);
}

/* The binades of the format's range that a history would leave unused, on average. */
static double waste(const struct replay *replay, int i) {
    return ceil(replay->margin[i]) + replay->slack[i] / (double)replay->judged;
}

/* A longer history is safer against what the log has not seen, so it wins a near tie. */
static int best_history(const struct replay *replay) {
    double least = INFINITY;
    for (int i = 0; i < HISTORY_COUNT; i++)
        least = fmin(least, waste(replay, i));
    int best = HISTORY_COUNT - 1;
    while (waste(replay, best) > least + 1)
        best--;
    return best;
}

static f8s_status prescribe(const struct trouble *trouble, bool is_stale, struct finding *finding) {
    /* No history foresees the spike that made a scale stale; it can only forget it sooner. */
    struct replay replay = {.first_step = trouble->spell->onset.step + is_stale};
    TRY(evidence_replay(trouble->evidence, trouble->place.role, visit, &replay));
    if (replay.judged == 0) {
        trouble_prescribe(trouble, finding);
        return F8S_OK;
    }
    int best = best_history(&replay);
    struct scheme scheme = trouble->scheme;
    scheme.history = histories[best];
    scheme.margin = (int16_t)ceil(replay.margin[best]);
    scheme.most_recent = false;
    scheme.seeded = true;
    finding_say(finding, " The logged amaxes needed a history of %d and a margin of %d",
                (int)scheme.history, scheme.margin);

    double affordable = (1 << scheme.element.exponent_bits) / 4.0; /* a quarter of the range */
    bool helps = waste(&replay, best) <= affordable && element_bits(scheme.element) == 8;
    finding_say(finding, helps ? "." : ", which would waste too much of the range.");
    if (helps)
        finding_recast(finding, trouble->gemms, &scheme);
    else
        trouble_prescribe(trouble, finding);
    return F8S_OK;
}

static bool fits(const struct trouble *trouble) {
    const struct tally *headroom = &trouble->spell->tallies[HEADROOM];
    return trouble->scheme.scaling == SCALING_DELAYED && headroom->count &&
           (spell_mean(trouble->spell, HEADROOM) > STALE_HEADROOM || headroom->least < -1);
}

static f8s_status explain(const struct trouble *trouble, struct finding *finding) {
    const struct spell *spell = trouble->spell;
    const struct tally *scale = &spell->tallies[SCALE_INV], *headroom = &spell->tallies[HEADROOM];
    double overrun = exp2(-headroom->least);
    bool is_stale = spell_mean(spell, HEADROOM) > STALE_HEADROOM;
    bool is_frozen =
        scale->count > 2 && !spell->has_gaps && scale->least == scale->most && headroom->most < 0;
    if (is_stale) {
        finding_say(finding, "The scale of %s is stale: its limit is up to %s times the amax",
                    trouble->scheme_name.text, PRETTY(exp2(headroom->most)));
        if (spell->onset.values[HEADROOM] < -1)
            finding_say(finding, ", after a spike to %s", PRETTY(spell->onset.values[AMAX]));
    } else if (is_frozen) {
        finding_say(finding,
                    "The scale of %s is frozen, as an Inf in the history leaves it, and the amax "
                    "reaches %s times its limit",
                    trouble->scheme_name.text, PRETTY(overrun));
    } else {
        finding_say(finding, "The scale of %s lags: the amax reaches %s times its limit",
                    trouble->scheme_name.text, PRETTY(overrun));
    }
    if (spell->tallies[CAST_SQNR].count)
        finding_say(finding, ", and the cast has %.1f dB", spell_mean(spell, CAST_SQNR));
    finding_say(finding, ".");
    trouble_say_harm(trouble, finding);
    if (!is_frozen)
        return prescribe(trouble, is_stale, finding);
    trouble_prescribe(trouble, finding);
    return F8S_OK;
}

const struct cast_rule delayed_scale_rule = {"delayed_scale", fits, explain};
