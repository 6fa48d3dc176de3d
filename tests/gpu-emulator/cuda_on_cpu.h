// Enough of CUDA C++ to compile Embank's kernels for the CPU. A warp is 32 fibers on one thread,
// which switch only where lanes meet, so plain reads and writes stand in for atomics.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#define __global__
#define __device__
#define __launch_bounds__(threads)

using std::isfinite;
using std::min;

struct Dimension {
  unsigned x;
};
inline Dimension threadIdx, blockIdx, blockDim, gridDim;

// Waits for every lane of `mask`, and gives the values that they all brought.
const uint32_t* meet(unsigned mask, uint32_t value);

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned lane) {
  static_assert(sizeof(T) == sizeof(uint32_t));
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  std::memcpy(&value, meet(mask, bits) + lane, sizeof bits);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

inline unsigned __match_any_sync(unsigned mask, uint32_t value) {
  const uint32_t* values = meet(mask, value);
  unsigned peers = 0;
  for (unsigned lane = 0; lane < 32; lane++) peers |= unsigned(values[lane] == value) << lane;
  return peers & mask;
}

inline unsigned __ballot_sync(unsigned mask, bool yes) {
  unsigned alike = __match_any_sync(mask, yes);
  return yes ? alike : mask & ~alike;
}

inline void __syncwarp(unsigned mask) { meet(mask, 0); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float number) { return __builtin_bit_cast(uint32_t, number); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }

template <class T>
T exchange(T* at, T value) {
  std::swap(*at, value);
  return value;
}

template <class T> T atomicAdd(T* at, T value) { return exchange(at, *at + value); }
template <class T> T atomicSub(T* at, T value) { return exchange(at, *at - value); }
template <class T> T atomicAnd(T* at, T value) { return exchange(at, *at & value); }
template <class T> T atomicOr(T* at, T value) { return exchange(at, *at | value); }
template <class T> T atomicXor(T* at, T value) { return exchange(at, *at ^ value); }
template <class T> T atomicCAS(T* at, T expected, T value) { return exchange(at, *at == expected ? value : *at); }
