// What the kernels share. Its arithmetic has no branches, so that loops over it vectorise.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))  // so that sizes become constants

// A torch tensor of float32 or bfloat16, unless a kernel says otherwise. Steps count elements.
// Kernels compute in float32 whichever it is, and round once, when they store a result.
typedef struct {
    void *data;
    int64_t is_half, sizes[4], steps[4];
} Tensor;

typedef uint16_t Half;  // a bfloat16, which is the upper half of a float32
typedef union {
    float value;
    uint32_t bits;
} Float;

INLINE float widened(Half half) { return (Float){.bits = (uint32_t)half << 16}.value; }

// Rounds to the nearest, and a tie to the even one, as torch does.
INLINE Half narrowed(float value) {
    uint32_t bits = (Float){value}.bits;
    return (value == value ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000) >> 16;
}

INLINE void *address(const Tensor *tensor, int64_t offset) {
    return (char *)tensor->data + offset * (tensor->is_half ? 2 : 4);
}

// Copy `count` adjacent elements of a tensor, from `offset` on.
INLINE void read_floats(float *out, const Tensor *tensor, int64_t offset, int64_t count) {
    const Half *halves = address(tensor, offset);
    const float *floats = address(tensor, offset);
    if (tensor->is_half) {
        #pragma omp simd
        for (int64_t i = 0; i < count; i++) out[i] = widened(halves[i]);
    } else {
        #pragma omp simd
        for (int64_t i = 0; i < count; i++) out[i] = floats[i];
    }
}

INLINE void write_floats(const Tensor *tensor, int64_t offset, const float *in, int64_t count) {
    Half *halves = address(tensor, offset);
    float *floats = address(tensor, offset);
    if (tensor->is_half) {
        #pragma omp simd
        for (int64_t i = 0; i < count; i++) halves[i] = narrowed(in[i]);
    } else {
        #pragma omp simd
        for (int64_t i = 0; i < count; i++) floats[i] = in[i];
    }
}

// The CPU's own prefetcher doesn't follow short rows that lie far apart.
INLINE void prefetch(const Tensor *tensor, int64_t offset, int64_t count) {
    const char *end = address(tensor, offset + count);
    for (const char *line = address(tensor, offset); line < end; line += 64)
        __builtin_prefetch(line);
}

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }
INLINE int64_t rounded_up(int64_t size, int64_t piece) { return pieces(size, piece) * piece; }

// Call `task(job, index, thread)` for each index below `count`. No kernel's result depends on the
// number of threads, or on which of them takes a task.
typedef void Task(const void *job, int64_t index, int64_t thread);
void run_tasks(Task *task, const void *job, int64_t count, int64_t threads);

// e^x for x <= 0, within 3e-7 of its value. Below e^-40 it is zero: later products would be
// denormal, which a CPU computes a hundred times more slowly. NaN stays NaN.
INLINE float exp_negative(float x) {
    const float rounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
    float clamped = x < -40.0f ? -40.0f : x;
    Float power = {clamped * 1.44269504f + rounder};
    float twos = power.value - rounder;
    float rest = clamped - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
    float series =
        1 +
        rest * (1 + rest * (1.0f / 2 +
                            rest * (1.0f / 6 + rest * (1.0f / 24 + rest * (1.0f / 120 +
                                                                           rest * (1.0f / 720))))));
    power.bits = (power.bits + 127) << 23;
    return x < -40.0f ? 0.0f : series * power.value;
}

// One row's dropout mask. It is a hash of the seed, row and column, so it needn't be stored and no
// number of threads changes it.
typedef struct {
    uint32_t first_key, second_key, threshold;
} Mask;

INLINE Mask row_mask(int64_t seed, int64_t row, double dropout) {
    uint64_t key = (uint64_t)seed + (uint64_t)row * 0x9e3779b97f4a7c15u;  // SplitMix64's constants
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9u;
    key = (key ^ key >> 27) * 0x94d049bb133111ebu;
    key ^= key >> 31;
    return (Mask){(uint32_t)key, (uint32_t)(key >> 32), (uint32_t)(dropout * UINT32_MAX)};
}

INLINE bool is_kept(Mask mask, uint32_t column) {
    uint32_t bits = column + mask.first_key;
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;  // MurmurHash3's constants
    bits = (bits ^ bits >> 13 ^ mask.second_key) * 0xc2b2ae35u;
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    return bits >= mask.threshold;
}

INLINE float kept_scale(double dropout) { return dropout < 1 ? 1 / (1 - dropout) : 0; }
