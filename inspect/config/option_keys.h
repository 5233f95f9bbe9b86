/* Scheme options as keys of a config: `margin: 2` is the `+margin=2` of core/recipes/scheme_text.h.
 */
#pragma once

#include "core/recipes/scheme_text.h"
#include "inspect/config/levels.h"

/* The options that the levels give, checked, as "+margin=2+history=16"; "" if there are none. */
f8s_status option_keys_read(const struct levels *levels, struct scheme_text *options);
