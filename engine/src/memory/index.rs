//! Finds a row's slot by reading one cache line, and keeps in that line all else that is known of
//! the row: its heat, and whether it is dirty.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use embank_api::Result;
use embank_api::key::{Key, scale};
use embank_api::plan::MEMORY_ROWS_PER_BUCKET;
use embank_api::spec::Policy;

use crate::slab::{Slab, prefetch_line};

const LANES: usize = 5;

const OVERFLOW_ONE: u16 = 1 << (2 * LANES);
const PROBATION: u16 = 1 << (2 * LANES);
const OVERFLOW_STUCK: u16 = !(OVERFLOW_ONE - 1);
/// The ids that are located together, and those whose buckets are prefetched together.
const BLOCK: usize = 1024;
const BURST: usize = 16;

#[derive(bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Bucket {
    ids: [i64; LANES],
    /// The slot plus one. Zero is an empty lane, so no id is reserved.
    slots: [u32; LANES],
    /// Two bits of heat a lane. Above them, the number of ids that found this bucket full and went
    /// on to the next; at its maximum that count stays for good.
    heat: AtomicU16,
    /// Two bits a lane, one for each parity of the cut count. A cut flips which of them means
    /// dirty and which marked, and so marks every dirty row at once. Above them, a bit
    /// a lane for probation.
    unwritten: AtomicU16,
}

/// Where the index holds an id.
#[derive(Clone, Copy)]
pub struct Entry {
    bucket: u32,
    lane: u32,
    slot: u32,
}

impl Entry {
    #[inline(always)]
    pub fn is_present(self) -> bool {
        self.slot != u32::MAX
    }

    #[inline(always)]
    pub fn slot(self) -> usize {
        self.slot as usize
    }
}

/// How a cached row relates to the tiers below.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dirt {
    Clean,
    /// Changed since the last cut.
    Dirty,
    /// Changed before the cut in progress, which still needs this value.
    Marked,
}

pub struct Index {
    buckets: Slab<Bucket>,
    /// Keys arrive sorted from scans, so a bucket is chosen by a hash that is unrelated to them.
    salt: i64,
    max_heat: u16,
    /// While every row fits, heat would cost writes for nothing.
    pub keeps_heat: bool,
    parity: u32,
    /// The next lane that eviction looks at, counted from the first bucket's first lane.
    hand: usize,
    /// Buckets that the hand moves on by. Sweeping neighbours in turn would crowd those ahead.
    stride: usize,
}

impl Index {
    pub fn new(capacity_rows: usize, policy: Policy) -> Result<Self> {
        let count = (capacity_rows as f64 / MEMORY_ROWS_PER_BUCKET).ceil() as usize;
        let golden = (count as f64 * 0.618) as usize;
        let stride = (golden..).find(|&stride| greatest_common_divisor(stride, count) == 1).unwrap_or(1);
        let salt = RandomState::new().hash_one(0) as i64;
        Ok(Self {
            buckets: Slab::zeroed(count)?,
            salt,
            max_heat: max_heat(policy),
            keeps_heat: false,
            parity: 0,
            hand: 0,
            stride,
        })
    }

