// Attention with dropout, in which each query sees one interval of the keys.
//
// Tensors are [rows, heads, length, size], and keys and values may have fewer heads. `intervals` is
// int64 [rows, queries, 2]. `groups` is int64 [groups, 5]: the queries that share keys, such as one
// example's. A task takes one head of one group, a block of queries at a time. The backward pass
// computes the weights again, so memory is linear in the length.
#include "matrices.h"

enum { BLOCK = 32 };  // queries

typedef struct {
    int64_t row, first_query, end_query, first_key, end_key;
} Group;
typedef struct {
    int64_t first, end;
} Interval;

typedef struct {
    const Tensor *query, *key, *value, *intervals, *groups;
    double scale, dropout;
    int64_t seed;
    const Tensor *scratch;  // [threads, floats]
    const Tensor *context;  // or its gradient
    const Tensor *for_query, *for_key, *for_value;
} Attention;

// One head of one group.
typedef struct {
    Group group;
    int64_t index, head, key_head, queries, keys;
    const Interval *intervals;
    float *scratch;
} Head;

static Head find_head(const Attention *job, int64_t index, int64_t thread) {
    int64_t heads = job->query->sizes[1], head = index % heads;
    Group group = ((Group *)job->groups->data)[index / heads];
    const Interval *intervals = job->intervals->data;
    return (Head){group,
                  index,
                  head,
                  head / (heads / job->key->sizes[1]),
                  group.end_query - group.first_query,
                  group.end_key - group.first_key,
                  intervals + group.row * job->query->sizes[2] + group.first_query,
                  address(job->scratch, thread * job->scratch->steps[0])};
}

// The arguments of `load` and `store` for a head's rows from `position` on.
#define AT(tensor, row, head, position)                                                            \
    *tensor, (row) * tensor->steps[0] + (head) * tensor->steps[1] + (position) * tensor->steps[2], \
        tensor->steps[2]
#define QUERIES(tensor) AT(tensor, h.group.row, h.head, h.group.first_query + first)
#define KEYS(tensor, head) AT(tensor, h.group.row, head, h.group.first_key)

// The floats of scratch memory that each thread needs. They should start at zero, since stale
// denormals beyond a matrix's edge would slow its products.
int64_t attention_scratch(int64_t keys, int64_t size) {
    return 2 * (BLOCK + rounded_up(size, LANES)) * row_room(keys) +
           3 * (BLOCK + rounded_up(keys, LANES)) * row_room(size);
}

// The keys of its group that any query of a block sees, from a whole vector on.
static Interval keys_seen(Head h, int64_t first, int64_t count) {
    Interval all = {h.group.end_key, h.group.first_key};
    for (const Interval *own = h.intervals + first; own < h.intervals + first + count; own++)
        if (own->first < own->end)
            all = (Interval){smaller(all.first, own->first), larger(all.end, own->end)};
    if (all.first >= all.end) return (Interval){0, 0};
    return (Interval){(all.first - h.group.first_key) / LANES * LANES, all.end - h.group.first_key};
}

// Turn scores into weights, which are zero outside `seen` and negated where they are dropped.
// Whole vectors are quicker than a last few scalars, so `length` is a multiple of LANES.
static void softmax(float *scores, int length, Interval seen, float scale, Mask mask,
                    int first_key) {
    int first = seen.first, end = seen.end;
    float largest = -INFINITY, sum = 0;
    #pragma omp simd reduction(max : largest)
    for (int i = 0; i < length; i++) {
        scores[i] = (i >= first) & (i < end) ? scores[i] : -INFINITY;
        largest = scores[i] > largest ? scores[i] : largest;
    }
    if (first >= end) largest = 0;
    #pragma omp simd reduction(+ : sum)
    for (int i = 0; i < length; i++) {
        scores[i] = exp_negative((scores[i] - largest) * scale);
        sum += scores[i];
    }
    float share = first < end ? 1 / sum : 0;
    if (mask.threshold) {
        #pragma omp simd
        for (int i = 0; i < length; i++) scores[i] *= is_kept(mask, first_key + i) ? share : -share;
    } else {
        for (int i = 0; i < length; i += LANES) *(Vector *)(scores + i) *= share;
    }
}

// Fill `weights` for the block of `queries` at `first`, over the keys from `first_key` on.
static void weigh(const Attention *job, Head h, Matrix weights, Matrix queries, Matrix keys,
                  int64_t first, int64_t first_key) {
    multiply(weights, queries, some_columns(keys, first_key, weights.columns), false);
    int64_t origin = h.group.first_key + first_key;
    for (int64_t row = 0; row < weights.rows; row++) {
        Interval seen = h.intervals[first + row];
        softmax(row_of(weights, row), rounded_up(weights.columns, LANES),
                (Interval){seen.first - origin, seen.end - origin}, job->scale,
                row_mask(job->seed, h.index << 32 | (first + row), job->dropout), first_key);
    }
}

static void zero_dropped(Matrix weights) {
    int length = rounded_up(weights.columns, LANES);
    for (int64_t row = 0; row < weights.rows; row++) {
        float *own = row_of(weights, row);
        #pragma omp simd
        for (int i = 0; i < length; i++) own[i] = own[i] < 0 ? 0 : own[i];
    }
}

