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

// Tells the host, which is watching, what the batch's `locate` found. The kernel after that one
// calls this as it starts, so the host goes on while it runs.
__device__ inline void report_located(const Args& a) {
  if (thread_number() != 0 || a.window_count != 0) return;
  *(volatile u64*)a.report = a.ticket << 32 | a.counters->invalid << 31 | a.counters->misses;
}

// Neighbouring threads that work on one row, each on every `size`th run of N numbers.
struct Group {
  u32 number, lane, size, mask;

  __device__ explicit Group(const Args& a)
      : number(thread_number() >> a.lane_bits),
        lane(threadIdx.x & ((1u << a.lane_bits) - 1)),
        size(1u << a.lane_bits),
        mask((~0u >> (32 - size)) << (threadIdx.x % 32 - lane)) {}

  template <class T>
  __device__ T sum(T value) const {
    for (u32 distance = size / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(mask, value, distance);
    return value;
  }
};

struct Row {
  float *weights, *state;
};

__device__ inline Row cached_row(const Args& a, u32 slot) {
  return {a.weights + (u64)slot * a.weight_len, a.state + (u64)slot * a.state_len};
}

// Staged rows and those in the outbox have their state right after their weights.
__device__ inline Row whole_row(const Args& a, float* rows, u32 number) {
  float* weights = rows + (u64)number * (a.weight_len + a.state_len);
  return {weights, weights + a.weight_len};
}

__device__ inline void copy_row(const Args& a, Row to, Row from, u32 lane, u32 lanes) {
  for (u32 column = lane; column < a.weight_len; column += lanes) to.weights[column] = from.weights[column];
  for (u32 column = lane; column < a.state_len; column += lanes) to.state[column] = from.state[column];
}

// The row of a ref, if it is one of those that this launch works on. Otherwise its weights are null.
template <bool STAGED>
__device__ inline Row row_of(const Args& a, u32 ref) {
  if (!STAGED) return ref & MISSED ? Row{} : cached_row(a, ref);
  if (!(ref & MISSED) || ref == NO_ROW) return {};
  u32 number = a.miss_numbers[ref & ~MISSED] - a.window_first;
  return number < a.window_count ? whole_row(a, a.staged, number) : Row{};
}

__device__ inline Row row_of(const Args& a, u32 ref) {
  return a.window_count ? row_of<true>(a, ref) : row_of<false>(a, ref);
}

__device__ inline u32 dirt_of(const Args& a, u32 slot) { return a.slot_dirt[slot / 16] >> slot % 16 * 2 & 3; }

// Only one thread of a launch may change a slot, but its neighbours in the word may be changing.
__device__ inline void set_dirt(const Args& a, u32 slot, u32 from, u32 to) {
  if (from != to) atomicXor(&a.slot_dirt[slot / 16], (from ^ to) << slot % 16 * 2);
}

// Clamped, so that offsets which are about to be refused can't lead a kernel astray.
__device__ inline u32 bag_start(const Args& a, u32 bag) {
  return bag < a.bags && (u64)a.offsets[bag] < a.count ? (u32)a.offsets[bag] : a.count;
}
