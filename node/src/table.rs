use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use embank_api::checkpoint::{
    self, Checkpoint, CheckpointId, CheckpointRequest, Restored, RowsQuery, Verified,
};
use embank_api::manifest::TableDefinition;
use embank_api::request::{Import, Lookup, Write};
use embank_api::reshard::Sharding;
use embank_api::spec::{TableSpec, first_difference};
use embank_api::status::{CacheStats, ShardStatus, TableStatus};
use embank_api::{Code, Result, ensure};
use embank_client::Node;
use embank_client::route::{self, Guards};
use embank_engine::{Folder, Shard};
use tokio::task::{JoinSet, block_in_place};

use crate::bucket::{Bucket, Pin};
use crate::checkpoints::Coordinator;
use crate::config::{Placement, TableConfig};
use crate::local::{Access, LocalShard};
use crate::origin::Origins;
use crate::place::{Membership, PeerRequest, Place};
use crate::reshard::Member;
use crate::shards::Shards;

/// Shard 0's node takes the checkpoints, and the others pass such requests on to it.
enum Checkpoints {
    Here(Arc<Coordinator>),
    There(Node),
}

/// A table with one number of shards. A move replaces it.
pub struct Table {
    config: TableConfig,
    shards: Arc<Shards>,
    checkpoints: Checkpoints,
    bucket: Option<Bucket>,
    /// Callers in this process have no epochs, so their lookups and writes wait for a restore instead.
    gate: Arc<tokio::sync::RwLock<()>>,
    background: parking_lot::Mutex<JoinSet<()>>,
}

/// Hears what the other shards know, unless that is done or they are slow to answer.
async fn meet(shards: &Shards) {
    if !shards.have_met() {
        let _ = tokio::time::timeout(Duration::from_secs(2), shards.statuses()).await;
    }
}

impl Table {
    /// If its data has another number of shards than the spec, it is moved first.
    pub async fn open(config: TableConfig) -> Result<Self> {
        Member::open_moved(config).await
    }

    /// `bucket` is the one in the spec, and `config` has the shards of `sharding`.
    pub(crate) async fn open_as(
        config: TableConfig,
        sharding: Sharding,
        bucket: Option<Bucket>,
    ) -> Result<Self> {
        let TableDefinition { identity, spec } = &config.table;
        let membership = Membership::of(&config.table, sharding.generation);
        let (own, peers) = (config.own_shards(), config.remote_shards()?);
        let lock = |shard| Ok((shard, block_in_place(|| Folder::lock(&config.of_shard(shard)))?));
        let folders = own.clone().map(lock).collect::<Result<Vec<_>>>()?;
        let (restore_from, store) = (spec.restore_from.as_ref(), bucket.as_ref());
        let origins = Origins {
            membership: &membership,
            sharding,
            restore_from,
            store,
            folders: &folders,
            peers: &peers,
        };
        let pins = origins.create_missing().await?;
        let mut places: Vec<_> = peers.into_iter().map(Place::Remote).collect();
        for (shard, folder) in folders {
            let local = block_in_place(|| LocalShard::open(folder, config.of_shard(shard), bucket.clone()))?;
            places.insert(shard as usize, Place::Local(Box::new(local)));
        }

        let shards = Arc::new(Shards::new(places, membership)?);
        // A peer that is up knows whether this shard has lost its data, and it mustn't be ready if so.
        meet(&shards).await;
        shards.check_sound()?;
        let checkpoints = match &shards.places[0] {
            Place::Remote(first) => Checkpoints::There(first.node.clone()),
            Place::Local(_) => {
                let (policy, folder) = (spec.checkpoints.clone(), config.data_dir.join(&identity.name));
                Checkpoints::Here(Coordinator::start(shards.clone(), policy, store, &folder).await?)
            }
        };
        let (mut background, greeting) = (JoinSet::new(), shards.clone());
        // Peers must hear of a rollback here even if no client asks this node anything.
        let greet = async move {
            while greeting.statuses().await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            for pin in pins {
                Pin::release(Some(pin)).await;
            }
        };
        if shards.have_met() && own.len() == shards.places.len() {
            greet.await;
        } else {
            background.spawn(greet);
        }
        Ok(Self { config, shards, checkpoints, bucket, gate: Arc::default(), background: background.into() })
    }

    pub fn spec(&self) -> &TableSpec {
        &self.config.table.spec
    }

    pub(crate) fn config(&self) -> &TableConfig {
        &self.config
    }

    pub(crate) fn shards(&self) -> &Shards {
        &self.shards
    }

    pub(crate) fn coordinator(&self) -> Option<&Arc<Coordinator>> {
        if let Checkpoints::Here(coordinator) = &self.checkpoints { Some(coordinator) } else { None }
    }

    pub(crate) fn name(&self) -> &str {
        &self.config.table.identity.name
    }

