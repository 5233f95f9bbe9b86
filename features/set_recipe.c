/* SetRecipe: another recipe, or other options, for some layers. */
#include <fp8scope/feature.h>

static const f8s_parameter recipe = {
    .size = sizeof(f8s_parameter),
    .type = F8S_PARAMETER_RECIPE,
    .name = "recipe",
    .help = "a recipe, such as bf16, delayed, block or mxfp8",
};

static const f8s_parameter *const parameters[] = {&recipe, NULL};

static f8s_status plan(const f8s_site *site) {
    return site->services->set_recipe(site, site->services->text(site, recipe.name, 0));
}

const f8s_feature set_recipe_feature = {
    .size = sizeof(f8s_feature),
    .scope = F8S_SCOPE_LAYER,
    .name = "SetRecipe",
    .help = "Gives a layer another recipe, which the other features then edit",
    .parameters = parameters,
    .plan = plan,
};
