// Turns slots into the records of src/ssd/record.rs and back, in the outbox. A thread for each of
// `count` records, whose positions start at `first_slot`.
#include "hash.cuh"
#include "rows.cuh"

// Two words of checksum, and two of id.
constexpr u32 RECORD_HEAD = 4;

__device__ inline u32* record_of(const Args& a, u32 number) {
  return (u32*)a.outbox + (u64)number * (RECORD_HEAD + a.weight_len + a.state_len);
}

__device__ inline Row row_in(const Args& a, u32* record) { return whole_row(a, (float*)record + RECORD_HEAD, 0); }

__device__ inline u32 checksum_of(const Args& a, u32 number, u32 half) {
  u32 seed = key_of(a.record_salt ^ (a.first_slot + number)) >> 32 * half;
  return seed + hash_terms(seed, record_of(a, number) + 2, 2 + a.weight_len + a.state_len, 0, 1);
}

// A slot that is free, or newer than the store, gets a record that fails its checksum.
KERNEL(pack_records) {
  if (thread_number() >= a.count) return;
  u32 number = thread_number(), slot = a.first_slot + number, *record = record_of(a, number);
  bool is_clean = dirt_of(a, slot) == CLEAN;
  record[2] = is_clean ? a.slot_ids[slot] : 0;
  record[3] = is_clean ? a.slot_ids[slot] >> 32 : 0;
  const u32* weights = (const u32*)cached_row(a, slot).weights;
  const u32* state = (const u32*)cached_row(a, slot).state;
  for (u32 at = 0; at < a.weight_len + a.state_len; at++) {
    record[RECORD_HEAD + at] = !is_clean ? 0 : at < a.weight_len ? weights[at] : state[at - a.weight_len];
  }
  for (u32 half = 0; half < 2; half++) record[half] = checksum_of(a, number, half) + !is_clean;
}

// Stages the sound records as a window of misses, and counts them in `victims`.
KERNEL(unpack_records) {
  if (thread_number() >= a.count) return;
  u32 number = thread_number(), *record = record_of(a, number);
  if (record[0] != checksum_of(a, number, 0) || record[1] != checksum_of(a, number, 1)) return;
  u32 staged = atomicAdd(&a.counters->victims, 1u);
  a.missed_ids[staged] = (u64)record[3] << 32 | record[2];
  copy_row(a, whole_row(a, a.staged, staged), row_in(a, record), 0, 1);
}
