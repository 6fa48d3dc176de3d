//! The SSD tier's state in RAM. It does no IO.
//!
//! Records are appended at the head of a ring of segments. A position counts records and a segment
//! number counts segments, both from the file's creation on, through every lap.

use std::collections::VecDeque;
use std::sync::Arc;

use embank_api::Result;
use embank_api::plan::{SSD_BUFFERS, SsdLayout};
use embank_api::spec::Policy;
use embank_api::stats::CacheStats;

use super::index::Index;
use super::record;
use crate::ghosts::Ghosts;
use crate::slab::Slab;

pub struct Ring {
    layout: SsdLayout,
    policy: Policy,
    pub salt: u64,
    pub index: Index,
    ghosts: Ghosts,
    /// The position of the next record.
    pub head: u64,
    /// The oldest segment in use.
    pub tail: u64,
    /// The head's segment, and before it those that wait to be written.
    open: Slab<f32>,
    sealed: VecDeque<Arc<Slab<f32>>>,
    spare: Vec<Slab<f32>>,
    /// Rises after the store has changed.
    pub version: u64,
    /// Takes no more rows.
    pub frozen: bool,
    pub stats: CacheStats,
}

pub fn segment_buffer(layout: &SsdLayout) -> Result<Slab<f32>> {
    Slab::zeroed(layout.segment_bytes() as usize / size_of::<f32>())
}

impl Ring {
    /// `head` is at the start of a segment.
    pub fn new(
        layout: SsdLayout,
        policy: Policy,
        salt: u64,
        index: Index,
        head: u64,
        tail: u64,
    ) -> Result<Self> {
        Ok(Self {
            layout,
            policy,
            salt,
            index,
            ghosts: Ghosts::new(layout.ghosts() as usize)?,
            head,
            tail,
            open: segment_buffer(&layout)?,
            sealed: VecDeque::new(),
            // One more than the limit, for the rows that outlive a reclaimed segment.
            spare: (0..=SSD_BUFFERS).map(|_| segment_buffer(&layout)).collect::<Result<_>>()?,
            version: 0,
            frozen: false,
            stats: CacheStats {
                capacity_rows: layout.capacity,
                bytes: layout.file_bytes(),
                ..CacheStats::default()
            },
        })
    }

    fn slots(&self) -> u64 {
        self.layout.segments() * self.layout.segment_rows()
    }

    pub fn record_len(&self) -> usize {
        self.layout.record_bytes as usize / size_of::<f32>()
    }

    fn head_segment(&self) -> u64 {
        self.head / self.layout.segment_rows()
    }

    fn first_unwritten(&self) -> u64 {
        self.head_segment() - self.sealed.len() as u64
    }

    fn free_segments(&self) -> u64 {
        self.tail + self.layout.segments() - self.head_segment() - 1
    }

    /// Where the id's record may be. That counts as a use.
    pub fn find(&mut self, id: i64) -> Option<u64> {
        let entry = self.index.matches(id).next()?;
        self.index.reference(entry);
        let (first, slots) = (self.tail * self.layout.segment_rows(), self.slots());
        Some(first + (self.index.slot(entry) + slots - first % slots) % slots)
            .filter(|&position| position < self.head)
    }

    /// The record at a position that isn't on the disk yet.
    pub fn buffered(&self, position: u64) -> Option<&[f32]> {
        let (rows, len) = (self.layout.segment_rows(), self.record_len());
        let number = (position / rows).checked_sub(self.first_unwritten())?;
        let buffer = self.sealed.get(number as usize).map_or(&self.open, |buffer| buffer);
        Some(&buffer[(position % rows) as usize * len..][..len])
    }

    /// The last free segment is for [`Self::seal`].
    pub fn has_room(&self) -> bool {
        let limit = self.layout.capacity + SSD_BUFFERS * self.layout.segment_rows();
        !self.frozen
            && (self.sealed.len() as u64) < SSD_BUFFERS
            && self.free_segments() > 1
            && self.index.len() < limit
    }

