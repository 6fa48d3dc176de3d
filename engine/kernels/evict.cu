// Chooses slots to reuse, and hands rows over to the host.
#include "index.cuh"
#include "rows.cuh"

// One stretch of a CLOCK sweep, a thread for each of `count` slots from `first_slot` on. It cools
// what is warm, and lists the rest in `victims` as far as there is room. Without `evict` it lists
// only free slots.
KERNEL(choose_victims) {
  if (thread_number() >= a.count) return;
  u32 slot = (a.first_slot + thread_number()) % a.capacity;
  if (dirt_of(a, slot) != FREE) {
    if (!a.evict) return;
    Entry& entry = entry_of(a, slot, false);
    if (entry.use & HEAT) {
      entry.use--;
      return;
    }
  }
  u32 number = atomicAdd(&a.counters->victims, 1u);
  if (number < a.stage_rows) a.victims[number] = slot;
}

// Copies rows to the outbox, a thread for each of `count` distinct slots. With `evict` it takes the
// dirty and the marked, and frees every slot. Otherwise it takes the marked, which stay as clean
// rows. What finds the outbox full is left as it was.
KERNEL(hand_over) {
  u32 slot = NO_ROW, number = NO_ROW;
  if (thread_number() < a.count) slot = a.slots ? a.slots[thread_number()] : a.first_slot + thread_number();
  if (!(slot & MISSED)) {
    u32 before = dirt_of(a, slot), dirt = before;
    if (dirt > CLEAN && (a.evict || dirt != a.dirty)) number = atomicAdd(&a.counters->handed, 1u);
    if (number < a.stage_rows) {
      a.outbox_ids[number] = a.slot_ids[slot];
      a.outbox_dirt[number] = dirt;
      dirt = CLEAN;
    }
    if (a.evict && dirt == CLEAN) {
      erase(a, slot);
      atomicAdd(&a.counters->evicted, 1u);
      dirt = FREE;
    }
    set_dirt(a, slot, before, dirt);
  }
  // The whole warp copies each of its rows in turn.
  for (u32 sending = __ballot_sync(~0u, number < a.stage_rows); sending != 0; sending &= sending - 1) {
    u32 owner = __ffs(sending) - 1;
    Row from = cached_row(a, __shfl_sync(~0u, slot, owner));
    copy_row(a, whole_row(a, a.outbox, __shfl_sync(~0u, number, owner)), from, threadIdx.x % 32, 32);
  }
}
