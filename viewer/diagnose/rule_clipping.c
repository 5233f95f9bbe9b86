/* Values lie beyond the range of a cast whose scale does not come from them. */
#include <math.h>

#include "viewer/diagnose/rules.h"
#include "viewer/render/number.h"

static bool fits(const struct trouble *trouble) {
    return spell_mean(trouble->spell, OVERFLOW_SHARE) > 1 ||
           spell_mean(trouble->spell, HEADROOM) < -1;
}

static f8s_status explain(const struct trouble *trouble, struct finding *finding) {
    const struct tally *headroom = &trouble->spell->tallies[HEADROOM];
    finding_say(finding, "%s clips", trouble->scheme_name.text);
    if (trouble->spell->tallies[OVERFLOW_SHARE].count)
        finding_say(finding, " %s%% of", PRETTY(spell_mean(trouble->spell, OVERFLOW_SHARE)));
    finding_say(finding, " the values");
    if (headroom->count)
        finding_say(finding, ", which reach %s times its limit", PRETTY(exp2(-headroom->least)));
    finding_say(finding, ".");
    trouble_say_harm(trouble, finding);
    trouble_prescribe(trouble, finding);
    return F8S_OK;
}

const struct cast_rule clipping_rule = {"clipping", fits, explain};
