//! What the status of a table with `spec.follow` says about the checkpoints that it serves.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::checkpoint::{Checkpoint, CheckpointId};

/// A checkpoint of the source. Its id names it in replies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Version {
    pub id: CheckpointId,
    pub name: Option<String>,
    pub step: Option<u64>,
    pub created_at: Timestamp,
    pub rows: u64,
}

impl Version {
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let Checkpoint { id, name, step, created_at, rows, .. } = checkpoint.clone();
        Self { id, name, step, created_at, rows: rows.unwrap_or_default() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FollowStatus {
    /// What every ready replica serves or, during a switch, the oldest that any does. There is none
    /// while some shard has no ready replica.
    pub version: Option<Version>,
    /// What some replica is fetching, or holds and hasn't switched to.
    pub loading: Option<Version>,
    /// The trouble of the first replica that answers and has any.
    pub error: Option<String>,
    /// In the order of `--peers`.
    pub replicas: Vec<ReplicaStatus>,
}

impl FollowStatus {
    pub fn of(replicas: Vec<ReplicaStatus>, shards: u32) -> Self {
        let is_ready = |shard| replicas.iter().any(|replica| replica.shard == shard && replica.ready);
        let served = replicas.iter().filter_map(|replica| replica.serving.as_ref());
        let error = replicas.iter().filter(|replica| replica.reachable).find_map(|it| {
            Some(format!("replica {} of shard {}: {}", it.replica, it.shard, it.error.as_ref()?))
        });
        Self {
            version: served.min_by_key(|it| &it.id).filter(|_| (0..shards).all(is_ready)).cloned(),
            loading: replicas.iter().find_map(ReplicaStatus::loading).cloned(),
            error,
            replicas,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaStatus {
    pub shard: u32,
    pub replica: u32,
    /// The URL of its node. Absent when one node runs every shard.
    pub address: Option<String>,
    /// Whether it answered. If not, only `error` says more.
    pub reachable: bool,
    /// Whether it serves a version.
    pub ready: bool,
    /// `latest`, or the checkpoint that it is pinned to.
    pub pin: Option<String>,
    /// What a lookup gets unless it asks for another.
    pub serving: Option<Version>,
    /// What it serves, or is on its way to.
    pub target: Option<Version>,
    /// The versions that it has open. It answers from any of them.
    pub held: Vec<CheckpointId>,
    /// Of the files that the last version to be fetched lacked.
    pub done_bytes: u64,
    pub total_bytes: u64,
    /// Why it can't follow its source.
    pub error: Option<String>,
}

impl ReplicaStatus {
    pub fn loading(&self) -> Option<&Version> {
        self.target.as_ref().filter(|target| !self.serves(&target.id))
    }

    pub fn serves(&self, id: &CheckpointId) -> bool {
        self.serving.as_ref().is_some_and(|serving| serving.id == *id)
    }
}
