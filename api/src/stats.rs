//! What a shard reports of itself and its caches.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ShardStatus {
    pub index: u32,
    /// The URL of the shard's node. Absent when one node runs every shard.
    pub address: Option<String>,
    pub rows: u64,
    pub device: String,
    pub caches: BTreeMap<String, CacheStats>,
    pub store: StoreStats,
    /// In words, how `ssd`, `store`, `directStorage` and `preload` do their IO, and why.
    pub paths: BTreeMap<String, String>,
}

/// Counts since the shard's process started. Hits and misses count ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CacheStats {
    pub hits: u64,
    pub misses: u64,
    pub evictions: u64,
    pub rows: u64,
    /// Rows that are newer here than in the tiers below.
    pub dirty_rows: u64,
    /// The space of the rows held, the index and scratch space.
    pub bytes: u64,
    pub capacity_rows: u64,
    /// Reads and writes that failed, and rows that failed their checksum. Each only costs hits.
    pub errors: u64,
    #[serde(skip)]
    pub latency: Latency,
}

impl CacheStats {
    pub fn add(&mut self, other: &Self) {
        self.hits += other.hits;
        self.misses += other.misses;
        self.evictions += other.evictions;
        self.rows += other.rows;
        self.dirty_rows += other.dirty_rows;
        self.bytes += other.bytes;
        self.capacity_rows += other.capacity_rows;
        self.errors += other.errors;
    }
}

/// RocksDB, its volume, and the write-back queue in front of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoreStats {
    /// Ids that were looked for in RocksDB one by one.
    pub reads: u64,
    pub queued_rows: u64,
    /// How often a write waited for room in the queue, and for how long in all.
    pub stalls: u64,
    pub stall_seconds: f64,
    pub expired_rows: u64,
    /// How often an update left an id without a row, because of `admission`.
    pub unadmitted_ids: u64,
    pub journal_bytes: u64,
    pub volume_bytes: u64,
    pub volume_free_bytes: u64,
    #[serde(skip)]
    pub latency: Latency,
}

/// A histogram of how long batches took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Latency {
    /// One for each of [`Self::BOUNDS`], then one for all that took longer.
    pub counts: [u64; Self::BOUNDS.len() + 1],
    pub nanoseconds: u64,
}

impl Latency {
    pub const BOUNDS: [f64; 13] = [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0];

    pub fn record(&mut self, time: std::time::Duration) {
        self.counts[Self::BOUNDS.partition_point(|&bound| bound < time.as_secs_f64())] += 1;
        self.nanoseconds += time.as_nanos() as u64;
    }
}
