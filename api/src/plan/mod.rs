//! How a shard divides its budgets, and what it needs in all. The engine sizes its parts from this,
//! and `embank plan` and the operator read the same numbers.

mod ssd;

pub use ssd::{BLOCK_BYTES, BUCKET_BYTES, RECORD_HEAD_WORDS, SSD_BUFFERS, SsdLayout};

use crate::spec::{Admission, Budget, ByteSize, Policy, TableSpec};
use crate::{Result, ensure};

/// The most that a node's requests and replies in flight can take, beside its shards.
pub const REQUEST_BYTES: u64 = 768 << 20;
/// The program, its threads, what its allocators keep, and a few requests of usual size.
pub const PROCESS_BYTES: u64 = 72 << 20;
/// The name of a serving shard's second set of caches.
pub const SWITCH_PART: &str = "the same again during a switch";
/// An allowance for the CUDA driver, and our pinned buffer.
const GPU_HOST_BYTES: u64 = 384 << 20;
/// At this mean, about one id in thirty lies outside its home bucket of the memory tier's index.
pub const MEMORY_ROWS_PER_BUCKET: f64 = 2.75;
/// Under `frequency`, one row in this many is on probation.
pub const PROBATION_SHARE: usize = 16;
/// What a row costs in the write-back queue besides itself: its entry in a map, and in a sorted list.
pub const QUEUE_ENTRY_BYTES: u64 = 48;
/// Full runs of the write-back queue at which writers wait.
pub const SEALED_RUNS: usize = 2;
/// What RocksDB adds to a row on disk, and how much of that is index and filter.
const STORED_ROW_EXTRA_BYTES: u64 = 24;
const STORE_INDEX_BYTES_PER_ROW: f64 = 2.5;

/// For one shard. Sizes are in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub row_bytes: u64,
    pub memory_rows: u64,
    pub memory_bytes: u64,
    /// About what the GPU tier holds; the engine takes scratch space off a size.
    pub gpu_rows: u64,
    pub ssd: Option<SsdLayout>,
    pub store_cache_bytes: u64,
    /// The size of one run of the write-back queue.
    pub run_bytes: u64,
    /// The journal is trimmed at this size, and writers wait at twice it.
    pub journal_bytes: u64,
    /// How many sets of caches there can be at once. A table that follows another has two while it
    /// switches versions.
    pub versions: u64,
    pub admission_bytes: u64,
    is_writable: bool,
}

impl Plan {
    /// Fails for a cache that can't hold a row.
    pub fn of(spec: &TableSpec) -> Result<Self> {
        let (caches, row_bytes) = (&spec.caches, spec.layout().row_bytes() as u64);
        // The index's share, and for `frequency` a ghost and a share of the probation queue.
        let extra =
            if caches.memory.policy == Policy::Frequency { 2.0 + 8.0 / PROBATION_SHARE as f64 } else { 0.0 };
        let cached_row_bytes = row_bytes as f64 + 64.0 / MEMORY_ROWS_PER_BUCKET + extra;
        // The index is rounded up to a whole bucket.
        let bytes_for = |rows: u64| (rows as f64 * cached_row_bytes).ceil() as u64 + 64;
        let memory_rows = match caches.memory.budget() {
            Budget::Rows(rows) => rows.into(),
            Budget::Bytes(bytes) => {
                let (size, least) = (ByteSize(bytes), bytes_for(1));
                ensure!(
                    bytes >= least,
                    InvalidConfig,
                    "spec.caches.memory.size is {size}, but one row needs {least} bytes"
                );
                ((bytes - 64) as f64 / cached_row_bytes) as u64
            }
        }
        .min(u64::from(u32::MAX) - 1);
        let gpu_rows = caches.gpu.as_ref().map_or(0, |gpu| match gpu.budget() {
            Budget::Rows(rows) => rows.into(),
            Budget::Bytes(bytes) => bytes / (row_bytes + 59),
        });
        let ssd =
            caches.ssd.as_ref().map(|ssd| SsdLayout::new(row_bytes, ssd.budget(), gpu_rows + memory_rows));
        let memory_bytes = bytes_for(memory_rows);
        let cache_bytes = memory_bytes + gpu_rows * row_bytes;
        Ok(Self {
            row_bytes,
            memory_rows,
            memory_bytes,
            gpu_rows,
            ssd: ssd.transpose()?,
            store_cache_bytes: caches.store.size.map_or((memory_bytes / 16).max(16 << 20), |size| size.0),
            run_bytes: (cache_bytes / 16).clamp(16 << 20, 64 << 20),
            // A trim may write every cached row, so a larger cache is trimmed less often.
            journal_bytes: cache_bytes.clamp(64 << 20, 4 << 30),
            versions: if spec.follow.is_some() { 2 } else { 1 },
            admission_bytes: spec.counted_admission().map_or(0, Admission::bytes),
            is_writable: spec.follow.is_none(),
        })
    }

    /// The sealed runs, the one being filled, and what a cut holds back.
    pub fn queue_bytes(&self) -> u64 {
        if self.is_writable { (SEALED_RUNS as u64 + 2) * self.run_bytes } else { 0 }
    }

    /// The shard's RAM with every tier full and writes going on, part by part.
    pub fn ram_parts(&self) -> Vec<(&'static str, u64)> {
        let caches = [
            ("memory cache", self.memory_bytes),
            ("SSD index and buffers", self.ssd.map_or(0, |ssd| ssd.ram_bytes())),
            ("RocksDB", self.store_cache_bytes),
            ("CUDA driver and pinned rows", if self.gpu_rows > 0 { GPU_HOST_BYTES } else { 0 }),
        ];
        let others = [
            ("write-back queue", self.queue_bytes()),
            ("admission counts", self.admission_bytes),
            (SWITCH_PART, (self.versions - 1) * caches.iter().map(|part| part.1).sum::<u64>()),
        ];
        caches.into_iter().chain(others).filter(|part| part.1 > 0).collect()
    }

    /// Without [`PROCESS_BYTES`], which the shards of a process share.
    pub fn ram_bytes(&self) -> u64 {
        self.ram_parts().iter().map(|part| part.1).sum()
    }

    /// The rows that the GPU and memory tiers hold together, as stored.
    pub fn cached_bytes(&self) -> u64 {
        (self.gpu_rows + self.memory_rows) * (self.row_bytes + STORED_ROW_EXTRA_BYTES)
    }

    /// The most that a clean stop writes: every cached row to the store, and again for the next start.
    pub fn stop_bytes(&self) -> u64 {
        let index_bytes = self.ssd.map_or(0, |ssd| ssd.index_bytes());
        if self.is_writable { 2 * self.cached_bytes() + self.queue_bytes() + index_bytes } else { 0 }
    }

    /// One settled copy of that many rows in RocksDB.
    pub fn stored_bytes(&self, rows: u64) -> u64 {
        rows.saturating_mul(self.row_bytes + STORED_ROW_EXTRA_BYTES)
    }

    /// The `caches.store.size` at which a miss costs RocksDB one read.
    pub fn store_index_bytes(rows: u64) -> u64 {
        (rows as f64 * STORE_INDEX_BYTES_PER_ROW) as u64
    }
}
