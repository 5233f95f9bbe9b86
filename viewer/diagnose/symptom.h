/* What can be wrong with one sample. Rules explain spells of these. */
#pragma once

#include "viewer/diagnose/spell.h"

enum symptom_kind {
    NONFINITE,
    CAST_HARMED,   /* the cast's error rivals its signal, or has leapt */
    CAST_FLUSHED,  /* its underflow has leapt */
    CAST_OVERRUN,  /* the tensor has leapt far beyond the cast's range */
    CAST_STRAINED, /* worse than a textbook cast, as healthy runs often are */
    OUTLYING,      /* one channel dwarfs the others */
    GEMM_HARMED,
    GEMM_STRAINED,
    GEMM_BIASED,
    HOLLOW,   /* mostly zeros */
    VANISHED, /* all zeros, or far smaller than it was */
    SYMPTOM_COUNT
};

enum { OUTLIER_RATIO = 100 }; /* of a channel's amax to the typical channel's */

struct symptom {
    enum measure measure; /* a sample without it is not judged */
    bool is_instant;      /* one sample is a lasting spell */
    /* `usual` is as tracker_usual() gives it, so any comparison with it is false at first. */
    bool (*shows)(const double *values, double usual);
};
extern const struct symptom symptoms[SYMPTOM_COUNT];
