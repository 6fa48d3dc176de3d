// Gives staged rows their slots.
#include "index.cuh"
#include "rows.cuh"

// Lists in `screened` the candidates that were turned away before, counting them in `victims`, and
// remembers the others. A thread for each.
KERNEL(screen) {
  if (thread_number() >= a.count) return;
  u32 number = a.candidates ? a.candidates[thread_number()] : thread_number();
  u64 hash = key_of(a.missed_ids[a.window_first + number] ^ a.salt);
  u16 &ghost = a.ghosts[place_in(hash, a.capacity)], print = hash | 1;
  if (ghost == print) a.screened[atomicAdd(&a.counters->victims, 1u)] = number;
  // Not always, or two ids with one place could push each other out for ever.
  if (ghost == 0 || key_of(hash + a.ticket) % 4 != 0) ghost = print;
}

// Moves staged rows into freed slots: `candidates[i]` into `victims[i]`, a group for each.
// Without a list, every staged row is a candidate.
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
