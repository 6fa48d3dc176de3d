//! The idempotency keys that a shard took over from the shards of another count.
//!
//! A write may have reached only some of those, so each key comes with the share of the ids for
//! which it was applied. Its retry is split differently, and is applied to the other ids only.

use std::path::{Path, PathBuf};
use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use embank_api::Result;
use embank_api::checkpoint::CheckpointId;
use embank_api::key::{Key, shard_range};
use embank_api::request::Write;
use embank_api::split::part_of;

use super::{Folder, Stamp, durable};
use crate::Shard;
use crate::journal::{RetryKey, RetryKeys};

/// In the checkpoint that a move is made from, and in the folders that it makes.
const FILE_NAME: &str = "retry.keys";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Applied {
    key: RetryKey,
    shard: u32,
    shards: u32,
}

pub(super) struct Inherited {
    by_key: Vec<Applied>,
    loaded: Instant,
}

impl Inherited {
    fn current(&self) -> &[Applied] {
        if self.loaded.elapsed() > RetryKeys::LIFETIME { &[] } else { &self.by_key }
    }

    /// Gives `folder` those keys of `parts` that concern its shard.
    pub fn collect(parts: &[PathBuf], stamp: &Stamp, folder: &Path) -> Result<()> {
        let (own, mut all) = (shard_range(stamp.shard, stamp.shards), Vec::new());
        let overlaps =
            |it: &Applied| (own.start().shard(it.shards)..=own.end().shard(it.shards)).contains(&it.shard);
        for part in parts {
            all.extend(RetryKeys::read::<Applied>(&part.join(FILE_NAME))?.into_iter().filter(overlaps));
        }
        all.sort_unstable_by_key(|it| (it.key, it.shards, it.shard));
        all.dedup_by_key(|it| (it.key, it.shards, it.shard));
        RetryKeys::write(&folder.join(FILE_NAME), &all)
    }
}

impl Folder {
    /// Like the shard's own keys, they start their lifetime again.
    pub fn load_inherited_keys(&self) -> Result<()> {
        let by_key =
            self.state().inherits.then(|| RetryKeys::read(&self.path.join(FILE_NAME))).transpose()?;
        *self.inherited.write() = by_key.map(|by_key| Inherited { by_key, loaded: Instant::now() });
        Ok(())
    }

    pub(crate) fn drop_old_inherited_keys(&self) -> Result<()> {
        if !self.inherited.read().as_ref().is_some_and(|keys| keys.current().is_empty()) {
            return Ok(());
        }
        self.commit(|state| state.inherits = false)?;
        *self.inherited.write() = None;
        durable::remove(&self.path.join(FILE_NAME))
    }

    fn applied_with(&self, key: &str) -> Vec<Applied> {
        let Some(inherited) = &*self.inherited.read() else { return Vec::new() };
        let (all, key) = (inherited.current(), RetryKey::of(key));
        all[all.partition_point(|it| it.key < key)..].iter().take_while(|it| it.key == key).copied().collect()
    }
}

impl Shard {
    /// As [`Shard::write`], without the ids that `retry_key` was applied to before a move.
    pub fn write_rest(&self, write: &Write, retry_key: Option<&str>) -> Result<()> {
        let applied = retry_key.map(|key| self.folder().applied_with(key)).unwrap_or_default();
        if applied.is_empty() {
            return self.write(write, retry_key);
        }
        let dimension = self.folder().stamp.layout.dimension as usize;
        write.validate(dimension)?;
        let is_left = |id| applied.iter().all(|it| Key::of(id).shard(it.shards) != it.shard);
        part_of(write, dimension, is_left).map_or(Ok(()), |rest| self.write(&rest, retry_key))
    }

    /// Adds the shard's keys to a checkpoint that isn't sealed yet. No write may have come since its cut.
    pub fn bequeath_keys(&self, id: &CheckpointId) -> Result<()> {
        let (folder, path) = (self.folder(), self.folder().shelf.path(id).join(FILE_NAME));
        if path.exists() || folder.shelf.contents(id).is_ok() {
            return Ok(());
        }
        let Stamp { shard, shards, .. } = folder.stamp;
        let own = self.core.writer.lock().retry_keys.records(Instant::now());
        let mut all = Vec::from_iter(own.iter().map(|record| Applied { key: record.key, shard, shards }));
        all.extend(folder.inherited.read().iter().flat_map(Inherited::current));
        RetryKeys::write(&path, &all)
    }
}
