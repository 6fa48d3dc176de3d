//! The `spec` of an `EmbeddingTable`. Field comments here become the CRD's descriptions.

mod bytes;
mod checkpoints;
mod kubernetes;
mod lifecycle;
mod maths;
mod tiers;

pub use bytes::ByteSize;
pub use checkpoints::{Checkpoints, ObjectStore, RestoreFrom, Schedule};
pub use kubernetes::{Access, DeletionPolicy, FinalCheckpoint, PodMetadata, PodSettings, Storage};
pub use lifecycle::{Admission, Period};
pub use maths::{Dtype, Initializer, InitializerKind, Optimizer, OptimizerKind};
pub use tiers::{Budget, Caches, DirectStorage, GpuCache, MemoryCache, Policy, SsdCache, StoreCache};

use serde::{Deserialize, Serialize};

use crate::{Result, ensure};

pub const MAX_DIMENSION: u32 = 4096;
pub const MAX_SHARDS: u32 = 1024;
pub const MAX_REPLICAS: u32 = 64;

/// An embedding table: one row of numbers for every int64 id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct TableSpec {
    /// Numbers in a row, from 1 to 4096. Can't change.
    #[cfg_attr(feature = "schema", schemars(range(min = 1, max = MAX_DIMENSION)))]
    pub dimension: u32,
    /// How the weights are stored: `float32`, `float16` or `bfloat16`. Can't change. With `follow` it is how
    /// rows are cached, whatever the source has, and may be `int8` too.
    #[serde(default)]
    pub dtype: Dtype,
    /// How many parts the table is split into, from 1 to 1024. Each runs in a pod of its own.
    #[serde(default = "one")]
    #[cfg_attr(feature = "schema", schemars(range(min = 1, max = MAX_SHARDS)))]
    pub shards: u32,
    /// How many copies of each shard serve lookups, from 1 to 64. More than one needs `follow`.
    #[serde(default = "one")]
    #[cfg_attr(feature = "schema", schemars(range(min = 1, max = MAX_REPLICAS)))]
    pub replicas: u32,
    /// Makes this a read-only table that serves another's checkpoints. `checkpoint: latest` follows the
    /// newest, and anything else pins one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follow: Option<RestoreFrom>,
    /// What an id reads as until it is written. Can't change.
    #[serde(default)]
    pub initializer: Initializer,
    /// How `update` turns gradients into new rows.
    #[serde(default)]
    pub optimizer: Optimizer,
    /// What a crash keeps.
    #[serde(default)]
    pub durability: Durability,
    /// Drops rows that haven't been written for this long, such as `30d`, `12h` or `90s`. Off by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expire_after: Option<Period>,
    /// Keeps ids that few updates name from becoming rows. Off by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub admission: Option<Admission>,
    /// The caches of each shard.
    #[serde(default)]
    pub caches: Caches,
    /// When checkpoints are taken, where they go and how many stay.
    #[serde(default)]
    pub checkpoints: Checkpoints,
    /// A checkpoint to start from. Read once, when the table is first created.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore_from: Option<RestoreFrom>,
    /// The volume of each shard. Kubernetes only.
    #[serde(default)]
    pub storage: Storage,
    /// What deleting the table does to its volumes. The bucket is never touched. Kubernetes only.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// Resources, placement and metadata of the shards' pods. Kubernetes only.
    #[serde(default)]
    pub pod: PodSettings,
    /// The checkpoint that deleting a table with a bucket takes. Kubernetes only.
    #[serde(default)]
    pub final_checkpoint: FinalCheckpoint,
    /// Tokens, certificates and who can connect. Kubernetes only.
    #[serde(default)]
    pub access: Access,
}

fn one() -> u32 {
    1
}

/// `journal` keeps every acknowledged write. `checkpoint` logs nothing, and a crash returns the
/// shard to its last checkpoint or clean stop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum Durability {
    #[default]
    Journal,
    Checkpoint,
}

