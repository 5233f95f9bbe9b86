#include "inspect/config.h"

const char builtin_config[] = "";
