// Products of matrices small enough to stay in one core's cache, where a BLAS call costs too much.
#pragma once

#include "common.h"

// A tile of results, TILE_ROWS by two vectors, takes half of the CPU's vector registers.
#if defined(__AVX512F__)
enum { LANES = 16, TILE_ROWS = 8 };
#elif defined(__AVX__)
enum { LANES = 8, TILE_ROWS = 4 };
#else
enum { LANES = 4, TILE_ROWS = 4 };
#endif
enum { TILE_COLUMNS = 2 * LANES };
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Scratch memory, with room for whole tiles in both directions.
typedef struct {
    float *data;
    int64_t rows, columns, row_step, column_step;
} Matrix;

static inline int64_t whole_tiles(int64_t size) {
    return (size + TILE_COLUMNS - 1) / TILE_COLUMNS * TILE_COLUMNS;
}

// Rows are an odd number of vectors apart, or a column would crowd into a few of the cache's sets.
static inline int64_t room_for(int64_t rows, int64_t columns) {
    return whole_tiles(rows) * (whole_tiles(columns) + LANES);
}

// Take a matrix from the memory at `*next`.
static inline Matrix take_matrix(float **next, int64_t rows, int64_t columns) {
    Matrix matrix = {*next, rows, columns, whole_tiles(columns) + LANES, 1};
    *next += room_for(rows, columns);
    return matrix;
}

static inline float *row_of(Matrix matrix, int64_t row) {
    return matrix.data + row * matrix.row_step;
}

static inline Matrix transposed(Matrix m) {
    return (Matrix){m.data, m.columns, m.rows, m.column_step, m.row_step};
}

// A head's rows are short and far apart, which the CPU's own prefetcher doesn't follow.
static inline void prefetch_later_row(const float *row, int64_t columns, int64_t step) {
    for (int64_t i = 0; i < columns; i += 16) __builtin_prefetch(row + 8 * step + i);
}

// Fill `matrix` from rows that are `step` apart, adding any `bias` to each.
static inline void load(Matrix matrix, const float *source, int64_t step, const float *bias) {
    for (int64_t row = 0; row < matrix.rows; row++) {
        const float *in = source + row * step;
        float *out = row_of(matrix, row);
        prefetch_later_row(in, matrix.columns, step);
        #pragma omp simd
        for (int i = 0; i < matrix.columns; i++)
            out[i * matrix.column_step] = bias ? in[i] + bias[i] : in[i];
    }
}

// Write `scale` times `matrix` to rows that are `step` apart.
static inline void store(Matrix matrix, float scale, float *target, int64_t step) {
    for (int64_t row = 0; row < matrix.rows; row++) {
        const float *in = row_of(matrix, row);
        prefetch_later_row(target + row * step, matrix.columns, step);
        #pragma omp simd
        for (int i = 0; i < matrix.columns; i++) target[row * step + i] = scale * in[i];
    }
}

// The columns of a product from `column` on, `vectors` wide, in tiles of `rows`.
__attribute__((always_inline))  // so that the sizes are constants and the sums stay in registers
static inline void multiply_strip(Matrix result, Matrix left, Matrix right, int64_t column,
                                  int rows, int vectors) {
    for (int64_t row = 0; row < result.rows; row += rows) {
        Vector sums[TILE_ROWS][4] = {0};
        for (int64_t inner = 0; inner < right.rows; inner++) {
            const float *factors = row_of(left, row) + inner * left.column_step;
            const Vector *in = (Vector *)(row_of(right, inner) + column);
            for (int i = 0; i < rows; i++)
                for (int j = 0; j < vectors; j++) sums[i][j] += factors[i * left.row_step] * in[j];
        }
        for (int i = 0; i < rows; i++) {
            Vector *out = (Vector *)(row_of(result, row + i) + column);
            for (int j = 0; j < vectors; j++) out[j] = sums[i][j];
        }
    }
}

// result = left * right, of which only `left` may be transposed. What lies beyond the edges of the
// operands reaches only what lies beyond the edges of the result.
static inline void multiply(Matrix result, Matrix left, Matrix right) {
    int64_t column = 0;
    for (; column + 3 * LANES < result.columns; column += 4 * LANES)
        multiply_strip(result, left, right, column, TILE_ROWS / 2, 4);
    for (; column + LANES < result.columns; column += 2 * LANES)
        multiply_strip(result, left, right, column, TILE_ROWS, 2);
    if (column < result.columns) multiply_strip(result, left, right, column, TILE_ROWS, 1);
}
