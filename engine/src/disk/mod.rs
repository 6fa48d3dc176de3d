//! A shard's folder:
//!
//! ```text
//! <data>/<table>/shard-<i>.lock
//! <data>/<table>/shard-<i>.created   tells a folder that was lost from one that never was
//! <data>/<table>/shard-<i>.reserve   space for a full disk
//! <data>/<table>/shard-<i>/
//!     state.json          the stamp, the epoch and the base's number; replacing it commits a cut
//!     base-<n>/           the snapshot made by cut n
//!     journal/<n>.keys    the idempotency keys as of cut n
//!     journal/<n>.log     the writes after cut n
//!     checkpoints/<id>/   snapshots
//!     staged/<id>/        a snapshot that a restore is about to make the base
//!     retry.keys          the idempotency keys from before a move to this number of shards
//!     live/               the running RocksDB, made anew from the base at each start
//! ```

pub mod checked_json;
mod create;
pub mod durable;
mod fail_point;
mod inherited;
mod reader;
mod reserve;
mod rewind;
mod shelf;
mod snapshot;

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use embank_api::checkpoint::CheckpointId;
use embank_api::reshard::Sharding;
use embank_api::spec::{RowLayout, first_difference};
use embank_api::status::Knowledge;
use embank_api::{Code, Result, ensure};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

pub use create::{Seed, Succession};
use durable::at;
pub use fail_point::fail_point;
use inherited::Inherited;
pub use reader::SnapshotReader;
pub use reserve::Reserve;
pub use rewind::Restoration;
pub use shelf::{Contents, Shelf, Tick, piece_of, read_piece};
pub use snapshot::LocalCheckpoint;
use snapshot::Summary;

use crate::ShardConfig;
use crate::journal::Journal;

/// The version of everything in a shard's folder but the journal.
const FORMAT: u32 = 1;
const STATE: &str = "state.json";

/// Whose data a folder holds.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    table: String,
    shards: u32,
    shard: u32,
    #[serde(flatten)]
    layout: RowLayout,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct State {
    format: u32,
    stamp: Stamp,
    /// See [`Sharding::generation`].
    #[serde(default)]
    generation: u64,
    /// Whether the keys from before a move still count.
    #[serde(default)]
    inherits: bool,
    pub base: u64,
    /// What the base is, in words for a client that was rolled back to it.
    pub base_is: String,
    pub birth: u64,
    /// The epoch in which this folder was created: the birth, unless it replaces a lost one.
    made: u64,
    pub knowledge: Knowledge,
    /// Set while the shard runs without a journal. Finding it at start means that writes were lost.
    pub unlogged: bool,
    /// The checkpoint that the shard was created from.
    pub origin: Option<String>,
    held_for: Option<Restoration>,
    /// The last restore in place, so that a repeated order changes nothing.
    restored: Option<Restoration>,
}

impl State {
    fn read(folder: &Path) -> Result<Option<Self>> {
        folder.exists().then(|| durable::read_json(&folder.join(STATE), FORMAT)).transpose()
    }
}

/// Where a shard comes from, and what it knows of the others.
#[derive(Clone, Serialize, Deserialize)]
pub struct Past {
    pub birth: u64,
    /// The epoch in which its folder was created.
    pub made: u64,
    /// The checkpoint that it was created from.
    pub origin: Option<String>,
    pub knowledge: Knowledge,
}

/// A locked shard folder, which may not have been created yet.
pub struct Folder {
    path: PathBuf,
    stamp: Stamp,
    state: Mutex<Option<State>>,
    /// A file which shows that the shard was created before.
    marker: Option<PathBuf>,
    shelf: Shelf,
    inherited: RwLock<Option<Inherited>>,
    lock: File,
}

impl Drop for Folder {
    /// Closing the file isn't enough while a forked child still has it open.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

impl Folder {
    /// Takes the folder's lock, and refuses data of another table, shard or layout.
    pub fn lock(config: &ShardConfig) -> Result<Self> {
        let (identity, spec) = (&config.table.identity, &config.table.spec);
        identity.validate()?;
        spec.validate()?;
        let (shard, shards) = (config.shard, spec.shards);
        ensure!(
            shard < shards,
            InvalidConfig,
            "there is no shard {shard}: table {} has {shards}",
            identity.name
        );

        let table = config.data_dir.join(&identity.name);
        durable::create_folder(&table)?;
        let path = Self::path_in(&table, shard);
        let lock_path = path.with_added_extension("lock");
        let lock = at(&lock_path, File::create(&lock_path))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return at(&lock_path, Err(error)),
            Err(TryLockError::WouldBlock) => {
                return Err(Code::Conflict
                    .error(format!("{} is already open, here or in another process", path.display())));
            }
        }

        let stamp = Stamp { table: identity.to_string(), shards, shard, layout: spec.layout() };
        let state = State::read(&path)?;
        if let Some((field, stored, wanted)) =
            state.as_ref().and_then(|state| first_difference(&state.stamp, &stamp))
        {
            let path = path.display();
            return Err(Code::InvalidConfig
                .error(format!("{path} holds data with {field} {stored}, but the table has {wanted}")));
        }
        let mut markers = [created_marker(&path)].into_iter().chain(config.created_marker.clone());
        let marker = markers.find(|marker| marker.exists());
        let (shelf, state) = (Shelf::of(path.clone()), Mutex::new(state));
        let folder = Self { shelf, path, stamp, state, marker, inherited: RwLock::default(), lock };
        durable::remove(&folder.downloads())?;
        Ok(folder)
    }

    pub fn path_in(table: &Path, shard: u32) -> PathBuf {
        table.join(format!("shard-{shard}"))
    }

