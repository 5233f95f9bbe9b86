#include "viewer/diagnose/trouble.h"

#include <math.h>

static const double RUINOUS_UNDERFLOW = 25; /* percent; enough to blame for a harmed result */

static const struct spell *result_spell(const struct evidence *evidence, f8s_gemm_kind gemm,
                                        enum symptom_kind symptom) {
    return tensor_spell(evidence, gemm_shapes[gemm].result, symptom);
}

/* The first lasting spell that is harm in itself, or a break from the past. */
static const struct spell *grave_spell(const struct copy_evidence *copy) {
    const struct spell *first = NULL;
    for (int symptom = CAST_HARMED; symptom <= CAST_OVERRUN; symptom++) {
        const struct spell *spell = &copy->spells[symptom];
        if (spell->is_lasting && (!first || spell->onset.step < first->onset.step))
            first = spell;
    }
    return first;
}

/* Underflow that leaves the cast's own SQNR high can still ruin a result: what was lost may have
 * met large values of the other operand, or have been all that some of the result is made of. */
static bool strain_did_harm(const struct evidence *evidence, struct place place) {
    const struct spell *strain = &evidence_of(evidence, place)->spells[CAST_STRAINED];
    const struct gemm_shape *shape = &gemm_shapes[place_gemm(place)];
    if (!strain->is_lasting || !(spell_mean(strain, UNDERFLOW_SHARE) > RUINOUS_UNDERFLOW) ||
        grave_spell(evidence_of(evidence, shape->a)) ||
        grave_spell(evidence_of(evidence, shape->b)))
        return false;
    const struct spell *harmed = tensor_spell(evidence, shape->result, GEMM_HARMED);
    const struct spell *hollow = tensor_spell(evidence, shape->result, HOLLOW);
    return spells_overlap(harmed, strain) ||
           (hollow->is_lasting && spells_overlap(hollow, strain) &&
            !tensor_spell(evidence, shape->a.role, HOLLOW)->is_lasting &&
            !tensor_spell(evidence, shape->b.role, HOLLOW)->is_lasting);
}

/* What is worth a note: lasting strain, or harm that passed. A gradient's channels often differ
 * widely, so only those of the other operands are. */
static const struct spell *mild_spell(const struct evidence *evidence, struct place place) {
    const struct spell *spells = evidence_of(evidence, place)->spells;
    if (spells[CAST_STRAINED].is_lasting)
        return &spells[CAST_STRAINED];
    if (spells[CAST_HARMED].past >= SETTLED_SAMPLES)
        return &spells[CAST_HARMED];
    bool is_cast = is_rounded(evidence, place, spells[OUTLYING].last_step);
    return spells[OUTLYING].is_lasting && is_cast && place.role != F8S_GRAD_OUTPUT
               ? &spells[OUTLYING]
               : NULL;
}

static bool find_trouble(const struct evidence *evidence, struct place place,
                         struct trouble *trouble) {
    const struct spell *grave = grave_spell(evidence_of(evidence, place));
    const struct spell *spell = grave ? grave : mild_spell(evidence, place);
    if (!spell)
        return false;
    const struct cast *cast = cast_at(evidence, place, spell->last_step);
    bool did_harm = grave || strain_did_harm(evidence, place);
    *trouble = (struct trouble){.evidence = evidence,
                                .place = place,
                                .gemms = 1U << place_gemm(place),
                                .spell = spell,
                                .severity = did_harm ? SEVERITY_WARNING : SEVERITY_NOTE,
                                .scheme = cast ? cast->scheme : scheme_high()};
    trouble->scheme_name = scheme_format(&trouble->scheme);
    /* Formats of fewer than 8 bits are strained by design, which needs no note. */
    return did_harm || scheme_is_dense(&trouble->scheme) ||
           element_bits(trouble->scheme.element) >= 8;
}

/* Where the config logs only one copy, an equal scheme makes the other the same values. */
static bool shares_trouble(const struct trouble *trouble, struct place other) {
    const struct cast *cast = cast_at(trouble->evidence, other, trouble->spell->last_step);
    return cast && scheme_equal(&cast->scheme, &trouble->scheme) &&
           scheme_is_symmetric(&cast->scheme);
}

