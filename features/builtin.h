/* The features that every config may name. Each is defined in a file of its own. */
#pragma once

#include <fp8scope/feature.h>

/* Each list ends in NULL. */
extern const f8s_feature *const precision_features[];
extern const f8s_feature *const logging_features[];
