/* What a layer carries between calls: delayed scales, the weight cache and the recipe. */
#include <stdlib.h>

#include "kernels/portable.h"
#include "tests/support/check.h"
#include "tests/support/rig.h"

#define IDLE NAN

/* Shows a delayed quantizer one amax a step, and checks the scale that each step leaves. */
static void assert_scales(const char *scheme, const float (*steps)[2], size_t count) {
    f8s_context *context = open_context(NULL);
    f8s_quantizer *quantizer;
    f8s_quantized *result;
    assert_ok(f8s_quantizer_create(
        context, "q", &(f8s_quantizer_options){sizeof(f8s_quantizer_options), .rowwise = scheme},
        &quantizer));
    assert_ok(f8s_quantized_create(context, &result));
    for (size_t i = 0; i < count; i++) {
        f8s_tensor seen = f8s_tensor_dense(F8S_FP32, &steps[i][0], 1, 1);
        f8s_tensor zero = f8s_tensor_dense(F8S_FP32, &(float){0}, 1, 1);
        if (!isnan(steps[i][0]))
            assert_ok(f8s_quantize(quantizer, &seen, result));
        assert_ok(f8s_step(context));
        assert_ok(f8s_quantize(quantizer, &zero, result));
        assert_near(*(const float *)copy_in(result, F8S_ROWWISE).scales, 1 / steps[i][1], 0);
    }
    f8s_close(context);
}
#define ASSERT_SCALES(scheme, ...)                         \
    assert_scales(scheme, (const float[][2]){__VA_ARGS__}, \
                  COUNT_OF(((const float[][2]){__VA_ARGS__})))

static void delayed_scales_follow_their_history(void **state) {
    (void)state;
    ASSERT_SCALES("e4m3/delayed", {0, 1}, {-8, 56}, {1, 56}, {16, 28});
    ASSERT_SCALES("e4m3/delayed+history=2", {8, 56}, {1, 56}, {1, 448});
    ASSERT_SCALES("e4m3/delayed+most_recent", {8, 56}, {1, 448});
    ASSERT_SCALES("e5m2/delayed+margin=3", {7, 1024});
}

static void an_unusable_amax_leaves_the_scale_alone(void **state) {
    (void)state;
    ASSERT_SCALES("e4m3/delayed+history=1", {2, 224}, {0, 224}, {INFINITY, 224}, {4, 112});
    ASSERT_SCALES("e4m3/delayed+history=2", {2, 224}, {INFINITY, 224}, {4, 224}, {4, 112});
}

static void history_does_not_age_while_a_layer_is_idle(void **state) {
    (void)state;
    ASSERT_SCALES("e4m3/delayed+history=2", {8, 56}, {1, 56}, {IDLE, 56}, {IDLE, 56}, {IDLE, 56},
                  {IDLE, 56}, {IDLE, 56});
}

static struct rig scalar_rig(const char *recipe) {
    struct rig rig = rig_create(open_context(recipe), "layer", 1, 1, 1);
    tensor_fill(&rig.weight, 1);
    tensor_fill(&rig.grad_output, 1);
    return rig;
}

static float forward_of(struct rig *rig, float input, uint32_t flags) {
    tensor_fill(&rig->input, input);
    rig_forward(rig, flags);
    return tensor_at(&rig->output, 0, 0);
}

/* An input clips at the amax that its scale was made for. */
static float input_range(struct rig *rig) {
    return forward_of(rig, 1e6F, F8S_EVALUATE);
}

static void finish(struct rig *rig) {
    assert_ok(f8s_close(rig->context));
    rig_free(rig);
}

static void use_recipe(struct rig *rig, const char *name) {
    assert_ok(f8s_set_recipe(rig->context, &(f8s_recipe){sizeof(f8s_recipe), .base = name}));
}

static void the_first_step_has_scale_one_unless_seeded(void **state) {
    (void)state;
    struct rig plain = scalar_rig("delayed"), seeded = scalar_rig("delayed+seeded");
    assert_near(forward_of(&plain, 1000, 0), 448, 0);
    assert_near(forward_of(&seeded, 1000, 0), 1000, 1e-6);
    assert_near(forward_of(&seeded, 4000, 0), 1000, 1e-6); /* micro-batches share the scale */
    finish(&plain);
    finish(&seeded);
}

static void a_cached_weight_keeps_its_own_scale(void **state) {
    (void)state;
    struct rig rig = scalar_rig("delayed");
    tensor_fill(&rig.weight, 2);
    assert_near(forward_of(&rig, 1, 0), 2, 0);
    assert_ok(f8s_update_scales(rig.context));
    tensor_fill(&rig.weight, NAN); /* which shows that the cache is what is read */
    assert_near(forward_of(&rig, 1, F8S_WEIGHT_UNCHANGED), 2, 1e-6);
    finish(&rig);
}