    pub fn dimension(&self) -> usize {
        self.spec().dimension as usize
    }

    pub(crate) async fn meet_peers(&self) {
        meet(&self.shards).await;
    }

    /// Refuses a client that last saw the table before a rollback, and gives the present epoch.
    pub(crate) fn admit(&self, seen: Option<u64>) -> Result<u64> {
        let epoch = self.shards.epoch();
        epoch.admit(seen)?;
        // A node with peers may not have heard of the newest epoch yet, but one with none has.
        let is_alone = matches!(self.config.placement, Placement::All);
        let was_issued = |seen| seen <= jiff::Timestamp::now().as_millisecond().unsigned_abs();
        ensure!(
            !is_alone || seen.is_none_or(|seen| seen == epoch.number || !was_issued(seen)),
            RolledBack,
            "the table runs on older data than when this client connected; reconnect to go on from there"
        );
        Ok(epoch.number.max(seen.unwrap_or(0)))
    }

    /// Every shard, or only the one that a client which does its own routing asked for.
    pub(crate) fn places(&self, only: Option<u32>) -> Result<&[Place]> {
        let Some(shard) = only else { return Ok(&self.shards.places) };
        let place = self.shards.places.get(shard as usize).filter(|place| place.local().is_some());
        let refusal =
            || Code::WrongShard.error(format!("this node doesn't run shard {shard} of {}", self.name()));
        place.map(std::slice::from_ref).ok_or_else(refusal)
    }

    pub(crate) async fn obey(&self, shard: u32, request: &PeerRequest) -> Result<serde_json::Value> {
        let is_in_step = self.shards.membership.generation == request.membership.generation;
        ensure!(is_in_step, Unavailable, "the table is moving to another number of shards");
        if let Some((field, ours, theirs)) = first_difference(&self.shards.membership, &request.membership) {
            return Err(Code::InvalidConfig
                .error(format!("its manifest has {field} {ours}, but another node's has {theirs}")));
        }
        request.knowledge.iter().for_each(|told| self.shards.learn(told));
        self.places(Some(shard))?[0].ask(request).await
    }

    /// The table's shard, if it has only one and that is in this process.
    pub fn sole_shard(&self) -> Option<Arc<Shard>> {
        self.shards.places[0].local().filter(|_| self.shards.places.len() == 1)?.slot.shard().ok()
    }

    /// Of the shards in this process, but for one that is being restored. It asks no peer.
    pub(crate) fn local_statuses(&self) -> Vec<ShardStatus> {
        block_in_place(|| self.open_shards().map(|shard| shard.status()).collect())
    }

    fn open_shards(&self) -> impl Iterator<Item = Arc<Shard>> {
        self.shards.local().filter_map(|local| local.slot.shard().ok())
    }

    /// Whether this is shard 0's node.
    pub fn takes_checkpoints(&self) -> bool {
        self.coordinator().is_some()
    }

    /// By this node, since it started.
    pub fn uploaded_bytes(&self) -> u64 {
        self.bucket.as_ref().map_or(0, Bucket::sent_bytes)
    }

    pub async fn lookup_into(&self, lookup: &Lookup<'_>, out: &mut [f32]) -> Result<()> {
        let _gate = self.gate.read().await;
        route::lookup(&self.shards.places, self.dimension(), lookup, None, out).await
    }

    pub async fn write(&self, write: &Write<'_>) -> Result<()> {
        let _gate = self.gate.read().await;
        route::write(&self.shards.places, self.dimension(), write, Guards::default()).await
    }

    pub async fn prefetch(&self, ids: &[i64]) -> Result<()> {
        let _gate = self.gate.read().await;
        route::prefetch(&self.shards.places, ids, None).await
    }

    pub async fn status(&self) -> Result<TableStatus> {
        let reports = self.shards.statuses().await?;
        let transfers = reports.iter().flat_map(|report| report.transfers.clone()).collect();
        let mut shards: Vec<_> = reports.into_iter().map(|report| report.status).collect();
        let mut caches = BTreeMap::<String, CacheStats>::new();
        for (index, shard) in shards.iter_mut().enumerate() {
            if let Placement::One { peers, .. } = &self.config.placement {
                shard.address = Some(peers[index].url().into());
            }
            shard.caches.iter().for_each(|(tier, stats)| caches.entry(tier.clone()).or_default().add(stats));
        }
        let (checkpoints, epoch) = (self.checkpoints().await?, self.shards.epoch());
        let devices: BTreeSet<_> = shards.iter().map(|shard| shard.device.as_str()).collect();
        Ok(TableStatus {
            name: self.name().into(),
            spec: self.spec().clone(),
            epoch: epoch.number,
            epoch_since: epoch.since,
            rows: shards.iter().map(|shard| shard.rows).sum(),
            device: Vec::from_iter(devices).join(", "),
            caches,
            shards,
            last_checkpoint: checkpoint::select(&checkpoints, checkpoint::LATEST).ok().cloned(),
            checkpoint_error: checkpoint::trouble(&checkpoints).map(String::from),
            transfers,
            resharding: None,
            follow: None,
        })
    }

