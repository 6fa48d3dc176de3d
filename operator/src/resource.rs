//! The `EmbeddingTable` as the API server stores it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A spec that hasn't been parsed yet. One that failed to parse inside the watch would stop the
/// watch, and with it every other table.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "embank.dev",
    version = "v1alpha1",
    kind = "EmbeddingTable",
    namespaced,
    shortname = "etable",
    status = "Status",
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
pub struct Status {
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Ready` is true when every shard serves the current spec.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// Whether the table has ever been ready. From then on, a shard with an empty volume has lost its
    /// data, and doesn't start.
    #[serde(default)]
    pub created: bool,
    /// The newest complete checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_checkpoint: Option<LastCheckpoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LastCheckpoint {
    /// What `restoreFrom.checkpoint` takes.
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
