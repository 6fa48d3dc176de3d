//! Moves a live table to another number of shards, by way of a checkpoint.
//!
//! Node `i` runs shard `i`, or is a spare that only forwards. Node 0 leads an attempt, in which the
//! nodes of the old and the new count each take these steps:
//!
//! 1. *Fetch* what their new shard needs of a first checkpoint, while writes go on.
//! 2. *Freeze* writes, and *build* the new shard from a last checkpoint, beside the old one.
//! 3. *Hold* lookups too, and record that on disk.
//! 4. *End*, once node 0 has committed the move by creating one object in the bucket.
//!
//! The first two live only in memory, and on a lease. A node that restarts or hears no more of node 0
//! drops them, and then refuses to be held. One that is held gives the move up by creating that same
//! object, and so finds out if node 0 was first. No new shard opens while an old one may still answer,
//! so no lookup is stale, and the two never need memory at once.

mod build;
mod find;
mod lead;
mod site;
mod steps;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use embank_api::reshard::Sharding;
use embank_api::status::TableStatus;
use embank_api::{Code, Error, Result};
use parking_lot::{Mutex, RwLock};
use tokio::task::{JoinSet, block_in_place};

use crate::bucket::{Bucket, Purpose};
use crate::place::{Membership, PeerRequest};
use crate::{Table, TableConfig};
use lead::Leader;
use site::Site;
use steps::Attempt;

const WATCH_PAUSE: Duration = Duration::from_millis(500);

/// A node's part in a table, through all its numbers of shards.
pub struct Member {
    /// As it was given, so its number of shards may not be the one in force.
    config: TableConfig,
    site: Site,
    /// The bucket in the spec.
    store: Option<Bucket>,
    /// What the memory limit leaves beyond the plan of `config`.
    spare_memory: u64,
    /// Known before the table is open, since other nodes may need it to start.
    sharding: Mutex<Option<Sharding>>,
    table: RwLock<Option<Arc<Table>>>,
    /// Held for a step that changes what is served. It tells whether the node still runs.
    turn: tokio::sync::Mutex<bool>,
    attempt: Mutex<Option<Arc<Attempt>>>,
    /// Held while an attempt's folder is written to or removed.
    working: Arc<tokio::sync::Mutex<()>>,
    /// A later sharding than ours, which a peer's order came from.
    heard: Mutex<Option<Sharding>>,
    leader: Leader,
    fault: OnceLock<Error>,
    tasks: Mutex<JoinSet<()>>,
}

impl Member {
    pub fn new(config: TableConfig, spare_memory: u64) -> Result<Arc<Self>> {
        config.table.identity.validate()?;
        config.table.spec.validate()?;
        config.check_peers()?;
        let policy = &config.table.spec.checkpoints;
        let connect = |store| Bucket::connect(store, Purpose::Checkpoints, policy.upload_rate);
        Ok(Arc::new(Self {
            store: policy.object_store.as_ref().map(connect).transpose()?,
            site: Site::of(&config),
            leader: Leader::new(config.table.spec.shards),
            config,
            spare_memory,
            sharding: Mutex::default(),
            table: RwLock::default(),
            turn: true.into(),
            attempt: Mutex::default(),
            working: Arc::default(),
            heard: Mutex::default(),
            fault: OnceLock::new(),
            tasks: Mutex::default(),
        }))
    }

    /// Opens the shards that are in force. A move that the manifest asks for follows in the background.
    pub async fn open(self: &Arc<Self>) -> Result<()> {
        let sharding = self.find_sharding().await?;
        self.recall_wish()?;
        self.enter(sharding).await?;
        let mut tasks = self.tasks.lock();
        tasks.spawn(self.clone().watch());
        if self.config.node() == 0 {
            tasks.spawn(self.clone().lead());
        }
        Ok(())
    }

    /// For a table that serves only its own process, and so can move before it opens.
    pub(crate) async fn open_moved(config: TableConfig) -> Result<Table> {
        let this = Self::new(config, u64::MAX)?;
        let (mut sharding, wanted) = (this.find_sharding().await?, this.config.table.spec.shards);
        if sharding.shards != wanted {
            this.enter(sharding).await?;
            let moved = this.attempt_move(wanted).await;
            let table = this.table();
            moved.and(this.close().await)?;
            table?.retire().await;
            sharding = this.sharding()?;
        }
        let table = this.open_table(sharding).await?;
        block_in_place(|| this.site.sweep(None)).map(|()| table)
    }

