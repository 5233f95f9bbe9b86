/* `fp8scope check` and `fp8scope features`. */
#include <glob.h>
#include <string.h>

#include "tests/support/check.h"
#include "tests/support/rig.h"
#include "tests/support/sandbox.h"

static const char config[] = "late:\n"
                             "  layers: {layer_types: fc1}\n"
                             "  FakeQuant: {tensors: weight, quant_format: MXFP4, start_step: 5}\n"
                             "  OverrideDtype: {tensors: grad_weight, dtype: bf16}\n"
                             "idle:\n"
                             "  layers: {layer_types: fc3}\n"
                             "  DisableFP8Layer:\n";

static void check_shows_the_plan_and_its_sources(void **state) {
    (void)state;
    write_text("c.yaml", config);
    struct outcome plan =
        FP8SCOPE("check", "c.yaml", "--layers=fc1", "--recipe=block", "--step=5", "--format=csv");
    assert_int_equal(plan.status, 0);
    assert_string_equal(plan.out, "layer,gemm,tensor,scheme,fake,native,source\n"
                                  "fc1,fprop,input,high,0,1,c.yaml:3\n"
                                  "fc1,fprop,weight,e2m1/mx,1,1,c.yaml:3\n"
                                  "fc1,dgrad,grad_output,high,0,1,c.yaml:3\n"
                                  "fc1,dgrad,weight,e2m1/mx,1,1,c.yaml:3\n"
                                  "fc1,wgrad,grad_output,e4m3/1x128,0,0,recipe\n"
                                  "fc1,wgrad,input,e4m3/1x128,0,0,recipe\n"
                                  "fc1,wgrad,grad_weight,bf16,0,0,c.yaml:4\n");
    assert_contains(plan.err, "the section 'idle' matches none");

    plan = FP8SCOPE("check", "c.yaml", "--layers=fc1,fc3", "--format=csv");
    assert_contains(plan.out, "fc1,fprop,weight,e4m3/tensor,0,0,recipe\n");
    assert_contains(plan.out, "fc3,fprop,weight,high,0,1,c.yaml:7\n");
    assert_string_equal(plan.err, "");
}

static void check_takes_layers_and_recipe_from_a_run(void **state) {
    (void)state;
    write_text("c.yaml", config);
    f8s_options options = {.size = sizeof options, .recipe = "mxfp8", .database = "run.db"};
    f8s_context *context;
    assert_ok(f8s_open(&options, &context));
    struct rig rig = rig_create(context, "fc3", 2, 2, 2), other = rig_create(context, "a", 2, 2, 2);
    rig_forward(&rig, 0);
    rig_forward(&other, 0);
    assert_ok(f8s_observe(context, "norm", F8S_OUTPUT, &rig.input));
    assert_ok(f8s_step(context));
    assert_ok(f8s_close(context));
    rig_free(&rig);
    rig_free(&other);

    struct outcome plan = FP8SCOPE("check", "c.yaml", "--db=run.db", "--format=csv");
    assert_int_equal(plan.status, 0);
    assert_contains(plan.out,
                    "fc3,wgrad,input,high,0,1,c.yaml:7\na,fprop,input,e4m3/mx,0,0,recipe\n");
    assert_null(strstr(plan.out, "norm"));
    plan = FP8SCOPE("check", "c.yaml", "--db=run.db", "--recipe=rowwise", "--format=csv");
    assert_contains(plan.out, "a,fprop,input,e4m3/row,");
}

static void check_finds_what_only_a_feature_can(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"s: {CaptureOnAnomaly: {above: 3}}", "c.yaml:1: CaptureOnAnomaly: give `stats` together"},
        {"s: {CaptureOnAnomaly: {stats: mse}}", "c.yaml:1: CaptureOnAnomaly: give `stats`"},
        {"s:\n  DumpTensors: {directory: ''}", "c.yaml:2: DumpTensors: `directory` is empty"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        write_text("c.yaml", cases[i][0]);
        struct outcome outcome = FP8SCOPE("check", "c.yaml");
        assert_int_equal(outcome.status, 2);
        assert_contains(outcome.err, cases[i][1]);
    }
}

static void check_reports_mistakes(void **state) {
    (void)state;
    write_text("c.yaml", "s:\n  \"Fake\\eQuant\": {}\n");
    struct outcome outcome = FP8SCOPE("check", "c.yaml");
    assert_int_equal(outcome.status, 2);
    assert_string_equal(outcome.out, "");
    assert_contains(outcome.err, "c.yaml:2:3: unknown feature or key 'Fake\\x1bQuant'");
    assert_int_equal(FP8SCOPE("check", "absent.yaml").status, 2);
    assert_int_equal(FP8SCOPE("check", "default", "--recipe=fp9").status, 2);
    assert_int_equal(FP8SCOPE("check", "default", "--device=abacus").status, 2);
    assert_int_equal(FP8SCOPE("check", "default").status, 0);
}

static void the_example_configs_load(void **state) {
    (void)state;
    glob_t found;
    assert_int_equal(glob(SOURCE_DIR "/examples/configs/*.yaml", 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        assert_contains(FP8SCOPE("check", found.gl_pathv[i]).err, "is valid");
    globfree(&found);
}

static void features_lists_the_tables(void **state) {
    (void)state;
    assert_contains(FP8SCOPE("features").out, "Formerly DisableFP8GEMM");
    assert_contains(FP8SCOPE("features", "logtensorstats").out, "cur_amax");
    assert_contains(FP8SCOPE("features", "--format=csv").out, "FakeQuant,quant_format,scheme,1,,");
    struct outcome typo = FP8SCOPE("features", "SetRecipie");
    assert_int_equal(typo.status, 2);
    assert_contains(typo.err, "did you mean 'SetRecipe'?");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        sandboxed_test(check_shows_the_plan_and_its_sources),
        sandboxed_test(check_takes_layers_and_recipe_from_a_run),
        sandboxed_test(check_finds_what_only_a_feature_can),
        sandboxed_test(check_reports_mistakes),
        sandboxed_test(the_example_configs_load),
        sandboxed_test(features_lists_the_tables),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
