//! Rows and deletes on their way to RocksDB. It stands in for RocksDB's memtable: rows collect in
//! runs, and each full run is sorted and ingested as one file. Reads see all of it.

use std::collections::VecDeque;
use std::sync::Arc;

use embank_api::key::Key;

use crate::memory::{Dirt, Spill};

/// Sealed runs at which writers wait.
const MAX_SEALED: usize = 2;
/// An entry of a run's map, its spare room, and its place in the sorted list.
const ENTRY_BYTES: usize = 48;
const DELETED: u32 = u32::MAX;

/// The newest value of some ids.
#[derive(Default)]
pub struct Run {
    positions: foldhash::HashMap<i64, u32>,
    numbers: Vec<f32>,
}

impl Run {
    fn bytes(&self) -> usize {
        size_of_val(&self.numbers[..]) + self.positions.len() * ENTRY_BYTES
    }

    fn row(&self, position: u32, width: usize) -> Option<&[f32]> {
        (position != DELETED).then(|| &self.numbers[position as usize * width..][..width])
    }

    fn put(&mut self, id: i64, weights: &[f32], state: &[f32]) {
        let width = weights.len() + state.len();
        let position = self.positions.entry(id).or_insert(DELETED);
        if *position == DELETED {
            *position = (self.numbers.len() / width) as u32;
            self.numbers.extend_from_slice(weights);
            self.numbers.extend_from_slice(state);
        } else {
            let row = &mut self.numbers[*position as usize * width..][..width];
            row[..weights.len()].copy_from_slice(weights);
            row[weights.len()..].copy_from_slice(state);
        }
    }

    /// In the store's order. A delete has no row.
    pub fn sorted(&self, width: usize) -> impl Iterator<Item = (Key, Option<&[f32]>)> {
        let mut entries: Vec<_> =
            self.positions.iter().map(|(&id, &position)| (Key::of(id), position)).collect();
        entries.sort_unstable_by_key(|entry| entry.0);
        entries.into_iter().map(move |(key, position)| (key, self.row(position, width)))
    }
}

pub struct Queue {
    width: usize,
    run_bytes: usize,
    /// Oldest first.
    sealed: VecDeque<Arc<Run>>,
    open: Run,
    /// During a cut, what was written after it. This must not reach RocksDB before the cut's copy
    /// of RocksDB is made.
    held: Option<Run>,
    retired: u64,
}

impl Queue {
    pub fn new(width: usize, run_bytes: usize) -> Self {
        Self { width, run_bytes, sealed: VecDeque::new(), open: Run::default(), held: None, retired: 0 }
    }

    /// `Some(None)` is a delete, which hides the store's row.
    pub fn get(&self, id: i64) -> Option<Option<&[f32]>> {
        let mut newest_first =
            self.held.iter().chain([&self.open]).chain(self.sealed.iter().rev().map(|run| &**run));
        newest_first.find_map(|run| Some(run.row(*run.positions.get(&id)?, self.width)))
    }

    pub fn delete(&mut self, id: i64) {
        self.held.as_mut().unwrap_or(&mut self.open).positions.insert(id, DELETED);
    }

    /// Whether marked rows may be added. Only the flusher has to run for this to come true.
    pub fn has_room_for_marked(&self) -> bool {
        self.sealed.len() < MAX_SEALED
    }

    /// Whether any rows may be added. A cut may have to end for this to come true.
    pub fn has_room(&self) -> bool {
        self.has_room_for_marked() && self.held.as_ref().is_none_or(|held| held.bytes() < self.run_bytes)
    }

    /// Tells whether there is new work for the flusher.
    pub fn seal_if_full(&mut self) -> bool {
        self.open.bytes() >= self.run_bytes && self.seal()
    }

    pub fn seal(&mut self) -> bool {
        let has_entries = !self.open.positions.is_empty();
        if has_entries {
            self.sealed.push_back(Arc::new(std::mem::take(&mut self.open)));
        }
        has_entries
    }

    pub fn oldest_sealed(&self) -> Option<&Arc<Run>> {
        self.sealed.front()
    }

    /// Forgets the oldest run, which the store now has.
    pub fn retire(&mut self) {
        self.sealed.pop_front();
        self.retired += 1;
    }

    /// Every write passes through a run. So while this count stands still, a row that was read from
    /// the store is current unless a cache or this queue has a newer one.
    pub fn retired(&self) -> u64 {
        self.retired
    }

    pub fn begin_cut(&mut self) {
        self.held = Some(Run::default());
    }

    /// All that the cut needs is in the store by now, so the open run is empty.
    pub fn end_cut(&mut self) {
        if let Some(held) = self.held.take() {
            assert!(self.open.positions.is_empty(), "a marked row outlived the sweep");
            self.open = held;
        }
    }
}

impl Spill for Queue {
    fn take(&mut self, id: i64, dirt: Dirt, weights: &[f32], state: &[f32]) {
        let run = match &mut self.held {
            Some(held) if dirt == Dirt::Dirty => held,
            _ => &mut self.open,
        };
        run.put(id, weights, state);
    }
}
