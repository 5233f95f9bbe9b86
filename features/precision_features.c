#include "features/builtin.h"

const f8s_feature *const precision_features[] = {NULL};
