//! A serving table: one that follows another's checkpoints, and is read-only.
//!
//! Each checkpoint is a *version*. The [`loader`] fetches and opens the next beside the one being served,
//! and the [`switcher`] moves on once every shard holds it, by the [`rules`]. Trouble with the source stops
//! neither the node nor its lookups, and shows in the status.

mod files;
mod loader;
mod peers;
mod rules;
mod source;
mod switcher;
mod versions;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use embank_api::checkpoint::{CheckpointId, LATEST};
use embank_api::follow::{FollowStatus, ReplicaStatus};
use embank_api::request::Lookup;
use embank_api::spec::{RestoreFrom, TableSpec};
use embank_api::status::{CacheStats, ShardStatus, TableStatus};
use embank_api::{Code, Result, ensure};
use embank_client::RemoteShard;
use embank_client::replicas::{self, Replica, Replicas};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio::task::{JoinSet, block_in_place};

use files::Files;
use loader::Loader;
use peers::Peers;
pub(crate) use peers::Report;
use rules::View;
use source::Source;
pub(crate) use versions::Loaded;
use versions::Versions;

use crate::TableConfig;
use crate::bucket::Pin;

/// Nothing that a serving table does loses a write, so its epoch never changes.
pub(crate) const EPOCH: u64 = 0;
/// A plain HTTP caller may not retry, and peers take a moment to notice that one of them has gone.
const FORWARDING_PATIENCE: Duration = Duration::from_secs(3);
const CHECK_PAUSE: Duration = Duration::from_millis(50);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

struct Shared {
    config: TableConfig,
    peers: Peers,
    versions: RwLock<Versions>,
    /// Keeps the version that is being loaded, or that the table is pinned to, from the source's retention.
    bucket_pin: Mutex<Option<Pin>>,
    to_loader: Notify,
    to_switcher: Notify,
}

impl Shared {
    fn name(&self) -> &str {
        &self.config.table.identity.name
    }

    fn follow(&self) -> &RestoreFrom {
        self.config.table.spec.follow.as_ref().expect("checked at the start")
    }

    fn view<'a>(&self, me: &'a ReplicaStatus, peers: &'a [ReplicaStatus]) -> View<'a> {
        View { shards: self.peers.shards, own: self.peers.own.clone(), me, peers }
    }

    fn take_bucket_pin(&self) -> Option<Pin> {
        self.bucket_pin.lock().take()
    }

    async fn pin_leaves(&self, pin: &str) {
        while self.versions.read().pin == pin {
            tokio::time::sleep(CHECK_PAUSE).await;
        }
    }
}

enum Place {
    Here(Arc<Shared>, u32),
    There(RemoteShard),
}

impl Replica for Place {
    fn is_remote(&self) -> bool {
        matches!(self, Self::There(_))
    }

    async fn lookup_version(
        &self,
        lookup: &Lookup<'_>,
        version: Option<&CheckpointId>,
        out: &mut [f32],
    ) -> Result<CheckpointId> {
        match self {
            Self::Here(shared, shard) => {
                let loaded = shared.versions.read().get(version)?;
                loaded.lookup(*shard, lookup, out).map(|()| loaded.id().clone())
            }
            Self::There(remote) => remote.lookup_version(lookup, version, out).await,
        }
    }

    async fn prefetch_served(&self, ids: &[i64]) -> Result<()> {
        match self {
            Self::Here(shared, shard) => shared.versions.read().get(None)?.shard(*shard).prefetch(ids),
            Self::There(remote) => remote.prefetch_served(ids).await,
        }
    }
}

/// A table with `spec.follow`, as a node or a Python process holds it.
pub struct Follower {
    shared: Arc<Shared>,
    shards: Vec<Replicas<Place>>,
    background: Mutex<JoinSet<()>>,
}

/// What this node has done since it started.
#[derive(Debug)]
pub(crate) struct Activity {
    pub status: ReplicaStatus,
    pub switches: u64,
    pub downloaded_bytes: u64,
}

impl Follower {
    /// Returns at once, and is ready when it has a version. `pin_file` overrides `spec.follow.checkpoint`.
    pub fn start(config: TableConfig, pin_file: Option<PathBuf>) -> Result<Self> {
        let (identity, spec) = (&config.table.identity, &config.table.spec);
        identity.validate()?;
        spec.validate()?;
        let follow = spec.follow.clone().ok_or_else(|| Code::InvalidConfig.error("spec.follow isn't set"))?;
        let pin = pin_file.as_deref().map_or(Ok(follow.checkpoint.clone()), switcher::read_pin)?;
        let source = Source::new(follow).map_err(|error| error.within("spec.follow"))?;
        let peers = Peers::of(&config)?;
        let folder = peers.index.map_or("serving".into(), |index| format!("serving-{index}"));
        let folder = config.data_dir.join(&identity.name).join(folder);
        let files = block_in_place(|| Files::lock(folder, peers.own.clone(), peers.shards))?;

        let shared = Arc::new(Shared {
            config,
            peers,
            versions: RwLock::new(Versions { pin, ..Versions::default() }),
            bucket_pin: Mutex::default(),
            to_loader: Notify::new(),
            to_switcher: Notify::new(),
        });
        let mut background = JoinSet::new();
        background.spawn(Loader::new(shared.clone(), source, files).run());
        background.spawn(switcher::run(shared.clone(), pin_file));
        let shards = (0..shared.peers.shards).map(|shard| Replicas::new(places(&shared, shard))).collect();
        Ok(Self { shared, shards, background: background.into() })
    }

