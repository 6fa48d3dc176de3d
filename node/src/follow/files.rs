//! A serving node's folder:
//!
//! ```text
//! <data>/<table>/serving[-<node>]/
//!     lock
//!     files/<hash>/data     a file of the source, whole or absent, and shared by the versions that have it
//!     versions/<id>.json    the manifest of a version that was opened, written after its files
//!     links/<shard>/        the files under their own names, while a version is being opened
//! ```
//!
//! All of it is a copy of the bucket, so whatever is damaged or half made can simply be removed.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, TryLockError};
use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;
use std::sync::Arc;

use embank_api::checkpoint::{CheckpointManifest, MANIFEST_FORMAT, StoredFile};
use embank_api::{Code, Result};
use embank_engine::durable::{self, at};
use embank_engine::{Tick, checked_json, piece_of, read_piece};
use futures::{StreamExt, TryStreamExt, stream};

use crate::bucket::Bucket;
use crate::effort::Progress;

const DATA: &str = "data";
/// Most files are one small piece.
const FILES_AT_ONCE: usize = 4;

pub struct Files {
    path: PathBuf,
    /// The shards that this node runs, and how many the table has.
    own: Range<u32>,
    shards: u32,
    lock: File,
}

impl Drop for Files {
    /// Closing the file isn't enough while a forked child still has it open.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

/// By its contents, since RocksDB uses a name again after a restore.
fn name_of(file: &StoredFile) -> String {
    piece_of(String::from_iter(file.pieces.iter().map(|piece| piece.hash.as_str())).as_bytes()).hash
}

impl Files {
    pub fn lock(path: PathBuf, own: Range<u32>, shards: u32) -> Result<Self> {
        ["files", "versions"].iter().try_for_each(|name| durable::create_folder(&path.join(name)))?;
        let lock = at(&path, File::create(path.join("lock")))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, own, shards, lock }),
            Err(TryLockError::Error(error)) => at(&path, Err(error)),
            Err(TryLockError::WouldBlock) => Err(Code::Conflict
                .error(format!("{} is already open, here or in another process", path.display()))),
        }
    }

    /// The source's shards whose keys overlap this node's.
    fn sources(&self, manifest: &CheckpointManifest) -> RangeInclusive<usize> {
        let of = |shard| manifest.sources(shard, self.shards);
        *of(self.own.start).start()..=*of(self.own.end - 1).end()
    }

    /// The files that this node needs of a version, by their folders here.
    fn needed<'a>(&self, manifest: &'a CheckpointManifest) -> BTreeMap<PathBuf, &'a StoredFile> {
        manifest.shards[self.sources(manifest)]
            .iter()
            .flatten()
            .map(|file| (self.folder_of(file), file))
            .collect()
    }

    fn folder_of(&self, file: &StoredFile) -> PathBuf {
        self.path.join("files").join(name_of(file))
    }

    fn record_of(&self, manifest: &CheckpointManifest) -> PathBuf {
        self.path.join("versions").join(format!("{}.json", manifest.checkpoint.id))
    }

    /// What isn't here yet of a version.
    pub fn lacking(&self, manifest: &CheckpointManifest) -> Vec<StoredFile> {
        let lacking = self.needed(manifest).into_iter().filter(|(folder, _)| !folder.join(DATA).exists());
        lacking.map(|(_, file)| StoredFile { name: DATA.into(), ..file.clone() }).collect()
    }

    /// Each file that arrives stays, so an interrupted download goes on from there.
    pub async fn download(
        &self,
        lacking: Vec<StoredFile>,
        bucket: &Bucket,
        progress: &Progress,
    ) -> Result<()> {
        let download = |file| async move {
            let folder = self.folder_of(&file);
            bucket.download(&[file], &folder, progress).await
        };
        stream::iter(lacking).map(download).buffer_unordered(FILES_AT_ONCE).try_collect().await
    }

    /// Shows `open` a snapshot folder for each source shard, and records the version if it succeeds.
    pub fn open<T>(
        &self,
        manifest: &CheckpointManifest,
        open: impl FnOnce(&[PathBuf]) -> Result<T>,
    ) -> Result<T> {
        let (links, mut parts) = (self.path.join("links"), Vec::new());
        durable::remove(&links)?;
        for source in self.sources(manifest) {
            let part = links.join(source.to_string());
            at(&part, fs::create_dir_all(&part))?;
            for file in &manifest.shards[source] {
                let stored = self.folder_of(file).join(DATA);
                at(&stored, fs::hard_link(&stored, part.join(&file.name)))?;
            }
            parts.push(part);
        }
        let opened = open(&parts);
        durable::remove(&links)?;
        // A restart on a full disk finds its versions recorded, and can serve them.
        if opened.is_ok() && !self.record_of(manifest).exists() {
            durable::write(&self.record_of(manifest), &checked_json::encode(manifest)?)?;
        }
        opened
    }

    /// The versions that were open when the node last ran, oldest first.
    pub fn recorded(&self) -> Result<Vec<CheckpointManifest>> {
        let mut manifests = Vec::new();
        for (name, path) in durable::list(&self.path.join("versions"))? {
            let manifest = at(&path, fs::read(&path)).and_then(|bytes| {
                let manifest: CheckpointManifest = checked_json::decode(&bytes, MANIFEST_FORMAT)?;
                manifest.validate().map(|()| manifest)
            });
            match manifest {
                Ok(manifest) if name.ends_with(".json") => manifests.push(manifest),
                Ok(_) => {}
                Err(error) => {
                    tracing::warn!("{} is removed: {error}", path.display());
                    durable::remove(&path)?;
                }
            }
        }
        Ok(manifests)
    }

    /// Removes what none of these versions needs, and what a kill left half made.
    pub fn keep_only(&self, manifests: &[Arc<CheckpointManifest>]) -> Result<()> {
        let files = manifests.iter().flat_map(|manifest| self.needed(manifest).into_keys());
        let mut kept: HashSet<_> = files.filter(|folder| folder.join(DATA).exists()).collect();
        kept.extend(manifests.iter().map(|manifest| self.record_of(manifest)));
        for name in ["versions", "files"] {
            let all = durable::list(&self.path.join(name))?;
            all.iter()
                .filter(|(_, path)| !kept.contains(path))
                .try_for_each(|(_, path)| durable::remove(path))?;
        }
        Ok(())
    }

    /// Reads a version's files back, and removes those that don't match their hashes.
    pub fn remove_damaged(&self, manifest: &CheckpointManifest, tick: Tick) -> Result<()> {
        for (folder, file) in self.needed(manifest).into_iter().filter(|(folder, _)| folder.exists()) {
            let path = folder.join(DATA);
            for (offset, piece) in file.placed_pieces() {
                tick(piece.bytes)?;
                if let Err(error) = read_piece(&path, offset, piece) {
                    tracing::warn!("{error}, so it is fetched again");
                    durable::remove(&folder)?;
                    break;
                }
            }
        }
        Ok(())
    }
}
