/* Bad calls give a status and a message that names the cause, and change nothing. */
#include <stdlib.h>

#include "kernels/portable.h"
#include "tests/support/check.h"
#include "tests/support/rig.h"

static void refuse_forward(struct rig *rig, const f8s_forward_args *args, const char *words) {
    assert_refused(f8s_linear_forward(rig->linear, args), F8S_ERROR_ARGUMENT, words);
    assert_contains(f8s_last_error(), "layer 'fc1': ");
}

/* Tries a forward with one field of one of its tensors spoiled. */
#define REFUSE_WITH(tensor, field, value, words) \
    do {                                         \
        f8s_tensor good = rig.tensor;            \
        rig.tensor.field = value;                \
        refuse_forward(&rig, &args, words);      \
        rig.tensor = good;                       \
    } while (0)

static void a_bad_forward_changes_no_state(void **state) {
    (void)state;
    struct rig rig = rig_create(open_context("delayed+stochastic"), "fc1", 4, 8, 2);
    struct rig untouched = rig_create(open_context("delayed+stochastic"), "fc1", 4, 8, 2);
    float first = tensor_at(&rig.input, 0, 0);
    *(float *)rig.input.data = 1e6F; /* which would wreck the scale, if it were recorded */
    f8s_forward_args args = rig_forward_args(&rig, 0);
    REFUSE_WITH(input, cols, 7, "input is [4, 7], but must be [4, 8]");
    REFUSE_WITH(input, rows, -1, "impossible shape");
    REFUSE_WITH(input, rows, INT64_MAX, "impossible shape");
    REFUSE_WITH(input, dtype, 9, "input has dtype 9");
    REFUSE_WITH(input, size, 0, "set `size`");
    REFUSE_WITH(weight, data, NULL, "weight has elements, but its data is NULL");
    REFUSE_WITH(weight, data, (char *)rig.memory + 1, "not aligned");
    REFUSE_WITH(weight, row_stride, 3, "row_stride of 3");
    REFUSE_WITH(bias, cols, 3, "bias is [1, 3], but must be [1, 2]");
    REFUSE_WITH(output, rows, 5, "output is [5, 2], but must be [4, 2]");
    REFUSE_WITH(output, data, rig.input.data, "output overlaps input");
    args.saved_size--;
    refuse_forward(&rig, &args, "f8s_linear_saved_size");
    args.saved_size++;
    args.flags = 64;
    refuse_forward(&rig, &args, "unknown flags 0x40");
    args.weight = NULL;
    refuse_forward(&rig, &args, "weight is NULL");
    assert_true(isnan(tensor_at(&rig.output, 0, 0)));

    *(float *)rig.input.data = first;
    for (int step = 0; step < 2; step++) {
        rig_forward(&rig, 0);
        rig_forward(&untouched, 0);
        assert_same_bits(&rig.output, &untouched.output);
        assert_ok(f8s_step(rig.context));
        assert_ok(f8s_step(untouched.context));
    }
    f8s_close(rig.context);
    f8s_close(untouched.context);
    rig_free(&rig);
    rig_free(&untouched);
}

static void backward_knows_its_own_saved_bytes(void **state) {
    (void)state;
    f8s_context *context = open_context(NULL);
    struct rig rig = rig_create(context, "fc1", 4, 8, 2),
               other = rig_create(context, "fc2", 4, 8, 2);
    rig_forward(&rig, 0);
    f8s_backward_args args = rig_backward_args(&rig, 0);
    assert_refused(f8s_linear_backward(other.linear, &args), F8S_ERROR_ARGUMENT, "another layer");
    rig.grad_output.rows = rig.grad_input.rows = 3;
    assert_refused(f8s_linear_backward(rig.linear, &args), F8S_ERROR_ARGUMENT,
                   "saved forward had 4");
    ((char *)rig.saved)[200] ^= 1;
    assert_refused(f8s_linear_backward(rig.linear, &args), F8S_ERROR_ARGUMENT,
                   "does not hold what a forward saved");
    args.saved = NULL;
    assert_refused(f8s_linear_backward(rig.linear, &args), F8S_ERROR_ARGUMENT, "`saved` is NULL");
    assert_true(isnan(tensor_at(&rig.grad_weight, 0, 0)));
    f8s_close(context);
    rig_free(&rig);
    rig_free(&other);
}

static void columns_of_one_buffer_do_not_count_as_overlapping(void **state) {
    (void)state;
    struct rig rig = rig_create(open_context("fp32"), "fc1", 2, 2, 1);
    float wide[2][3] = {{1, 2, NAN}, {3, 4, NAN}};
    tensor_fill(&rig.weight, 1);
    rig.input.data = &wide[0][0];
    rig.output.data = &wide[0][2];
    rig.input.row_stride = rig.output.row_stride = 3;
    rig_forward(&rig, 0);
    assert_true(wide[0][2] == 3 && wide[1][2] == 7);
    f8s_forward_args args = rig_forward_args(&rig, 0);
    REFUSE_WITH(output, data, &wide[0][1], "overlaps");
    f8s_close(rig.context);
    rig_free(&rig);
}

