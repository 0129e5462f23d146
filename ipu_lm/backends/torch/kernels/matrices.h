// Products of matrices small enough to stay in one core's cache, where packing would cost too much.
#pragma once

#include "vectors.h"

// A tile of results, TILE_ROWS by two vectors, takes half of the CPU's vector registers.
enum { TILE_ROWS = LANES == 16 ? 8 : 4 };

// Scratch memory, with room for whole vectors in both directions.
typedef struct {
    float *data;
    int64_t rows, columns, row_step, column_step;
} Matrix;

// Rows are an odd number of vectors apart, or a column would crowd into a few of the cache's sets.
INLINE int64_t row_room(int64_t columns) { return rounded_up(columns, 2 * LANES) + LANES; }

// Take a matrix from the memory at `*next`.
INLINE Matrix take_matrix(float **next, int64_t rows, int64_t columns) {
    Matrix matrix = {*next, rows, columns, row_room(columns), 1};
    *next += rounded_up(rows, LANES) * matrix.row_step;
    return matrix;
}

INLINE float *row_of(Matrix matrix, int64_t row) { return matrix.data + row * matrix.row_step; }

INLINE Matrix transposed(Matrix m) {
    return (Matrix){m.data, m.columns, m.rows, m.column_step, m.row_step};
}

INLINE Matrix some_rows(Matrix m, int64_t first, int64_t count) {
    return (Matrix){row_of(m, first), count, m.columns, m.row_step, m.column_step};
}

INLINE Matrix some_columns(Matrix m, int64_t first, int64_t count) {
    return transposed(some_rows(transposed(m), first, count));
}

// Fill `matrix` from a tensor's rows, which start at `offset` and are `step` apart.
static void load(Matrix matrix, Tensor tensor, int64_t offset, int64_t step) {
    for (int64_t row = 0; row < matrix.rows; row++, offset += step) {
        prefetch(&tensor, offset + 8 * step, matrix.columns);
        for (int64_t i = 0; i < matrix.columns; i += LANES)
            *(Words *)(row_of(matrix, row) + i) =
                read_widened(&tensor, offset + i, matrix.columns - i);
    }
}

// The same, with each of the tensor's rows as a column.
static void load_transposed(Matrix matrix, Tensor tensor, int64_t offset, int64_t step) {
    Lines lines = {&tensor, offset, matrix.columns, step, matrix.rows, 1};
    pack((Panels){(Word *)matrix.data, matrix.row_step, 0, LANES}, lines, false);
}

// Write `scale` times `matrix` to a tensor's rows.
static void store(Matrix matrix, float scale, Tensor tensor, int64_t offset, int64_t step) {
    for (int64_t row = 0; row < matrix.rows; row++, offset += step) {
        float *in = row_of(matrix, row);
        prefetch(&tensor, offset + 8 * step, matrix.columns);
        for (int64_t i = 0; i < matrix.columns; i += LANES) *(Vector *)(in + i) *= scale;
        write_floats(&tensor, offset, in, matrix.columns);
    }
}

static void clear(Matrix matrix) {
    memset(matrix.data, 0, rounded_up(matrix.rows, LANES) * matrix.row_step * sizeof(float));
}

// The columns of a product from `column` on, `vectors` wide, in tiles of `rows`.
INLINE void multiply_strip(Matrix result, Matrix left, Matrix right, bool adding, int64_t column,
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
            for (int j = 0; j < vectors; j++) {
                if (adding) sums[i][j] += out[j];
                out[j] = sums[i][j];
            }
        }
    }
}

// result = left * right, or += if `adding`. Only `left` may be transposed. What lies beyond the
// edges of the operands reaches only what lies beyond the edges of the result.
INLINE void multiply(Matrix result, Matrix left, Matrix right, bool adding) {
    int64_t column = 0;
    for (; column + 3 * LANES < result.columns; column += 4 * LANES)
        multiply_strip(result, left, right, adding, column, TILE_ROWS / 2, 4);
    for (; column + LANES < result.columns; column += 2 * LANES)
        multiply_strip(result, left, right, adding, column, TILE_ROWS, 2);
    if (column < result.columns) multiply_strip(result, left, right, adding, column, TILE_ROWS, 1);
}