static void backward_uses_the_forwards_scale(void **state) {
    (void)state;
    struct rig rig = scalar_rig("delayed+history=1");
    forward_of(&rig, 1, 0);
    assert_ok(f8s_step(rig.context));
    forward_of(&rig, 1, 0);
    f8s_backward_args first = rig_backward_args(&rig, 0);
    void *saved = rig.saved;
    rig.saved = NULL;
    forward_of(&rig, 8, 0);
    assert_ok(f8s_update_scales(rig.context));
    assert_ok(f8s_linear_backward(rig.linear, &first));
    assert_near(tensor_at(&rig.grad_weight, 0, 0), 1, 1e-6);
    free(saved);
    finish(&rig);
}

static void a_cache_is_never_read_unfilled_or_stale(void **state) {
    (void)state;
    const char *const recipes[] = {"current", "block", "mxfp8", "rowwise", "fp32"};
    for (size_t i = 0; i < COUNT_OF(recipes); i++) {
        struct rig rig = scalar_rig(recipes[i]);
        tensor_fill(&rig.input, 1);
        tensor_fill(&rig.weight, 4);
        f8s_forward_args without_gradients = rig_forward_args(&rig, F8S_WEIGHT_UNCHANGED);
        without_gradients.saved = NULL;
        assert_ok(f8s_linear_forward(rig.linear, &without_gradients));
        assert_near(forward_of(&rig, 1, F8S_WEIGHT_UNCHANGED), 4, 1e-6);
        rig_backward(&rig, 0);
        assert_near(tensor_at(&rig.grad_input, 0, 0), 4, 1e-6);

        tensor_fill(&rig.weight, 0);
        forward_of(&rig, 1, 0);
        tensor_fill(&rig.weight, 1);
        forward_of(&rig, 1, F8S_EVALUATE);
        assert_near(forward_of(&rig, 1, F8S_EVALUATE | F8S_WEIGHT_UNCHANGED), 1, 1e-6);
        rig_backward(&rig, 0);
        assert_near(tensor_at(&rig.grad_input, 0, 0), 1, 1e-6);
        finish(&rig);
    }
}

static void scale_input(struct rig *rig, float factor) {
    for (int64_t i = 0; i < rig->input.rows * rig->input.cols; i++)
        ((float *)rig->input.data)[i] *= factor;
}

/* Two micro-batches with an update between them, then each recomputed and run backward. */
static void recomputation_and_evaluation_leave_no_trace(void **state) {
    (void)state;
    const char *recipe = "delayed+history=2+stochastic";
    struct rig plain = rig_create(open_context(recipe), "layer", 5, 16, 4);
    struct rig redone = rig_create(open_context(recipe), "layer", 5, 16, 4);
    const float growth[] = {1, 8, 0.25F};
    for (size_t step = 0; step < COUNT_OF(growth); step++) {
        scale_input(&plain, growth[step]);
        scale_input(&redone, growth[step]);
        for (int micro_batch = 0; micro_batch < 2; micro_batch++) {
            rig_forward(&redone, 0);
            scale_input(&redone, 1024);
            rig_forward(&redone, F8S_EVALUATE);
            scale_input(&redone, 1.0F / 1024);
            assert_ok(f8s_update_scales(redone.context));
        }
        for (int micro_batch = 0; micro_batch < 2; micro_batch++) {
            rig_forward(&plain, 0);
            assert_ok(f8s_update_scales(plain.context));
            rig_forward(&redone, F8S_RECOMPUTE);
            assert_same_bits(&plain.output, &redone.output);
        }
        rig_backward(&plain, 0);
        rig_backward(&redone, 0);
        assert_same_bits(&plain.grad_weight, &redone.grad_weight);
        assert_ok(f8s_step(plain.context));
        assert_ok(f8s_step(redone.context));
    }
    finish(&plain);
    finish(&redone);
}

/* Activation checkpointing: the forwards save nothing, and the recomputations do. */
static void assert_checkpointing_repeats(const char *recipe, uint32_t later_flags) {
    enum { MICRO_BATCHES = 3 };
    struct rig plain = rig_create(open_context(recipe), "layer", 5, 16, 4);
    struct rig redone = rig_create(open_context(recipe), "layer", 5, 16, 4);
    for (int i = 0; i < MICRO_BATCHES; i++) {
        f8s_forward_args args = rig_forward_args(&redone, i > 0 ? later_flags : 0);
        args.saved = later_flags ? NULL : args.saved;
        assert_ok(f8s_linear_forward(redone.linear, &args));
        assert_ok(f8s_update_scales(redone.context));
    }
    for (int i = 0; i < MICRO_BATCHES; i++) {
        rig_forward(&plain, i > 0 ? later_flags : 0);
        assert_ok(f8s_update_scales(plain.context));
        rig_forward(&redone, F8S_RECOMPUTE | F8S_WEIGHT_UNCHANGED);
        assert_same_bits(&plain.output, &redone.output);
    }
    rig_backward(&plain, 0);
    rig_backward(&redone, 0);
    assert_same_bits(&plain.grad_input, &redone.grad_input);
    finish(&plain);
    finish(&redone);
}

