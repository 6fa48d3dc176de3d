//! Where things are in the SSD file: a header, the index, a ring of segments, and the hot rows.

use serde::{Deserialize, Serialize};

use crate::spec::{Budget, ByteSize};
use crate::{Result, ensure};

/// Every part starts on a multiple of this, which direct IO accepts on any disk.
pub const BLOCK_BYTES: u64 = 4096;
/// Before its row, a record has a checksum and an id of two words each.
pub const RECORD_HEAD_WORDS: usize = 4;
pub const BUCKET_BYTES: u64 = 64;
/// Full segments that may wait in RAM to be written.
pub const SSD_BUFFERS: u64 = 4;
/// Of the twelve that fit. With two buckets to choose from, both are then hardly ever full.
const ROWS_PER_BUCKET: u64 = 10;
const SEGMENT_BYTES: u64 = 1 << 20;
/// Slots are numbered in 32 bits.
const MAX_ROWS: u64 = 3_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SsdLayout {
    pub record_bytes: u64,
    /// The rows that it keeps. The segments have a quarter more slots, for superseded ones.
    pub capacity: u64,
    /// How many rows of the tiers above a clean stop can leave here.
    pub hot_rows: u64,
}

impl SsdLayout {
    pub(super) fn new(row_bytes: u64, budget: Budget, rows_above: u64) -> Result<Self> {
        let hot = Self::of_hot_rows(row_bytes, rows_above);
        let bytes = match budget {
            Budget::Rows(rows) => return Ok(Self { capacity: MAX_ROWS.min(rows.into()), ..hot }),
            Budget::Bytes(bytes) => bytes,
        };
        let hot_rows = rows_above.min(bytes / 4 / hot.record_bytes);
        let with = |capacity| Self { capacity, hot_rows, ..hot };
        let (size, least) =
            (ByteSize(bytes), Self { capacity: 1, hot_rows: 0, ..hot }.file_bytes() * 4 / 3 + BLOCK_BYTES);
        ensure!(
            bytes >= least,
            InvalidConfig,
            "spec.caches.ssd.size is {size}, but the smallest file needs {least} bytes"
        );
        let bits = (0..u32::BITS).rev().map(|bit| 1 << bit);
        let fits = |&capacity: &u64| capacity <= MAX_ROWS && with(capacity).file_bytes() <= bytes;
        Ok(with(bits.fold(1, |capacity, bit| Some(capacity + bit).filter(fits).unwrap_or(capacity))))
    }

    /// The file of a shard that has no SSD tier.
    pub fn of_hot_rows(row_bytes: u64, hot_rows: u64) -> Self {
        Self { record_bytes: 4 * RECORD_HEAD_WORDS as u64 + row_bytes, capacity: 0, hot_rows }
    }

    pub fn segment_rows(&self) -> u64 {
        (self.capacity / 64).min(SEGMENT_BYTES / self.record_bytes).max(1)
    }

    pub fn segment_bytes(&self) -> u64 {
        (self.segment_rows() * self.record_bytes).next_multiple_of(BLOCK_BYTES)
    }

    pub fn segments(&self) -> u64 {
        match self.capacity {
            0 => 0,
            rows => (rows + rows / 4).div_ceil(self.segment_rows()) + 2 * SSD_BUFFERS,
        }
    }

    pub fn index_bytes(&self) -> u64 {
        (self.capacity.div_ceil(ROWS_PER_BUCKET) * BUCKET_BYTES).next_multiple_of(BLOCK_BYTES)
    }

    /// The ids that it remembers having turned away, at two bytes each.
    pub fn ghosts(&self) -> u64 {
        self.capacity.div_ceil(4)
    }

    pub fn segments_start(&self) -> u64 {
        BLOCK_BYTES + self.index_bytes()
    }

    pub fn hot_start(&self) -> u64 {
        self.segments_start() + self.segments() * self.segment_bytes()
    }

    pub fn file_bytes(&self) -> u64 {
        self.hot_start() + (self.hot_rows * self.record_bytes).next_multiple_of(BLOCK_BYTES)
    }

    /// The index and ghosts, the buffers, and those for filling and reclaiming a segment and for reads.
    pub fn ram_bytes(&self) -> u64 {
        self.index_bytes() + 2 * self.ghosts() + (SSD_BUFFERS + 4) * self.segment_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_covers_the_whole_file_and_is_mostly_rows() {
        for row_bytes in [4, 256, 260, 49_156] {
            for bytes in [1 << 20, (50 << 20) + 1, 3 << 30, 40 << 30] {
                let layout = SsdLayout::new(row_bytes, Budget::Bytes(bytes), 1000).unwrap();
                assert!(layout.file_bytes() <= bytes, "{layout:?}");
                let rows = layout.capacity + layout.hot_rows;
                assert!(bytes == 1 << 20 || rows * (layout.record_bytes + 7) > bytes * 7 / 10, "{layout:?}");
            }
        }
    }

    #[test]
    fn every_size_that_is_accepted_is_kept() {
        for bytes in (1..200_000).step_by(997) {
            let layout = SsdLayout::new(256, Budget::Bytes(bytes), u64::MAX);
            assert!(layout.map_or(bytes < 70_000, |layout| layout.file_bytes() <= bytes), "{bytes}");
        }
    }
}
