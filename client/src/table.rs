use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use embank_api::checkpoint::{Checkpoint, CheckpointRequest, Restored};
use embank_api::request::{Lookup, Write};
use embank_api::spec::TableSpec;
use embank_api::status::TableStatus;
use embank_api::{Code, Context, Result};
use rand::TryRng;
use reqwest::Method;
use serde::{Deserialize, Serialize};

use crate::route::{self, Guards};
use crate::{Node, Options, RemoteShard};

/// An address where nothing has ever answered is more likely wrong than restarting.
const FIRST_CONTACT_PATIENCE: Duration = Duration::from_secs(5);

/// What connecting found out. With it, another process can go on as the same client, and still be
/// told of a rollback since. It holds no credentials.
#[derive(Clone, Serialize, Deserialize)]
pub struct Session {
    url: String,
    name: String,
    spec: TableSpec,
    epoch: u64,
    /// Each shard's node, if the shards run apart.
    addresses: Option<Vec<String>>,
}

/// A connection to a table. Every call is retried within [`Options::patience`], and a write is
/// applied once however often it is sent. Clones share connections.
#[derive(Clone)]
pub struct Table {
    node: Node,
    session: Session,
    /// After a rollback by someone else, every call fails until the caller connects again.
    epoch: Arc<AtomicU64>,
    shards: Vec<RemoteShard>,
}

/// From the kernel, since a forked child would repeat its parent's generator, and so its keys.
pub(crate) fn new_retry_key() -> Result<String> {
    let mut bytes = [0; 16];
    rand::rngs::SysRng.try_fill_bytes(&mut bytes).or_code(Code::Unavailable, "making an idempotency key")?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

impl Table {
    pub async fn connect(url: &str, name: &str, options: &Options) -> Result<Self> {
        let node = Node::new(url, options)?;
        node.call(Method::GET, &["healthz"]).patience_at_most(FIRST_CONTACT_PATIENCE).send().await?;
        Self::join(node, name, options).await
    }

    /// Connects anew, which accepts the table's present state after a rollback.
    pub async fn reconnect(&self, options: &Options) -> Result<Self> {
        Self::join(Node::new(self.node.url(), options)?, self.name(), options).await
    }

    /// Goes on with a session on connections of its own. It sends nothing until the first call.
    pub fn resume(session: Session, options: &Options) -> Result<Self> {
        Self::new(Node::new(&session.url, options)?, session, options)
    }

    async fn join(node: Node, name: &str, options: &Options) -> Result<Self> {
        let TableStatus { name, spec, epoch, shards, .. } = node.status(name).await?;
        let addresses = shards.into_iter().map(|shard| shard.address).collect();
        let session = Session { url: node.url().into(), name, spec, epoch, addresses };
        Self::new(node, session, options)
    }

    fn new(node: Node, session: Session, options: &Options) -> Result<Self> {
        let dimension = session.spec.dimension as usize;
        let remote = |node, shard| RemoteShard { node, table: session.name.clone(), shard, dimension };
        let addresses = session.addresses.iter().flatten().filter(|_| options.direct);
        let owners: Vec<_> = addresses.map(|url| node.at(url)).collect::<Result<_>>()?;
        // Loopback that leads to a cluster is a port-forward, from where the pods are out of reach.
        let is_tunnel = node.is_loopback() && !owners.iter().all(Node::is_loopback);
        let shards = if owners.len() > 1 && !is_tunnel {
            (0..).zip(owners).map(|(shard, owner)| remote(owner, Some(shard))).collect()
        } else {
            vec![remote(node.clone(), None)]
        };
        Ok(Self { node, epoch: Arc::new(session.epoch.into()), session, shards })
    }

    pub fn session(&self) -> Session {
        Session { epoch: self.epoch.load(Relaxed), ..self.session.clone() }
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn name(&self) -> &str {
        &self.session.name
    }

    pub fn spec(&self) -> &TableSpec {
        &self.session.spec
    }

    fn epoch(&self) -> Option<u64> {
        Some(self.epoch.load(Relaxed))
    }

    fn dimension(&self) -> usize {
        self.spec().dimension as usize
    }

    /// One row for each id or bag, one after another.
    pub async fn lookup(&self, lookup: &Lookup<'_>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; lookup.result_rows() * self.dimension()];
        self.lookup_into(lookup, &mut values).await?;
        Ok(values)
    }

    pub async fn lookup_into(&self, lookup: &Lookup<'_>, out: &mut [f32]) -> Result<()> {
        route::lookup(&self.shards, self.dimension(), lookup, self.epoch(), out).await
    }

    pub async fn write(&self, write: &Write<'_>) -> Result<()> {
        let guards = Guards { epoch: self.epoch(), retry_key: Some(&new_retry_key()?) };
        route::write(&self.shards, self.dimension(), write, guards).await
    }

    /// Asks the shards to load these rows into their caches, without waiting for that.
    pub async fn prefetch(&self, ids: &[i64]) -> Result<()> {
        route::prefetch(&self.shards, ids, self.epoch()).await
    }

    pub async fn status(&self) -> Result<TableStatus> {
        self.node.call(Method::GET, &["v1", "tables", self.name()]).epoch(self.epoch()).receive().await
    }

    /// Returns once the checkpoint's contents are fixed or, with `wait`, once it is complete or failed.
    pub async fn checkpoint(&self, request: &CheckpointRequest, wait: bool) -> Result<Checkpoint> {
        let guards = Guards { epoch: self.epoch(), retry_key: Some(&new_retry_key()?) };
        self.node.create_checkpoint(self.name(), request, wait, guards).await
    }

    /// Takes every shard back to a checkpoint. This connection goes on from there; others get `RolledBack`.
    pub async fn restore(&self, checkpoint: &str) -> Result<Restored> {
        let restored = self.node.keyed_restore(self.name(), checkpoint, Some(&new_retry_key()?)).await?;
        self.epoch.fetch_max(restored.epoch, Relaxed);
        Ok(restored)
    }

    /// Oldest first.
    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.node.checkpoints(self.name()).await
    }

    /// Takes an id or a name.
    pub async fn delete_checkpoint(&self, checkpoint: &str) -> Result<()> {
        self.node.delete_checkpoint(self.name(), checkpoint).await
    }
}
