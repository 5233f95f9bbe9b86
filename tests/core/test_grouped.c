#include <stdio.h>
#include <stdlib.h>

#include "core/recipes/recipe.h"
#include "tests/support/check.h"
#include "tests/support/rig.h"

enum { GROUPS = 4, ROWS = 23, K = 40, N = 9 };
static const int64_t group_rows[GROUPS] = {5, 0, 17, 1};

/* The tensors that span the groups are a rig's; those of each expert are another's. */
struct mixture {
    f8s_grouped *grouped;
    struct rig whole, experts[GROUPS];
    f8s_tensor weights[GROUPS], biases[GROUPS], grad_weights[GROUPS], grad_biases[GROUPS];
    f8s_forward_args forward;
};

static void mixture_create(struct mixture *mixture, const char *recipe) {
    f8s_context *context = open_context(recipe);
    f8s_linear_options options = {.size = sizeof options, .in_features = K, .out_features = N};
    assert_ok(f8s_grouped_create(context, "moe", &options, GROUPS, &mixture->grouped));
    mixture->whole = rig_create(context, NULL, ROWS, K, N);
    for (int g = 0; g < GROUPS; g++) {
        struct rig *expert = &mixture->experts[g];
        *expert = rig_create(context, NULL, group_rows[g], K, N);
        tensor_fill(&expert->bias, (float)g);
        mixture->weights[g] = expert->weight;
        mixture->biases[g] = expert->bias;
        mixture->grad_weights[g] = expert->grad_weight;
        mixture->grad_biases[g] = expert->grad_bias;
    }
    f8s_forward_args *forward = &mixture->forward;
    *forward = (f8s_forward_args){.size = sizeof *forward,
                                  .input = &mixture->whole.input,
                                  .weight = mixture->weights,
                                  .bias = mixture->biases,
                                  .output = &mixture->whole.output};
    assert_ok(f8s_grouped_saved_size(mixture->grouped, forward, group_rows, &forward->saved_size));
    forward->saved = mixture->whole.saved = malloc(forward->saved_size);
    mixture->whole.saved_size = forward->saved_size;
}

static void mixture_free(struct mixture *mixture) {
    f8s_close(mixture->whole.context);
    rig_free(&mixture->whole);
    for (int g = 0; g < GROUPS; g++)
        rig_free(&mixture->experts[g]);
}

static f8s_tensor rows_of(const f8s_tensor *tensor, int64_t first, int64_t count) {
    return f8s_tensor_dense(F8S_FP32, (float *)tensor->data + first * tensor->cols, count,
                            tensor->cols);
}

/* A lone Linear of the group's name has the same random streams too. */
static void compare_with_lone_linear(const struct mixture *mixture, const char *recipe, int g,
                                     int64_t first) {
    char name[32];
    snprintf(name, sizeof name, "moe.gemm_%d", g);
    struct rig lone = rig_create(open_context(recipe), name, group_rows[g], K, N);
    lone.input = rows_of(&mixture->whole.input, first, group_rows[g]);
    lone.grad_output = rows_of(&mixture->whole.grad_output, first, group_rows[g]);
    lone.bias = mixture->biases[g];
    rig_forward(&lone, 0);
    rig_backward(&lone, 0);
    f8s_tensor output = rows_of(&mixture->whole.output, first, group_rows[g]);
    f8s_tensor grad_input = rows_of(&mixture->whole.grad_input, first, group_rows[g]);
    assert_same_bits(&lone.output, &output);
    assert_same_bits(&lone.grad_input, &grad_input);
    assert_same_bits(&lone.grad_weight, &mixture->grad_weights[g]);
    assert_same_bits(&lone.grad_bias, &mixture->grad_biases[g]);
    f8s_close(lone.context);
    rig_free(&lone);
}

static void uneven_and_empty_groups_match_lone_layers(void **state) {
    (void)state;
    for (int i = 0; recipe_builtin_name(i); i++) {
        struct mixture mixture;
        mixture_create(&mixture, recipe_builtin_name(i));
        assert_ok(f8s_grouped_forward(mixture.grouped, &mixture.forward, group_rows));
        f8s_backward_args backward = rig_backward_args(&mixture.whole, 0);
        backward.grad_weight = mixture.grad_weights;
        backward.grad_bias = mixture.grad_biases;
        assert_ok(f8s_grouped_backward(mixture.grouped, &backward, group_rows));
        for (int64_t g = 0, first = 0; g < GROUPS; first += group_rows[g++])
            compare_with_lone_linear(&mixture, recipe_builtin_name(i), (int)g, first);
        assert_true(tensor_at(&mixture.grad_weights[1], N - 1, K - 1) == 0);
        mixture_free(&mixture);
    }
}

static void no_group_runs_unless_all_can(void **state) {
    (void)state;
    struct mixture mixture;
    mixture_create(&mixture, "current");
    assert_refused(f8s_grouped_forward(mixture.grouped, &mixture.forward, (int64_t[]){5, 0, 17, 2}),
                   F8S_ERROR_ARGUMENT, "adds up to 24");
    assert_refused(
        f8s_grouped_forward(mixture.grouped, &mixture.forward, (int64_t[]){5, -1, 17, 2}),
        F8S_ERROR_ARGUMENT, "'moe.gemm_1'");
    mixture.forward.saved_size--;
    assert_refused(f8s_grouped_forward(mixture.grouped, &mixture.forward, group_rows),
                   F8S_ERROR_ARGUMENT, "'moe.gemm_3': `saved`");
    assert_true(isnan(tensor_at(&mixture.whole.output, 0, 0)));
    mixture_free(&mixture);
}

static void a_clash_of_names_leaves_no_group_behind(void **state) {
    (void)state;
    f8s_context *context = open_context(NULL);
    f8s_linear_options options = {.size = sizeof options, .in_features = K, .out_features = N};
    f8s_linear *linear;
    f8s_grouped *grouped;
    assert_ok(f8s_linear_create(context, "moe.gemm_2", &options, &linear));
    assert_refused(f8s_grouped_create(context, "moe", &options, GROUPS, &grouped),
                   F8S_ERROR_ARGUMENT, "already a layer called 'moe.gemm_2'");
    f8s_linear_destroy(linear);
    assert_ok(f8s_grouped_create(context, "moe", &options, GROUPS, &grouped));
    f8s_close(context);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(uneven_and_empty_groups_match_lone_layers),
        cmocka_unit_test(no_group_runs_unless_all_can),
        cmocka_unit_test(a_clash_of_names_leaves_no_group_behind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
