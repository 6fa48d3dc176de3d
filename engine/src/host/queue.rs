//! Rows and deletes on their way to RocksDB. It stands in for RocksDB's memtable: rows collect in
//! runs, and each full run is sorted and ingested as one file. Reads see all of it.

use std::collections::VecDeque;
use std::sync::Arc;

use embank_api::key::Key;
use embank_api::plan::{QUEUE_ENTRY_BYTES, SEALED_RUNS};

use crate::memory::{Dirt, Spill};
use crate::slab::{Slab, prefetch_row};

const DELETED: u32 = u32::MAX;

/// The newest value of some ids.
pub struct Run {
    positions: foldhash::HashMap<i64, u32>,
    /// Rows that only a cut wants, and their positions. Reads find newer ones above, so these need no
    /// place in the map, which would be most of their cost. They win over the map's.
    superseded: Vec<(i64, u32)>,
    /// On huge pages, which are quick to take and go straight back to the kernel.
    numbers: Slab<f32>,
    width: usize,
    /// The rows in `numbers`, some of which may have been deleted since.
    used: usize,
}

impl Run {
    fn new(rows: usize, width: usize) -> Self {
        Self::over(Slab::zeroed(rows * width).expect("the address space has room for a run"), width)
    }

    fn over(numbers: Slab<f32>, width: usize) -> Self {
        let positions =
            foldhash::HashMap::with_capacity_and_hasher(numbers.len() / width, Default::default());
        Self { positions, superseded: Vec::new(), numbers, width, used: 0 }
    }

    /// An empty run on the same pages.
    pub fn emptied(self) -> Self {
        Self::over(self.numbers, self.width)
    }

    /// Takes its pages now, so that no writer has to.
    pub fn ready(mut self) -> Self {
        self.numbers.iter_mut().step_by(1024).for_each(|number| *number = 1.0);
        self
    }

    fn len(&self) -> usize {
        self.positions.len() + self.superseded.len()
    }

    fn room(&self) -> usize {
        self.numbers.len() / self.width - self.used.max(self.len())
    }

    fn is_full(&self) -> bool {
        self.used.max(self.len()) * self.width >= self.numbers.len()
    }

    fn row(&self, position: u32) -> Option<&[f32]> {
        (position != DELETED).then(|| &self.numbers[position as usize * self.width..][..self.width])
    }

    fn put(&mut self, id: i64, weights: &[f32], state: &[f32]) {
        let position = self.positions.entry(id).or_insert(DELETED);
        if *position == DELETED {
            *position = self.used as u32;
            self.used += 1;
        }
        let row = &mut self.numbers[*position as usize * self.width..][..self.width];
        row[..weights.len()].copy_from_slice(weights);
        row[weights.len()..].copy_from_slice(state);
    }

    /// Takes as many of the rows as fit, and tells how many.
    fn put_superseded(&mut self, ids: &[i64], rows: &[f32]) -> usize {
        let count = ids.len().min(self.room());
        self.numbers[self.used * self.width..][..count * self.width]
            .copy_from_slice(&rows[..count * self.width]);
        self.superseded.extend(ids[..count].iter().copied().zip(self.used as u32..));
        self.used += count;
        count
    }

    /// Each key once, in the store's order, with its position.
    pub fn order(&self) -> Vec<(Key, u32)> {
        let mapped = self.positions.iter().map(|(&id, &position)| (Key::of(id), true, position));
        let superseded = self.superseded.iter().map(|&(id, position)| (Key::of(id), false, position));
        let mut entries = Vec::from_iter(mapped.chain(superseded));
        entries.sort_unstable_by_key(|entry| entry.0);
        entries.dedup_by(|next, kept| {
            let is_repeat = next.0 == kept.0;
            if is_repeat {
                *kept = *next.min(kept);
            }
            is_repeat
        });
        entries.into_iter().map(|(key, _, position)| (key, position)).collect()
    }

    /// A delete has no row.
    pub fn rows_in(&self, order: &[(Key, u32)]) -> impl Iterator<Item = (Key, Option<&[f32]>)> + Clone {
        order.iter().enumerate().map(move |(at, &(key, position))| {
            let ahead = order.get(at + 8).and_then(|ahead| self.row(ahead.1));
            ahead.inspect(|row| prefetch_row(row.as_ptr(), row.len()));
            (key, self.row(position))
        })
    }
}

pub struct Queue {
    width: usize,
    run_rows: usize,
    /// Oldest first.
    sealed: VecDeque<Arc<Run>>,
    open: Option<Run>,
    /// During a cut, what was written after it, oldest first. This must not reach RocksDB before
    /// the cut's copy of RocksDB is made.
    held: Option<Vec<Run>>,
    /// An empty run that a cut keeps at hand.
    spare: Option<Run>,
    version: u64,
    retired: u64,
}

