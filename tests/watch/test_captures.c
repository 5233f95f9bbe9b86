/* CaptureOnAnomaly: its events, its limits, and replaying what it wrote. */
#include <unistd.h>

#include "tests/support/stored.h"
#include "tests/watch/fixture.h"

enum { T = 32, K = 48, N = 16 };

static const char *events(void) {
    return rows_of("SELECT step, layer, tensor, kind FROM events WHERE kind != 'partial'");
}

static void the_event_tells_making_from_receiving(void **state) {
    (void)state;
    f8s_context *context = open_watched("bf16", "s: {CaptureOnAnomaly: {}}");
    struct rig first = rig_create(context, "first", T, K, K);
    struct rig second = rig_create(context, "second", T, K, N);
    second.input = first.output;
    for (int step = 0; step < 3; step++) {
        if (step == 1)
            floats(&first.input)[0] = floats(&first.weight)[0] = 1e30F;
        rig_forward(&first, 0);
        rig_forward(&second, 0);
        assert_ok(f8s_step(context));
    }
    rig_free(&first);
    finish(&second);
    assert_string_equal(events(), "1|first|output|nonfinite_made\n1|first|output|capture\n"
                                  "1|second|input|nonfinite_received\n1|second|input|capture\n");
    assert_contains(warnings(), "captures/rank_0/iter_000001/first_forward_0.safetensors");
}

static void a_result_blames_the_operand_that_spoiled_it(void **state) {
    (void)state;
    const char *config = "s: {CaptureOnAnomaly: {tensors: [output, grad_weight], max_captures: 0}}";
    struct rig rig = rig_create(open_watched("current", config), "fc", T, K, N);
    floats(&rig.bias)[1] = NAN;
    floats(&rig.grad_output)[1] = NAN;
    train_step(&rig);
    finish(&rig);
    assert_string_equal(rows_of("SELECT message FROM events"),
                        "output has 32 NaN or Inf value(s), which the layer received in its bias\n"
                        "grad_weight has 48 NaN or Inf value(s), which the layer received in its "
                        "grad_output\n");
    assert_int_equal(access("captures", F_OK), -1);
}

static void an_accumulated_result_may_have_been_spoiled_before(void **state) {
    (void)state;
    const char *config = "s: {CaptureOnAnomaly: {max_captures: 0}}";
    struct rig rig = rig_create(open_watched("current", config), "fc", T, K, N);
    rig_forward(&rig, 0);
    rig_backward(&rig, F8S_ACCUMULATE_GRAD_WEIGHT);
    finish(&rig);
    assert_contains(rows_of("SELECT message FROM events WHERE tensor = 'grad_weight'"),
                    "unless the buffer that it adds to had them already");
}

static void a_threshold_fires_each_time_that_it_is_crossed(void **state) {
    (void)state;
    const char *config = "s: {CaptureOnAnomaly: {tensors: input, stats: sqnr_db, below: 20,\n"
                         "                       max_captures: 1}}";
    struct rig rig = rig_create(open_watched("delayed+history=1", config), "fc", T, K, N);
    static const float peaks[] = {4, 4, 400, 4e4F, 4e4F, 4e6F};
    for (size_t step = 0; step < sizeof peaks / sizeof *peaks; step++) {
        floats(&rig.input)[0] = peaks[step];
        train_step(&rig);
    }
    finish(&rig);
    assert_string_equal(rows_of("SELECT step, kind FROM events WHERE kind NOT LIKE 'scale%%'"),
                        "2|threshold\n2|capture\n5|threshold\n");
}

static void the_limit_on_bytes_holds(void **state) {
    (void)state;
    const char *config = "s: {CaptureOnAnomaly: {max_bytes: 1000}}";
    struct rig rig = rig_create(open_watched("current", config), "fc", T, K, N);
    floats(&rig.weight)[0] = NAN;
    rig_forward(&rig, 0);
    finish(&rig);
    assert_string_equal(events(), "0|fc|weight|nonfinite_received\n0|fc|weight|capture_failed\n");
    assert_contains(warnings(), "max_bytes");
    assert_int_equal(access("captures", F_OK), -1);
}

static void a_bound_needs_a_statistic(void **state) {
    (void)state;
    f8s_context *context = open_watched(NULL, "s: {CaptureOnAnomaly: {above: 3}}");
    f8s_linear_options options = {.size = sizeof options, .in_features = K, .out_features = N};
    f8s_linear *linear;
    assert_refused(f8s_linear_create(context, "fc", &options, &linear), F8S_ERROR_CONFIG,
                   "config.yaml:1: CaptureOnAnomaly");
    assert_ok(f8s_close(context));
}

