/* Puts the parts together. */
#include "core/abi.h"
#include "core/context.h"

f8s_status f8s_open(const f8s_options *given, f8s_context **context) {
    if (!context)
        return FAIL(F8S_ERROR_ARGUMENT, "f8s_open: `context` is NULL");
    *context = NULL;
    f8s_options options = {.size = sizeof options};
    if (given)
        TRY(struct_import(&options, sizeof options, given, "f8s_options"));
    return context_create(&options, context);
}
