//! What a process is told about a table.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use embank_api::manifest::{self, TableDefinition};
use embank_api::{Code, Context, Result, ensure};
use embank_client::{Node, RemoteShard};
use embank_engine::{ShardConfig, Workers};

/// Reads the tables of a manifest file.
pub fn read_manifest(path: &Path) -> Result<Vec<TableDefinition>> {
    let read = |file: File| io::read_to_string(file.take(manifest::MAX_MANIFEST_BYTES as u64 + 1));
    let text = File::open(path).and_then(read).or_code(Code::InvalidConfig, path.display())?;
    manifest::parse(&text).map_err(|error| error.within(path.display()))
}

#[derive(Clone)]
pub enum Placement {
    /// Every shard runs in this process.
    All,
    /// `peers` has every node in order, this one included. Those past the last shard are spares.
    One { shard: u32, peers: Vec<Node> },
}

#[derive(Clone)]
pub struct TableConfig {
    pub table: TableDefinition,
    pub data_dir: PathBuf,
    /// See [`ShardConfig::created_marker`].
    pub created_marker: Option<PathBuf>,
    pub placement: Placement,
    pub workers: Arc<Workers>,
}

impl TableConfig {
    pub(crate) fn with_shards(&self, shards: u32) -> Self {
        let mut config = self.clone();
        config.table.spec.shards = shards;
        config
    }

    pub(crate) fn node(&self) -> u32 {
        if let Placement::One { shard, .. } = self.placement { shard } else { 0 }
    }

    /// Empty if every shard is here.
    pub(crate) fn peers(&self) -> &[Node] {
        if let Placement::One { peers, .. } = &self.placement { peers } else { &[] }
    }

    /// Those that run in this process.
    pub(crate) fn own_shards(&self) -> Range<u32> {
        let shards = self.table.spec.shards;
        match self.placement {
            Placement::All => 0..shards,
            Placement::One { shard, .. } => shard.min(shards)..shard.saturating_add(1).min(shards),
        }
    }

    pub(crate) fn check_peers(&self) -> Result<()> {
        let Placement::One { shard, peers } = &self.placement else { return Ok(()) };
        let (name, shards, count) = (&self.table.identity.name, self.table.spec.shards, peers.len() as u32);
        ensure!(
            shards <= count,
            InvalidConfig,
            "table {name} needs {shards} shards, but there are {count} peers"
        );
        ensure!(*shard < count, InvalidConfig, "there is no shard {shard}: there are {count} peers");
        Ok(())
    }

    /// The shards that don't run in this process, in order.
    pub(crate) fn remote_shards(&self) -> Result<Vec<RemoteShard>> {
        self.check_peers()?;
        let TableDefinition { identity, spec } = &self.table;
        let remote = |(index, node): (u32, &Node)| RemoteShard {
            node: node.clone(),
            table: identity.name.clone(),
            shard: Some(index),
            shards: spec.shards,
            dimension: spec.dimension as usize,
        };
        Ok((0..spec.shards)
            .zip(self.peers())
            .filter(|(index, _)| *index != self.node())
            .map(remote)
            .collect())
    }

    pub(crate) fn of_shard(&self, shard: u32) -> ShardConfig {
        let config = ShardConfig::new(self.table.clone(), shard, self.data_dir.clone(), self.workers.clone());
        ShardConfig { created_marker: self.created_marker.clone(), ..config }
    }
}
