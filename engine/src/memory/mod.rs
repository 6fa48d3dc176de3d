//! The memory tier: rows inline in slabs, behind a compact index. It takes whole batches, does no
//! IO and takes no lock. Rows that must not be lost leave through a [`Spill`].

mod index;
mod probation;
mod reader;

use std::ops::{Range, RangeInclusive};

use embank_api::Result;
use embank_api::spec::Policy;

pub use index::{Dirt, max_heat};
use index::{Entry, Index};
use probation::Probation;
use reader::{LEAD, Reader};

use crate::Workers;
use crate::config::Shape;
use crate::maths::with_simd;
use crate::slab::{SharedRows, Slab, prefetch_row};

pub const SCRATCH_ROWS: usize = 3;
/// The most of the index that one step of a sweep reads.
const SWEEP_BUCKETS: usize = 1 << 14;
const NO_SLOT: u32 = u32::MAX;

/// Receives a dirty or marked row that the tier is about to overwrite or drop.
pub trait Spill {
    fn take(&mut self, id: i64, dirt: Dirt, weights: &[f32], state: &[f32]);
    /// Whole marked rows whose ids are dirty now, so that no read will ask for these values.
    fn take_superseded(&mut self, ids: &[i64], rows: &[f32]);
}

/// A change to some rows, each named by its position in a list of distinct ids.
pub trait Change: Sync {
    /// Whether the result depends on the row's old value.
    const READS_ROW: bool;

    /// `weights` are as stored, and `scratch` has [`SCRATCH_ROWS`] times the table's dimension.
    fn apply<S: pulp::Simd>(
        &self,
        simd: S,
        position: usize,
        weights: &mut [f32],
        state: &mut [f32],
        scratch: &mut [f32],
    );
}

pub struct MemoryTier {
    shape: Shape,
    index: Index,
    probation: Option<Probation>,
    /// Apart from the state, so that a lookup reads only whole cache lines of weights.
    weights: Slab<f32>,
    state: Slab<f32>,
    capacity: usize,
    len: usize,
    /// Slots from here on have never been used.
    high_water: usize,
    /// Slots freed by deletes, chained through their first weight.
    first_free: u32,
    evictions: u64,
    /// Dirty and marked rows.
    unwritten: usize,
    marked: usize,
}

