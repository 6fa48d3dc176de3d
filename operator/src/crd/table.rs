//! The `EmbeddingTable` as the API server stores it.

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
    doc = "An embedding table, run as one pod per shard.",
    // Removing the CRD would delete every table.
    annotation("helm.sh/resource-policy", "keep")
)]
#[serde(transparent)]
#[schemars(with = "embank_api::spec::TableSpec", description = "The table as it should be.")]
pub struct UncheckedSpec(pub serde_json::Value);

/// The table as the operator last saw it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TableStatus {
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Ready`, `Progressing`, `Degraded` and `Checkpointed`.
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
    /// How many shards' pods are ready.
    #[serde(default)]
    pub ready_shards: u32,
    /// The size that the largest volume has been granted. `storage.size` can't go below it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_size: Option<String>,
    /// When the operator began the final checkpoint. Its deadline counts from here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_started_at: Option<Time>,
}
