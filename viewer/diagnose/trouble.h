/* Which casts went badly, and whether that did harm. The rules then say why. */
#pragma once

#include "viewer/diagnose/evidence.h"
#include "viewer/diagnose/finding.h"

/* A cast that went badly for a while. */
struct trouble {
    const struct evidence *evidence;
    struct place place;
    unsigned gemms; /* those that read the cast */
    const struct spell *spell;
    enum severity severity;
    struct scheme scheme; /* `high` if the run did not record it */
    struct scheme_text scheme_name;
};

/* Gives the number of a tensor's troubles: one for each copy, or one for both if they agree. */
int troubles_find(const struct evidence *evidence, f8s_role role,
                  struct trouble troubles[ORIENTATION_COUNT]);

/* The spell's first step, or that of a change of plan since the last sound sample. */
int64_t trouble_onset(const struct trouble *trouble);

/* Says what the trouble cost the GEMMs, and how it began. */
void trouble_say_harm(const struct trouble *trouble, struct finding *finding);

/* The least change that is sure to help: current scaling in 8 bits, or else high precision. */
void trouble_prescribe(const struct trouble *trouble, struct finding *finding);
