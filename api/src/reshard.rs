//! Moving a table to another number of shards, as the API reports it.

use serde::{Deserialize, Serialize};

/// How a table is split, from its creation or one move until the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sharding {
    /// Zero as the table was created, and else the time in milliseconds at which the move began.
    pub generation: u64,
    pub shards: u32,
    /// The birth of the table's first shard 0, which every shard that a move makes takes as its own.
    /// It is unknown until the first shards have met.
    pub first_birth: Option<u64>,
}

impl Sharding {
    /// Of a table that has never moved.
    pub fn first(shards: u32) -> Self {
        Self { generation: 0, shards, first_birth: None }
    }
}

/// The body of `PUT /v1/tables/{t}/shards`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShardsRequest {
    pub shards: u32,
}

/// What `GET` and `PUT /v1/tables/{t}/shards` answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardCount {
    /// The number in force.
    pub shards: u32,
    /// Without one, nodes from number `shards` on aren't needed.
    pub resharding: Option<Resharding>,
}

/// A move that was asked for and hasn't ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Resharding {
    pub to: u32,
    pub phase: Phase,
    /// What the new shards have downloaded and copied in this attempt. The total grows as it goes on.
    pub done_bytes: u64,
    pub total_bytes: u64,
    /// Why the last attempt failed. Another follows by itself.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    /// For the nodes and the bucket to answer, or for the next attempt.
    Waiting,
    /// A first checkpoint is taken and downloaded, while writes go on.
    Preparing,
    /// Writes wait, while the new shards are made from a last checkpoint.
    Copying,
    /// Lookups wait too, while the nodes open the new shards.
    Switching,
}
