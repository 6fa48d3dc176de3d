use serde::{Deserialize, Deserializer, Serialize, de};

use super::ByteSize;
use crate::{Result, ensure};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Caches {
    /// A cache in GPU memory, in front of the others. It exists only when named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<GpuCache>,
    /// The cache in RAM.
    pub memory: MemoryCache,
    /// A cache in one file on a fast disk, behind the others. It exists only when named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ssd: Option<SsdCache>,
    /// How RocksDB is read when every cache misses.
    pub store: StoreCache,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct MemoryCache {
    /// Bytes for the rows and their index. Defaults to 1Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<ByteSize>,
    /// How many rows to hold, instead of a size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<u32>,
    /// Which rows stay: `frequency` (the default), `lru`, or `full` for the whole shard.
    pub policy: Policy,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct GpuCache {
    /// Bytes for the rows, their index and scratch space. Defaults to 1Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<ByteSize>,
    /// How many rows to hold, instead of a size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<u32>,
    /// Which rows stay: `frequency` (the default), `lru`, or `full` for the whole shard.
    pub policy: Policy,
    /// Start without this cache when no GPU works, instead of failing.
    pub optional: bool,
    /// Whether cuFile moves rows between the SSD file and the GPU: `off` (the default), `auto` or
    /// `required`.
    #[serde(deserialize_with = "DirectStorage::or_false", skip_serializing_if = "DirectStorage::is_off")]
    #[cfg_attr(feature = "schema", schemars(schema_with = "DirectStorage::schema"))]
    pub direct_storage: DirectStorage,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct SsdCache {
    /// The most bytes that the file has. Defaults to 1Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<ByteSize>,
    /// How many rows to hold, instead of a size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<u32>,
    /// Which rows stay: `frequency` (the default), `lru`, or `full` for the whole shard.
    pub policy: Policy,
    /// The folder for the file, instead of the data folder. Standalone only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub directory: Option<String>,
    /// Serve from a preserved file and never write it, so that several processes can share it.
    /// Standalone only.
    pub read_only: bool,
    /// Puts the file on a volume of its own, of this class. Kubernetes only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage_class_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct StoreCache {
    /// RAM for RocksDB's indexes and filters, which take some 2.5 bytes for each row of the shard.
    /// Defaults to a sixteenth of the memory cache, and at least 16Mi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<ByteSize>,
    /// Keep RocksDB's files out of the kernel's page cache.
    pub direct_io: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum Policy {
    #[default]
    Frequency,
    Lru,
    Full,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DirectStorage {
    #[default]
    Off,
    Auto,
    Required,
}

impl DirectStorage {
    fn is_off(&self) -> bool {
        *self == Self::Off
    }

    /// kubectl reads YAML 1.1, in which a bare `off` is false.
    fn or_false<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::Bool(false) => Ok(Self::Off),
            other => Self::deserialize(other).map_err(de::Error::custom),
        }
    }

    #[cfg(feature = "schema")]
    fn schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"x-kubernetes-preserve-unknown-fields": true})
    }
}

/// How large a cache may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    Bytes(u64),
    Rows(u32),
}

macro_rules! has_budget {
    ($($cache:ty),+) => {$(
        impl $cache {
            pub fn budget(&self) -> Budget {
                self.rows.map_or(Budget::Bytes(self.size.map_or(1 << 30, |size| size.0)), Budget::Rows)
            }
        }
    )+};
}
has_budget!(GpuCache, MemoryCache, SsdCache);

impl Caches {
    pub(super) fn validate(&self) -> Result<()> {
        let gpu = self.gpu.as_ref().map(|gpu| ("gpu", gpu.size, gpu.rows));
        let ssd = self.ssd.as_ref().map(|ssd| ("ssd", ssd.size, ssd.rows));
        for (tier, size, rows) in
            [gpu, Some(("memory", self.memory.size, self.memory.rows)), ssd].into_iter().flatten()
        {
            let one_limit = size.is_none() || rows.is_none();
            ensure!(one_limit, InvalidConfig, "spec.caches.{tier} takes size or rows, not both");
            let empty = size == Some(ByteSize(0)) || rows == Some(0);
            ensure!(!empty, InvalidConfig, "spec.caches.{tier} must hold at least one row");
        }
        let needs_file = self.gpu.as_ref().is_some_and(|gpu| gpu.direct_storage == DirectStorage::Required);
        ensure!(
            !needs_file || self.ssd.is_some(),
            InvalidConfig,
            "spec.caches.gpu.directStorage is required, but there is no spec.caches.ssd for it to read"
        );
        ensure!(
            !self.ssd.as_ref().is_some_and(|ssd| ssd.read_only && ssd.policy == Policy::Full),
            InvalidConfig,
            "spec.caches.ssd can't be readOnly with policy full, which would have to write every row"
        );
        let usable = self.store.size.is_none_or(|size| size.0 >= 1 << 20);
        ensure!(usable, InvalidConfig, "spec.caches.store.size must be at least 1Mi");
        Ok(())
    }
}
