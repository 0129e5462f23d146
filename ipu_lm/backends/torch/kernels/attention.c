// Attention with dropout. A thread takes one head of one example from start to finish.
//
// `qkv` is [tokens, 3, heads, size], with `bias` yet to be added, and `context` is [tokens, heads,
// size]. Example e has the tokens from starts[e] to starts[e + 1]. `saved` has each example's
// [heads, length, length] weights in turn, negated where they were dropped.
#include <omp.h>

#include "matrices.h"

typedef struct {
    int64_t length;
    int64_t in_qkv, in_bias, in_context, in_saved;  // where it begins in each
} Head;

static Head find_head(int64_t index, const int64_t *starts, int64_t heads, int64_t size) {
    int64_t example = index / heads, head = index % heads, earlier_pairs = 0;
    for (int64_t e = 0; e < example; e++)
        earlier_pairs += (starts[e + 1] - starts[e]) * (starts[e + 1] - starts[e]);
    int64_t start = starts[example], length = starts[example + 1] - start;
    return (Head){length, (start * 3 * heads + head) * size, head * size,
                  (start * heads + head) * size, earlier_pairs * heads + head * length * length};
}

static int64_t longest_of(const int64_t *starts, int64_t examples) {
    int64_t longest = 0;
    for (int64_t e = 0; e < examples; e++)
        if (starts[e + 1] - starts[e] > longest) longest = starts[e + 1] - starts[e];
    return longest;
}

// The floats of scratch memory that each thread needs. They should start at zero, since stale
// denormals beyond a matrix's edge would slow its products.
int64_t attention_scratch(int64_t longest, int64_t size) {
    return room_for(longest, longest) + room_for(size, longest) + 2 * room_for(longest, size);
}

// Turn a row of scores into weights, and zero those that are dropped.
static void softmax(float *scores, int length, float scale, Mask mask, float *saved) {
    float largest = -INFINITY, sum = 0;
    #pragma omp simd reduction(max : largest)
    for (int i = 0; i < length; i++) largest = scores[i] > largest ? scores[i] : largest;
    // Whole vectors are quicker than a last few scalars, and the row has room for them.
    int padded = (length + LANES - 1) / LANES * LANES;
    for (int i = length; i < padded; i++) scores[i] = -INFINITY;
    #pragma omp simd reduction(+ : sum)
    for (int i = 0; i < padded; i++) {
        scores[i] = exp_negative((scores[i] - largest) * scale);
        sum += scores[i];
    }
    float share = 1 / sum;
    #pragma omp simd
    for (int i = 0; i < padded; i++) scores[i] *= is_kept(mask, i) ? share : -share;
    if (saved) memcpy(saved, scores, length * sizeof(float));
    #pragma omp simd
    for (int i = 0; i < padded; i++) scores[i] = scores[i] < 0 ? 0 : scores[i];
}

enum { QUERY, KEY, VALUE };

static inline void load_part(Matrix matrix, int part, Head head, const float *qkv,
                             const float *bias, int64_t width) {
    load(matrix, qkv + head.in_qkv + part * width, 3 * width, bias + head.in_bias + part * width);
}

// `saved` may be null.
void attention_forward(const float *qkv, const float *bias, float *context, float *saved,
                       const int64_t *starts, int64_t examples, int64_t heads, int64_t size,
                       double dropout, int64_t seed, float *scratch) {
    int64_t width = heads * size;
    int64_t scratch_each = attention_scratch(longest_of(starts, examples), size);
    #pragma omp parallel for schedule(dynamic)
    for (int64_t index = 0; index < examples * heads; index++) {
        Head head = find_head(index, starts, heads, size);
        int64_t length = head.length;
        float *next = scratch + omp_get_thread_num() * scratch_each;
        Matrix pairs = take_matrix(&next, length, length);
        Matrix keys = take_matrix(&next, size, length);
        Matrix operand = take_matrix(&next, length, size);
        Matrix result = take_matrix(&next, length, size);

        load_part(operand, QUERY, head, qkv, bias, width);
        load_part(transposed(keys), KEY, head, qkv, bias, width);
        multiply(pairs, operand, keys);
        for (int64_t row = 0; row < length; row++)
            softmax(row_of(pairs, row), length, 1 / sqrtf(size),
                    row_mask(seed, index << 32 | row, dropout),
                    saved ? saved + head.in_saved + row * length : NULL);
        load_part(operand, VALUE, head, qkv, bias, width);
        multiply(result, pairs, operand);
        store(result, kept_scale(dropout), context + head.in_context, width);
    }
}

// Turn a row of the kept weights' gradients into the scores'.
static void softmax_backward(float *gradients, const float *saved, int length) {
    float expected = 0;
    #pragma omp simd reduction(+ : expected)
    for (int i = 0; i < length; i++) {
        gradients[i] *= saved[i] < 0 ? 0 : saved[i];
        expected += gradients[i];
    }
    #pragma omp simd
    for (int i = 0; i < length; i++) gradients[i] -= fabsf(saved[i]) * expected;
}

void attention_backward(const float *qkv, const float *bias, const float *for_context,
                        const float *saved, float *for_qkv, const int64_t *starts, int64_t examples,
                        int64_t heads, int64_t size, double dropout, float *scratch) {
    int64_t width = heads * size;
    float scale = kept_scale(dropout), score_scale = scale / sqrtf(size);
    int64_t scratch_each = attention_scratch(longest_of(starts, examples), size);
    #pragma omp parallel for schedule(dynamic)
    for (int64_t index = 0; index < examples * heads; index++) {
        Head head = find_head(index, starts, heads, size);
        int64_t length = head.length;
        float *for_query = for_qkv + head.in_qkv, *for_key = for_query + width;
        float *for_value = for_key + width;
        const float *weights = saved + head.in_saved;
        float *next = scratch + omp_get_thread_num() * scratch_each;
        Matrix pairs = take_matrix(&next, length, length);
        Matrix values = take_matrix(&next, size, length);
        Matrix operand = take_matrix(&next, length, size);
        Matrix result = take_matrix(&next, length, size);

        for (int64_t row = 0; row < length; row++) {
            const float *in = weights + row * length;
            float *out = row_of(pairs, row);
            #pragma omp simd
            for (int i = 0; i < length; i++) out[i] = in[i] < 0 ? 0 : in[i];
        }
        load(operand, for_context + head.in_context, width, NULL);
        multiply(result, transposed(pairs), operand);
        store(result, scale, for_value, 3 * width);

        load_part(transposed(values), VALUE, head, qkv, bias, width);
        multiply(pairs, operand, values);
        for (int64_t row = 0; row < length; row++)
            softmax_backward(row_of(pairs, row), weights + row * length, length);
        load_part(operand, KEY, head, qkv, bias, width);
        multiply(result, pairs, operand);
        store(result, score_scale, for_query, 3 * width);
        load_part(operand, QUERY, head, qkv, bias, width);
        multiply(result, transposed(pairs), operand);
        store(result, score_scale, for_key, 3 * width);
    }
}
