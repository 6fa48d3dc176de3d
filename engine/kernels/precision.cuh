// Weights as they are stored, as in src/maths/precision.rs. BITS of 16 stands for both such dtypes.
#pragma once
#include "hash.cuh"
#include "rows.cuh"

template <int N>
struct alignas(2 * N) Halves {
  u16 at[N];
};

template <int N>
struct alignas(N) Bytes {
  u8 at[N];
};

template <int N, int BITS>
__device__ inline Floats<N> load_weights(const Args& a, const float* row, u32 column) {
  if (BITS == 32) return floats_at<N>(row + column);
  Floats<N> weights;
  if (BITS == 8) {
    Bytes<N> steps = *(const Bytes<N>*)((const u8*)(row + 2) + column);
    for (int k = 0; k < N; k++) weights.at[k] = row[1] + row[0] * (float)steps.at[k];
    return weights;
  }
  Halves<N> halves = *(const Halves<N>*)((const u16*)row + column);
  for (int k = 0; k < N; k++) {
    u32 half = halves.at[k];
    // Moving the exponent by a product gets subnormals right too. No stored weight is infinite.
    float float16 = __uint_as_float((half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112f;
    weights.at[k] = a.dtype == BFLOAT16 ? __uint_as_float(half << 16) : float16;
  }
  return weights;
}

// What a row's rounding depends on besides each column's gradient. The whole group calls it.
__device__ inline u32 hash_of_row(const Args& a, const Group& group, i64 id, const float* row) {
  u32 seed = key_of(id);
  return seed + group.sum(hash_terms(seed, (const u32*)row, a.weight_len, group.lane, group.size));
}

// Halves are rounded stochastically.
template <int N, int BITS>
__device__ inline void store_weights(const Args& a, float* row, u32 column, Floats<N> weights, Floats<N> gradient,
                                     u32 row_hash) {
  Halves<N> halves;
  for (int k = 0; k < N; k++) {
    u32 dice = mix(mix(row_hash + (column + k) * GOLDEN) ^ __float_as_uint(gradient.at[k] + 0.0f));
    float size = fabsf(weights.at[k]), least = 0x1p-14f;
    u32 bfloat16 = min((__float_as_uint(size) + (dice >> 16)) >> 16, 0x7f7fu);
    u32 lifted = __float_as_uint(size < least ? size + least : size);
    u32 float16 = min(((lifted + (dice >> 19)) >> 13) - ((size < least ? 113 : 112) << 10), 0x7bffu);
    halves.at[k] = (__float_as_uint(weights.at[k]) >> 16 & 0x8000) | (a.dtype == BFLOAT16 ? bfloat16 : float16);
  }
  if (BITS == 16) *(Halves<N>*)((u16*)row + column) = halves;
  if (BITS == 32) floats_at<N>(row + column) = weights;
}