impl TableSpec {
    /// Checks what the types alone can't. The error names the field.
    pub fn validate(&self) -> Result<()> {
        let Self { dimension, shards, .. } = self;
        ensure!(
            (1..=MAX_DIMENSION).contains(dimension),
            InvalidConfig,
            "spec.dimension is {dimension}, but must be from 1 to {MAX_DIMENSION}"
        );
        ensure!(
            (1..=MAX_SHARDS).contains(shards),
            InvalidConfig,
            "spec.shards is {shards}, but must be from 1 to {MAX_SHARDS}"
        );
        self.initializer.validate().map_err(|error| error.within("spec.initializer"))?;
        self.optimizer.validate().map_err(|error| error.within("spec.optimizer"))?;
        self.caches.validate()?;
        self.admission.iter().try_for_each(Admission::validate)?;
        self.validate_following()?;
        crate::plan::Plan::of(self)?;
        self.checkpoints.validate().map_err(|error| error.within("spec.checkpoints"))?;
        if let Some(source) = &self.restore_from {
            source.validate().map_err(|error| error.within("spec.restoreFrom"))?;
        }
        Ok(())
    }

    fn validate_following(&self) -> Result<()> {
        let replicas = self.replicas;
        ensure!(
            (1..=MAX_REPLICAS).contains(&replicas),
            InvalidConfig,
            "spec.replicas is {replicas}, but must be from 1 to {MAX_REPLICAS}"
        );
        let Some(source) = &self.follow else {
            let why = "which only a table with spec.follow can have";
            ensure!(replicas == 1, InvalidConfig, "spec.replicas is {replicas}, {why}");
            ensure!(self.dtype != Dtype::Int8, InvalidConfig, "spec.dtype is int8, {why}");
            return Ok(());
        };
        for (field, is_set) in [
            ("restoreFrom", self.restore_from.is_some()),
            ("checkpoints.schedule", self.checkpoints.schedule.is_some()),
            ("expireAfter", self.expire_after.is_some()),
            ("admission", self.admission.is_some()),
            ("caches.ssd.readOnly", self.caches.ssd.as_ref().is_some_and(|ssd| ssd.read_only)),
        ] {
            let why = "whose rows all come from its source's checkpoints";
            ensure!(!is_set, InvalidConfig, "spec.{field} can't be set in a table with spec.follow, {why}");
        }
        source.validate().map_err(|error| error.within("spec.follow"))
    }

    /// The admission rule, unless it admits every id at once.
    pub fn counted_admission(&self) -> Option<&Admission> {
        self.admission.as_ref().filter(|admission| admission.min_updates > 1)
    }

    /// The rows as the caches hold them. A table that follows another keeps no optimiser state.
    pub fn layout(&self) -> RowLayout {
        RowLayout {
            dimension: self.dimension,
            dtype: self.dtype,
            optimizer: if self.follow.is_some() { OptimizerKind::Sgd } else { self.optimizer.kind },
            initializer: self.initializer.with_defaults(),
        }
    }
}

/// The part of a spec that stored rows depend on. Data opens only under the layout that wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RowLayout {
    pub dimension: u32,
    pub dtype: Dtype,
    pub optimizer: OptimizerKind,
    pub initializer: Initializer,
}

impl RowLayout {
    /// The weights and the optimiser's state, as stored.
    pub fn row_bytes(&self) -> usize {
        let dimension = self.dimension as usize;
        (self.dtype.words(dimension) + self.optimizer.state_len(dimension)) * size_of::<f32>()
    }
}

/// The first field that differs between two values of one struct, as (name, left, right).
pub fn first_difference<T: Serialize>(left: &T, right: &T) -> Option<(String, String, String)> {
    let (left, right) = (serde_json::json!(left), serde_json::json!(right));
    let (name, value) = left.as_object()?.iter().find(|(name, value)| right[name] != **value)?;
    Some((name.clone(), value.to_string(), right[name].to_string()))
}

/// Accepts a DNS label. Such a name is plain text in a path, a URL and a Kubernetes object's name.
pub(crate) fn validate_name(what: &str, name: &str) -> Result<()> {
    let inner = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    ensure!(
        (1..=63).contains(&name.len()) && name.bytes().all(inner) && name.trim_matches('-') == name,
        InvalidConfig,
        "{what} is {name:?}, but must be 1 to 63 lower-case letters, digits or '-', with no '-' at either end"
    );
    Ok(())
}
