//! A shard's local checkpoints. Working with them needs neither the open shard nor its lock.
//!
//! A checkpoint is *sealed* once it lists the hashes of its files. Uploads, restores and
//! verification all check against that list.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use embank_api::checkpoint::{CheckpointId, PIECE_BYTES, Piece, StoredFile};
use embank_api::{Result, ensure};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::durable::{self, at};
use super::snapshot::{self, LocalCheckpoint, SEAL};
use super::{FORMAT, Reserve, SnapshotReader, checked_json, checkpoints_in};
use crate::gently;

const HASHES: &str = "hashes.json";
const STAGED: &str = "staged";

/// Is told of bytes as they are read. An error from it ends the work.
pub type Tick<'a> = &'a dyn Fn(u64) -> Result<()>;

/// One shard's part of a sealed checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub struct Contents {
    format: u32,
    pub rows: u64,
    pub files: Vec<StoredFile>,
}

#[derive(Serialize, Deserialize)]
struct Notes<T> {
    format: u32,
    notes: BTreeMap<String, T>,
}

#[derive(Clone)]
pub struct Shelf {
    shard: PathBuf,
    /// Held while a file is written, since its draft has a fixed name.
    writing: Arc<Mutex<()>>,
}

impl Shelf {
    pub fn of(shard_folder: PathBuf) -> Self {
        Self { shard: shard_folder, writing: Arc::default() }
    }

    pub fn reserve(&self) -> Reserve {
        Reserve(self.shard.with_added_extension("reserve"))
    }

    pub fn path(&self, id: &CheckpointId) -> PathBuf {
        checkpoints_in(&self.shard).join(id.as_str())
    }

    pub fn ids(&self) -> Result<Vec<CheckpointId>> {
        let names = durable::list(&checkpoints_in(&self.shard))?.into_iter();
        Ok(names.filter_map(|(name, _)| name.try_into().ok()).collect())
    }

    fn existing(&self, id: &CheckpointId) -> Result<PathBuf> {
        let path = self.path(id);
        ensure!(path.exists(), NotFound, "{} has no copy of checkpoint {id}", self.shard.display());
        Ok(path)
    }

    pub(super) fn read(&self, id: &CheckpointId) -> Result<LocalCheckpoint> {
        LocalCheckpoint::read(&self.existing(id)?)
    }

    pub(super) fn remove(&self, id: &CheckpointId) -> Result<()> {
        self.reserve().spend(|| snapshot::unlink(&self.path(id)))
    }

    /// Of a sealed checkpoint.
    pub fn contents(&self, id: &CheckpointId) -> Result<Contents> {
        read_checked(&self.existing(id)?.join(SEAL))
    }

    /// Hashes those files that the checkpoint before didn't have.
    pub fn seal(&self, id: &CheckpointId, tick: Tick) -> Result<Contents> {
        let seal = self.existing(id)?.join(SEAL);
        if seal.exists() {
            return self.contents(id);
        }
        let (local, known) = (self.read(id)?, self.recall::<Vec<Piece>>(HASHES));
        let (mut files, mut hashes) = (Vec::new(), BTreeMap::new());
        for (name, path) in local.files {
            let identity = identity(&name, &path)?;
            let pieces = known.get(&identity).cloned().map_or_else(|| hash_file(&path, tick), Ok)?;
            if snapshot::is_shared(&name) {
                hashes.insert(identity, pieces.clone());
            }
            files.push(StoredFile { name, pieces });
        }
        self.note(HASHES, hashes);
        let contents = Contents { format: FORMAT, rows: local.rows, files };
        self.write_checked(&seal, &contents).map(|()| contents)
    }

    /// Reads a sealed checkpoint back twice: its files against their hashes, and its rows.
    pub fn verify(&self, id: &CheckpointId, tick: Tick) -> Result<()> {
        self.check(id, tick)?;
        SnapshotReader::open(&self.path(id))?.check(tick)
    }

