/* Teaches one FP8 Linear to copy its input. To watch it: FP8SCOPE_DB=run.db ./minimal */
#include <stdio.h>
#include <stdlib.h>

#include <fp8scope/fp8scope.h>

enum { ROWS = 64, WIDTH = 32 };
static float x[ROWS * WIDTH], y[ROWS * WIDTH], dy[ROWS * WIDTH];
static float w[WIDTH * WIDTH], dw[WIDTH * WIDTH];

static void check(f8s_status status) {
    if (status != F8S_OK) {
        fprintf(stderr, "%s\n", f8s_last_error());
        exit(1);
    }
}

int main(void) {
    f8s_context *context;
    f8s_linear *layer;
    f8s_options options = {.size = sizeof options, .recipe = "current"};
    f8s_linear_options shape = {.size = sizeof shape, .in_features = WIDTH, .out_features = WIDTH};
    check(f8s_open(&options, &context));
    check(f8s_linear_create(context, "copy", &shape, &layer));

    f8s_tensor input = f8s_tensor_dense(F8S_FP32, x, ROWS, WIDTH);
    f8s_tensor weight = f8s_tensor_dense(F8S_FP32, w, WIDTH, WIDTH);
    f8s_tensor output = f8s_tensor_dense(F8S_FP32, y, ROWS, WIDTH);
    f8s_tensor grad_output = f8s_tensor_dense(F8S_FP32, dy, ROWS, WIDTH);
    f8s_tensor grad_weight = f8s_tensor_dense(F8S_FP32, dw, WIDTH, WIDTH);

    for (int step = 0; step < 100; step++) {
        for (int i = 0; i < ROWS * WIDTH; i++)
            x[i] = 2 * (float)rand() / (float)RAND_MAX - 1;
        f8s_forward_args forward = {
            .size = sizeof forward, .input = &input, .weight = &weight, .output = &output};
        check(f8s_linear_saved_size(layer, &forward, &forward.saved_size));
        forward.saved = malloc(forward.saved_size); /* the FP8 operands that backward reads */
        check(f8s_linear_forward(layer, &forward));

        float loss = 0;
        for (int i = 0; i < ROWS * WIDTH; i++) {
            dy[i] = (y[i] - x[i]) / ROWS;
            loss += dy[i] * (y[i] - x[i]) / 2;
        }
        f8s_backward_args backward = {.size = sizeof backward,
                                      .grad_output = &grad_output,
                                      .grad_weight = &grad_weight,
                                      .saved = forward.saved,
                                      .saved_size = forward.saved_size};
        check(f8s_linear_backward(layer, &backward));
        free(forward.saved);
        for (int i = 0; i < WIDTH * WIDTH; i++)
            w[i] -= dw[i] / 4;

        check(f8s_log_scalar(context, "loss", loss));
        check(f8s_step(context));
        if (step % 33 == 0)
            printf("step %2d  loss %.4f\n", step, loss);
    }
    check(f8s_close(context));
}
