#pragma once

#include <fp8scope/context.h>

/* As f8s_open, but a `run` that is not NULL names the run whatever FP8SCOPE_RUN says. */
f8s_status context_open(const f8s_options *options, const char *run, f8s_context **context);
