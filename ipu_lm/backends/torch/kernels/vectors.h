// The CPU's vectors, and the packing of a matrix into panels that a product reads in order.
#pragma once

#include "common.h"

#if defined(__AVX512F__)
enum { LANES = 16 };
#define ZIP(n) n, n + 16, n + 1, n + 17, n + 2, n + 18, n + 3, n + 19, \
               n + 4, n + 20, n + 5, n + 21, n + 6, n + 22, n + 7, n + 23
#elif defined(__AVX__)
enum { LANES = 8 };
#define ZIP(n) n, n + 8, n + 1, n + 9, n + 2, n + 10, n + 3, n + 11
#else
enum { LANES = 4 };
#define ZIP(n) n, n + 4, n + 1, n + 5
#endif

// A word is one float32 or, in a pair, two bfloat16 that are neighbours along a product's depth.
typedef uint32_t Word __attribute__((may_alias));
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef Half Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

#ifdef __clang__
#define ZIPPED(a, b, first) __builtin_shufflevector(a, b, ZIP(first))
#else
#define ZIPPED(a, b, first) __builtin_shuffle(a, b, (Words){ZIP(first)})
#endif

INLINE void transpose(Words rows[LANES]) {
    #pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        Words zipped[LANES];
        #pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = ZIPPED(rows[i], rows[i + LANES / 2], 0);
            zipped[2 * i + 1] = ZIPPED(rows[i], rows[i + LANES / 2], LANES / 2);
        }
        #pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

// A part of a tensor, as `count` lines of `depth` elements. One of the two steps is 1.
typedef struct {
    const Tensor *tensor;
    int64_t offset, count, line_step, depth, depth_step;
} Lines;

// Adjacent elements as float32, of which the first `count` exist. The rest are zero.
INLINE Words read_widened(const Tensor *tensor, int64_t offset, int64_t count) {
    const void *in = address(tensor, offset);
    if (count >= LANES)
        return tensor->is_half ? __builtin_convertvector(*(Halves *)in, Words) << 16 : *(Words *)in;
    float some[LANES] = {0};
    read_floats(some, tensor, offset, count);
    return *(Words *)some;
}

// The same for adjacent bfloat16, two to a word.
INLINE Words read_pairs(const Tensor *tensor, int64_t offset, int64_t count) {
    if (count >= 2 * LANES) return *(Words *)address(tensor, offset);
    Words some = {0};
    memcpy(&some, address(tensor, offset), count * sizeof(Half));
    return some;
}

// Panels of [words of depth, width], `room` words apart. A vector moves on by `in_vector` lines.
typedef struct {
    Word *data;
    int64_t width, room, in_vector;
} Panels;

// Missing lines are zero, up to a whole vector.
void pack(Panels panels, Lines lines, bool in_pairs);