static void assert_file_holds(const char *path, const char *name, const f8s_tensor *tensor) {
    char form[32];
    snprintf(form, sizeof form, "F32[%d,%d]", (int)tensor->rows, (int)tensor->cols);
    struct safetensors *file = open_tensors(path);
    assert_memory_equal(tensor_data(file, name, form), tensor->data,
                        (size_t)(tensor->rows * tensor->cols) * sizeof(float));
    safetensors_close(file);
}

/* Delayed scales, random streams and an edited plan must all come back. */
static void replay_gives_the_same_bits(void **state) {
    (void)state;
    static const char *const recipes[] = {"delayed", "nvfp4", "delayed+stochastic"};
    const char *path = "captures/rank_0/iter_000003/fc_backward_1.safetensors";
    for (size_t i = 0; i < sizeof recipes / sizeof *recipes; i++) {
        f8s_options options = watched_options(
            recipes[i], "s:\n  FakeQuant: {gemms: fprop, tensors: weight, quant_format: e2m1/mx}\n"
                        "  CaptureOnAnomaly: {tensors: gradient, stats: cur_amax, above: 50}\n");
        options.seed = UINT64_MAX - 5;
        f8s_context *context;
        assert_ok(f8s_open(&options, &context));
        struct rig rig = rig_create(context, "fc", T, K, N);
        for (int step = 0; step < 3; step++)
            train_step(&rig);
        for (int micro_batch = 0; micro_batch < 2; micro_batch++) {
            floats(&rig.grad_output)[0] = 60 * (float)micro_batch;
            rig_forward(&rig, 0);
            rig_backward(&rig, 0);
        }
        assert_ok(f8s_close(context));
        struct outcome replay = FP8SCOPE("replay", path, "-o", "out.safetensors");
        assert_int_equal(replay.status, 0);
        assert_file_holds(path, "grad_input", &rig.grad_input);
        assert_file_holds("out.safetensors", "output", &rig.output);
        assert_file_holds("out.safetensors", "grad_input", &rig.grad_input);
        assert_file_holds("out.safetensors", "grad_weight", &rig.grad_weight);
        rig_free(&rig);
    }
}

/* Each forward has other scales and random bits, the second takes the weight from the first, and
 * the backward that is captured is the second's, though it runs first. */
static void replay_casts_each_operand_as_its_own_forward_did(void **state) {
    (void)state;
    const char *config = "s: {CaptureOnAnomaly: {tensors: [output, gradient], stats: cur_amax,\n"
                         "                       above: 50}}";
    struct rig rig = rig_create(open_watched("delayed+stochastic", config), "fc", T, K, N);
    train_step(&rig);
    floats(&rig.weight)[0] = 7;
    floats(&rig.input)[1] = 6;
    rig_forward(&rig, 0);
    assert_ok(f8s_update_scales(rig.context));
    floats(&rig.input)[1] = 9;
    floats(&rig.bias)[0] = floats(&rig.grad_output)[0] = 100;
    rig_forward(&rig, F8S_WEIGHT_UNCHANGED);
    assert_ok(f8s_update_scales(rig.context));
    rig_backward(&rig, 0);
    assert_ok(f8s_close(rig.context));

    const char *forward = "captures/rank_0/iter_000001/fc_forward_1.safetensors";
    const char *backward = "captures/rank_0/iter_000001/fc_backward_0.safetensors";
    assert_int_equal(FP8SCOPE("replay", forward, "-o", "out.safetensors").status, 0);
    assert_file_holds("out.safetensors", "output", &rig.output);
    assert_int_equal(FP8SCOPE("replay", backward, "-o", "out.safetensors").status, 0);
    assert_file_holds("out.safetensors", "grad_input", &rig.grad_input);
    assert_file_holds("out.safetensors", "grad_weight", &rig.grad_weight);
    rig_free(&rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        sandboxed_test(the_event_tells_making_from_receiving),
        sandboxed_test(a_result_blames_the_operand_that_spoiled_it),
        sandboxed_test(an_accumulated_result_may_have_been_spoiled_before),
        sandboxed_test(a_threshold_fires_each_time_that_it_is_crossed),
        sandboxed_test(the_limit_on_bytes_holds),
        sandboxed_test(a_bound_needs_a_statistic),
        sandboxed_test(replay_gives_the_same_bits),
        sandboxed_test(replay_casts_each_operand_as_its_own_forward_did),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
