//! The `EmbeddingTable` as the API server stores it.

use embank_api::reshard::{Phase, Resharding};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::CheckpointSummary;

/// A spec that hasn't been parsed yet. One that failed to parse inside the watch would stop the
/// watch, and with it every other table.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "embank.dev",
    version = "v1alpha1",
    kind = "EmbeddingTable",
    namespaced,
    shortname = "etable",
    category = "embank",
    status = "TableStatus",
    scale(spec_replicas_path = ".spec.shards", status_replicas_path = ".status.shards"),
    doc = "An embedding table, run as one pod for each replica of each shard.",
    // Removing the CRD would delete every table.
    annotation("helm.sh/resource-policy", "keep")
)]
#[serde(transparent)]
#[schemars(with = "embank_api::spec::TableSpec", description = "The table as it should be.")]
pub struct UncheckedSpec(pub serde_json::Value);

impl EmbeddingTable {
    pub fn follows(&self) -> bool {
        self.spec.0["follow"].is_object()
    }
}

/// The table as the operator last saw it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TableStatus {
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Ready`, `Progressing`, `Degraded` and, unless the table follows another, `Checkpointed`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// Whether all shards have ever served. From then on, a shard with an empty volume has lost its
    /// data, and never starts empty.
    #[serde(default)]
    pub created: bool,
    /// The newest complete checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_checkpoint: Option<CheckpointSummary>,
    /// The number of shards in force. It differs from `spec.shards` until a change of that has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shards: Option<u32>,
    /// The move to another number of shards that is under way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resharding: Option<ReshardingStatus>,
    /// The checkpoint that a serving table serves. During a switch, the older of the two.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<CheckpointSummary>,
    /// The `follow.checkpoint` that every pod has taken up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub following: Option<String>,
    /// How many shards have a pod that is ready.
    #[serde(default)]
    pub ready_shards: u32,
    /// The size that the largest volume has been granted. `storage.size` can't go below it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_size: Option<String>,
    /// When the operator began the final checkpoint. Its deadline counts from here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_started_at: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReshardingStatus {
    /// The number of shards that it moves to.
    pub to: u32,
    /// `waiting`, `preparing` while writes go on, `copying` while they wait, or `switching`.
    pub phase: String,
    /// What the new shards have downloaded and copied.
    pub done_bytes: i64,
    /// What they are known to need. It grows as the move goes on.
    pub total_bytes: i64,
}

impl ReshardingStatus {
    pub fn waiting(to: u32) -> Self {
        (&Resharding { to, phase: Phase::Waiting, done_bytes: 0, total_bytes: 0, error: None }).into()
    }
}

impl From<&Resharding> for ReshardingStatus {
    fn from(resharding: &Resharding) -> Self {
        Self {
            to: resharding.to,
            phase: format!("{:?}", resharding.phase).to_lowercase(),
            done_bytes: resharding.done_bytes.cast_signed(),
            total_bytes: resharding.total_bytes.cast_signed(),
        }
    }
}