    /// What a folder is a shard of, if it exists. It takes no lock.
    pub fn sharding_at(path: &Path) -> Result<Option<Sharding>> {
        Ok(State::read(path)?.map(|State { stamp, generation, knowledge, .. }| Sharding {
            generation,
            shards: stamp.shards,
            first_birth: knowledge.births.first().copied(),
        }))
    }

    /// The birth of the shard that is or was at `path`, if the file beside its folder is left.
    pub fn birth_at(path: &Path) -> Option<u64> {
        std::fs::read_to_string(created_marker(path)).ok()?.parse().ok()
    }

    pub fn stamp(&self) -> Stamp {
        self.stamp.clone()
    }

    pub fn is_created(&self) -> bool {
        self.state.lock().is_some()
    }

    /// Nothing until the shard is created.
    pub fn past(&self) -> Option<Past> {
        let State { birth, made, origin, knowledge, .. } = self.state.lock().clone()?;
        Some(Past { birth, made, origin, knowledge })
    }

    /// Says so if the folder is missing though the shard was created before.
    pub fn loss(&self) -> Option<String> {
        let marker = self.marker.as_ref().filter(|_| !self.is_created())?.display();
        let (shard, path) = (self.stamp.shard, self.path.display());
        Some(format!(
            "shard {shard} has lost its data: {path} is gone, though {marker} shows that it was created"
        ))
    }

    pub fn recorded_birth(&self) -> Option<u64> {
        Self::birth_at(&self.path)
    }

    /// So that a loss which the other shards told of is still known when they are away.
    pub fn record_birth(&self, birth: u64) -> Result<()> {
        if self.recorded_birth() == Some(birth) {
            return Ok(());
        }
        self.with_reserve(|| durable::write(&created_marker(&self.path), birth.to_string().as_bytes()))
    }

    pub fn shelf(&self) -> &Shelf {
        &self.shelf
    }

    /// For work that must succeed on a full disk, and may be run again.
    pub(crate) fn with_reserve<T>(&self, work: impl FnMut() -> Result<T>) -> Result<T> {
        self.shelf.reserve().spend(work)
    }

    /// A place on the same disk for what [`Self::create`] needs. It is emptied afterwards.
    pub fn downloads(&self) -> PathBuf {
        self.path.with_added_extension("downloads")
    }

    pub(crate) fn state(&self) -> State {
        self.state.lock().clone().expect("the folder is created before it is used")
    }

    pub(crate) fn commit(&self, change: impl FnOnce(&mut State)) -> Result<()> {
        let mut committed = self.state.lock();
        let mut state = committed.clone().expect("the folder is created before it is used");
        change(&mut state);
        self.with_reserve(|| durable::write_json(&self.path.join(STATE), &state))?;
        *committed = Some(state);
        Ok(())
    }

    pub(crate) fn base(&self, number: u64) -> PathBuf {
        base_in(&self.path, number)
    }

    pub(crate) fn journal(&self) -> PathBuf {
        journal_in(&self.path)
    }

    /// Replaces `live` with a copy of the base. Gives its path and its number of rows.
    pub(crate) fn reset_live(&self) -> Result<(PathBuf, u64)> {
        let (live, base) = (self.path.join("live"), self.base(self.state().base));
        let rows = Summary::read(&base)?.rows;
        durable::remove(&live)?;
        snapshot::link(&base, &live)?;
        Ok((live, rows))
    }

    pub(crate) fn summarise(&self, snapshot: &Path, rows: u64) -> Result<()> {
        self.stamp.summarise(snapshot, rows)
    }

    pub(crate) fn remove_other_bases(&self) -> Result<()> {
        let base = self.base(self.state().base);
        let mut others = durable::list(&self.path)?
            .into_iter()
            .filter(|(name, path)| name.starts_with("base-") && *path != base);
        others.try_for_each(|(_, path)| durable::remove(&path))
    }

    /// Finishes or removes what a crash left half done.
    pub(crate) fn tidy(&self) -> Result<()> {
        let State { birth, held_for, .. } = self.state();
        ensure!(held_for.is_none(), Conflict, "{} is in the middle of a restore", self.path.display());
        self.record_birth(birth)?;
        self.discard_journal_if_asked()?;
        Journal::check_format(&self.journal())?;
        self.with_reserve(|| self.shelf.unstage_all_but(&[]))?;
        for (name, path) in durable::list(&checkpoints_in(&self.path))? {
            if name.ends_with(".new") || name.ends_with(".old") {
                durable::remove(&path)?;
            }
        }
        self.remove_other_bases()
    }

    /// Keeps the committed base as a checkpoint.
    pub(crate) fn publish(&self, id: &CheckpointId) -> Result<()> {
        match self.shelf.path(id) {
            path if path.exists() => durable::sync_parent(&path),
            path => snapshot::link(&self.base(self.state().base), &path),
        }
    }

    pub(crate) fn read_checkpoint(&self, id: &CheckpointId) -> Result<LocalCheckpoint> {
        self.shelf.read(id)
    }

    pub(crate) fn remove_checkpoint(&self, id: &CheckpointId) -> Result<()> {
        self.shelf.remove(id)
    }
}

fn created_marker(shard: &Path) -> PathBuf {
    shard.with_added_extension("created")
}

fn base_in(shard: &Path, number: u64) -> PathBuf {
    shard.join(format!("base-{number}"))
}

fn journal_in(shard: &Path) -> PathBuf {
    shard.join("journal")
}

fn checkpoints_in(shard: &Path) -> PathBuf {
    shard.join("checkpoints")
}
