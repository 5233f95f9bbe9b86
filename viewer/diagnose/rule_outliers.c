/* One channel sets the scale, and the channels that share the scale underflow. */
#include <math.h>

#include "viewer/diagnose/rules.h"
#include "viewer/render/number.h"

/* A scale that misses the amax by binades is a fault of its own. */
static bool fits(const struct trouble *trouble) {
    const struct spell *spell = trouble->spell;
    if (spell == &evidence_of(trouble->evidence, trouble->place)->spells[OUTLYING])
        return true;
    return spell_mean(spell, CHANNEL_RATIO) > OUTLIER_RATIO &&
           spell_mean(spell, UNDERFLOW_SHARE) > 2 && !(fabs(spell_mean(spell, HEADROOM)) > 3);
}

/* Small blocks would not do: the outlier still ruins its own. */
static f8s_status explain(const struct trouble *trouble, struct finding *finding) {
    const struct tally *channel = &trouble->spell->tallies[TOP_CHANNEL];
    if (channel->count > 0 && channel->least == channel->most)
        finding_say(finding, "Channel %.0f", channel->least);
    else
        finding_say(finding, "The largest channel");
    finding_say(finding, " is %s times the typical one",
                PRETTY(spell_mean(trouble->spell, CHANNEL_RATIO)));
    if (trouble->spell->tallies[UNDERFLOW_SHARE].count)
        finding_say(finding, ", so %.1f%% of the non-zero values underflow in %s",
                    spell_mean(trouble->spell, UNDERFLOW_SHARE), trouble->scheme_name.text);
    finding_say(finding, ".");
    trouble_say_harm(trouble, finding);
    finding_disable(finding, trouble->gemms);
    return F8S_OK;
}

const struct cast_rule outliers_rule = {"outliers", fits, explain};
