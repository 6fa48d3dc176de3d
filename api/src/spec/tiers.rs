use serde::{Deserialize, Serialize};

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
    /// Which rows stay when the cache is full.
    pub policy: Policy,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct GpuCache {
    /// Bytes for the rows, their index and scratch space. Defaults to 1Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<ByteSize>,
    /// How many rows to hold, instead of a size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<u32>,
    /// Which rows stay when the cache is full.
    pub policy: Policy,
    /// Start without this cache when no GPU works, instead of failing.
    pub optional: bool,
}

/// `frequency` keeps the rows that are used most often, and `lru` those used most recently.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum Policy {
    #[default]
    Frequency,
    Lru,
}

/// How large a cache may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    Bytes(u64),
    Rows(u32),
}

fn budget(size: Option<ByteSize>, rows: Option<u32>) -> Budget {
    rows.map_or(Budget::Bytes(size.map_or(1 << 30, |size| size.0)), Budget::Rows)
}

impl MemoryCache {
    pub fn budget(&self) -> Budget {
        budget(self.size, self.rows)
    }
}

impl GpuCache {
    pub fn budget(&self) -> Budget {
        budget(self.size, self.rows)
    }
}

impl Caches {
    pub(super) fn validate(&self) -> Result<()> {
        let gpu = self.gpu.as_ref().map(|gpu| ("gpu", gpu.size, gpu.rows));
        for (tier, size, rows) in gpu.into_iter().chain([("memory", self.memory.size, self.memory.rows)]) {
            let one_limit = size.is_none() || rows.is_none();
            ensure!(one_limit, InvalidConfig, "spec.caches.{tier} takes size or rows, not both");
            let empty = size == Some(ByteSize(0)) || rows == Some(0);
            ensure!(!empty, InvalidConfig, "spec.caches.{tier} must hold at least one row");
        }
        Ok(())
    }
}
