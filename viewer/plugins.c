#include "viewer/plugins.h"

#include <stdlib.h>

f8s_status registry_for_call(const struct call *call, struct registry **registry) {
    const char *paths = flag_text(call, "plugins");
    return registry_create(NULL, paths ? paths : getenv("FP8SCOPE_PLUGINS"), registry);
}
