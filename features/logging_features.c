#include "features/builtin.h"

const f8s_feature *const logging_features[] = {NULL};
