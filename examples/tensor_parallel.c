/* Two layers split over ranks as in Megatron's MLP: each rank has some of the tokens before and
 * after, and some of the hidden features between. Try
 *
 *     FP8SCOPE_DB=run.db mpirun -n 2 tensor_parallel && fp8scope summary run.db */
#include <stdio.h>
#include <stdlib.h>

#include <fp8scope/mpi.h>

enum { WIDTH = 256, OWN_TOKENS = 128, OWN_HIDDEN = 512 };

static void must(f8s_status status) {
    if (status != F8S_OK) {
        fprintf(stderr, "%s\n", f8s_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static f8s_tensor matrix(int64_t rows, int64_t cols) {
    float *values = malloc((size_t)(rows * cols) * sizeof *values);
    for (int64_t i = 0; values && i < rows * cols; i++)
        values[i] = (float)(i * 7919 % 201 - 100) / 1000;
    return f8s_tensor_dense(F8S_FP32, values, rows, cols);
}

static void forward(f8s_linear *linear, f8s_tensor input, f8s_tensor weight, f8s_tensor output) {
    f8s_forward_args args = {
        .size = sizeof args, .input = &input, .weight = &weight, .output = &output};
    must(f8s_linear_forward(linear, &args));
}

int main(int argc, char **argv) {
    int provided, size;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    f8s_ranks ranks = f8s_ranks_mpi(MPI_COMM_WORLD);
    int64_t all_tokens = (int64_t)size * OWN_TOKENS, all_hidden = (int64_t)size * OWN_HIDDEN;

    f8s_options options = {.size = sizeof options, .recipe = "block", .ranks = &ranks};
    f8s_linear_options widen = {.size = sizeof widen,
                                .flags = F8S_COLUMN_PARALLEL,
                                .in_features = WIDTH,
                                .out_features = all_hidden,
                                .ranks = &ranks};
    f8s_linear_options narrow = {.size = sizeof narrow,
                                 .flags = F8S_ROW_PARALLEL,
                                 .in_features = all_hidden,
                                 .out_features = WIDTH,
                                 .ranks = &ranks};
    f8s_context *context;
    f8s_linear *fc1, *fc2;
    must(f8s_open(&options, &context));
    must(f8s_linear_create(context, "mlp.fc1", &widen, &fc1));
    must(f8s_linear_create(context, "mlp.fc2", &narrow, &fc2));

    f8s_tensor tokens = matrix(OWN_TOKENS, WIDTH), hidden = matrix(all_tokens, OWN_HIDDEN);
    f8s_tensor weight1 = matrix(OWN_HIDDEN, WIDTH), weight2 = matrix(WIDTH, OWN_HIDDEN);
    forward(fc1, tokens, weight1, hidden); /* gathers the tokens as FP8 */
    forward(fc2, hidden, weight2, tokens); /* sums the products, and scatters the tokens again */
    must(f8s_step(context));

    must(f8s_close(context));
    free(tokens.data);
    free(hidden.data);
    free(weight1.data);
    free(weight2.data);
    MPI_Finalize();
    return 0;
}
