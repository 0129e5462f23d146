// GELU, RMSNorm, and a residual connection with its dropout and layer norm, each in one pass.
//
// Tensors are contiguous. A backward pass works from the forward pass's inputs, and changes none.
#include "common.h"

// GELU is x times this.
INLINE float gaussian_share(float x, float *derivative) {
    float bell = exp_negative(-0.5f * x * x);
    float t = 1 / (1 + 0.231641888f * fabsf(x));  // Abramowitz and Stegun's formula 7.1.26
    float tail = 0.5f * bell * t *
                 (0.254829592f + t * (-0.284496736f +
                                      t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    *derivative = 0.398942280f * bell;
    return x < 0 ? tail : 1 - tail;
}

// The same for GELU's tanh form: (1 + tanh(u)) / 2 is the logistic function of 2u.
INLINE float logistic_share(float x, float *derivative) {
    const float linear = 1.595769122f, cubic = 0.044715f * linear;
    float odds = exp_negative(-fabsf(x * (linear + cubic * x * x)));
    float most = 1 / (1 + odds), tail = odds * most;
    *derivative = most * tail * (linear + 3 * cubic * x * x);
    return x < 0 ? tail : most;
}

enum { GELU_TASK = 16384, GELU_PIECE = 512 };  // elements

typedef struct {
    const Tensor *values, *gradient, *result;
    int64_t tanh_form;
} Gelu;

INLINE void gelu_piece(float *values, const float *gradient, int count, bool tanh_form) {
    #pragma omp simd
    for (int i = 0; i < count; i++) {
        float x = values[i], derivative;
        float share = tanh_form ? logistic_share(x, &derivative) : gaussian_share(x, &derivative);
        values[i] = gradient ? gradient[i] * (share + x * derivative) : x * share;
    }
}

static void gelu_task(const void *given, int64_t index, int64_t thread) {
    const Gelu *job = given;
    int64_t end = smaller((index + 1) * GELU_TASK, job->values->sizes[0]);
    for (int64_t first = index * GELU_TASK; first < end; first += GELU_PIECE) {
        int count = smaller(GELU_PIECE, end - first);
        _Alignas(64) float values[GELU_PIECE], gradient[GELU_PIECE];
        read_floats(values, job->values, first, count);
        if (job->gradient) read_floats(gradient, job->gradient, first, count);
        if (job->gradient && job->tanh_form) gelu_piece(values, gradient, count, true);
        else if (job->gradient) gelu_piece(values, gradient, count, false);
        else if (job->tanh_form) gelu_piece(values, NULL, count, true);
        else gelu_piece(values, NULL, count, false);
        write_floats(job->result, first, values, count);
    }
}

// result = GELU(values) or, if there is a `gradient`, the gradient of the values. All are flat.
void gelu(const Tensor *values, const Tensor *gradient, const Tensor *result, int64_t tanh_form,
          int64_t threads) {
    Gelu job = {values, gradient, result, tanh_form};
    run_tasks(gelu_task, &job, pieces(values->sizes[0], GELU_TASK), threads);
}

typedef struct {
    const Tensor *values, *residual, *parameters;
    double epsilon, dropout;
    int64_t seed, task_rows;
    const Tensor *result;  // or its gradient
    const Tensor *for_values, *for_residual, *for_parameters;
} AddNorm;

// Fill `kept` with a row's dropout factors, and `x` with its normalised sum. Return 1 / deviation.
INLINE float normalise(const AddNorm *job, int64_t row, int width, float *x, float *kept) {
    Mask mask = row_mask(job->seed, row, job->dropout);
    float scale = kept_scale(job->dropout), sum = 0, squares = 0;
    read_floats(x, job->values, row * width, width);
    if (job->residual) {
        read_floats(kept, job->residual, row * width, width);
        #pragma omp simd reduction(+ : sum)
        for (int i = 0; i < width; i++) {
            float factor = is_kept(mask, i) ? scale : 0;
            x[i] = kept[i] + x[i] * factor;
            kept[i] = factor;
            sum += x[i];
        }
    }
    float mean = sum / width;
    #pragma omp simd reduction(+ : squares)
    for (int i = 0; i < width; i++) squares += (x[i] - mean) * (x[i] - mean);
    float inverse = 1 / sqrtf(squares / width + job->epsilon);
    #pragma omp simd
    for (int i = 0; i < width; i++) x[i] = (x[i] - mean) * inverse;
    return inverse;
}

static void add_norm_task(const void *given, int64_t index, int64_t thread) {
    const AddNorm *job = given;
    int width = job->values->sizes[1];
    const float *gain = job->parameters->data, *shift = gain + width;
    float x[width], kept[width], gradient[width];
    int64_t end = smaller((index + 1) * job->task_rows, job->values->sizes[0]);
    for (int64_t row = index * job->task_rows; row < end; row++) {
        float inverse = normalise(job, row, width, x, kept);
        if (!job->for_values) {
            #pragma omp simd
            for (int i = 0; i < width; i++) x[i] = x[i] * gain[i] + shift[i];
            write_floats(job->result, row * width, x, width);
            continue;
        }
        float *for_gain = address(job->for_parameters, index * 2 * width),
              *for_shift = for_gain + width;
        float sum = 0, along_x = 0;
        read_floats(gradient, job->result, row * width, width);
        #pragma omp simd reduction(+ : sum, along_x)
        for (int i = 0; i < width; i++) {
            for_gain[i] += gradient[i] * x[i];
            for_shift[i] += gradient[i];
            gradient[i] *= gain[i];
            sum += gradient[i];
            along_x += gradient[i] * x[i];
        }
        float mean = job->residual ? sum / width : 0, mean_along_x = along_x / width;
        #pragma omp simd
        for (int i = 0; i < width; i++)
            gradient[i] = (gradient[i] - mean - x[i] * mean_along_x) * inverse;
        if (job->residual) {
            write_floats(job->for_residual, row * width, gradient, width);
            #pragma omp simd
            for (int i = 0; i < width; i++) gradient[i] *= kept[i];
        }
        write_floats(job->for_values, row * width, gradient, width);
    }
}

// result = LayerNorm(residual + dropout(values)), for [rows, width]. `parameters` is float32
// [2, width]: the gain and the shift. If `for_values` isn't null, `result` is a gradient, and
// `for_parameters`, float32 [tasks, 2, width] of zeros, gets a partial sum from each task.
// With a null `residual` it is RMSNorm(values), which has no dropout and subtracts no mean.
void add_norm(const Tensor *values, const Tensor *residual, const Tensor *parameters,
              double epsilon, double dropout, int64_t seed, int64_t task_rows, const Tensor *result,
              const Tensor *for_values, const Tensor *for_residual, const Tensor *for_parameters,
              int64_t threads) {
    AddNorm job = {values,    residual, parameters, epsilon,      dropout,       seed,
                   task_rows, result,   for_values, for_residual, for_parameters};
    run_tasks(add_norm_task, &job, pieces(values->sizes[0], task_rows), threads);
}

// Fill float32 [rows, width] with the factors by which `add_norm` multiplies its values.
void dropout_factors(const Tensor *factors, double dropout, int64_t seed) {
    float *next = factors->data;
    for (int64_t row = 0; row < factors->sizes[0]; row++)
        for (int64_t i = 0; i < factors->sizes[1]; i++)
            *next++ = is_kept(row_mask(seed, row, dropout), i) ? kept_scale(dropout) : 0;
}
