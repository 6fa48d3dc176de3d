//! Divides the cache's size among rows, index and scratch space, all in one allocation.

use bytemuck::Zeroable;
use embank_api::plan::RECORD_HEAD_WORDS;
use embank_api::spec::{Budget, ByteSize};
use embank_api::{Result, ensure};

use super::args::{Args, Counters, FIRST_DIRTY, PIECE_TERMS};
use super::driver::Address;
use crate::config::Shape;

/// A warp waits for its longest search, so a sparse index pays.
const ENTRIES_PER_SLOT: usize = 3;
/// Entries are numbered in 32 bits.
const MAX_SLOTS: usize = u32::MAX as usize / ENTRIES_PER_SLOT;
const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub shape: Shape,
    pub capacity: usize,
    /// The most ids that the kernels take at once.
    pub max_ids: usize,
    /// The most rows that cross to or from the host at once.
    pub stage_rows: usize,
}

/// Room for the arrays of a request that came in host memory.
#[derive(Clone, Copy)]
pub struct Inbox {
    pub ids: Address,
    pub offsets: Address,
    pub weights: Address,
    pub rows: Address,
}

pub struct Placed {
    pub args: Args,
    pub inbox: Inbox,
    /// This many bytes from the index on must be zeroed.
    pub zeroed_bytes: usize,
    pub bytes: usize,
}

impl Layout {
    /// Scratch space takes about a twelfth of a size. `chunk_rows` lets tests make it tiny.
    pub fn new(shape: Shape, budget: Budget, chunk_rows: usize) -> Result<Self> {
        let share = match budget {
            Budget::Bytes(bytes) => bytes as usize,
            Budget::Rows(rows) => (rows as usize * shape.bytes()).max(256 << 20),
        };
        let stage_rows =
            (share / 64 / (shape.bytes().max(4 * shape.dimension) + 16)).clamp(1, 2 * chunk_rows);
        let max_ids = (share / 32 / (shape.dimension / 8).max(64)).clamp(stage_rows, 64 * chunk_rows);
        let layout = |capacity: usize| Self { shape, capacity: capacity.min(MAX_SLOTS), max_ids, stage_rows };
        let bytes = match budget {
            Budget::Rows(rows) => return Ok(layout(rows as usize)),
            Budget::Bytes(bytes) => bytes as usize,
        };
        // Each of the six arrays that grow with the rows may be padded.
        let fixed = layout(0).place(0).bytes + 6 * ALIGNMENT;
        let capacity = bytes.saturating_sub(fixed) / layout(0).bytes_per_slot();
        let (size, least) = (ByteSize(bytes as u64), fixed + layout(0).bytes_per_slot());
        ensure!(
            capacity > 0,
            InvalidConfig,
            "its size is {size}, but one row and the scratch space need {least} bytes"
        );
        Ok(layout(capacity))
    }

    /// The row, its index entries, the id, a ghost, and a byte that covers the dirt.
    fn bytes_per_slot(&self) -> usize {
        self.shape.bytes() + ENTRIES_PER_SLOT * 16 + 8 + 2 + 1
    }

    pub fn record_bytes(&self) -> usize {
        RECORD_HEAD_WORDS * size_of::<f32>() + self.shape.bytes()
    }

    /// It takes rows, or their records for the cache file.
    pub fn outbox_bytes(&self) -> usize {
        self.stage_rows * self.record_bytes()
    }

    pub fn place(&self, base: Address) -> Placed {
        let Self { shape, capacity, max_ids, stage_rows } = *self;
        let end = std::cell::Cell::new(0);
        let take = |bytes: usize| base + end.replace(end.get() + bytes.next_multiple_of(ALIGNMENT)) as u64;
        // First, where it is aligned best for cuFile.
        let (outbox, zeroed_start) = (take(self.outbox_bytes()), end.get());
        let zeroed = Args {
            index: take(ENTRIES_PER_SLOT * capacity * 16),
            slot_dirt: take(capacity.div_ceil(16) * 4),
            ghosts: take(capacity * 2),
            leader_table: take(2 * max_ids * 4),
            term_counts: take(max_ids * 4),
            counters: take(size_of::<Counters>()),
            ..Args::zeroed()
        };
        let zeroed_bytes = end.get() - zeroed_start;
        let lanes = if shape.dimension.is_multiple_of(4) { shape.dimension / 4 } else { shape.dimension };
        let args = Args {
            weights: take(capacity * shape.weight_len * 4),
            state: take(capacity * shape.state_len * 4),
            slot_ids: take(capacity * 8),
            refs: take(max_ids * 4),
            miss_numbers: take(max_ids * 4),
            leaders: take(max_ids * 4),
            ranks: take(max_ids * 4),
            term_starts: take(max_ids * 4),
            own_terms: take(max_ids * 8),
            terms: take(max_ids * 8),
            pieces: take(most_pieces(max_ids) * 12),
            long_sums: take(max_ids.div_ceil(PIECE_TERMS) * shape.dimension * 8),
            missed_ids: take(max_ids * 8),
            staged: take(stage_rows * shape.bytes()),
            candidates: take(stage_rows * 4),
            screened: take(stage_rows * 4),
            victims: take(stage_rows * 4),
            outbox_ids: take(stage_rows * 8),
            outbox_dirt: take(stage_rows),
            outbox,
            index_len: (ENTRIES_PER_SLOT * capacity) as u32,
            capacity: capacity as u32,
            stage_rows: stage_rows as u32,
            dimension: shape.dimension as u32,
            dtype: shape.dtype as u32,
            weight_len: shape.weight_len as u32,
            state_len: shape.state_len as u32,
            lane_bits: lanes.next_power_of_two().min(32).ilog2(),
            dirty: FIRST_DIRTY,
            ..zeroed
        };
        let inbox = Inbox {
            ids: take(max_ids * 8),
            offsets: take(stage_rows * 8),
            weights: take(max_ids * 4),
            rows: take(stage_rows * shape.dimension * 4),
        };
        Placed { args, inbox, zeroed_bytes, bytes: end.get() }
    }
}

/// An id with more than `PIECE_TERMS` terms has pieces, of which only the last is short.
pub fn most_pieces(ids: usize) -> usize {
    2 * (ids / PIECE_TERMS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_covers_everything_and_is_mostly_rows() {
        for (dimension, state_len) in [(1, 0), (3, 3), (64, 0), (64, 1), (4096, 4096)] {
            for bytes in [1 << 20, (50 << 20) + 1, 70 << 30] {
                let layout = Layout::new(
                    Shape { dimension, dtype: Default::default(), weight_len: dimension, state_len },
                    Budget::Bytes(bytes as u64),
                    1 << 16,
                )
                .unwrap();
                assert!(layout.place(0).bytes <= bytes, "{layout:?}");
                assert!(layout.capacity * layout.bytes_per_slot() > bytes / 4 * 3, "{layout:?}");
            }
        }
    }
}
