use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use embank_api::checkpoint::{Checkpoint, CheckpointId, CheckpointRequest, Restored};
use embank_api::request::{Lookup, Write};
use embank_api::spec::TableSpec;
use embank_api::status::TableStatus;
use embank_api::{Code, Context, Result};
use rand::TryRng;
use reqwest::Method;
use serde::{Deserialize, Serialize};

use crate::layout::{Addresses, Layout, addresses_in};
use crate::route::{self, Guards};
use crate::{Node, Options, replicas};

/// An address where nothing has ever answered is more likely wrong than restarting.
const FIRST_CONTACT_PATIENCE: Duration = Duration::from_secs(5);

/// What connecting found out. With it, another process can go on as the same client, and still be
/// told of a rollback since. It holds no credentials.
#[derive(Clone, Serialize, Deserialize)]
pub struct Session {
    url: String,
    pub(crate) name: String,
    pub(crate) spec: TableSpec,
    epoch: u64,
    pub(crate) addresses: Addresses,
}

impl Session {
    pub(crate) fn of(first: &Node, status: TableStatus) -> Self {
        let addresses = addresses_in(&status);
        let TableStatus { name, spec, epoch, .. } = status;
        Self { url: first.url().into(), name, spec, epoch, addresses }
    }
}

/// A connection to a table. Every call is retried within [`Options::patience`], and a write is
/// applied once however often it is sent. It follows the table to another shard count, and spreads
/// lookups over a serving table's replicas. Clones share connections.
#[derive(Clone)]
pub struct Table {
    layout: Arc<Layout>,
    dimension: usize,
    /// Whether the table has `spec.follow`.
    is_serving: bool,
    /// After a rollback by someone else, every call fails until the caller connects again.
    epoch: Arc<AtomicU64>,
}

/// Makes a call by the table's routes, and makes all of it again if they change. As a function it would
/// take an async closure, whose future can't be shown to be `Send`.
macro_rules! routed {
    ($table:expr, |$routes:ident| $call:expr) => {{
        let mut journey = $table.layout.journey();
        loop {
            let $routes = $table.layout.routes();
            if let Some(outcome) = journey.attempt(&$routes, $call).await {
                break outcome;
            }
        }
    }};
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
        let session = Session::of(&node, node.status(name).await?);
        Self::new(node, session, options)
    }

    /// Connects anew, which accepts the table's present state after a rollback.
    pub async fn reconnect(&self, options: &Options) -> Result<Self> {
        let first = Node::new(self.layout.first.url(), options)?;
        let status =
            routed!(self, |routes| async { first.at(routes.entry.url())?.status(self.name()).await })?;
        Self::resume(Session::of(&first, status), options)
    }

    /// Goes on with a session on connections of its own. It sends nothing until the first call.
    pub fn resume(session: Session, options: &Options) -> Result<Self> {
        Self::new(Node::new(&session.url, options)?, session, options)
    }

    fn new(node: Node, session: Session, options: &Options) -> Result<Self> {
        Ok(Self {
            layout: Arc::new(Layout::new(node, &session, options.direct)?),
            dimension: session.spec.dimension as usize,
            is_serving: session.spec.follow.is_some(),
            epoch: Arc::new(session.epoch.into()),
        })
    }

    pub fn session(&self) -> Session {
        let (Layout { first, name, .. }, routes) = (&*self.layout, self.layout.routes());
        let (spec, addresses) = (routes.spec.clone(), routes.addresses.clone());
        Session {
            url: first.url().into(),
            name: name.clone(),
            spec,
            epoch: self.epoch.load(Relaxed),
            addresses,
        }
    }

    /// The node that was first connected to.
    pub fn node(&self) -> &Node {
        &self.layout.first
    }

    pub fn name(&self) -> &str {
        &self.layout.name
    }

    /// As of the last layout that this client has seen.
    pub fn spec(&self) -> TableSpec {
        self.layout.routes().spec.clone()
    }

    fn epoch(&self) -> Option<u64> {
        Some(self.epoch.load(Relaxed))
    }

    /// One row for each id or bag, one after another.
    pub async fn lookup(&self, lookup: &Lookup<'_>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; lookup.result_rows() * self.dimension];
        self.lookup_into(lookup, &mut values).await?;
        Ok(values)
    }

    /// Of a serving table, it gives the version that all of the rows are from.
    pub async fn lookup_into(&self, lookup: &Lookup<'_>, out: &mut [f32]) -> Result<Option<CheckpointId>> {
        let (dimension, patience) = (self.dimension, self.node().patience());
        if self.is_serving {
            return routed!(self, |routes| replicas::lookup(
                &routes.replicas,
                dimension,
                lookup,
                None,
                patience,
                out
            ))
            .map(Some);
        }
        routed!(self, |routes| route::lookup(&routes.shards, dimension, lookup, self.epoch(), out))
            .map(|()| None)
    }

    pub async fn write(&self, write: &Write<'_>) -> Result<()> {
        if self.is_serving {
            return Err(replicas::read_only(self.name()));
        }
        // One key for every layout, so that the new shards know what the old ones applied.
        let guards = Guards { epoch: self.epoch(), retry_key: Some(&new_retry_key()?) };
        routed!(self, |routes| route::write(&routes.shards, self.dimension, write, guards))
    }

    /// Asks the shards to load these rows into their caches, without waiting for that.
    pub async fn prefetch(&self, ids: &[i64]) -> Result<()> {
        if self.is_serving {
            return routed!(self, |routes| replicas::prefetch(&routes.replicas, ids, self.node().patience()));
        }
        routed!(self, |routes| route::prefetch(&routes.shards, ids, self.epoch()))
    }

    pub async fn status(&self) -> Result<TableStatus> {
        routed!(self, |routes| async {
            let call = routes.entry.call(Method::GET, &["v1", "tables", self.name()]).epoch(self.epoch());
            let status: TableStatus = call.receive().await?;
            self.layout.adopt(&routes, &routes.entry, status.clone());
            Ok(status)
        })
    }

    /// Returns once the checkpoint's contents are fixed or, with `wait`, once it is complete or failed.
    pub async fn checkpoint(&self, request: &CheckpointRequest, wait: bool) -> Result<Checkpoint> {
        let guards = Guards { epoch: self.epoch(), retry_key: Some(&new_retry_key()?) };
        routed!(self, |routes| routes.entry.create_checkpoint(self.name(), request, wait, guards))
    }

    /// Takes every shard back to a checkpoint. This connection goes on from there; others get `RolledBack`.
    pub async fn restore(&self, checkpoint: &str) -> Result<Restored> {
        let key = new_retry_key()?;
        let restored =
            routed!(self, |routes| routes.entry.keyed_restore(self.name(), checkpoint, Some(&key)))?;
        self.epoch.fetch_max(restored.epoch, Relaxed);
        Ok(restored)
    }

    /// Oldest first.
    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        routed!(self, |routes| routes.entry.checkpoints(self.name()))
    }

    /// Takes an id or a name.
    pub async fn delete_checkpoint(&self, checkpoint: &str) -> Result<()> {
        routed!(self, |routes| routes.entry.delete_checkpoint(self.name(), checkpoint))
    }
}
