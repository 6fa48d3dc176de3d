//! Fields that only the operator reads. Kubernetes' own types stay plain JSON here, so that a node
//! doesn't link them; their schemas still reach the CRD.

use std::collections::BTreeMap;

#[cfg(feature = "schema")]
use k8s_openapi::api::{core::v1 as core, networking::v1 as networking};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ByteSize;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Storage {
    /// The size of each shard's volume. It can grow where the storage class allows that.
    pub size: ByteSize,
    /// Defaults to the cluster's default class. Can't change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage_class_name: Option<String>,
}

impl Default for Storage {
    fn default() -> Self {
        Self { size: ByteSize(10 << 30), storage_class_name: None }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum DeletionPolicy {
    #[default]
    Retain,
    Delete,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PodSettings {
    /// Labels and annotations to add to the pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata: Option<PodMetadata>,
    /// Requests and limits of the node's container.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<core::ResourceRequirements>"))]
    pub resources: Option<Value>,
    /// Labels that a machine must have to run a shard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<BTreeMap<String, String>>,
    /// The pods' affinity rules.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<core::Affinity>"))]
    pub affinity: Option<Value>,
    /// Taints that the pods tolerate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<Vec<core::Toleration>>"))]
    pub tolerations: Option<Value>,
    /// Replaces the default, which prefers a different machine for each shard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<Vec<core::TopologySpreadConstraint>>"))]
    pub topology_spread_constraints: Option<Value>,
    /// The pods' priority class.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,
    /// The pods' runtime class, such as `nvidia`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime_class_name: Option<String>,
    /// The service account that the pods run as, for workload identity. They never get its API token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account_name: Option<String>,
    /// Runs this image instead of the operator's, to hold a table back or to try a version on it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(length(min = 1)))]
    pub image: Option<String>,
    /// Secrets for pulling the image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<Vec<core::LocalObjectReference>>"))]
    pub image_pull_secrets: Option<Value>,
    /// More variables for the node's container, such as `EMBANK_LOG`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<Vec<core::EnvVar>>"))]
    pub env: Option<Value>,
    /// Replaces `RuntimeDefault`, which may not allow io_uring.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<core::SeccompProfile>"))]
    pub seccomp_profile: Option<Value>,
    /// Replaces the time to stop that follows from the caches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub termination_grace_period_seconds: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct PodMetadata {
    /// The operator's own labels can't be replaced.
    pub labels: BTreeMap<String, String>,
    /// Changing one rolls the pods.
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Access {
    /// A Secret of your own with `adminToken`, `writeToken` and `readToken`. By default the operator
    /// makes them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_secret: Option<String>,
    /// A Secret of your own with `tls.crt`, `tls.key` and `ca.crt`. By default the operator issues and
    /// renews a certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls_secret: Option<String>,
    /// Whether a NetworkPolicy limits who can connect.
    pub network_policy: bool,
    /// Who can connect, besides the shards and the operator. Defaults to the table's namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<Vec<networking::NetworkPolicyPeer>>"))]
    pub from: Option<Value>,
}

impl Default for Access {
    fn default() -> Self {
        Self { tokens_secret: None, tls_secret: None, network_policy: true, from: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct FinalCheckpoint {
    /// How long a deletion waits for it. After that the table goes, and its volumes stay whatever
    /// `deletionPolicy` says.
    #[cfg_attr(feature = "schema", schemars(range(min = 1, max = u32::MAX)))]
    pub deadline_seconds: u32,
}

impl Default for FinalCheckpoint {
    fn default() -> Self {
        Self { deadline_seconds: 1800 }
    }
}