int troubles_find(const struct evidence *evidence, f8s_role role,
                  struct trouble troubles[ORIENTATION_COUNT]) {
    struct place rowwise = {role, F8S_ROWWISE}, columnwise = {role, F8S_COLUMNWISE};
    int count = find_trouble(evidence, rowwise, &troubles[0]);
    if (role_is_result(role))
        return count;
    count += find_trouble(evidence, columnwise, &troubles[count]);
    if (count == 2 && troubles[1].severity > troubles[0].severity) {
        struct trouble worse = troubles[1];
        troubles[1] = troubles[0];
        troubles[0] = worse;
    }
    if (count == 0)
        return 0;
    struct place other = troubles[0].place.orientation == F8S_ROWWISE ? columnwise : rowwise;
    bool alike = count == 2 && troubles[0].severity == troubles[1].severity &&
                 scheme_equal(&troubles[0].scheme, &troubles[1].scheme);
    if (!alike && !shares_trouble(&troubles[0], other))
        return count;
    troubles[0].gemms |= 1U << place_gemm(other);
    return 1;
}

/* The step at which the plan changed, if the trouble began there; or else -1. */
static int64_t plan_change(const struct trouble *trouble) {
    const struct spell *spell = trouble->spell;
    const struct cast *before = cast_at(trouble->evidence, trouble->place, spell->past_step);
    const struct cast *after = cast_at(trouble->evidence, trouble->place, spell->onset.step);
    return before && before != after ? after->step : -1;
}

int64_t trouble_onset(const struct trouble *trouble) {
    return plan_change(trouble) >= 0 ? plan_change(trouble) : trouble->spell->onset.step;
}

void trouble_say_harm(const struct trouble *trouble, struct finding *finding) {
    const struct spell *spell = trouble->spell;
    if (plan_change(trouble) >= 0)
        finding_say(finding, " It began when the plan changed.");
    finding_say_extent(finding, spell);

    for (f8s_gemm_kind gemm = 0; gemm < (f8s_gemm_kind)GEMM_COUNT; gemm++) {
        const char *result = role_name(gemm_shapes[gemm].result);
        const struct spell *harmed = result_spell(trouble->evidence, gemm, GEMM_HARMED);
        const struct spell *hollow = result_spell(trouble->evidence, gemm, HOLLOW);
        if (!(trouble->gemms & 1U << gemm) || trouble->severity == SEVERITY_NOTE)
            continue;
        if (hollow->is_lasting && spells_overlap(hollow, spell))
            finding_say(finding, " %s is %.0f%% zeros.", result, spell_mean(hollow, ZERO_SHARE));
        else if (spells_overlap(harmed, spell) && isfinite(spell_mean(harmed, GEMM_SQNR)))
            finding_say(finding, " %s has %.1f dB.", result, spell_mean(harmed, GEMM_SQNR));
    }
    if (trouble->severity == SEVERITY_NOTE)
        finding_say(finding, " No harm to a result was traced to it.");
}

/* Whether e4m3/tensor would mend something: few bits, or a scale that ignores the data. */
static bool is_worse_than_current(const struct scheme *scheme) {
    if (scheme_is_dense(scheme))
        return false;
    return element_bits(scheme->element) < 8 || scheme->element.exponent_bits < 4 ||
           scheme->element.mantissa_bits < 2 || scheme->scaling == SCALING_NONE ||
           scheme->scaling == SCALING_DELAYED || scheme->epsilon > 0;
}

void trouble_prescribe(const struct trouble *trouble, struct finding *finding) {
    f8s_role role = trouble->place.role;
    struct scheme current;
    if (!role_is_result(role) && is_worse_than_current(&trouble->scheme) &&
        scheme_parse(role == F8S_GRAD_OUTPUT ? "e5m2/tensor" : "e4m3/tensor", &current) == F8S_OK)
        finding_recast(finding, trouble->gemms, &current);
    else
        finding_disable(finding, trouble->gemms);
}
