/* Judges a whole run, reading each series once. */
#pragma once

#include "viewer/diagnose/coverage.h"
#include "viewer/diagnose/finding.h"

struct diagnosis {
    finding_list findings; /* likeliest cause first; their layers' names last as long as the run */
    size_t warning_count;  /* of warnings and errors, which come before the notes */
    struct coverage coverage;
};

/* Free the diagnosis even after a failure. */
f8s_status diagnosis_make(struct diagnosis *diagnosis, const struct run *run);
void diagnosis_free(struct diagnosis *diagnosis);