    /// Replaces any copy of a row. Under `frequency`, a full cache takes a new id only the second
    /// time, so that a scan leaves it as it was.
    pub fn offer(&mut self, id: i64, row: &[f32]) {
        let known = self.index.forget(id);
        // Eviction frees up to a segment at once, and that mustn't open the door to a scan.
        let slack = if self.stats.evictions > 0 { self.layout.segment_rows() } else { 0 };
        let is_screened =
            self.policy == Policy::Frequency && self.index.len() + slack >= self.layout.capacity;
        if is_screened && known.is_none() && !self.ghosts.knows(id) {
            self.ghosts.remember(id);
        } else if self.has_room() {
            self.keep(id, row, known == Some(true));
        }
    }

    fn keep(&mut self, id: i64, row: &[f32], referenced: bool) {
        let entry = self.index.insert(id, self.head % self.slots());
        entry.filter(|_| referenced).inspect(|&entry| self.index.reference(entry));
        self.append(id, row);
    }

    fn append(&mut self, id: i64, row: &[f32]) {
        let (rows, len) = (self.layout.segment_rows(), self.record_len());
        record::write(
            self.salt,
            self.head,
            id,
            row,
            &mut self.open[(self.head % rows) as usize * len..][..len],
        );
        self.head += 1;
        if self.head.is_multiple_of(rows) {
            let next = self.spare.pop().expect("a segment is reclaimed only when there is a buffer to spare");
            self.sealed.push_back(Arc::new(std::mem::replace(&mut self.open, next)));
        }
    }

    /// Fills the head's segment with records that no entry points at. Nothing else is waiting.
    pub fn seal(&mut self) {
        let zeros = vec![0.0; self.record_len() - embank_api::plan::RECORD_HEAD_WORDS];
        while !self.head.is_multiple_of(self.layout.segment_rows()) {
            self.append(0, &zeros);
        }
    }

    /// The oldest segment that waits to be written, and its number.
    pub fn to_write(&self) -> Option<(u64, Arc<Slab<f32>>)> {
        Some((self.first_unwritten(), self.sealed.front()?.clone()))
    }

    /// The caller has dropped its share of that segment.
    pub fn note_written(&mut self) {
        self.spare.extend(self.sealed.pop_front().and_then(Arc::into_inner));
    }

    /// The tail, if it is time to reclaim it.
    pub fn to_reclaim(&self) -> Option<u64> {
        let is_due = self.free_segments() <= SSD_BUFFERS || self.index.len() > self.layout.capacity;
        (is_due && !self.frozen && self.tail < self.first_unwritten()).then_some(self.tail)
    }

    /// Frees the tail, given its sound records. Those in use move to the head, except that a cache
    /// past its capacity drops those that weren't read since the last lap.
    pub fn reclaim(&mut self, records: &[Option<(i64, &[f32])>]) {
        let (rows, slots) = (self.layout.segment_rows(), self.slots());
        let (first, evicts) = (self.tail * rows, self.index.len() > self.layout.capacity);
        let mut survivors = Vec::new();
        for (position, (id, row)) in (first..).zip(records).filter_map(|(at, record)| Some((at, (*record)?)))
        {
            let Some(entry) =
                self.index.matches(id).find(|&entry| self.index.slot(entry) == position % slots)
            else {
                continue;
            };
            let referenced = self.index.is_referenced(entry);
            self.index.remove(entry);
            if referenced || !evicts {
                survivors.push((id, row, referenced && !evicts));
            } else {
                self.stats.evictions += 1;
            }
        }
        self.tail += 1;
        let damaged = records.iter().filter(|record| record.is_none()).count();
        if damaged > 0 {
            // Their ids are lost, so only a pass over the whole index finds their entries. Giving up
            // more segments with this one keeps such passes few, should those be damaged too.
            self.stats.errors += damaged as u64;
            self.tail = self.first_unwritten().min(self.tail + self.layout.segments() / 16);
            let dropped = self.tail * rows - first;
            self.index.retain(|slot| (slot + slots - first % slots) % slots >= dropped);
        }
        survivors.into_iter().for_each(|(id, row, referenced)| self.keep(id, row, referenced));
    }
}
