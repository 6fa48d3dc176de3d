//! The versions that a node has open.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use embank_api::checkpoint::{self, CheckpointId, CheckpointManifest, LATEST};
use embank_api::follow::{ReplicaStatus, Version};
use embank_api::request::Lookup;
use embank_api::status::ShardStatus;
use embank_api::{Code, Result, ensure};
use embank_engine::{ServingShard, ShardConfig};
use tokio::task::block_in_place;

use crate::TableConfig;
use crate::effort::Progress;

/// One checkpoint, in every shard that this node runs.
pub struct Loaded {
    pub manifest: Arc<CheckpointManifest>,
    first_shard: u32,
    shards: Vec<ServingShard>,
    has_met_damage: AtomicBool,
}

impl Loaded {
    /// Blocks until the caches hold the rows that `previous` has hot.
    pub fn open(
        config: &TableConfig,
        own: Range<u32>,
        manifest: Arc<CheckpointManifest>,
        parts: &[PathBuf],
        previous: Option<&Self>,
    ) -> Result<Self> {
        let TableConfig { table, data_dir, workers, .. } = config;
        let open = |shard| {
            let config = ShardConfig::new(table.clone(), shard, data_dir.clone(), workers.clone());
            ServingShard::open(config, parts, previous.map(|previous| previous.shard(shard)))
        };
        let shards = own.clone().map(open).collect::<Result<_>>()?;
        Ok(Self { manifest, first_shard: own.start, shards, has_met_damage: false.into() })
    }

    pub fn id(&self) -> &CheckpointId {
        &self.manifest.checkpoint.id
    }

    fn version(&self) -> Version {
        Version::of(&self.manifest.checkpoint)
    }

    pub fn shard(&self, shard: u32) -> &ServingShard {
        &self.shards[(shard - self.first_shard) as usize]
    }

    pub fn lookup(&self, shard: u32, lookup: &Lookup, out: &mut [f32]) -> Result<()> {
        block_in_place(|| self.shard(shard).lookup(lookup, out)).map_err(|error| {
            if error.code != Code::Corrupt {
                return error;
            }
            self.has_met_damage.store(true, Relaxed);
            Code::Unavailable.error(format!("a damaged file is being fetched again: {error}"))
        })
    }

    /// One that isn't goes on answering what it can, until it has been loaded again.
    pub fn is_sound(&self) -> bool {
        !self.has_met_damage.load(Relaxed) && self.shards.iter().all(|shard| shard.check_sound().is_ok())
    }

    pub fn statuses(&self) -> Vec<ShardStatus> {
        block_in_place(|| self.shards.iter().map(ServingShard::status).collect())
    }
}

/// What the loader, the switcher and requests share.
#[derive(Default)]
pub struct Versions {
    pub pin: String,
    pub target: Option<Version>,
    pub held: Vec<Arc<Loaded>>,
    /// No new request gets these. The loader frees them once the last has ended.
    pub retired: Vec<Arc<Loaded>>,
    /// One of `held`.
    pub current: Option<CheckpointId>,
    pub is_behind: bool,
    pub source_error: Option<embank_api::Error>,
    pub pin_error: Option<embank_api::Error>,
    pub progress: Progress,
    /// Of the downloads before that one.
    pub earlier_bytes: u64,
    pub switches: u64,
}

impl Versions {
    pub fn find(&self, id: &CheckpointId) -> Option<&Arc<Loaded>> {
        self.held.iter().find(|loaded| loaded.id() == id)
    }

    pub fn serving(&self) -> Option<&Arc<Loaded>> {
        self.find(self.current.as_ref().filter(|_| !self.is_behind)?)
    }

    /// The version that a request asked for, or else the one being served.
    pub fn get(&self, wanted: Option<&CheckpointId>) -> Result<Arc<Loaded>> {
        let Some(id) = wanted else { return self.serving().cloned().ok_or_else(|| self.why_not_ready()) };
        ensure!(self.find(id).is_some() || self.current.is_some(), Unavailable, "{}", self.why_not_ready());
        let found = self.find(id).cloned();
        found.ok_or_else(|| Code::WrongVersion.error(format!("this replica doesn't hold version {id}")))
    }

    fn why_not_ready(&self) -> embank_api::Error {
        let why = match &self.source_error {
            Some(error) => &error.message,
            None if self.is_behind => "it is behind another replica",
            None if self.held.is_empty() => "it is loading one",
            None => "the other shards don't hold the same one yet",
        };
        Code::Unavailable.error(format!("this replica serves no version: {why}"))
    }

    /// The held version that the pin means. It needs no bucket.
    pub fn pinned(&self) -> Option<&Arc<Loaded>> {
        let held = self.held.iter().map(|loaded| &loaded.manifest.checkpoint).filter(|_| self.pin != LATEST);
        self.find(&checkpoint::select(held, &self.pin).ok()?.id)
    }

    pub fn set_pin(&mut self, pin: String) {
        self.pin = pin;
        (self.target, self.source_error) = (self.pinned().map(|loaded| loaded.version()), None);
    }

    /// It takes the place of a damaged copy of itself.
    pub fn hold(&mut self, loaded: Loaded) {
        self.retire(loaded.id());
        self.held.push(Arc::new(loaded));
    }

    pub fn retire(&mut self, id: &CheckpointId) {
        self.retired.extend(self.held.extract_if(.., |loaded| loaded.id() == id));
    }

    /// Without the replica's place.
    pub fn status(&self) -> ReplicaStatus {
        let serving = self.serving().map(|loaded| loaded.version());
        ReplicaStatus {
            reachable: true,
            ready: serving.is_some(),
            pin: Some(self.pin.clone()),
            serving,
            target: self.target.clone(),
            held: self.held.iter().map(|loaded| loaded.id().clone()).collect(),
            done_bytes: self.progress.done_bytes(),
            total_bytes: self.progress.total_bytes(),
            error: self.pin_error.as_ref().or(self.source_error.as_ref()).map(|error| error.message.clone()),
            ..ReplicaStatus::default()
        }
    }
}
