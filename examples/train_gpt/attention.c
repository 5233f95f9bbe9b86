/* Causal multi-head attention. Each head of each sequence is one thread's work. */
#include "layers.h"

#include "vector.h"

static const float score_scale = 0.25F; /* 1 / sqrt(HEAD_WIDTH) */

/* Where one head of one sequence starts in each matrix. */
struct head {
    int64_t query, key, value, weights, output;
};

static struct head head_at(int64_t index, int64_t width, int64_t context) {
    int64_t heads = width / HEAD_WIDTH;
    int64_t token = index / heads * context, column = index % heads * HEAD_WIDTH;
    int64_t query = token * 3 * width + column;
    return (struct head){.query = query,
                         .key = query + width,
                         .value = query + 2 * width,
                         .weights = index * context * context,
                         .output = token * width + column};
}

static void head_forward(struct head head, struct matrix qkv, struct matrix weights,
                         struct matrix output) {
    const float *keys = qkv.value + head.key, *values = qkv.value + head.value;
    for (int64_t now = 0; now < weights.cols; now++) {
        const float *query = qkv.value + head.query + now * qkv.cols;
        float *weight = weights.value + head.weights + now * weights.cols;
        for (int64_t past = 0; past <= now; past++)
            weight[past] = dot(query, keys + past * qkv.cols, HEAD_WIDTH) * score_scale;
        softmax(weight, now + 1);

        float mixed[HEAD_WIDTH] = {0};
        for (int64_t past = 0; past <= now; past++)
            add_scaled(mixed, weight[past], values + past * qkv.cols, HEAD_WIDTH);
        memcpy(output.value + head.output + now * output.cols, mixed, sizeof mixed);
    }
}

static void head_backward(struct head head, struct matrix qkv, struct matrix weights,
                          struct matrix output) {
    for (int64_t now = 0; now < weights.cols; now++) {
        int64_t query_at = head.query + now * qkv.cols, mixed_at = head.output + now * output.cols;
        const float *weight = weights.value + head.weights + now * weights.cols;
        float query[HEAD_WIDTH], grad_mixed[HEAD_WIDTH], grad_query[HEAD_WIDTH] = {0};
        memcpy(query, qkv.value + query_at, sizeof query);
        memcpy(grad_mixed, output.grad + mixed_at, sizeof grad_mixed);

        /* Softmax's gradient subtracts the weighted mean of the weights' gradients: this. */
        float mean = dot(grad_mixed, output.value + mixed_at, HEAD_WIDTH);
        for (int64_t past = 0; past <= now; past++) {
            int64_t key = head.key + past * qkv.cols, value = head.value + past * qkv.cols;
            float grad_weight = dot(grad_mixed, qkv.value + value, HEAD_WIDTH);
            float grad_score = weight[past] * (grad_weight - mean) * score_scale;
            add_scaled(qkv.grad + value, weight[past], grad_mixed, HEAD_WIDTH);
            add_scaled(qkv.grad + key, grad_score, query, HEAD_WIDTH);
            add_scaled(grad_query, grad_score, qkv.value + key, HEAD_WIDTH);
        }
        memcpy(qkv.grad + query_at, grad_query, sizeof grad_query);
    }
}

void attention_forward(struct matrix qkv, struct matrix weights, struct matrix output) {
#pragma omp parallel for
    for (int64_t i = 0; i < weights.rows / weights.cols; i++)
        head_forward(head_at(i, output.cols, weights.cols), qkv, weights, output);
}

void attention_backward(struct matrix qkv, struct matrix weights, struct matrix output) {
    memset(qkv.grad, 0, (size_t)(qkv.rows * qkv.cols) * sizeof(float));
#pragma omp parallel for
    for (int64_t i = 0; i < weights.rows / weights.cols; i++)
        head_backward(head_at(i, output.cols, weights.cols), qkv, weights, output);
}
