//! A shard's folder:
//!
//! ```text
//! <data>/<table>/shard-<i>.lock
//! <data>/<table>/shard-<i>.created   tells a folder that was lost from one that never was
//! <data>/<table>/shard-<i>/
//!     state.json          the stamp, the epoch and the base's number; replacing it commits a cut
//!     base-<n>/           the snapshot made by cut n
//!     journal/<n>.keys    the idempotency keys as of cut n
//!     journal/<n>.log     the writes after cut n
//!     checkpoints/<id>/   snapshots
//!     live/               the running RocksDB, made anew from the base at each start
//! ```

mod create;
pub mod durable;
mod snapshot;

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use embank_api::checkpoint::CheckpointId;
use embank_api::spec::{RowLayout, first_difference};
use embank_api::status::Knowledge;
use embank_api::{Code, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use create::Seed;
use durable::at;
pub use snapshot::LocalCheckpoint;
use snapshot::Summary;

use crate::ShardConfig;

/// The version of everything in a shard's folder.
const FORMAT: u32 = 1;
const STATE: &str = "state.json";

/// Whose data a folder holds.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Stamp {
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
    pub base: u64,
    /// What the base is, in words for a client that was rolled back to it.
    pub base_is: String,
    pub birth: u64,
    pub knowledge: Knowledge,
    /// Set while the shard runs without a journal. Finding it at start means that writes were lost.
    pub unlogged: bool,
    /// The checkpoint that the shard was created from.
    pub origin: Option<String>,
}

/// A locked shard folder, which may not have been created yet.
pub struct Folder {
    path: PathBuf,
    stamp: Stamp,
    state: Mutex<Option<State>>,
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
        let path = table.join(format!("shard-{shard}"));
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
        let state =
            path.exists().then(|| durable::read_json::<State>(&path.join(STATE), FORMAT)).transpose()?;
        if let Some((field, stored, wanted)) =
            state.as_ref().and_then(|state| first_difference(&state.stamp, &stamp))
        {
            let path = path.display();
            return Err(Code::InvalidConfig
                .error(format!("{path} holds data with {field} {stored}, but the table has {wanted}")));
        }
        if state.is_none() {
            for marker in [&created_marker(&path)].into_iter().chain(&config.created_marker) {
                ensure!(
                    !marker.exists(),
                    Corrupt,
                    "shard {shard} has lost its data: {} is gone, though {} shows that it was created; restore a checkpoint into a new table",
                    path.display(),
                    marker.display()
                );
            }
        }
        let folder = Self { path, stamp, state: Mutex::new(state), lock };
        durable::remove(&folder.downloads())?;
        Ok(folder)
    }

    pub fn is_created(&self) -> bool {
        self.state.lock().is_some()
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
        durable::write_json(&self.path.join(STATE), &state)?;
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
        let Stamp { layout, shard, shards, .. } = self.stamp;
        Summary { format: FORMAT, layout, shard, shards, rows }.write(snapshot)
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
        if !created_marker(&self.path).exists() {
            durable::write(&created_marker(&self.path), b"")?;
        }
        for (name, path) in durable::list(&checkpoints_in(&self.path))? {
            if name.ends_with(".new") || name.ends_with(".old") {
                durable::remove(&path)?;
            }
        }
        self.remove_other_bases()
    }

    fn checkpoint(&self, id: &CheckpointId) -> PathBuf {
        checkpoints_in(&self.path).join(id.as_str())
    }

    /// Keeps the committed base as a checkpoint.
    pub(crate) fn publish(&self, id: &CheckpointId) -> Result<()> {
        snapshot::link(&self.base(self.state().base), &self.checkpoint(id))
    }

    pub(crate) fn read_checkpoint(&self, id: &CheckpointId) -> Result<LocalCheckpoint> {
        let path = self.checkpoint(id);
        ensure!(path.exists(), NotFound, "shard {} has no copy of checkpoint {id}", self.stamp.shard);
        LocalCheckpoint::read(&path)
    }

    pub(crate) fn remove_checkpoint(&self, id: &CheckpointId) -> Result<()> {
        snapshot::unlink(&self.checkpoint(id))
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