static void structs_of_other_releases_are_understood_or_refused(void **state) {
    (void)state;
    f8s_context *context;
    f8s_options older = {.size = offsetof(f8s_options, device),
                         .flags = F8S_IGNORE_ENVIRONMENT,
                         .device = "never read"};
    assert_ok(f8s_open(&older, &context));
    f8s_close(context);
    older.size = sizeof(f8s_options *);
    assert_refused(f8s_open(&older, &context), F8S_ERROR_ARGUMENT, "sizeof of the struct");
    struct {
        f8s_options known;
        uint64_t unknown;
    } newer = {{.size = sizeof newer, .flags = F8S_IGNORE_ENVIRONMENT}, 0};
    assert_ok(f8s_open(&newer.known, &context));
    f8s_close(context);
    newer.unknown = 1;
    assert_refused(f8s_open(&newer.known, &context), F8S_ERROR_ARGUMENT, "use a newer library");
    assert_null(context);
}

static void a_context_says_why_it_did_not_open(void **state) {
    (void)state;
    f8s_context *context;
    assert_refused(f8s_open(&(f8s_options){sizeof(f8s_options), .recipe = "curent"}, &context),
                   F8S_ERROR_ARGUMENT, "did you mean 'current'");
    assert_refused(f8s_open(&(f8s_options){sizeof(f8s_options), .device = "tpu"}, &context),
                   F8S_ERROR_DEVICE, "unknown device 'tpu'");
    setenv("FP8SCOPE_START_STEP", "soon", 1);
    assert_refused(f8s_open(NULL, &context), F8S_ERROR_CONFIG, "FP8SCOPE_START_STEP is 'soon'");
    setenv("FP8SCOPE_START_STEP", "500", 1);
    assert_ok(f8s_open(NULL, &context));
    assert_int_equal(f8s_get_step(context), 500);
    assert_refused(f8s_set_step(context, -1), F8S_ERROR_ARGUMENT, "not a step's number");
    f8s_close(context);
    unsetenv("FP8SCOPE_START_STEP");
}

static void no_call_trusts_a_null_handle(void **state) {
    (void)state;
    f8s_linear *linear;
    f8s_grouped *grouped;
    f8s_quantizer *quantizer;
    f8s_quantized *quantized;
    const f8s_status statuses[] = {
        f8s_open(NULL, NULL),
        f8s_step(NULL),
        f8s_update_scales(NULL),
        f8s_set_step(NULL, 0),
        f8s_set_stream(NULL, NULL),
        f8s_set_recipe(NULL, NULL),
        f8s_flush(NULL),
        f8s_log_scalar(NULL, "loss", 0),
        f8s_observe(NULL, "x", F8S_INPUT, NULL),
        f8s_linear_create(NULL, NULL, NULL, &linear),
        f8s_linear_saved_size(NULL, NULL, NULL),
        f8s_linear_forward(NULL, NULL),
        f8s_linear_backward(NULL, NULL),
        f8s_grouped_create(NULL, "g", NULL, 1, &grouped),
        f8s_grouped_saved_size(NULL, NULL, NULL, NULL),
        f8s_grouped_forward(NULL, NULL, NULL),
        f8s_grouped_backward(NULL, NULL, NULL),
        f8s_quantizer_create(NULL, NULL, NULL, &quantizer),
        f8s_quantized_create(NULL, &quantized),
        f8s_quantize(NULL, NULL, NULL),
        f8s_dequantize(NULL, F8S_ROWWISE, NULL),
        f8s_quantized_set_layout(NULL, F8S_COMPACT),
        f8s_quantized_get(NULL, F8S_ROWWISE, NULL),
        f8s_quantized_set(NULL, NULL, NULL),
        f8s_gemm(NULL, NULL),
    };
    for (size_t i = 0; i < COUNT_OF(statuses); i++)
        assert_int_equal(statuses[i], F8S_ERROR_ARGUMENT);
    assert_ok(f8s_close(NULL));
}

static void tensors_stay_in_their_context_and_names_with_their_layer(void **state) {
    (void)state;
    struct rig rig = rig_create(open_context(NULL), "fc1", 4, 8, 2);
    f8s_context *other = open_context(NULL);
    assert_refused(f8s_observe(rig.context, "fc1", F8S_OUTPUT, &rig.input), F8S_ERROR_ARGUMENT,
                   "choose another name");
    f8s_forward_args args = rig_forward_args(&rig, 0);
    rig.input = f8s_tensor_quantized(quantize_as(other, &rig.input, "e4m3", NULL, F8S_COMPACT));
    refuse_forward(&rig, &args, "input belongs to another context");
    assert_ok(f8s_quantized_create(rig.context, &rig.input.quantized));
    refuse_forward(&rig, &args, "nothing has been written");
    f8s_close(other);
    f8s_close(rig.context);
    rig_free(&rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_forward_changes_no_state),
        cmocka_unit_test(backward_knows_its_own_saved_bytes),
        cmocka_unit_test(columns_of_one_buffer_do_not_count_as_overlapping),
        cmocka_unit_test(structs_of_other_releases_are_understood_or_refused),
        cmocka_unit_test(a_context_says_why_it_did_not_open),
        cmocka_unit_test(no_call_trusts_a_null_handle),
        cmocka_unit_test(tensors_stay_in_their_context_and_names_with_their_layer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
