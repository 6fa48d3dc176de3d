// The index: linear probing, where each entry counts the ids that went past it. A search ends at an
// entry that none passed, so erasing needs no tombstones. No launch both inserts and erases.
#pragma once
#include "hash.cuh"

constexpr u32 ONE_PASS = 256, HEAT = ONE_PASS - 1;

__device__ inline u64 hash_of(const Args& a, i64 id) { return scramble((u64)id ^ a.salt); }

__device__ inline u32 place_in(u64 hash, u32 length) { return __umul64hi(hash, length); }

__device__ inline u32 home_of(const Args& a, i64 id) { return place_in(hash_of(a, id), a.index_len); }

__device__ inline u32 after(u32 at, u32 length) { return at + 1 == length ? 0 : at + 1; }

// Gives the slot of an id, or NO_ROW, and counts the id as used.
__device__ inline u32 find(const Args& a, i64 id) {
  u32 home = home_of(a, id), at = home;
  do {
    Entry entry = a.index[at];
    if (entry.slot != 0 && entry.id == id) {
      // Threads with the same id all store the same value.
      if ((entry.use & HEAT) < a.max_heat) a.index[at].use = entry.use + 1;
      return entry.slot - 1;
    }
    if (entry.use < ONE_PASS) break;
    at = after(at, a.index_len);
  } while (at != home);
  return NO_ROW;
}

// The entry of a slot in use. With `leaving`, the entries on the way forget that it passed.
__device__ inline Entry& entry_of(const Args& a, u32 slot, bool leaving) {
  u32 at = home_of(a, a.slot_ids[slot]);
  for (; a.index[at].slot != slot + 1; at = after(at, a.index_len)) {
    if (leaving) atomicSub(&a.index[at].use, ONE_PASS);
  }
  return a.index[at];
}

__device__ inline void erase(const Args& a, u32 slot) {
  Entry& entry = entry_of(a, slot, true);
  atomicAnd(&entry.use, ~HEAT);
  entry.slot = 0;
}

// The id is absent, and the index is never more than a third full.
__device__ inline void insert(const Args& a, i64 id, u32 slot) {
  u32 at = home_of(a, id);
  for (; atomicCAS(&a.index[at].slot, 0u, slot + 1) != 0; at = after(at, a.index_len)) {
    atomicAdd(&a.index[at].use, ONE_PASS);
  }
  a.index[at].id = id;
  atomicOr(&a.index[at].use, a.first_heat);
  a.slot_ids[slot] = id;
}