static void forward(const void *given, int64_t index, int64_t thread) {
    const Attention *job = given;
    Head h = find_head(job, index, thread);
    int64_t size = job->key->sizes[3], value_size = job->value->sizes[3];
    Matrix keys = take_matrix(&h.scratch, size, h.keys);
    Matrix values = take_matrix(&h.scratch, h.keys, value_size);
    load_transposed(keys, KEYS(job->key, h.key_head));
    load(values, KEYS(job->value, h.key_head));
    for (int64_t first = 0; first < h.queries; first += BLOCK) {
        int64_t count = smaller(BLOCK, h.queries - first);
        Interval seen = keys_seen(h, first, count);
        float *next = h.scratch;
        Matrix queries = take_matrix(&next, count, size),
               context = take_matrix(&next, count, value_size);
        Matrix weights = take_matrix(&next, count, seen.end - seen.first);
        load(queries, QUERIES(job->query));
        weigh(job, h, weights, queries, keys, first, seen.first);
        if (job->dropout) zero_dropped(weights);
        multiply(context, weights, some_rows(values, seen.first, weights.columns), false);
        store(context, kept_scale(job->dropout), QUERIES(job->context));
    }
}

// Turn a row of the kept weights' gradients into the scores'. It is zero past `length`.
static void softmax_backward(float *gradients, const float *weights, int length) {
    int padded = rounded_up(length, LANES);
    float expected = 0;
    #pragma omp simd reduction(+ : expected)
    for (int i = 0; i < padded; i++) {
        gradients[i] *= weights[i] < 0 ? 0 : weights[i];
        gradients[i] = i < length ? gradients[i] : 0;
        expected += gradients[i];
    }
    #pragma omp simd
    for (int i = 0; i < padded; i++) gradients[i] -= fabsf(weights[i]) * expected;
}

static void backward(const void *given, int64_t index, int64_t thread) {
    const Attention *job = given;
    Head h = find_head(job, index, thread);
    int64_t size = job->key->sizes[3], value_size = job->value->sizes[3];
    float scale = kept_scale(job->dropout), score_scale = scale * job->scale;
    Matrix key_columns = take_matrix(&h.scratch, size, h.keys),
           keys = take_matrix(&h.scratch, h.keys, size);
    Matrix value_columns = take_matrix(&h.scratch, value_size, h.keys);
    Matrix for_keys = take_matrix(&h.scratch, h.keys, size);
    Matrix for_values = take_matrix(&h.scratch, h.keys, value_size);
    load(keys, KEYS(job->key, h.key_head));
    load_transposed(key_columns, KEYS(job->key, h.key_head));
    load_transposed(value_columns, KEYS(job->value, h.key_head));
    clear(for_keys);
    clear(for_values);
    for (int64_t first = 0; first < h.queries; first += BLOCK) {
        int64_t count = smaller(BLOCK, h.queries - first);
        Interval seen = keys_seen(h, first, count);
        int64_t width = seen.end - seen.first;
        float *next = h.scratch;
        Matrix queries = take_matrix(&next, count, size),
               for_queries = take_matrix(&next, count, size);
        Matrix for_context = take_matrix(&next, count, value_size);
        Matrix weights = take_matrix(&next, count, width),
               for_scores = take_matrix(&next, count, width);
        load(queries, QUERIES(job->query));
        load(for_context, QUERIES(job->context));
        weigh(job, h, weights, queries, key_columns, first, seen.first);
        multiply(for_scores, for_context, some_columns(value_columns, seen.first, width), false);
        for (int64_t row = 0; row < count; row++)
            softmax_backward(row_of(for_scores, row), row_of(weights, row), width);
        if (job->dropout) zero_dropped(weights);
        multiply(some_rows(for_values, seen.first, width), transposed(weights), for_context, true);
        multiply(some_rows(for_keys, seen.first, width), transposed(for_scores), queries, true);
        multiply(for_queries, for_scores, some_rows(keys, seen.first, width), false);
        store(for_queries, score_scale, QUERIES(job->for_query));
    }
    store(for_keys, score_scale, KEYS(job->for_key, h.head));
    store(for_values, scale, KEYS(job->for_value, h.head));
}

// With a null `for_query` this is the forward pass, which writes `context`. Otherwise `context` is
// the gradient, and `for_key` and `for_value` have all of the query's heads.
void attention(const Tensor *query, const Tensor *key, const Tensor *value, const Tensor *intervals,
               const Tensor *groups, double scale, double dropout, int64_t seed,
               const Tensor *scratch, const Tensor *context, const Tensor *for_query,
               const Tensor *for_key, const Tensor *for_value) {
    Attention job = {query, key,     value,   intervals, groups,  scale,    dropout,
                     seed,  scratch, context, for_query, for_key, for_value};
    run_tasks(for_query ? backward : forward, &job, groups->sizes[0] * query->sizes[1],
              scratch->sizes[0]);
}

// Fill `intervals` from a contiguous mask of bytes, [queries, keys]. Return whether the keys that
// each query sees are an interval.
int64_t find_intervals(const Tensor *mask, const Tensor *intervals) {
    int keys = mask->sizes[1];
    for (int64_t query = 0; query < mask->sizes[0]; query++) {
        const uint8_t *sees = (uint8_t *)mask->data + query * keys, *first = memchr(sees, 1, keys);
        int count = 0;
        #pragma omp simd reduction(+ : count)
        for (int i = 0; i < keys; i++) count += sees[i];
        if (first && memchr(first, 0, count)) return false;
        ((Interval *)intervals->data)[query] =
            first ? (Interval){first - sees, first - sees + count} : (Interval){0, 0};
    }
    return true;
}
