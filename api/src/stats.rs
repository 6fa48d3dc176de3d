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
}

/// Counts since the shard's process started. Hits and misses count ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CacheStats {
    pub hits: u64,
    pub misses: u64,
    pub evictions: u64,
    pub rows: u64,
    /// The memory of the rows held, the index and scratch space.
    pub bytes: u64,
    pub capacity_rows: u64,
}

impl CacheStats {
    pub fn add(&mut self, other: &Self) {
        self.hits += other.hits;
        self.misses += other.misses;
        self.evictions += other.evictions;
        self.rows += other.rows;
        self.bytes += other.bytes;
        self.capacity_rows += other.capacity_rows;
    }
}
