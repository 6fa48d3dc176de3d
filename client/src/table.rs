use std::time::Duration;

use embank_api::Result;
use embank_api::checkpoint::{Checkpoint, CheckpointRequest};
use embank_api::request::{Lookup, Write};
use embank_api::spec::TableSpec;
use embank_api::status::TableStatus;
use reqwest::Method;

use crate::route::{self, Guards};
use crate::{Node, Options, RemoteShard};

/// An address where nothing has ever answered is more likely wrong than restarting.
const FIRST_CONTACT_PATIENCE: Duration = Duration::from_secs(5);

/// A connection to a table. Every call is retried within [`Options::patience`], and a write is
/// applied once however often it is sent. Clones share connections.
#[derive(Clone)]
pub struct Table {
    node: Node,
    name: String,
    spec: TableSpec,
    /// As of connecting. After a rollback every call fails until the caller connects again.
    epoch: u64,
    shards: Vec<RemoteShard>,
}

fn new_retry_key() -> String {
    format!("{:032x}", rand::random::<u128>())
}

impl Table {
    pub async fn connect(url: &str, name: &str, options: &Options) -> Result<Self> {
        let node = Node::new(url, options)?;
        node.call(Method::GET, &["healthz"]).patience_at_most(FIRST_CONTACT_PATIENCE).send().await?;
        let TableStatus { name, spec, epoch, shards, .. } = node.status(name).await?;
        let remote = |node, shard| RemoteShard {
            node,
            table: name.clone(),
            shard,
            dimension: spec.dimension as usize,
        };
        let addresses: Option<Vec<_>> = shards.into_iter().map(|shard| shard.address).collect();
        let shards = match addresses.filter(|addresses| options.direct && addresses.len() > 1) {
            Some(addresses) => (0..)
                .zip(addresses)
                .map(|(shard, url)| Ok(remote(node.at(&url)?, Some(shard))))
                .collect::<Result<_>>()?,
            None => vec![remote(node.clone(), None)],
        };
        Ok(Self { node, name, spec, epoch, shards })
    }

    pub fn spec(&self) -> &TableSpec {
        &self.spec
    }

    fn dimension(&self) -> usize {
        self.spec.dimension as usize
    }

    /// One row for each id or bag, one after another.
    pub async fn lookup(&self, lookup: &Lookup<'_>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; lookup.result_rows() * self.dimension()];
        self.lookup_into(lookup, &mut values).await?;
        Ok(values)
    }

    pub async fn lookup_into(&self, lookup: &Lookup<'_>, out: &mut [f32]) -> Result<()> {
        route::lookup(&self.shards, self.dimension(), lookup, Some(self.epoch), out).await
    }

    pub async fn write(&self, write: &Write<'_>) -> Result<()> {
        let guards = Guards { epoch: Some(self.epoch), retry_key: Some(&new_retry_key()) };
        route::write(&self.shards, self.dimension(), write, guards).await
    }

    /// Asks the shards to load these rows into their caches, without waiting for that.
    pub async fn prefetch(&self, ids: &[i64]) -> Result<()> {
        route::prefetch(&self.shards, ids, Some(self.epoch)).await
    }

    pub async fn status(&self) -> Result<TableStatus> {
        self.node.call(Method::GET, &["v1", "tables", &self.name]).epoch(Some(self.epoch)).receive().await
    }

    /// Returns once the checkpoint's contents are fixed or, with `wait`, once it is complete or failed.
    pub async fn checkpoint(&self, request: &CheckpointRequest, wait: bool) -> Result<Checkpoint> {
        let guards = Guards { epoch: Some(self.epoch), retry_key: Some(&new_retry_key()) };
        self.node.create_checkpoint(&self.name, request, wait, guards).await
    }

    /// Oldest first.
    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.node.checkpoints(&self.name).await
    }

    /// Takes an id or a name.
    pub async fn delete_checkpoint(&self, checkpoint: &str) -> Result<()> {
        self.node.delete_checkpoint(&self.name, checkpoint).await
    }
}
