// What an encoder layer does between its matrix products, each in one pass over memory.
//
// Tensors are [rows, width]. The backward passes give a parameter's gradient as one partial sum for
// each `chunk` of rows, which is the same however many threads there are.
#include "common.h"

// GELU is x times this.
static inline float gaussian_share(float x, float *derivative) {
    float bell = exp_negative(-0.5f * x * x);
    float t = 1 / (1 + 0.231641888f * fabsf(x));  // Abramowitz and Stegun's formula 7.1.26
    float tail = 0.5f * bell * t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f
                                    + t * (-1.453152027f + t * 1.061405429f))));
    *derivative = 0.398942280f * bell;
    return x < 0 ? tail : 1 - tail;
}

// The same for GELU's tanh form: (1 + tanh(u)) / 2 is the logistic function of 2u.
static inline float logistic_share(float x, float *derivative) {
    const float linear = 1.595769122f, cubic = 0.044715f * linear;
    float odds = exp_negative(-fabsf(x * (linear + cubic * x * x)));
    float most = 1 / (1 + odds), tail = odds * most;
    *derivative = most * tail * (linear + 3 * cubic * x * x);
    return x < 0 ? tail : most;
}

// result = GELU(values + bias). With `keep_slopes`, the values are replaced by GELU's slopes.
// Without, `result` may be `values`.
void gelu_forward(float *values, const float *bias, float *result, int64_t rows, int64_t width,
                  int64_t tanh_form, int64_t keep_slopes) {
    #pragma omp parallel for
    for (int64_t row = 0; row < rows; row++) {
        float *in = values + row * width, *out = result + row * width;
        float *slopes = keep_slopes ? in : out;  // In `out`, the result overwrites them.
        #define GELU_ROW(share_of)                                  \
            _Pragma("omp simd") for (int i = 0; i < width; i++) {   \
                float x = in[i] + bias[i], derivative;              \
                float share = share_of(x, &derivative);             \
                slopes[i] = share + x * derivative;                 \
                out[i] = x * share;                                 \
            }
        if (tanh_form) { GELU_ROW(logistic_share) } else { GELU_ROW(gaussian_share) }
    }
}

// The slopes become the values' gradient. `for_bias` is [chunks, width], and starts at zero.
void gelu_backward(const float *gradient, float *slopes, float *for_bias, int64_t rows,
                   int64_t width, int64_t chunk) {
    #pragma omp parallel for
    for (int64_t first = 0; first < rows; first += chunk) {
        float *sums = for_bias + first / chunk * width;
        for (int64_t row = first; row < first + chunk && row < rows; row++) {
            const float *in = gradient + row * width;
            float *out = slopes + row * width;
            #pragma omp simd
            for (int i = 0; i < width; i++) {
                out[i] *= in[i];
                sums[i] += out[i];
            }
        }
    }
}

// result = LayerNorm(residual + dropout(values + bias)). The values are replaced by the normalised
// sum, before its `gain` and `shift`.
void add_norm_forward(float *values, const float *bias, const float *residual, const float *gain,
                      const float *shift, float *result, float *deviations, int64_t rows,
                      int64_t width, double epsilon, double dropout, int64_t seed) {
    float scale = kept_scale(dropout);
    #pragma omp parallel for
    for (int64_t row = 0; row < rows; row++) {
        float *x = values + row * width, *out = result + row * width;
        const float *skipped = residual + row * width;
        Mask mask = row_mask(seed, row, dropout);
        float sum = 0, squares = 0;
        #pragma omp simd reduction(+ : sum)
        for (int i = 0; i < width; i++) {
            x[i] = skipped[i] + (x[i] + bias[i]) * (is_kept(mask, i) ? scale : 0);
            sum += x[i];
        }
        float mean = sum / width;
        #pragma omp simd reduction(+ : squares)
        for (int i = 0; i < width; i++) squares += (x[i] - mean) * (x[i] - mean);
        float inverse = 1 / (deviations[row] = sqrtf(squares / width + epsilon));
        #pragma omp simd
        for (int i = 0; i < width; i++) {
            x[i] = (x[i] - mean) * inverse;
            out[i] = x[i] * gain[i] + shift[i];
        }
    }
}

// `normalised` is replaced by the values' gradient. `for_parameters` is [chunks, 3, width], for the
// bias, gain and shift, and starts at zero.
void add_norm_backward(const float *gradient, float *normalised, const float *deviations,
                       const float *gain, float *for_residual, float *for_parameters, int64_t rows,
                       int64_t width, int64_t chunk, double dropout, int64_t seed) {
    float scale = kept_scale(dropout);
    #pragma omp parallel for
    for (int64_t first = 0; first < rows; first += chunk) {
        float *for_bias = for_parameters + first / chunk * 3 * width;
        float *for_gain = for_bias + width, *for_shift = for_gain + width;
        for (int64_t row = first; row < first + chunk && row < rows; row++) {
            const float *in = gradient + row * width;
            float *x = normalised + row * width, *out = for_residual + row * width;
            float sum = 0, along_x = 0;
            #pragma omp simd reduction(+ : sum, along_x)
            for (int i = 0; i < width; i++) {
                sum += in[i] * gain[i];
                along_x += in[i] * gain[i] * x[i];
                for_gain[i] += in[i] * x[i];
                for_shift[i] += in[i];
            }
            float mean = sum / width, mean_along_x = along_x / width;
            float inverse = 1 / deviations[row];
            Mask mask = row_mask(seed, row, dropout);
            #pragma omp simd
            for (int i = 0; i < width; i++) {
                out[i] = (in[i] * gain[i] - mean - x[i] * mean_along_x) * inverse;
                x[i] = out[i] * (is_kept(mask, i) ? scale : 0);
                for_bias[i] += x[i];
            }
        }
    }
}
