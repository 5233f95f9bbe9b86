/* A survey: the pass that finds amaxes which span more than a tile, several in one read. */
#pragma once

#include "kernels/cuda/grid.cuh"

struct survey_goal {
    float *amaxes;  /* zeros, to raise */
    int64_t stride; /* from one line's amax to the next; 0 for one of the whole tensor */
    bool by_columns, hadamard;
};

enum { MAX_GOALS = ORIENTATION_COUNT + 1 };

struct survey {
    matrix source;
    survey_goal goals[MAX_GOALS];
    int goal_count;
    bool finite_only; /* skip Inf as well as NaN */

    /* The device may call it off. */
    probe only_if_due;            /* if it has parts */
    const float *only_while_zero; /* if set */
};

cudaError_t launch_survey(const launcher *on, const survey *plan);