    async fn open_table(&self, sharding: Sharding) -> Result<Table> {
        block_in_place(|| self.site.settle(&self.config, sharding))?;
        Table::open_as(self.config.with_shards(sharding.shards), sharding, self.store.clone()).await
    }

    /// Serves the shards of `sharding`, in place of any others. After a failure the node must restart.
    async fn enter(&self, sharding: Sharding) -> Result<()> {
        *self.sharding.lock() = Some(sharding);
        let old = self.table.write().take();
        if let Some(old) = old {
            old.retire().await;
        }
        let table = self.open_table(sharding).await;
        let table = table.map_err(|error| self.fault.get_or_init(|| error).clone())?;
        *self.table.write() = Some(Arc::new(table));
        Ok(())
    }

    fn name(&self) -> &str {
        &self.config.table.identity.name
    }

    fn not_open(&self) -> Error {
        Code::Unavailable.error(format!("table {} is still opening", self.name()))
    }

    /// Nothing while its shards are being opened.
    pub fn get(&self) -> Option<Arc<Table>> {
        self.table.read().clone()
    }

    pub fn table(&self) -> Result<Arc<Table>> {
        self.get().ok_or_else(|| self.not_open())
    }

    fn sharding(&self) -> Result<Sharding> {
        let sharding = self.sharding.lock().ok_or_else(|| self.not_open())?;
        let met = self.get().and_then(|table| table.shards().knowledge().births.first().copied());
        Ok(Sharding { first_birth: sharding.first_birth.or(met), ..sharding })
    }

    /// The table's folder in the bucket.
    fn bucket(&self, first_birth: Option<u64>) -> Result<Bucket> {
        let membership = Membership::of(&self.config.table, 0);
        let store = self.store.as_ref().ok_or_else(|| self.needs_bucket())?;
        Ok(store.for_table(&membership.in_bucket(first_birth.unwrap_or_default())))
    }

    fn needs_bucket(&self) -> Error {
        let why =
            "its rows would move by way of a checkpoint in spec.checkpoints.objectStore, which isn't set";
        Code::InvalidConfig.error(format!("{} can't change its number of shards: {why}", self.name()))
    }

    pub async fn status(&self) -> Result<TableStatus> {
        let status = self.table()?.status().await?;
        Ok(TableStatus { resharding: self.shard_count().await?.resharding, ..status })
    }

    /// An order to one of this node's shards.
    pub async fn obey(&self, shard: u32, request: &PeerRequest) -> Result<serde_json::Value> {
        let Membership { generation, shards, .. } = request.membership;
        let first_birth = request.knowledge.as_ref().and_then(|known| known.births.first().copied());
        self.hear_of(Sharding { generation, shards, first_birth });
        self.table()?.obey(shard, request).await
    }

    fn hear_of(&self, theirs: Sharding) {
        if self.sharding.lock().is_some_and(|ours| ours.generation < theirs.generation) {
            *self.heard.lock() = Some(theirs);
        }
    }

    /// Ends an attempt whose leader has gone silent, follows a move that was missed, and frees the disk.
    async fn watch(self: Arc<Self>) {
        loop {
            let this = self.clone();
            // A task of its own, so that stopping the node doesn't leave a step half done.
            let round = tokio::spawn(async move {
                let expired = this.end_if_expired().await;
                expired.and(this.catch_up().await).and(this.sweep())
            });
            if let Ok(Err(error)) = round.await {
                tracing::warn!("following the moves of {}: {error}", self.name());
            }
            tokio::time::sleep(WATCH_PAUSE).await;
        }
    }

    fn sweep(&self) -> Result<()> {
        let Ok(_working) = self.working.try_lock() else { return Ok(()) };
        let attempt = self.attempt.lock().as_ref().map(|attempt| attempt.to);
        // A switch that failed still needs the new shard at the next start.
        if self.fault.get().is_some() {
            return Ok(());
        }
        block_in_place(|| self.site.sweep(attempt))
    }

    /// Fails once the table must be opened again to go on.
    pub fn check_sound(&self) -> Result<()> {
        self.fault.get().cloned().map_or(Ok(()), Err)?;
        self.get().map_or(Ok(()), |table| table.check_sound())
    }

    pub async fn close(&self) -> Result<()> {
        let mut tasks = std::mem::take(&mut *self.tasks.lock());
        tasks.shutdown().await;
        *self.turn.lock().await = false;
        match self.get() {
            Some(table) => table.close().await,
            None => Ok(()),
        }
    }
}