    pub fn bucket_count(&self) -> usize {
        self.buckets.len()
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.buckets)
    }

    #[inline(always)]
    fn home(&self, id: i64) -> usize {
        scale(Key::of(id ^ self.salt).0, self.buckets.len())
    }

    #[inline(always)]
    fn after(&self, bucket: usize) -> usize {
        if bucket + 1 == self.buckets.len() { 0 } else { bucket + 1 }
    }

    #[inline(always)]
    pub fn prefetch(&self, id: i64) {
        prefetch_line(&self.buckets[self.home(id)]);
    }

    pub fn find(&self, id: i64) -> Option<Entry> {
        let home = self.home(id);
        let mut at = home;
        loop {
            let entry = self.match_in(at, id);
            if entry.is_present() {
                return Some(entry);
            }
            let overflowed = self.buckets[at].heat.load(Relaxed) >= OVERFLOW_ONE;
            at = self.after(at);
            if !overflowed || at == home {
                return None;
            }
        }
    }

    #[inline(always)]
    fn match_in(&self, at: usize, id: i64) -> Entry {
        let bucket = &self.buckets[at];
        // An empty lane's slot is zero, so it adds nothing even if its old id matches.
        let mut found = 0;
        for lane in 0..LANES {
            let slot = bucket.slots[lane];
            found |= if (bucket.ids[lane] == id) & (slot != 0) {
                (lane as u64) << 32 | u64::from(slot)
            } else {
                0
            };
        }
        Entry { bucket: at as u32, lane: (found >> 32) as u32, slot: (found as u32).wrapping_sub(1) }
    }

    /// Looks every id up and counts it as used. `found` gets them a block at a time, with the
    /// position of the block's first.
    #[inline(always)]
    pub fn locate(&self, ids: &[i64], mut found: impl FnMut(usize, &[Entry])) {
        let buckets = self.buckets.as_ptr();
        let (mut homes, mut entries, mut displaced) = (Vec::new(), Vec::new(), Vec::new());
        for (first, ids) in (0..).step_by(BLOCK).zip(ids.chunks(BLOCK)) {
            homes.clear();
            homes.extend(ids.iter().map(|&id| self.home(id)));
            homes.resize(ids.len() + 3 * BURST, 0);
            entries.resize(ids.len(), Entry { bucket: 0, lane: 0, slot: 0 });
            let request =
                |homes: &[usize]| homes.iter().for_each(|&home| prefetch_line(buckets.wrapping_add(home)));
            request(&homes[..2 * BURST]);
            for (start, (entries, ids)) in
                (0..).step_by(BURST).zip(entries.chunks_mut(BURST).zip(ids.chunks(BURST)))
            {
                request(&homes[start + 2 * BURST..][..BURST]);
                for (at, ((entry, &id), &home)) in
                    entries.iter_mut().zip(ids).zip(&homes[start..]).enumerate()
                {
                    *entry = self.match_in(home, id);
                    if !entry.is_present() {
                        // Looking further now would stall on a line that nothing asked for.
                        prefetch_line(buckets.wrapping_add(home + 1));
                        displaced.push(start + at);
                    }
                }
            }
            for at in displaced.drain(..) {
                entries[at] = self.find(ids[at]).unwrap_or(entries[at]);
            }
            if self.keeps_heat {
                entries.iter().filter(|entry| entry.is_present()).for_each(|&entry| self.warm(entry));
            }
            found(first, &entries);
        }
    }

    /// Readers race here. They can only lose each other's heat: the rest changes under `&mut`.
    #[inline(always)]
    fn warm(&self, entry: Entry) {
        let heat = &self.buckets[entry.bucket as usize].heat;
        let bits = heat.load(Relaxed);
        if (bits >> (2 * entry.lane)) & 3 < self.max_heat {
            heat.store(bits + (1 << (2 * entry.lane)), Relaxed);
        }
    }

    /// Adds a clean entry for an id that is absent. There is always a free lane.
    pub fn insert(&mut self, id: i64, slot: usize) -> Entry {
        let mut at = self.home(id);
        loop {
            let bucket = &mut self.buckets[at];
            if let Some(lane) = bucket.slots.iter().position(|&slot| slot == 0) {
                (bucket.ids[lane], bucket.slots[lane]) = (id, slot as u32 + 1);
                let entry = Entry { bucket: at as u32, lane: lane as u32, slot: slot as u32 };
                // One unit is what `frequency` makes a row earn, and all that `lru` gives.
                if self.max_heat == 1 {
                    self.warm(entry);
                }
                return entry;
            }
            let heat = bucket.heat.get_mut();
            *heat += if *heat < OVERFLOW_STUCK { OVERFLOW_ONE } else { 0 };
            at = self.after(at);
        }
    }

    pub fn remove(&mut self, entry: Entry) {
        let mut at = self.home(self.id(entry));
        while at != entry.bucket as usize {
            let heat = self.buckets[at].heat.get_mut();
            *heat -= if *heat < OVERFLOW_STUCK { OVERFLOW_ONE } else { 0 };
            at = self.after(at);
        }
        let bucket = &mut self.buckets[at];
        bucket.slots[entry.lane as usize] = 0;
        *bucket.heat.get_mut() &= !(3 << (2 * entry.lane));
        *bucket.unwritten.get_mut() &= !(3 << (2 * entry.lane) | PROBATION << entry.lane);
    }

    /// The next cold entry of a CLOCK sweep, which cools what it passes. Some entry isn't on probation.
    pub fn choose_victim(&mut self) -> Entry {
        loop {
            let (at, lane) = (self.hand / LANES, self.hand % LANES);
            self.hand += 1;
            if lane + 1 == LANES {
                self.hand = (at + self.stride) % self.buckets.len() * LANES;
                prefetch_line(&self.buckets[(at + 8 * self.stride) % self.buckets.len()]);
            }
            let bucket = &mut self.buckets[at];
            if *bucket.unwritten.get_mut() & PROBATION << lane != 0 {
                continue;
            }
            let heat = bucket.heat.get_mut();
            if *heat & (3 << (2 * lane)) != 0 {
                *heat -= 1 << (2 * lane);
            } else if let Some(slot) = bucket.slots[lane].checked_sub(1) {
                return Entry { bucket: at as u32, lane: lane as u32, slot };
            }
        }
    }

    pub fn heat(&self, entry: Entry) -> u16 {
        self.buckets[entry.bucket as usize].heat.load(Relaxed) >> (2 * entry.lane) & 3
    }

    /// Gives whether the entry was on probation before.
    pub fn set_probation(&mut self, entry: Entry, is_on: bool) -> bool {
        let (bits, bit) = (self.buckets[entry.bucket as usize].unwritten.get_mut(), PROBATION << entry.lane);
        std::mem::replace(bits, if is_on { *bits | bit } else { *bits & !bit }) & bit != 0
    }

    pub fn id(&self, entry: Entry) -> i64 {
        self.buckets[entry.bucket as usize].ids[entry.lane as usize]
    }

    #[inline(always)]
    fn bits(&self, dirt: Dirt) -> u16 {
        match dirt {
            Dirt::Clean => 0,
            Dirt::Dirty => 1 << self.parity,
            Dirt::Marked => 2 >> self.parity,
        }
    }

    pub fn is_clean(&self, entry: Entry) -> bool {
        (self.buckets[entry.bucket as usize].unwritten.load(Relaxed) >> (2 * entry.lane)) & 3 == 0
    }

    /// Sets an entry's dirt and gives what it was. Threads may do so at once for different entries.
    #[inline(always)]
    pub fn swap_dirt(&self, entry: Entry, dirt: Dirt) -> Dirt {
        let unwritten = &self.buckets[entry.bucket as usize].unwritten;
        let old = (unwritten.load(Relaxed) >> (2 * entry.lane)) & 3;
        if old != self.bits(dirt) {
            unwritten.fetch_xor((old ^ self.bits(dirt)) << (2 * entry.lane), Relaxed);
        }
        match old {
            0 => Dirt::Clean,
            _ if old == self.bits(Dirt::Dirty) => Dirt::Dirty,
            _ => Dirt::Marked,
        }
    }

    /// Marks every dirty entry. None may still be marked from the cut before.
    pub fn mark_dirty(&mut self) {
        self.parity ^= 1;
    }

    pub fn entries_in(&self, at: usize) -> impl Iterator<Item = Entry> {
        let lanes = (0..).zip(self.buckets[at].slots);
        lanes.filter_map(move |(lane, slot)| {
            Some(Entry { bucket: at as u32, lane, slot: slot.checked_sub(1)? })
        })
    }

    pub fn marked_in(&self, at: usize) -> impl Iterator<Item = Entry> {
        let bucket = &self.buckets[at];
        let unwritten = bucket.unwritten.load(Relaxed);
        let marked = (0..LANES).filter(move |lane| (unwritten >> (2 * lane)) & self.bits(Dirt::Marked) != 0);
        marked.map(move |lane| Entry { bucket: at as u32, lane: lane as u32, slot: bucket.slots[lane] - 1 })
    }
}

/// How many passes of the clock a much-used row outlasts.
pub fn max_heat(policy: Policy) -> u16 {
    match policy {
        Policy::Frequency => 3,
        Policy::Lru | Policy::Full => 1,
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
