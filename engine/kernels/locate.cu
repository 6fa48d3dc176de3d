// Turns a batch's ids into refs, lists each missed id once, and checks the request.
#include "index.cuh"
#include "rows.cuh"

// The first position to claim an id leads it. `leader_table` starts empty, with two places an id.
__device__ inline u32 elect_leader(const Args& a, u32 position, i64 id) {
  for (u32 at = place_in(hash_of(a, id), 2 * a.count);; at = after(at, 2 * a.count)) {
    // Reading first spares a popular id most of the atomics.
    u32 holder = *(volatile u32*)&a.leader_table[at];
    if (holder == 0) holder = atomicCAS(&a.leader_table[at], 0u, position + 1);
    if (holder == 0) return position;
    if (a.ids[holder - 1] == id) return holder - 1;
  }
}

__device__ inline void list_miss(const Args& a, u32 leader, i64 id) {
  u32 number = atomicAdd(&a.counters->misses, 1u);
  a.miss_numbers[leader] = number;
  a.missed_ids[number] = id;
}

// Only says whether something is wrong. The host then finds out what.
__device__ inline void check_bags(const Args& a, u64 at) {
  bool wrong = a.id_weights && at < a.count && !isfinite(a.id_weights[at]);
  if (at < a.bags) {
    i64 offset = a.offsets[at];
    wrong |= offset > a.count || (at == 0 ? offset != 0 : offset < a.offsets[at - 1]);
  }
  if (wrong) a.counters->invalid = 1;
}

// For a lookup. A thread for each id, and for each bag.
KERNEL(locate) {
  u64 position = thread_number();
  check_bags(a, position);
  if (position >= a.count) return;
  i64 id = a.ids[position];
  u32 ref = find(a, id);
  if (ref == NO_ROW) {
    u32 leader = elect_leader(a, position, id);
    if (leader == position) list_miss(a, leader, id);
    ref = MISSED | leader;
  }
  a.refs[position] = ref;
}

// For when no other kernel follows. One thread.
KERNEL(report) { report_located(a); }

__device__ inline Term term_at(const Args& a, u32 position) {
  if (!a.offsets) return {position, 1.0f};
  // The last bag that starts at or before the position.
  u32 bag = 0;
  for (u32 span = a.bags; span > 1; span -= span / 2) {
    if (a.offsets[bag + span / 2] <= position) bag += span / 2;
  }
  float share = a.id_weights ? a.id_weights[position] : 1.0f;
  return {bag, a.mean ? share / (float)(bag_start(a, bag + 1) - bag_start(a, bag)) : share};
}

// For an update, where only leaders get refs. It also counts each id's terms and ranks them.
KERNEL(locate_distinct) {
  u64 position = thread_number();
  check_bags(a, position);
  u64 gradients = a.checked ? 0 : (u64)(a.offsets ? a.bags : a.count) * a.dimension;
  for (u64 at = position; at < gradients; at += (u64)gridDim.x * blockDim.x) {
    if (!isfinite(a.rows[at])) a.counters->invalid = 1;
  }

  bool active = position < a.count;
  i64 id = active ? a.ids[position] : 0;
  u32 leader = active ? elect_leader(a, position, id) : NO_ROW;
  // A leader has rank 0 and isn't counted, so an id that appears once costs no atomic here. The
  // followers in a warp share one.
  bool follows = active && leader != position;
  u32 lane = threadIdx.x % 32, peers = __match_any_sync(~0u, follows ? leader : NO_ROW);
  u32 first_peer = __ffs(peers) - 1, before = 0;
  if (follows && lane == first_peer) before = atomicAdd(&a.term_counts[leader], (u32)__popc(peers));
  before = __shfl_sync(~0u, before, first_peer);
  if (!active) return;

  u32 ref = NO_ROW;
  if (!follows && (ref = find(a, id)) == NO_ROW) {
    list_miss(a, leader, id);
    ref = MISSED | leader;
  }
  a.refs[position] = ref;
  a.leaders[position] = leader;
  a.ranks[position] = follows ? 1 + before + __popc(peers & ((1u << lane) - 1)) : 0;
  a.own_terms[position] = term_at(a, position);
}
