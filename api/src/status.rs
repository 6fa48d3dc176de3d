//! What `GET /v1/tables/{t}` answers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Checkpoint;
use crate::follow::FollowStatus;
use crate::reshard::Resharding;
use crate::spec::TableSpec;
pub use crate::stats::{CacheStats, ShardStatus};
use crate::{Result, ensure};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableList {
    pub tables: Vec<TableStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TableStatus {
    pub name: String,
    pub spec: TableSpec,
    pub epoch: u64,
    /// The state that the table last went back to, in words.
    pub epoch_since: String,
    /// Rows that have been written and not deleted.
    pub rows: u64,
    /// `cpu`, or the name of the GPU in use. Shards that differ are all listed.
    pub device: String,
    /// Each tier's counters, summed over the shards.
    pub caches: BTreeMap<String, CacheStats>,
    pub shards: Vec<ShardStatus>,
    /// The newest complete checkpoint.
    pub last_checkpoint: Option<Checkpoint>,
    /// Why a newer one isn't complete.
    pub checkpoint_error: Option<String>,
    /// The long work that is under way.
    pub transfers: Vec<Transfer>,
    /// The move to another shard count that is under way.
    pub resharding: Option<Resharding>,
    /// Of a table with `spec.follow`.
    pub follow: Option<FollowStatus>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Transfer {
    pub shard: u32,
    pub work: Work,
    pub done_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Work {
    Upload,
    Restore,
    Verify,
}

/// Rises whenever a shard is created or goes back to a checkpoint. A table's epoch is the highest
/// of its shards'.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch {
    /// At least the time in milliseconds, so that a table made anew is above one that it replaces.
    pub number: u64,
    /// The state that the shard went back to, in words.
    pub since: String,
}

/// What the shards of a table have learnt of each other. Each keeps it on its disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Knowledge {
    /// The highest epoch of any shard. The next must be above it, whatever the clocks say.
    pub epoch: Epoch,
    /// Each shard's birth, once all have met: the epoch number with which it was created. A shard
    /// with another birth has lost its data.
    pub births: Vec<u64>,
    /// For each shard that came back from the bucket, the epoch in which it last did. A folder from
    /// before that lacks the writes since.
    #[serde(default)]
    pub returns: BTreeMap<u32, u64>,
}

impl Knowledge {
    pub fn learn(&mut self, other: &Self) {
        self.epoch = other.epoch.clone().max(std::mem::take(&mut self.epoch));
        for (&shard, &epoch) in &other.returns {
            self.returns.entry(shard).and_modify(|known| *known = epoch.max(*known)).or_insert(epoch);
        }
        if self.births.is_empty() {
            self.births = other.births.clone();
        }
    }
}

impl Epoch {
    pub fn next(&self, since: String, now: jiff::Timestamp) -> Self {
        Self { number: (self.number + 1).max(now.as_millisecond().unsigned_abs()), since }
    }

    /// Refuses a client that last saw the table before this epoch.
    pub fn admit(&self, seen: Option<u64>) -> Result<()> {
        ensure!(
            seen.is_none_or(|seen| seen >= self.number),
            RolledBack,
            "the table went back to {}, and later writes are lost; reconnect to go on from there",
            self.since
        );
        Ok(())
    }
}
