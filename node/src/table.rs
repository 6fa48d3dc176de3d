use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use embank_api::checkpoint::{self, Checkpoint, CheckpointRequest};
use embank_api::manifest::{self, TableDefinition};
use embank_api::request::{Lookup, Write};
use embank_api::spec::{TableSpec, first_difference};
use embank_api::status::{CacheStats, ShardStatus, TableStatus};
use embank_api::{Code, Context, Result, ensure};
use embank_client::route::{self, Guards};
use embank_client::{Node, RemoteShard};
use embank_engine::{Folder, Shard, ShardConfig, Workers};
use tokio::task::{JoinSet, block_in_place};

use crate::bucket::{Bucket, Purpose};
use crate::checkpoints::Coordinator;
use crate::place::{Membership, PeerRequest, Place};
use crate::restore;
use crate::shards::Shards;

/// Reads the tables of a manifest file.
pub fn read_manifest(path: &Path) -> Result<Vec<TableDefinition>> {
    let text = std::fs::read_to_string(path).or_code(Code::InvalidConfig, path.display())?;
    manifest::parse(&text).map_err(|error| error.within(path.display()))
}

#[derive(Clone)]
pub enum Placement {
    /// Every shard runs in this process.
    All,
    /// `peers` has the node of every shard in order, this one included.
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

/// Shard 0's node takes the checkpoints, and the others pass such requests on to it.
enum Checkpoints {
    Here(Arc<Coordinator>),
    There(Node),
}

pub struct Table {
    config: TableConfig,
    shards: Arc<Shards>,
    checkpoints: Checkpoints,
    background: parking_lot::Mutex<JoinSet<()>>,
}

/// Hears what the other shards know, unless that is done or they are slow to answer.
async fn meet(shards: &Shards) {
    if !shards.have_met() {
        let _ = tokio::time::timeout(Duration::from_secs(2), shards.statuses()).await;
    }
}

impl Table {
    pub async fn open(config: TableConfig) -> Result<Self> {
        let TableDefinition { identity, spec } = &config.table;
        let membership = Membership { table: identity.clone(), shards: spec.shards, layout: spec.layout() };
        let store = spec.checkpoints.object_store.as_ref();
        let bucket = store.map(|store| Bucket::connect(store, Purpose::Checkpoints)).transpose()?;

        let mut places = Vec::new();
        if let Placement::One { shard, peers } = &config.placement {
            let (name, count, shards) = (&identity.name, peers.len(), spec.shards);
            ensure!(
                count == shards as usize,
                InvalidConfig,
                "table {name} has {shards} shards, but there are {count} peers"
            );
            ensure!(*shard < shards, InvalidConfig, "there is no shard {shard}: table {name} has {shards}");
        }
        for index in 0..spec.shards {
            if let Placement::One { shard, peers } = &config.placement
                && *shard != index
            {
                let (node, table) = (peers[index as usize].clone(), identity.name.clone());
                places.push(Place::Remote(RemoteShard {
                    node,
                    table,
                    shard: Some(index),
                    dimension: spec.dimension as usize,
                }));
                continue;
            }
            let shard = ShardConfig::new(
                config.table.clone(),
                index,
                config.data_dir.clone(),
                config.workers.clone(),
            );
            let shard = ShardConfig { created_marker: config.created_marker.clone(), ..shard };
            let folder = block_in_place(|| Folder::lock(&shard))?;
            if !folder.is_created() {
                restore::create_shard(&config, &membership, &folder, index, places.first()).await?;
            }
            places.push(Place::Local(
                Box::new(block_in_place(|| Shard::open_in(folder, shard))?),
                bucket.clone(),
            ));
        }

        let shards = Arc::new(Shards::new(places, membership)?);
        // A peer that is up knows whether this shard has lost its data, and it mustn't be ready if so.
        meet(&shards).await;
        shards.local().try_for_each(Shard::check_sound)?;
        let checkpoints = match &shards.places[0] {
            Place::Remote(first) => Checkpoints::There(first.node.clone()),
            Place::Local(first, _) => {
                let bucket =
                    bucket.map(|bucket| bucket.for_table(&shards.membership.in_bucket(first.birth())));
                let folder = config.data_dir.join(&identity.name);
                Checkpoints::Here(Coordinator::start(
                    shards.clone(),
                    spec.checkpoints.clone(),
                    bucket,
                    &folder,
                )?)
            }
        };
        let mut background = JoinSet::new();
        let greeting = shards.clone();
        // Peers must hear of a rollback here even if no client asks this node anything.
        background.spawn(async move {
            while greeting.statuses().await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
        Ok(Self { config, shards, checkpoints, background: background.into() })
    }

    pub fn spec(&self) -> &TableSpec {
        &self.config.table.spec
    }

    fn name(&self) -> &str {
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
        if let Some((field, ours, theirs)) = first_difference(&self.shards.membership, &request.membership) {
            return Err(Code::InvalidConfig
                .error(format!("its manifest has {field} {ours}, but another node's has {theirs}")));
        }
        request.knowledge.iter().for_each(|told| self.shards.learn(told));
        self.places(Some(shard))?[0].ask(request).await
    }

    /// The table's shard, if it has only one and that is in this process.
    pub fn sole_shard(&self) -> Option<&Shard> {
        self.shards.places[0].local().filter(|_| self.shards.places.len() == 1)
    }

    /// Of the shards in this process. It asks no peer.
    pub(crate) fn local_statuses(&self) -> Vec<ShardStatus> {
        block_in_place(|| self.shards.local().map(Shard::status).collect())
    }

    pub async fn lookup_into(&self, lookup: &Lookup<'_>, out: &mut [f32]) -> Result<()> {
        route::lookup(&self.shards.places, self.dimension(), lookup, None, out).await
    }

    pub async fn write(&self, write: &Write<'_>) -> Result<()> {
        route::write(&self.shards.places, self.dimension(), write, Guards::default()).await
    }

    pub async fn prefetch(&self, ids: &[i64]) -> Result<()> {
        route::prefetch(&self.shards.places, ids, None).await
    }

    pub async fn status(&self) -> Result<TableStatus> {
        let mut shards = self.shards.statuses().await?;
        let mut caches = BTreeMap::<String, CacheStats>::new();
        for (index, shard) in shards.iter_mut().enumerate() {
            if let Placement::One { peers, .. } = &self.config.placement {
                shard.address = Some(peers[index].url().into());
            }
            shard.caches.iter().for_each(|(tier, stats)| caches.entry(tier.clone()).or_default().add(stats));
        }
        let last_checkpoint =
            checkpoint::select(&self.checkpoints().await?, checkpoint::LATEST).ok().cloned();
        let devices: BTreeSet<_> = shards.iter().map(|shard| shard.device.as_str()).collect();
        Ok(TableStatus {
            name: self.name().into(),
            spec: self.spec().clone(),
            epoch: self.shards.epoch().number,
            rows: shards.iter().map(|shard| shard.rows).sum(),
            device: Vec::from_iter(devices).join(", "),
            caches,
            shards,
            last_checkpoint,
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

    /// Takes an id or a name.
    pub async fn delete_checkpoint(&self, checkpoint: &str) -> Result<()> {
        match &self.checkpoints {
            Checkpoints::Here(coordinator) => coordinator.delete(checkpoint).await,
            Checkpoints::There(node) => node.delete_checkpoint(self.name(), checkpoint).await,
        }
    }

    /// Fails once the table must be opened again to go on.
    pub fn check_sound(&self) -> Result<()> {
        self.shards.local().try_for_each(Shard::check_sound)
    }

    /// Stores everything and refuses further writes. An unfinished upload goes on at the next open.
    /// The data folder is free once the table is dropped.
    pub async fn close(&self) -> Result<()> {
        let mut background = std::mem::take(&mut *self.background.lock());
        background.shutdown().await;
        if let Checkpoints::Here(coordinator) = &self.checkpoints {
            coordinator.stop().await;
        }
        let outcomes: Vec<_> = block_in_place(|| self.shards.local().map(Shard::close).collect());
        outcomes.into_iter().collect()
    }
}
