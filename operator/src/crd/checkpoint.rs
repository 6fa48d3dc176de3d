//! The `EmbeddingCheckpoint` as the API server stores it.

use embank_api::checkpoint::Checkpoint;
use embank_api::follow::Version;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::conditions::time;

/// The checkpoint to take.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "embank.dev",
    version = "v1alpha1",
    kind = "EmbeddingCheckpoint",
    namespaced,
    shortname = "echeckpoint",
    category = "embank",
    status = "CheckpointStatus",
    doc = "Takes one checkpoint, which gets this resource's name. Deleting the resource leaves the checkpoint.",
    annotation("helm.sh/resource-policy", "keep")
)]
pub struct CheckpointSpec {
    /// The name of a table in this namespace.
    #[schemars(length(min = 1, max = 52))]
    pub table: String,
    /// The trainer's step, kept with the checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    // A number that failed to parse would stop the watch, and with it every other checkpoint.
    #[schemars(range(max = 1_u64 << 53), extend("format" = "int64"))]
    pub step: Option<u64>,
}

/// How far it has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CheckpointStatus {
    /// `Pending` until the table has fixed its contents. `Complete` and `Failed` are final.
    pub phase: Phase,
    /// `Ready` is true once it is complete. Until then its message says why not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The uid of the table that took it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub table_uid: Option<String>,
    /// The checkpoint that was taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<CheckpointSummary>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Complete,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CheckpointSummary {
    /// What `restoreFrom.checkpoint` and `follow.checkpoint` take.
    pub id: String,
    /// When it was asked for.
    pub created_at: Time,
    /// The name that it was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The trainer's step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<i64>,
    /// How many rows it holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<i64>,
    /// Its manifest in the bucket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
}

impl From<&Checkpoint> for CheckpointSummary {
    fn from(checkpoint: &Checkpoint) -> Self {
        Self {
            id: checkpoint.id.to_string(),
            created_at: time(checkpoint.created_at.as_second()),
            name: checkpoint.name.clone(),
            step: signed(checkpoint.step),
            rows: signed(checkpoint.rows),
            url: checkpoint.url.clone(),
        }
    }
}

impl From<&Version> for CheckpointSummary {
    fn from(version: &Version) -> Self {
        Self {
            id: version.id.to_string(),
            created_at: time(version.created_at.as_second()),
            name: version.name.clone(),
            step: signed(version.step),
            rows: signed(Some(version.rows)),
            url: None,
        }
    }
}

/// Kubernetes has no unsigned integers, and would refuse the whole status over one.
fn signed(number: Option<u64>) -> Option<i64> {
    number?.try_into().ok()
}
