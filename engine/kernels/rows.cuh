// How threads share rows, and where a ref's row is.
#pragma once
#include "args.cuh"

template <int N>
struct alignas(4 * N) Floats {
  float at[N];
};

template <int N>
__device__ inline Floats<N>& floats_at(const float* numbers) {
  return *(Floats<N>*)numbers;
}

__device__ inline u64 thread_number() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }

// Neighbouring threads that work on one row, each on every `size`th run of N numbers.
struct Group {
  u32 number, lane, size, mask;

  __device__ explicit Group(const Args& a)
      : number(thread_number() >> a.lane_bits),
        lane(threadIdx.x & ((1u << a.lane_bits) - 1)),
        size(1u << a.lane_bits),
        mask((~0u >> (32 - size)) << (threadIdx.x % 32 - lane)) {}

  __device__ float sum(float value) const {
    for (u32 distance = size / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(mask, value, distance);
    return value;
  }

  __device__ u32 from_first_lane(u32 value) const { return __shfl_sync(mask, value, threadIdx.x % 32 - lane); }

  __device__ void copy(float* to, const float* from, u32 count) const {
    for (u32 column = lane; column < count; column += size) to[column] = from[column];
  }
};

struct Row {
  float *weights, *state;
};

__device__ inline Row cached_row(const Args& a, u32 slot) {
  return {a.weights + (u64)slot * a.dimension, a.state + (u64)slot * a.state_len};
}

// Staged rows and those in the outbox have their state right after their weights.
__device__ inline Row whole_row(const Args& a, float* rows, u32 number) {
  float* weights = rows + (u64)number * (a.dimension + a.state_len);
  return {weights, weights + a.dimension};
}

// The row of a ref, if it is one of those that this launch works on. Otherwise its weights are null.
__device__ inline Row row_of(const Args& a, u32 ref) {
  if (a.window_count == 0) return ref & MISSED ? Row{} : cached_row(a, ref);
  if (!(ref & MISSED) || ref == NO_ROW) return {};
  u32 number = a.miss_numbers[ref & ~MISSED] - a.window_first;
  return number < a.window_count ? whole_row(a, a.staged, number) : Row{};
}

// Clamped, so that offsets which are about to be refused can't lead a kernel astray.
__device__ inline u32 bag_start(const Args& a, u32 bag) {
  return bag < a.bags && (u64)a.offsets[bag] < a.count ? (u32)a.offsets[bag] : a.count;
}
