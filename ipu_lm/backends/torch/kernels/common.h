// Arithmetic that the kernels share, written without branches so that its loops vectorise.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// e^x for x <= 0, within 3e-7 of its value. Below e^-40 it is zero: later products would be
// denormal, which a CPU computes a hundred times more slowly. NaN stays NaN.
static inline float exp_negative(float x) {
    const float rounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
    float clamped = x < -40.0f ? -40.0f : x;
    union { float value; uint32_t bits; } power = {clamped * 1.44269504f + rounder};
    float twos = power.value - rounder;
    float rest = clamped - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
    float series = 1 + rest * (1 + rest * (1.0f / 2 + rest * (1.0f / 6
                     + rest * (1.0f / 24 + rest * (1.0f / 120 + rest * (1.0f / 720))))));
    power.bits = (power.bits + 127) << 23;
    return x < -40.0f ? 0.0f : series * power.value;
}

// One row's dropout mask. It is a hash of the seed, row and column, so it needn't be stored and no
// number of threads changes it.
typedef struct {
    uint32_t first_key, second_key, threshold;
} Mask;

static inline Mask row_mask(int64_t seed, int64_t row, double dropout) {
    uint64_t key = (uint64_t)seed + (uint64_t)row * 0x9e3779b97f4a7c15u;  // SplitMix64's constants
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9u;
    key = (key ^ key >> 27) * 0x94d049bb133111ebu;
    key ^= key >> 31;
    return (Mask){(uint32_t)key, (uint32_t)(key >> 32), (uint32_t)(dropout * UINT32_MAX)};
}

static inline bool is_kept(Mask mask, uint32_t column) {
    uint32_t bits = column + mask.first_key;
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;  // MurmurHash3's constants
    bits = (bits ^ bits >> 13 ^ mask.second_key) * 0xc2b2ae35u;
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    return bits >= mask.threshold;
}

static inline float kept_scale(double dropout) { return dropout < 1 ? 1 / (1 - dropout) : 0; }
