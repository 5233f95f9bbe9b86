/* Values that are not zero become zero. */
#include <math.h>

#include "viewer/diagnose/rules.h"
#include "viewer/render/number.h"

static bool fits(const struct trouble *trouble) {
    return spell_mean(trouble->spell, UNDERFLOW_SHARE) > 2;
}

static f8s_status explain(const struct trouble *trouble, struct finding *finding) {
    double headroom = spell_mean(trouble->spell, HEADROOM);
    finding_say(finding, "%.1f%% of the non-zero values underflow in %s",
                spell_mean(trouble->spell, UNDERFLOW_SHARE), trouble->scheme_name.text);
    if (headroom > 3)
        finding_say(finding, ", whose limit is %s times the amax", PRETTY(exp2(headroom)));
    finding_say(finding, ".");
    trouble_say_harm(trouble, finding);
    trouble_prescribe(trouble, finding);
    return F8S_OK;
}

const struct cast_rule underflow_rule = {"underflow", fits, explain};
