//! Finds a row's slot by reading one cache line, and keeps in that line all else that is known of
//! the row: its heat, and whether it is dirty.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use embank_api::Result;
use embank_api::key::{Key, scale};
use embank_api::spec::Policy;

use super::slab::{Slab, prefetch};

const LANES: usize = 5;
/// At this mean, about one id in thirty lies outside its home bucket.
const ROWS_PER_BUCKET: f64 = 2.75;
pub const BYTES_PER_ROW: f64 = size_of::<Bucket>() as f64 / ROWS_PER_BUCKET;

const OVERFLOW_ONE: u16 = 1 << (2 * LANES);
const OVERFLOW_STUCK: u16 = !(OVERFLOW_ONE - 1);
/// How many ids each stage of a scan runs ahead of the next.
const LEAD: usize = 16;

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
    /// dirty and which marked, and so marks every dirty row at once.
    unwritten: AtomicU16,
}

/// Where the index holds an id.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    bucket: u32,
    lane: u32,
    slot: u32,
}

impl Entry {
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
    parity: u32,
    /// The next lane that eviction looks at, counted from the first bucket's first lane.
    hand: usize,
    /// Buckets that the hand moves on by. Sweeping neighbours in turn would crowd those ahead.
    stride: usize,
}

impl Index {
    pub fn new(capacity_rows: usize, policy: Policy) -> Result<Self> {
        let count = (capacity_rows as f64 / ROWS_PER_BUCKET).ceil() as usize;
        let golden = (count as f64 * 0.618) as usize;
        let stride = (golden..).find(|&stride| greatest_common_divisor(stride, count) == 1).unwrap_or(1);
        let salt = RandomState::new().hash_one(0) as i64;
        Ok(Self {
            buckets: Slab::zeroed(count)?,
            salt,
            max_heat: max_heat(policy),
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
        prefetch(&self.buckets[self.home(id)], 1);
    }

    pub fn find(&self, id: i64) -> Option<Entry> {
        self.find_from(self.home(id), id)
    }

    #[inline(always)]
    fn find_from(&self, home: usize, id: i64) -> Option<Entry> {
        let mut at = home;
        loop {
            let bucket = &self.buckets[at];
            let mut matches = 0_u32;
            for lane in 0..LANES {
                matches |= u32::from((bucket.ids[lane] == id) & (bucket.slots[lane] != 0)) << lane;
            }
            if matches != 0 {
                let lane = matches.trailing_zeros();
                return Some(Entry { bucket: at as u32, lane, slot: bucket.slots[lane as usize] - 1 });
            }
            at = self.after(at);
            if bucket.heat.load(Relaxed) < OVERFLOW_ONE || at == home {
                return None;
            }
        }
    }

    /// Looks every id up and counts it as used. `announce` learns of a slot some ids before `visit`
    /// does, so that the bucket and the row are both in the CPU's cache when they are needed.
    #[inline(always)]
    pub fn scan(&self, ids: &[i64], announce: impl Fn(usize), mut visit: impl FnMut(usize, Option<Entry>)) {
        let mut homes = [0; LEAD];
        let mut entries = [None; LEAD];
        for turn in 0..ids.len() + 2 * LEAD {
            let ring = turn % LEAD;
            if let Some(position) = turn.checked_sub(2 * LEAD) {
                visit(position, entries[ring]);
            }
            if let Some(&id) = ids.get(turn.wrapping_sub(LEAD)) {
                entries[ring] = self.find_from(homes[ring], id);
                if let Some(entry) = entries[ring] {
                    announce(entry.slot());
                    self.warm(entry);
                }
            }
            if let Some(&id) = ids.get(turn) {
                homes[ring] = self.home(id);
                prefetch(&self.buckets[homes[ring]], 1);
            }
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
        *bucket.unwritten.get_mut() &= !(3 << (2 * entry.lane));
    }

    /// The next cold entry of a CLOCK sweep, which cools what it passes. The index isn't empty.
    pub fn choose_victim(&mut self) -> Entry {
        loop {
            let (at, lane) = (self.hand / LANES, self.hand % LANES);
            self.hand += 1;
            if lane + 1 == LANES {
                self.hand = (at + self.stride) % self.buckets.len() * LANES;
                prefetch(&self.buckets[(at + 8 * self.stride) % self.buckets.len()], 1);
            }
            let bucket = &mut self.buckets[at];
            let heat = bucket.heat.get_mut();
            if *heat & (3 << (2 * lane)) != 0 {
                *heat -= 1 << (2 * lane);
            } else if let Some(slot) = bucket.slots[lane].checked_sub(1) {
                return Entry { bucket: at as u32, lane: lane as u32, slot };
            }
        }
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
        Policy::Lru => 1,
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