    fn check(&self, id: &CheckpointId, tick: Tick) -> Result<()> {
        for file in self.contents(id)?.files {
            let path = self.path(id).join(&file.name);
            let (found, expected) = (at(&path, fs::metadata(&path))?.len(), file.bytes());
            ensure!(found == expected, Corrupt, "{} has {found} bytes instead of {expected}", path.display());
            for (offset, piece) in file.placed_pieces() {
                read_piece(&path, offset, piece)?;
                tick(piece.bytes)?;
            }
        }
        Ok(())
    }

    /// Where a checkpoint waits, whole or absent, for a restore in place.
    pub fn staged(&self, id: &CheckpointId) -> PathBuf {
        self.shard.join(STAGED).join(id.as_str())
    }

    /// Stages the local copy, if all of it is sound.
    pub fn stage(&self, id: &CheckpointId, tick: Tick) -> Result<()> {
        self.check(id, tick)?;
        snapshot::link(&self.path(id), &self.staged(id))
    }

    pub fn unstage_all_but(&self, kept: &[CheckpointId]) -> Result<()> {
        let folder = self.shard.join(STAGED);
        let staged = if folder.exists() { durable::list(&folder)? } else { Vec::new() };
        let is_kept = |name: &str| kept.iter().any(|id| name.starts_with(id.as_str()));
        staged.iter().filter(|(name, _)| !is_kept(name)).try_for_each(|(_, path)| snapshot::unlink(path))
    }

    /// Notes only spare work, so any that can't be read count as none.
    pub fn recall<T: DeserializeOwned>(&self, name: &str) -> BTreeMap<String, T> {
        read_checked::<Notes<T>>(&self.shard.join(name)).map(|stored| stored.notes).unwrap_or_default()
    }

    pub fn note<T: Serialize>(&self, name: &str, notes: BTreeMap<String, T>) {
        if let Err(error) = self.write_checked(&self.shard.join(name), &Notes { format: FORMAT, notes }) {
            tracing::warn!("the next checkpoint will take longer: {error}");
        }
    }

    fn write_checked(&self, path: &Path, value: &impl Serialize) -> Result<()> {
        let _writing = self.writing.lock();
        durable::write(path, &checked_json::encode(value)?)
    }
}

fn read_checked<T: DeserializeOwned>(path: &Path) -> Result<T> {
    checked_json::decode(&at(path, fs::read(path))?, FORMAT).map_err(|error| error.within(path.display()))
}

/// RocksDB reuses names after a restore, and the file system reuses inodes. The time of creation
/// tells such files apart, and unlike that of the last change it doesn't make damage look new.
fn identity(name: &str, path: &Path) -> Result<String> {
    let metadata = at(path, fs::metadata(path))?;
    let made = at(path, metadata.created().or_else(|_| metadata.modified()))?;
    let made = made.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
    Ok(format!("{name} {} {} {made}", metadata.ino(), metadata.len()))
}

pub fn piece_of(bytes: &[u8]) -> Piece {
    Piece { hash: blake3::hash(bytes).to_string(), bytes: bytes.len() as u64 }
}

fn hash_file(path: &Path, tick: Tick) -> Result<Vec<Piece>> {
    let file = at(path, File::open(path))?;
    let hash_piece = || {
        let mut hasher = blake3::Hasher::new();
        at(path, gently(1, || hasher.update_reader(std::io::Read::take(&file, PIECE_BYTES)).map(drop)))?;
        tick(hasher.count())?;
        Ok(Piece { hash: hasher.finalize().to_string(), bytes: hasher.count() })
    };
    let count = at(path, file.metadata())?.len().div_ceil(PIECE_BYTES);
    (0..count).map(|_| hash_piece()).collect()
}

/// Gives the piece's bytes only if they match its hash.
pub fn read_piece(path: &Path, offset: u64, piece: &Piece) -> Result<Vec<u8>> {
    let mut bytes = vec![0; piece.bytes as usize];
    let whole = match at(path, File::open(path))?.read_exact_at(&mut bytes, offset) {
        Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => false,
        read => at(path, read).map(|()| true)?,
    };
    ensure!(whole && piece_of(&bytes) == *piece, Corrupt, "{} doesn't match its hash", path.display());
    Ok(bytes)
}
