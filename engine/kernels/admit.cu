// Moves staged rows into freed slots: `candidates[i]` into `victims[i]`, a group for each.
#include "index.cuh"
#include "rows.cuh"

KERNEL(admit) {
  Group group(a);
  if (group.number >= a.count) return;
  u32 slot = a.victims[group.number], number = a.candidates[group.number];
  Row from = whole_row(a, a.staged, number), to = cached_row(a, slot);
  group.copy(to.weights, from.weights, a.dimension);
  group.copy(to.state, from.state, a.state_len);
  if (group.lane == 0) {
    insert(a, a.missed_ids[a.window_first + number], slot);
    a.slot_dirt[slot] = a.new_dirt;
  }
}
