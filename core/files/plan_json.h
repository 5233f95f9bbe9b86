/* Recipes and plans as JSON, for the metadata of checkpoints and captures. Schemes are spelled out,
 * so a file means the same after a built-in recipe or the layout of a struct has changed. */
#pragma once

#include "core/recipes/plan.h"

/* The caller frees the text. */
f8s_status recipe_to_json(const struct recipe *recipe, char **text);
f8s_status plan_to_json(const struct plan *plan, char **text);

/* Bad text gives F8S_ERROR_FORMAT. A plan comes back settled, and does not keep originals. */
f8s_status recipe_from_json(const char *text, struct recipe *recipe);
f8s_status plan_from_json(const char *text, struct plan *plan);
