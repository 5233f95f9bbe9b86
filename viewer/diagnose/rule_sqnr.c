/* Noise with no narrower cause: in a cast, or in the result of a GEMM whose casts look sound. */
#include <math.h>

#include "viewer/diagnose/rules.h"

static void say_fall(const struct spell *spell, enum measure sqnr, struct finding *finding) {
    if (spell->usual > spell_mean(spell, sqnr) + 3)
        finding_say(finding, ", down from %.1f dB", spell->usual);
    finding_say(finding, ".");
}

static bool fits(const struct trouble *trouble) {
    (void)trouble;
    return true;
}

static f8s_status explain(const struct trouble *trouble, struct finding *finding) {
    finding_say(finding, "The cast to %s has an SQNR of %.1f dB", trouble->scheme_name.text,
                spell_mean(trouble->spell, CAST_SQNR));
    say_fall(trouble->spell, CAST_SQNR, finding);
    trouble_say_harm(trouble, finding);
    trouble_prescribe(trouble, finding);
    return F8S_OK;
}

const struct cast_rule cast_sqnr_rule = {"cast_sqnr", fits, explain};

bool gemm_sqnr_rule(const struct evidence *evidence, f8s_role role, unsigned unexplained,
                    struct finding *finding) {
    const struct spell *harmed = tensor_spell(evidence, role, GEMM_HARMED);
    const struct spell *spell =
        harmed->is_lasting ? harmed : tensor_spell(evidence, role, GEMM_STRAINED);
    if (!spell->is_lasting || !(unexplained & 1U << gemm_making(role)))
        return false;
    *finding = finding_at(evidence, role, spell, "gemm_sqnr",
                          spell == harmed ? SEVERITY_WARNING : SEVERITY_NOTE);
    finding_say(finding, "Against unquantized operands, the result has an SQNR of %.1f dB",
                spell_mean(spell, GEMM_SQNR));
    say_fall(spell, GEMM_SQNR, finding);
    finding_say_extent(finding, spell);
    finding_disable(finding, 1U << gemm_making(role));
    return true;
}