    /// Returns once the checkpoint's contents are fixed or, with `wait`, once it is complete or failed.
    pub async fn checkpoint(&self, request: &CheckpointRequest, wait: bool) -> Result<Checkpoint> {
        self.guarded_checkpoint(request, wait, Guards::default()).await
    }

    pub(crate) async fn guarded_checkpoint(
        &self,
        request: &CheckpointRequest,
        wait: bool,
        guards: Guards<'_>,
    ) -> Result<Checkpoint> {
        match &self.checkpoints {
            Checkpoints::Here(coordinator) => coordinator.create(request, wait, guards).await,
            Checkpoints::There(node) => node.create_checkpoint(self.name(), request, wait, guards).await,
        }
    }

    /// Oldest first.
    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        match &self.checkpoints {
            Checkpoints::Here(coordinator) => Ok(coordinator.list()),
            Checkpoints::There(node) => node.checkpoints(self.name()).await,
        }
    }

    /// Like the calls below, it takes what [`checkpoint::select`] does.
    pub async fn delete_checkpoint(&self, checkpoint: &str) -> Result<()> {
        match &self.checkpoints {
            Checkpoints::Here(coordinator) => coordinator.delete(checkpoint).await,
            Checkpoints::There(node) => node.delete_checkpoint(self.name(), checkpoint).await,
        }
    }

    /// Takes every shard back to a checkpoint, in a new epoch.
    pub async fn restore(&self, checkpoint: &str) -> Result<Restored> {
        self.guarded_restore(checkpoint, None).await
    }

    pub(crate) async fn guarded_restore(
        &self,
        checkpoint: &str,
        retry_key: Option<&str>,
    ) -> Result<Restored> {
        match &self.checkpoints {
            Checkpoints::Here(coordinator) => {
                coordinator.restore(checkpoint, retry_key, self.gate.clone()).await
            }
            Checkpoints::There(node) => node.keyed_restore(self.name(), checkpoint, retry_key).await,
        }
    }

    /// Has the shards read back every copy of a checkpoint.
    pub async fn verify_checkpoint(&self, checkpoint: &str) -> Result<Verified> {
        match &self.checkpoints {
            Checkpoints::Here(coordinator) => coordinator.verify(checkpoint).await,
            Checkpoints::There(node) => node.verify_checkpoint(self.name(), checkpoint).await,
        }
    }

    /// Of every shard, or of the one that a peer asked for.
    pub(crate) async fn checkpoint_rows(
        &self,
        checkpoint: &str,
        only: Option<u32>,
        query: &RowsQuery,
    ) -> Result<Import<'static>> {
        if only.is_some() {
            return self.places(only)?[0]
                .checkpoint_rows(&CheckpointId::try_from(checkpoint.to_owned())?, query)
                .await;
        }
        let checkpoints = self.checkpoints().await?;
        let Checkpoint { id, .. } = checkpoint::select(&checkpoints, checkpoint)?.readable()?;
        for shard in query.shards_left(self.spec().shards) {
            let rows = self.shards.places[shard as usize].checkpoint_rows(id, query).await?;
            if !rows.ids.is_empty() {
                return Ok(rows);
            }
        }
        Ok(Import::default())
    }

    /// Fails once the table must be opened again to go on.
    pub fn check_sound(&self) -> Result<()> {
        self.shards.check_sound()
    }

    /// Stores everything and refuses further writes. An unfinished upload goes on at the next open.
    /// The data folder is free once the table is dropped.
    pub async fn close(&self) -> Result<()> {
        self.stop_tasks().await;
        let outcomes: Vec<_> = block_in_place(|| self.open_shards().map(|shard| shard.close()).collect());
        outcomes.into_iter().collect()
    }

    async fn stop_tasks(&self) {
        let mut background = std::mem::take(&mut *self.background.lock());
        background.shutdown().await;
        if let Some(coordinator) = self.coordinator() {
            coordinator.stop().await;
        }
    }

    /// Returns once the writes in flight have ended.
    pub(crate) fn restrict(&self, access: Access) {
        block_in_place(|| self.shards.local().for_each(|local| local.slot.restrict(access)));
    }

    /// Lets go of the shards' memory and folders, and stores nothing, since others replace them.
    pub(crate) async fn retire(&self) {
        self.coordinator().inspect(|coordinator| coordinator.retire());
        self.stop_tasks().await;
        for local in self.shards.local() {
            local.retire().await;
        }
    }
}
