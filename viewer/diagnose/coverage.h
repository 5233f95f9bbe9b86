/* What the rules could not judge, because it was not logged. */
#pragma once

#include "viewer/diagnose/evidence.h"

enum { NEED_COUNT = 8 };

/* For each thing that a rule needs: how many tensors it applies to, and how many lack it. */
struct coverage {
    size_t tensors[NEED_COUNT], lacking[NEED_COUNT];
};

void coverage_add(struct coverage *coverage, const struct evidence *evidence, int64_t last_step);

/* Whether any tensor lacks one of the needs, and the words for it. */
bool coverage_gap(const struct coverage *coverage, int need, char text[MESSAGE_SIZE]);

/* Says what is lacking on stderr. */
void coverage_report(const struct coverage *coverage);