    /// Returns once it serves what the source has or, if that can't be had, what an earlier run left.
    pub async fn open(config: TableConfig) -> Result<Self> {
        let follower = Self::start(config, None)?;
        loop {
            let status = follower.shared.versions.read().status();
            if status.ready && (status.error.is_some() || status.serving == status.target) {
                return Ok(follower);
            }
            let error = follower.shared.versions.read().source_error.clone();
            if let Some(error) = error.filter(|_| status.error.is_some() && status.held.is_empty()) {
                follower.close().await;
                return Err(error.within("spec.follow"));
            }
            follower.check_sound()?;
            tokio::time::sleep(CHECK_PAUSE).await;
        }
    }

    pub fn name(&self) -> &str {
        self.shared.name()
    }

    pub fn spec(&self) -> &TableSpec {
        &self.shared.config.table.spec
    }

    pub fn dimension(&self) -> usize {
        self.spec().dimension as usize
    }

    pub fn is_ready(&self) -> bool {
        self.shared.versions.read().serving().is_some()
    }

    /// Fails if a task has died, since the table would go stale with no word of it.
    pub fn check_sound(&self) -> Result<()> {
        let ended = self.background.lock().try_join_next();
        ensure!(ended.is_none(), Internal, "table {} has stopped following: {ended:?}", self.name());
        Ok(())
    }

    /// Fills `out` from one version, which is `wanted` if that is given, and names it.
    pub async fn lookup_into(
        &self,
        lookup: &Lookup<'_>,
        wanted: Option<&CheckpointId>,
        out: &mut [f32],
    ) -> Result<CheckpointId> {
        replicas::lookup(&self.shards, self.dimension(), lookup, wanted, self.patience(), out).await
    }

    pub async fn prefetch(&self, ids: &[i64]) -> Result<()> {
        replicas::prefetch(&self.shards, ids, self.patience()).await
    }

    fn patience(&self) -> Duration {
        if self.shared.peers.nodes.len() > 1 { FORWARDING_PATIENCE } else { Duration::ZERO }
    }

    pub(crate) fn check_runs(&self, shard: u32) -> Result<()> {
        let is_own = self.shared.peers.own.contains(&shard);
        ensure!(is_own, WrongShard, "this node doesn't run shard {shard} of {}", self.name());
        Ok(())
    }

    /// This node's own copy of a version, which stays open for as long as it is held.
    pub(crate) fn loaded(&self, wanted: Option<&CheckpointId>) -> Result<Arc<Loaded>> {
        self.shared.versions.read().get(wanted)
    }

    pub(crate) fn activity(&self) -> Activity {
        let versions = self.shared.versions.read();
        let downloaded_bytes = versions.earlier_bytes + versions.progress.done_bytes();
        Activity { status: versions.status(), switches: versions.switches, downloaded_bytes }
    }

    /// Of this node alone.
    pub(crate) fn report(&self) -> Report {
        let served = self.loaded(None).map(|loaded| loaded.statuses()).unwrap_or_default();
        Report { shards: self.shared.peers.shards, status: self.shared.versions.read().status(), served }
    }

    /// It has an answer however many replicas are down.
    pub async fn status(&self) -> TableStatus {
        let peers = &self.shared.peers;
        let (mut reports, Report { status, served, .. }) = (peers.reports(true).await, self.report());
        for index in peers.index.map_or(peers.own.clone(), |index| index..index + 1) {
            let served = served.iter().filter(|it| it.index == index % peers.shards).cloned().collect();
            let report = Report { status: peers.place(index, status.clone()), served, shards: peers.shards };
            reports.insert(index as usize, report);
        }
        let (mut caches, mut shards) = (BTreeMap::<String, CacheStats>::new(), BTreeMap::new());
        for Report { status, served, .. } in &reports {
            for shard in served {
                shard
                    .caches
                    .iter()
                    .for_each(|(tier, stats)| caches.entry(tier.clone()).or_default().add(stats));
                let placed = || ShardStatus { address: status.address.clone(), ..shard.clone() };
                shards.entry(shard.index).or_insert_with(placed);
            }
        }
        let follow =
            FollowStatus::of(reports.into_iter().map(|report| report.status).collect(), peers.shards);
        let devices: BTreeSet<_> = shards.values().map(|shard| shard.device.as_str()).collect();
        TableStatus {
            name: self.name().into(),
            spec: self.spec().clone(),
            epoch: EPOCH,
            rows: follow.version.as_ref().map_or(0, |version| version.rows),
            device: Vec::from_iter(devices).join(", "),
            caches,
            shards: shards.into_values().collect(),
            follow: Some(follow),
            epoch_since: String::new(),
            last_checkpoint: None,
            checkpoint_error: None,
            transfers: Vec::new(),
            resharding: None,
        }
    }

    /// Stops following, and frees the data folder.
    pub async fn close(&self) {
        let mut background = std::mem::take(&mut *self.background.lock());
        background.shutdown().await;
        // A pinned version must outlast a restart, so its bucket pin is left to run out.
        let pin = self.shared.take_bucket_pin().filter(|_| self.shared.versions.read().pin == LATEST);
        let _ = tokio::time::timeout(RELEASE_TIMEOUT, Pin::release(pin)).await;
    }
}

fn places(shared: &Arc<Shared>, shard: u32) -> Vec<Place> {
    let Peers { shards, index, nodes, own, .. } = &shared.peers;
    let dimension = shared.config.table.spec.dimension as usize;
    let others = (0..).zip(nodes).filter(|(other, _)| other % shards == shard && Some(*other) != *index);
    let there = others.map(|(_, node)| {
        Place::There(RemoteShard {
            node: node.clone(),
            table: shared.name().into(),
            shard: Some(shard),
            shards: *shards,
            dimension,
        })
    });
    own.contains(&shard).then(|| Place::Here(shared.clone(), shard)).into_iter().chain(there).collect()
}
