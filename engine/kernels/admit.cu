// Moves staged rows into freed slots: `candidates[i]` into `victims[i]`, a group for each.
// Without a list, every staged row is a candidate.
#include "index.cuh"
#include "rows.cuh"

KERNEL(admit) {
  Group group(a);
  if (group.number >= a.count) return;
  u32 slot = a.victims[group.number], number = a.candidates ? a.candidates[group.number] : group.number;
  copy_row(a, cached_row(a, slot), whole_row(a, a.staged, number), group.lane, group.size);
  if (group.lane == 0) {
    insert(a, a.missed_ids[a.window_first + number], slot);
    set_dirt(a, slot, FREE, a.new_dirt);
  }
}
