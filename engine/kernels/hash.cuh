// The hashes of api/src/key.rs and src/maths/hash.rs.
#pragma once
#include "args.cuh"

constexpr u32 GOLDEN = 0x9e3779b9;

// All but the last step of `key_of`, which leaves the high bits as they are.
__device__ inline u64 scramble(u64 x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  return (x ^ (x >> 27)) * 0x94d049bb133111ebull;
}

__device__ inline u64 key_of(u64 x) { return scramble(x) ^ (scramble(x) >> 31); }

__device__ inline u32 mix(u32 x) {
  x = (x ^ (x >> 16)) * 0x85ebca6b;
  x = (x ^ (x >> 13)) * 0xc2b2ae35;
  return x ^ (x >> 16);
}

// The terms of every `stride`th word from `first` on. A hash is the seed plus all of its terms.
__device__ inline u32 hash_terms(u32 seed, const u32* words, u32 count, u32 first, u32 stride) {
  u32 sum = 0;
  for (u32 at = first; at < count; at += stride) sum += mix(words[at] ^ (seed + at * GOLDEN));
  return sum;
}