impl Queue {
    pub fn new(width: usize, run_bytes: usize) -> Self {
        let run_rows = run_bytes.div_ceil(width * size_of::<f32>() + QUEUE_ENTRY_BYTES as usize);
        Self {
            width,
            run_rows,
            sealed: VecDeque::new(),
            open: None,
            held: None,
            spare: None,
            version: 0,
            retired: 0,
        }
    }

    fn newest_first(&self) -> impl Iterator<Item = &Run> {
        let sealed = self.sealed.iter().rev().map(|run| &**run);
        self.held.iter().flatten().rev().chain(&self.open).chain(sealed)
    }

    /// `Some(None)` is a delete, which hides the store's row.
    pub fn get(&self, id: i64) -> Option<Option<&[f32]>> {
        self.newest_first().find_map(|run| Some(run.row(*run.positions.get(&id)?)))
    }

    pub fn rows(&self) -> usize {
        self.newest_first().map(Run::len).sum()
    }

    fn add(&mut self, dirt: Dirt, add: impl FnOnce(&mut Run)) {
        let mut new = || self.spare.take().unwrap_or_else(|| Run::new(self.run_rows, self.width));
        if let Some(held) = self.held.as_mut().filter(|_| dirt == Dirt::Dirty) {
            if held.last().is_none_or(Run::is_full) {
                held.push(new());
            }
            return add(held.last_mut().expect("there is one by now"));
        }
        add(self.open.get_or_insert_with(new));
        self.sealed.extend(self.open.take_if(|run| run.is_full()).map(Arc::new));
    }

    pub fn delete(&mut self, id: i64) {
        self.add(Dirt::Dirty, |run| _ = run.positions.insert(id, DELETED));
    }

    /// Whether marked rows may be added. Only the flusher has to run for this to come true.
    pub fn has_room_for_marked(&self) -> bool {
        self.sealed.len() < SEALED_RUNS
    }

    /// Whether any rows may be added. A cut may have to end for this to come true.
    pub fn has_room(&self) -> bool {
        self.has_room_for_marked() && !self.held.iter().flatten().any(Run::is_full)
    }

    pub fn seal(&mut self) {
        self.sealed.extend(self.open.take().map(Arc::new));
    }

    pub fn oldest_sealed(&self) -> Option<&Arc<Run>> {
        self.sealed.front()
    }

    /// How many runs have ever been sealed.
    pub fn sealed_count(&self) -> u64 {
        self.retired + self.sealed.len() as u64
    }

    /// Whether that many runs have reached the store.
    pub fn has_retired(&self, count: u64) -> bool {
        self.retired >= count
    }

    /// Forgets the oldest run, which the store now has.
    pub fn retire(&mut self) {
        self.sealed.pop_front();
        self.retired += 1;
        self.note_store_changed();
    }

    pub fn note_store_changed(&mut self) {
        self.version += 1;
    }

    /// While this stands still, a row that was read from below is current unless a cache or this
    /// queue has a newer one.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn begin_cut(&mut self) {
        self.held = Some(Vec::new());
    }

    /// A new run, if that many marked rows would use much of one and there is none to spare.
    pub fn spare_to_make(&self, marked: usize) -> Option<Run> {
        (self.spare.is_none() && marked > self.run_rows / 2).then(|| Run::new(self.run_rows, self.width))
    }

    pub fn wants_spare(&self) -> bool {
        self.is_in_cut() && self.spare.is_none()
    }

    pub fn keep_spare(&mut self, run: Run) {
        if self.wants_spare() {
            self.spare = Some(run);
        }
    }

    pub fn is_in_cut(&self) -> bool {
        self.held.is_some()
    }

    /// All that the cut needs is in the store by now, so no run is open.
    pub fn end_cut(&mut self) {
        self.spare = None;
        if let Some(mut held) = self.held.take() {
            assert!(self.open.is_none(), "a marked row outlived the sweep");
            self.open = held.pop_if(|run| !run.is_full());
            self.sealed.extend(held.into_iter().map(Arc::new));
        }
    }
}

impl Spill for Queue {
    fn take(&mut self, id: i64, dirt: Dirt, weights: &[f32], state: &[f32]) {
        self.add(dirt, |run| run.put(id, weights, state));
    }

    fn take_superseded(&mut self, ids: &[i64], rows: &[f32]) {
        let (mut done, width) = (0, self.width);
        while done < ids.len() {
            self.add(Dirt::Marked, |run| done += run.put_superseded(&ids[done..], &rows[done * width..]));
        }
    }
}
