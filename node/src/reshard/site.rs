//! What moves keep in a table's folder on node `i`:
//!
//! ```text
//! move-<i>/<generation>/  an attempt's downloads and new shards, and the old ones after its switch
//! move-<i>.json           while the node is held, the move that it is held for
//! shards.json             on node 0, the number of shards that a request asked for
//! ```

use std::path::PathBuf;

use embank_api::Result;
use embank_api::reshard::Sharding;
use embank_engine::{Folder, ShardConfig, durable};
use serde::{Deserialize, Serialize};

use crate::{Placement, TableConfig};

const FORMAT: u32 = 1;

pub struct Site {
    table: PathBuf,
    /// Nothing if every shard is here. Nodes may share a data folder.
    node: Option<u32>,
    scratch: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub struct Held {
    format: u32,
    pub to: Sharding,
    /// Where the move is decided.
    pub bucket: String,
}

#[derive(Serialize, Deserialize)]
struct Asked {
    format: u32,
    shards: u32,
    /// The manifest's number at the time. Editing that is a later request.
    manifest: u32,
}

fn read_if_there<T: serde::de::DeserializeOwned>(path: PathBuf) -> Result<Option<T>> {
    path.exists().then(|| durable::read_json(&path, FORMAT)).transpose()
}

fn remove_if_there(path: PathBuf) -> Result<()> {
    if path.exists() { durable::remove(&path) } else { Ok(()) }
}

impl Site {
    pub fn of(config: &TableConfig) -> Self {
        let table = config.data_dir.join(&config.table.identity.name);
        let node = matches!(config.placement, Placement::One { .. }).then(|| config.node());
        Self { scratch: table.join(format!("move-{}", config.node())), table, node }
    }

    pub fn shard_folder(&self, shard: u32) -> PathBuf {
        Folder::path_in(&self.table, shard)
    }

    /// This node's shard folders.
    pub fn stored(&self) -> Result<Vec<(u32, Sharding)>> {
        let listed = if self.table.exists() { durable::list(&self.table)? } else { Vec::new() };
        let shards = listed.iter().filter_map(|(name, _)| name.strip_prefix("shard-")?.parse().ok());
        let mut stored = Vec::new();
        for shard in shards.filter(|&shard| self.node.is_none_or(|node| node == shard)) {
            stored.extend(Folder::sharding_at(&self.shard_folder(shard))?.map(|sharding| (shard, sharding)));
        }
        Ok(stored)
    }

    pub fn scratch(&self, to: Sharding) -> PathBuf {
        self.scratch.join(to.generation.to_string())
    }

    /// Of a new shard, where it is built.
    pub fn building(&self, config: &TableConfig, to: Sharding, shard: u32) -> ShardConfig {
        ShardConfig { data_dir: self.scratch(to), ..config.with_shards(to.shards).of_shard(shard) }
    }

    pub fn built(&self, config: &TableConfig, to: Sharding, shard: u32) -> PathBuf {
        Folder::path_in(&self.scratch(to).join(&config.table.identity.name), shard)
    }

    fn held_path(&self) -> PathBuf {
        self.scratch.with_added_extension("json")
    }

    pub fn held(&self) -> Result<Option<Held>> {
        read_if_there(self.held_path())
    }

    pub fn hold(&self, to: Sharding, bucket: &str) -> Result<()> {
        durable::create_folder(&self.table)?;
        durable::write_json(&self.held_path(), &Held { format: FORMAT, to, bucket: bucket.into() })
    }

    /// If a crash undoes this, the bucket gives the same answer again.
    pub fn release(&self) -> Result<()> {
        remove_if_there(self.held_path())
    }

    /// Puts the folders of `sharding` in the place of older ones. It may be run again.
    pub fn settle(&self, config: &TableConfig, sharding: Sharding) -> Result<()> {
        let scratch = self.scratch(sharding);
        for (shard, old) in self.stored()?.into_iter().filter(|it| it.1.generation < sharding.generation) {
            // This refuses a folder that is open, or another table's.
            let (path, old) = (self.shard_folder(shard), config.with_shards(old.shards).of_shard(shard));
            let _folder = Folder::lock(&old)?;
            if shard >= sharding.shards {
                let is_shared = old.table.spec.caches.ssd.as_ref().is_some_and(|ssd| ssd.read_only);
                let beside = ["created", "reserve", "cache"].map(|kind| path.with_added_extension(kind));
                beside
                    .into_iter()
                    .chain((!is_shared).then(|| old.cache_file()))
                    .try_for_each(remove_if_there)?;
            }
            // Removing it takes long, so that waits until the new shard serves.
            let doomed = scratch.join(format!("old-{shard}"));
            remove_if_there(doomed.clone())?;
            durable::create_folder(&scratch)?;
            durable::rename(&path, &doomed)?;
        }
        for shard in config.with_shards(sharding.shards).own_shards() {
            let built = self.built(config, sharding, shard);
            if built.exists() {
                durable::rename(&built, &self.shard_folder(shard))?;
            }
        }
        self.release()
    }

    /// Removes what any attempt but `kept` has left.
    pub fn sweep(&self, kept: Option<Sharding>) -> Result<()> {
        let Some(kept) = kept.filter(|_| self.scratch.exists()) else {
            return remove_if_there(self.scratch.clone());
        };
        let mut others = durable::list(&self.scratch)?.into_iter().filter(|it| it.1 != self.scratch(kept));
        others.try_for_each(|(_, path)| durable::remove(&path))
    }

    fn asked_path(&self) -> PathBuf {
        self.table.join("shards.json")
    }

    /// The number of shards that was asked for last, by a request or by the manifest.
    pub fn wish(&self, manifest: u32) -> Result<u32> {
        match read_if_there::<Asked>(self.asked_path())? {
            Some(asked) if asked.manifest == manifest => Ok(asked.shards),
            _ => remove_if_there(self.asked_path()).map(|()| manifest),
        }
    }

    pub fn record_wish(&self, shards: u32, manifest: u32) -> Result<()> {
        durable::write_json(&self.asked_path(), &Asked { format: FORMAT, shards, manifest })
    }
}