impl MemoryTier {
    /// `rows` is how many the shard has.
    pub fn new(shape: Shape, capacity: usize, policy: Policy, rows: u64) -> Result<Self> {
        let mut index = Index::new(capacity, policy)?;
        index.keeps_heat = rows > capacity as u64;
        Ok(Self {
            shape,
            index,
            probation: if policy == Policy::Frequency { Probation::new(capacity)? } else { None },
            weights: Slab::zeroed(capacity * shape.weight_len)?,
            state: Slab::zeroed(capacity * shape.state_len)?,
            capacity,
            len: 0,
            high_water: 0,
            first_free: NO_SLOT,
            evictions: 0,
            unwritten: 0,
            marked: 0,
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn evictions(&self) -> u64 {
        self.evictions
    }

    pub fn marked(&self) -> usize {
        self.marked
    }

    pub fn unwritten(&self) -> usize {
        self.unwritten
    }

    pub fn bytes(&self) -> usize {
        self.high_water * self.shape.bytes() + self.index.bytes()
    }

    pub fn contains(&self, id: i64) -> bool {
        self.index.find(id).is_some()
    }

    /// Whether it has a value for `id` that the tiers below lack.
    pub fn is_unwritten(&self, id: i64) -> bool {
        self.index.find(id).is_some_and(|entry| !self.index.is_clean(entry))
    }

    /// Hints that `id` is about to be looked for.
    pub fn expect(&self, id: i64) {
        self.index.prefetch(id);
        self.probation.iter().for_each(|probation| probation.expect(id));
    }

    /// The ids, each hinted at a little before its turn.
    pub fn expecting(&self, ids: &[i64]) -> impl Iterator<Item = i64> {
        ids.iter().enumerate().map(|(position, &id)| {
            ids.get(position + 16).inspect(|&&ahead| self.index.prefetch(ahead));
            id
        })
    }

    #[inline(always)]
    fn row(&self, slot: usize) -> (&[f32], &[f32]) {
        let Shape { weight_len, state_len, .. } = self.shape;
        (&self.weights[slot * weight_len..][..weight_len], &self.state[slot * state_len..][..state_len])
    }

    pub fn read(&self, ids: &[i64]) -> Reader<'_> {
        let (mut slots, mut missed) = (Vec::with_capacity(ids.len() + LEAD), Vec::new());
        with_simd!(|_simd| self.index.locate(
            ids,
            #[inline(always)]
            |first, entries| {
                slots.extend(
                    entries.iter().map(|entry| if entry.is_present() { entry.slot() as u32 } else { 0 }),
                );
                missed.extend(
                    (first..)
                        .zip(entries)
                        .filter(|(_, entry)| !entry.is_present())
                        .map(|(position, _)| position),
                );
            }
        ));
        slots.resize(ids.len() + LEAD, 0);
        let len = self.shape.weight_len;
        slots[..LEAD].iter().for_each(|&slot| prefetch_row(&self.weights[slot as usize * len], len));
        Reader { weights: &self.weights, state: &self.state, shape: self.shape, slots, missed }
    }

    /// Changes in place those of `ids[range]` that are here, and gives the positions of the others.
    ///
    /// The ids must be distinct: threads work on parts of them at once.
    #[allow(unsafe_code)]
    pub fn change(
        &mut self,
        workers: &Workers,
        ids: &[i64],
        range: Range<usize>,
        change: &impl Change,
        spill: &mut impl Spill,
    ) -> Vec<usize> {
        let (index, shape, has_marks) = (&self.index, self.shape, self.marked > 0);
        let weights = SharedRows::new(&mut self.weights, shape.weight_len);
        let state = SharedRows::new(&mut self.state, shape.state_len);
        // Changing a row takes some three times as long as reading it.
        let part_rows = workers.part_rows(range.len(), 3 * shape.width());
        let parts = ids[range.clone()].chunks(part_rows).zip(range.step_by(part_rows));
        let results = workers.compute.map(parts, |(part, start)| {
            let (mut missed, mut marked_ids) = (Vec::new(), Vec::new());
            let mut marked_rows = Vec::with_capacity(if has_marks { part.len() * shape.width() } else { 0 });
            let (mut scratch, mut dirtied) = (vec![0.0; SCRATCH_ROWS * shape.dimension], 0);
            let prefetch = |entry: &Entry| {
                let slot = if entry.is_present() { entry.slot() } else { 0 };
                weights.prefetch(slot);
                state.prefetch(slot);
            };
            with_simd!(|simd| index.locate(
                part,
                #[inline(always)]
                |first, entries| {
                    entries.iter().take(LEAD).for_each(prefetch);
                    for (at, &entry) in entries.iter().enumerate() {
                        entries.get(at + LEAD).map(prefetch);
                        if !entry.is_present() {
                            missed.push(start + first + at);
                            continue;
                        }
                        // SAFETY: distinct ids have distinct slots, and each id is in one part.
                        let (weights, state) =
                            unsafe { (weights.row(entry.slot()), state.row(entry.slot())) };
                        let before = index.swap_dirt(entry, Dirt::Dirty);
                        dirtied += usize::from(before == Dirt::Clean);
                        if before == Dirt::Marked {
                            marked_ids.push(part[first + at]);
                            marked_rows.extend_from_slice(weights);
                            marked_rows.extend_from_slice(state);
                        }
                        change.apply(simd, start + first + at, weights, state, &mut scratch);
                    }
                },
            ));
            (missed, marked_ids, marked_rows, dirtied)
        });
        let mut all_missed = Vec::new();
        for (missed, marked_ids, marked_rows, dirtied) in results {
            self.unwritten += dirtied;
            self.marked -= marked_ids.len();
            all_missed.extend(missed);
            spill.take_superseded(&marked_ids, &marked_rows);
        }
        all_missed
    }

    /// Stores a whole row, over the old one or in the place of a victim.
    pub fn insert(&mut self, id: i64, row: &[f32], dirt: Dirt, spill: &mut impl Spill) {
        let entry = self.index.find(id).unwrap_or_else(|| {
            let (is_full, slot) = (self.len == self.capacity, self.free_slot(spill));
            let entry = self.index.insert(id, slot);
            if let Some(probation) = self.probation.as_mut().filter(|_| is_full) {
                probation.welcome(&mut self.index, entry);
            }
            entry
        });
        if self.swap_dirt(entry, dirt) == Dirt::Marked {
            self.spill(entry, Dirt::Marked, spill);
        }
        let Shape { weight_len, state_len, .. } = self.shape;
        self.weights[entry.slot() * weight_len..][..weight_len].copy_from_slice(&row[..weight_len]);
        self.state[entry.slot() * state_len..][..state_len].copy_from_slice(&row[weight_len..]);
    }

    /// Drops a row whose value is superseded. Only a cut in progress can still want it.
    pub fn remove(&mut self, id: i64, spill: &mut impl Spill) {
        let Some(entry) = self.index.find(id) else { return };
        if self.swap_dirt(entry, Dirt::Clean) == Dirt::Marked {
            self.spill(entry, Dirt::Marked, spill);
        }
        self.index.remove(entry);
        self.weights[entry.slot() * self.shape.weight_len] = f32::from_bits(self.first_free);
        self.first_free = entry.slot() as u32;
        self.len -= 1;
    }

    /// Drops a row without losing its value.
    pub fn evict(&mut self, id: i64, spill: &mut impl Spill) {
        if let Some(entry) = self.index.find(id) {
            self.clean(entry, spill);
            self.remove(id, spill);
        }
    }

    fn clean(&mut self, entry: Entry, spill: &mut impl Spill) {
        match self.swap_dirt(entry, Dirt::Clean) {
            Dirt::Clean => {}
            dirt => self.spill(entry, dirt, spill),
        }
    }

    fn swap_dirt(&mut self, entry: Entry, dirt: Dirt) -> Dirt {
        let before = self.index.swap_dirt(entry, dirt);
        self.unwritten =
            self.unwritten + usize::from(dirt != Dirt::Clean) - usize::from(before != Dirt::Clean);
        self.marked -= usize::from(before == Dirt::Marked);
        before
    }

    fn spill(&self, entry: Entry, dirt: Dirt, spill: &mut impl Spill) {
        let (weights, state) = self.row(entry.slot());
        spill.take(self.index.id(entry), dirt, weights, state);
    }

    fn free_slot(&mut self, spill: &mut impl Spill) -> usize {
        if self.len == self.capacity {
            self.index.keeps_heat = true;
            let victim = match &mut self.probation {
                Some(probation) => probation.choose_victim(&mut self.index),
                None => self.index.choose_victim(),
            };
            self.clean(victim, spill);
            self.index.remove(victim);
            self.evictions += 1;
            return victim.slot();
        }
        self.len += 1;
        if self.first_free == NO_SLOT {
            self.high_water += 1;
            return self.high_water - 1;
        }
        let slot = self.first_free as usize;
        self.first_free = self.weights[slot * self.shape.weight_len].to_bits();
        slot
    }

    pub fn mark_dirty(&mut self) {
        self.index.mark_dirty();
        self.marked = self.unwritten;
    }

    /// The index in parts, each with about `rows` rows at most.
    pub fn parts(&self, rows: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let (count, step) = (self.index.bucket_count(), rows.div_ceil(3));
        (0..count).step_by(step).map(move |start| start..count.min(start + step))
    }

    /// Spills about `rows` marked rows from that bucket on, which stay here as clean ones. Gives the
    /// bucket to go on from, unless none is marked any more.
    pub fn sweep(&mut self, first: usize, rows: usize, spill: &mut impl Spill) -> Option<usize> {
        let (mut marked, mut next) = (Vec::new(), first);
        while marked.len() < rows.min(self.marked)
            && next < self.index.bucket_count().min(first + SWEEP_BUCKETS)
        {
            marked.extend(self.index.marked_in(next));
            next += 1;
        }
        for (at, &entry) in marked.iter().enumerate() {
            if let Some(ahead) = marked.get(at + 8) {
                let (weights, state) = self.row(ahead.slot());
                prefetch_row(weights.as_ptr(), weights.len());
                prefetch_row(state.as_ptr(), state.len());
            }
            self.clean(entry, spill);
        }
        (self.marked > 0 && next < self.index.bucket_count()).then_some(next)
    }

    /// Replaces `ids` and `rows` with the rows of these buckets that have one of those heats.
    pub fn copy_out(
        &self,
        buckets: Range<usize>,
        heats: &RangeInclusive<u16>,
        ids: &mut Vec<i64>,
        rows: &mut Vec<f32>,
    ) {
        ids.clear();
        rows.clear();
        let entries = buckets.flat_map(|bucket| self.index.entries_in(bucket));
        for entry in entries.filter(|&entry| heats.contains(&self.index.heat(entry))) {
            let (weights, state) = self.row(entry.slot());
            ids.push(self.index.id(entry));
            rows.extend_from_slice(weights);
            rows.extend_from_slice(state);
        }
    }
}