static void a_recomputation_gets_the_weight_that_its_forward_had(void **state) {
    (void)state;
    const char *const recipes[] = {"delayed", "block+stochastic"};
    for (size_t i = 0; i < COUNT_OF(recipes); i++) {
        assert_checkpointing_repeats(recipes[i], F8S_WEIGHT_UNCHANGED); /* an earlier cast */
        assert_checkpointing_repeats(recipes[i], 0); /* its own, not the one now cached */
    }
}

static void a_recomputation_can_name_its_forward_while_the_scale_is_remembered(void **state) {
    (void)state;
    struct rig rig = scalar_rig("delayed+most_recent");
    for (int forward = 1; forward <= 40; forward++) {
        forward_of(&rig, (float)forward, 0);
        assert_ok(f8s_update_scales(rig.context));
    }
    f8s_forward_args args = rig_forward_args(&rig, F8S_RECOMPUTE);
    args.repeats = 10;
    assert_ok(f8s_linear_forward(rig.linear, &args));
    assert_near(tensor_at(&rig.output, 0, 0), 9, 1e-6); /* clipped at the amax before it */
    args.repeats = 9;
    assert_refused(f8s_linear_forward(rig.linear, &args), F8S_ERROR_UNSUPPORTED,
                   "more than 31 calls");
    args.repeats = 41;
    assert_refused(f8s_linear_forward(rig.linear, &args), F8S_ERROR_ARGUMENT, "40 forwards");
    finish(&rig);
}

static void a_change_of_recipe_warns_once_and_drops_the_cache(void **state) {
    (void)state;
    struct rig rig = scalar_rig("current");
    use_recipe(&rig, "mxfp4");
    assert_int_equal(warning_count(), 0); /* nothing has run yet */
    tensor_fill(&rig.weight, 1.125F);
    assert_near(forward_of(&rig, 1, 0), 1, 0);
    use_recipe(&rig, "mxfp8");
    use_recipe(&rig, "mxfp8");
    assert_near(forward_of(&rig, 1, F8S_WEIGHT_UNCHANGED), 1.125, 0);
    assert_int_equal(warning_count(), 1);
    assert_contains(last_warning(), "from 'mxfp4' to 'mxfp8'");
    finish(&rig);
}

static void changed_options_take_effect_and_keep_the_newest_amaxes(void **state) {
    (void)state;
    struct rig rig = scalar_rig("delayed+history=4");
    for (int amax = 64; amax >= 4; amax /= 2) {
        forward_of(&rig, (float)amax, 0);
        assert_ok(f8s_step(rig.context));
    }
    assert_near(input_range(&rig), 32, 1e-6);
    use_recipe(&rig, "delayed+history=2+margin=1");
    assert_near(input_range(&rig), 64, 1e-6);
    forward_of(&rig, 1, 0);
    assert_ok(f8s_step(rig.context));
    assert_near(input_range(&rig), 8, 1e-6);
    use_recipe(&rig, "delayed+history=2+most_recent");
    forward_of(&rig, 0.5F, 0);
    assert_ok(f8s_step(rig.context));
    assert_near(input_range(&rig), 0.5, 1e-6);
    finish(&rig);
}

static void a_return_to_delayed_scaling_is_seeded_and_updated(void **state) {
    (void)state;
    struct rig rig = scalar_rig("delayed");
    forward_of(&rig, 1, 0);
    assert_ok(f8s_step(rig.context));
    use_recipe(&rig, "current");
    forward_of(&rig, 1, 0);
    use_recipe(&rig, "delayed");
    assert_near(forward_of(&rig, 1000, 0), 1000, 1e-6);
    forward_of(&rig, 2000, 0);
    assert_ok(f8s_step(rig.context));
    assert_near(input_range(&rig), 2000, 1e-6);
    finish(&rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(delayed_scales_follow_their_history),
        cmocka_unit_test(an_unusable_amax_leaves_the_scale_alone),
        cmocka_unit_test(history_does_not_age_while_a_layer_is_idle),
        cmocka_unit_test(the_first_step_has_scale_one_unless_seeded),
        cmocka_unit_test(a_cached_weight_keeps_its_own_scale),
        cmocka_unit_test(backward_uses_the_forwards_scale),
        cmocka_unit_test(a_cache_is_never_read_unfilled_or_stale),
        cmocka_unit_test(recomputation_and_evaluation_leave_no_trace),
        cmocka_unit_test(a_recomputation_gets_the_weight_that_its_forward_had),
        cmocka_unit_test(a_recomputation_can_name_its_forward_while_the_scale_is_remembered),
        cmocka_unit_test(a_change_of_recipe_warns_once_and_drops_the_cache),
        cmocka_unit_test(changed_options_take_effect_and_keep_the_newest_amaxes),
        cmocka_unit_test(a_return_to_delayed_scaling_is_seeded_and_updated),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
