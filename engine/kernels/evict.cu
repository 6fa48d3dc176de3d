// Chooses slots to reuse, and hands rows over to the host.
#include "index.cuh"
#include "rows.cuh"

// One stretch of a CLOCK sweep, a thread for each of `count` slots from `first_slot` on. It cools
// what is warm, and lists the rest in `victims` as far as there is room.
KERNEL(choose_victims) {
  if (thread_number() >= a.count) return;
  u32 slot = (a.first_slot + thread_number()) % a.capacity;
  if (a.slot_dirt[slot] != FREE) {
    Entry& entry = entry_of(a, slot, false);
    if (entry.use & HEAT) {
      entry.use--;
      return;
    }
  }
  u32 number = atomicAdd(&a.counters->victims, 1u);
  if (number < a.stage_rows) a.victims[number] = slot;
}

// Copies rows to the outbox, a group for each of `count` distinct slots. With `evict` it takes the
// dirty and the marked, and frees every slot. Otherwise it takes the marked, which stay as clean
// rows. What finds the outbox full is left as it was.
KERNEL(hand_over) {
  Group group(a);
  if (group.number >= a.count) return;
  u32 slot = a.slots ? a.slots[group.number] : a.first_slot + group.number;
  if (slot & MISSED) return;
  u32 number = NO_ROW;
  if (group.lane == 0) {
    u8 dirt = a.slot_dirt[slot];
    bool wanted = dirt > CLEAN && (a.evict || dirt != a.dirty);
    if (wanted) number = atomicAdd(&a.counters->handed, 1u);
    if (number < a.stage_rows) {
      a.outbox_ids[number] = a.slot_ids[slot];
      a.outbox_dirt[number] = dirt;
      a.slot_dirt[slot] = CLEAN;
    }
    if (a.evict && a.slot_dirt[slot] == CLEAN) {
      erase(a, slot);
      a.slot_dirt[slot] = FREE;
      atomicAdd(&a.counters->evicted, 1u);
    }
  }
  number = group.from_first_lane(number);
  if (number >= a.stage_rows) return;
  Row from = cached_row(a, slot), to = whole_row(a, a.outbox, number);
  group.copy(to.weights, from.weights, a.dimension);
  group.copy(to.state, from.state, a.state_len);
}
