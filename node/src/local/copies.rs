//! One shard's part of each checkpoint, on its disk and in the bucket.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use embank_api::checkpoint::{CheckpointId, CheckpointManifest, RowsQuery, StoredFile};
use embank_api::request::Import;
use embank_api::status::{Transfer, Work};
use embank_api::{Code, Error, Result, ensure};
use embank_engine::{Shelf, SnapshotReader, Stamp, durable};
use parking_lot::Mutex;
use tokio::task::block_in_place;

use crate::bucket::{Bucket, Tags, Uploaded};
use crate::effort::{Progress, patiently};
use crate::place::Membership;

const TAGS: &str = "uploaded.json";
/// How long a checkpoint stays open after a chunk of it was read.
const READER_LIFETIME: Duration = Duration::from_secs(5 * 60);
const MOST_READERS: usize = 2;

pub struct Copies {
    stamp: Stamp,
    pub shelf: Shelf,
    scratch: PathBuf,
    /// The bucket in the spec, and the table's folder in it, which is known once the shards have met.
    store: Option<Bucket>,
    bucket: OnceLock<Bucket>,
    tags: Tags,
    work: Mutex<Vec<(Work, Progress)>>,
    readers: tokio::sync::Mutex<Vec<OpenReader>>,
}

/// The task owns the reader, and lets go of it after a while.
struct OpenReader {
    id: CheckpointId,
    reader: Weak<SnapshotReader>,
    _owner: tokio::task::JoinSet<()>,
}

impl Copies {
    pub fn new(stamp: Stamp, shelf: Shelf, scratch: PathBuf, store: Option<Bucket>) -> Self {
        let (tags, bucket) = (Mutex::new(shelf.recall(TAGS)), OnceLock::new());
        Self {
            stamp,
            shelf,
            scratch,
            store,
            bucket,
            tags,
            work: Mutex::default(),
            readers: Default::default(),
        }
    }

    pub fn belong_to(&self, membership: &Membership, first_birth: u64) {
        if let Some(store) = &self.store {
            self.bucket.get_or_init(|| store.for_table(&membership.in_bucket(first_birth)));
        }
    }

    fn bucket(&self) -> Result<&Bucket> {
        ensure!(self.store.is_some(), InvalidConfig, "this shard's manifest has no objectStore");
        self.bucket.get().ok_or_else(|| Code::Unavailable.error("the shards haven't met"))
    }

    fn begin(&self, work: Work, bytes: u64) -> Progress {
        let progress = Progress::default();
        progress.expect(bytes);
        let mut all = self.work.lock();
        all.retain(|(_, progress)| !progress.has_ended());
        all.push((work, progress.clone()));
        progress
    }

    pub fn transfers(&self) -> Vec<Transfer> {
        let report = |(work, progress): &(Work, Progress)| Transfer {
            shard: self.stamp.shard(),
            work: *work,
            done_bytes: progress.done_bytes(),
            total_bytes: progress.total_bytes(),
        };
        self.work.lock().iter().filter(|(_, progress)| !progress.has_ended()).map(report).collect()
    }

    fn local_files(&self, id: &CheckpointId) -> Result<Vec<StoredFile>> {
        block_in_place(|| Ok(self.shelf.contents(id)?.files))
    }

    async fn manifest(&self, id: &CheckpointId) -> Result<CheckpointManifest> {
        let bucket = self.bucket()?;
        patiently(|| bucket.manifest(id)).await
    }

    /// Makes `to` this shard's snapshot of a checkpoint, which may be from before a move.
    async fn download(&self, manifest: &CheckpointManifest, to: &Path, progress: &Progress) -> Result<()> {
        let (bucket, stamp) = (self.bucket()?, self.stamp.clone());
        if manifest.shards.len() == stamp.shards() as usize {
            let files = &manifest.shards[stamp.shard() as usize];
            progress.expect(StoredFile::total_bytes(files));
            return bucket.download(files, to, progress).await;
        }
        let (folder, to) = (to.with_added_extension("parts"), to.to_owned());
        block_in_place(|| durable::remove(&folder))?;
        let parts = bucket.download_parts(manifest, &stamp, &folder, progress).await?;
        // In place, so that it can't outlast the lock of a caller that hangs up.
        block_in_place(|| stamp.assemble(&parts, &to, &|_| Ok(())).and(durable::remove(&folder)))
    }

    fn save_tags(&self) {
        let tags = self.tags.lock().clone();
        block_in_place(|| self.shelf.note(TAGS, tags));
    }

    pub async fn upload(&self, id: &CheckpointId) -> Result<Uploaded> {
        let gone = |error: Error| {
            if error.code == Code::NotFound { Code::Corrupt.error(error.message) } else { error }
        };
        let (bucket, files) = (self.bucket()?, self.local_files(id).map_err(gone)?);
        let progress = self.begin(Work::Upload, StoredFile::total_bytes(&files));
        let outcome = bucket.upload(&self.shelf.path(id), files, &self.tags, &progress).await;
        if let Ok(Uploaded { files, .. }) = &outcome {
            let current: HashSet<_> = files.iter().flat_map(|file| &file.pieces).map(|it| &it.hash).collect();
            self.tags.lock().retain(|hash, _| current.contains(hash));
        }
        self.save_tags();
        outcome
    }

    /// From the local copy if that is sound, and else from the bucket.
    pub async fn stage(&self, id: &CheckpointId) -> Result<()> {
        let from_disk = async {
            let progress = self.begin(Work::Restore, StoredFile::total_bytes(&self.local_files(id)?));
            let (shelf, id) = (self.shelf.clone(), id.clone());
            progress.aside(move |tick| shelf.stage(&id, tick)).await
        };
        match from_disk.await {
            Err(error) if self.store.is_some() => {
                if error.code != Code::NotFound {
                    tracing::warn!("checkpoint {id} comes from the bucket instead: {error}");
                }
                let manifest = self.manifest(id).await.map_err(|other| match other.code {
                    Code::NotFound if error.code != Code::NotFound => error,
                    _ => other,
                })?;
                let progress = self.begin(Work::Restore, 0);
                self.distrust_after(self.download(&manifest, &self.shelf.staged(id), &progress).await)
            }
            outcome => outcome,
        }
    }

    /// Damage that left an ETag as it was may be anywhere, so the next upload reads every piece back.
    fn distrust_after<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| {
            if error.code == Code::Corrupt {
                self.tags.lock().clear();
                self.save_tags();
            }
        })
    }

    /// Gives the bytes of the local copy and of the bucket's.
    pub async fn verify(&self, id: &CheckpointId, local: bool, uploaded: bool) -> Result<(u64, u64)> {
        // A shard that came back from the bucket has none of its earlier local copies.
        let local = local && (!uploaded || self.shelf.path(id).exists());
        let local_bytes = if local { StoredFile::total_bytes(&self.local_files(id)?) } else { 0 };
        // One from before a move has another number of parts, which the shards deal out.
        let parts = if uploaded { self.manifest(id).await?.shards } else { Vec::new() };
        let own = parts.into_iter().skip(self.stamp.shard() as usize).step_by(self.stamp.shards() as usize);
        let files: Vec<_> = own.flatten().collect();
        let progress = self.begin(Work::Verify, 2 * local_bytes + StoredFile::total_bytes(&files));
        let bucket_bytes =
            if uploaded { self.distrust_after(self.bucket()?.check(&files, &progress).await)? } else { 0 };
        if local {
            let (shelf, id) = (self.shelf.clone(), id.clone());
            progress.aside(move |tick| shelf.verify(&id, tick)).await?;
        }
        Ok((local_bytes, bucket_bytes))
    }

    pub async fn rows(&self, id: &CheckpointId, query: &RowsQuery) -> Result<Import<'static>> {
        let reader = self.reader(id).await?;
        let rows = block_in_place(|| reader.rows(query))?;
        if rows.ids.is_empty() {
            self.readers.lock().await.retain(|open| open.id != *id);
        }
        Ok(rows)
    }

    async fn reader(&self, id: &CheckpointId) -> Result<Arc<SnapshotReader>> {
        let mut readers = self.readers.lock().await;
        let open = readers.extract_if(.., |open| open.id == *id).next();
        let reader = match open.as_ref().and_then(|open| open.reader.upgrade()) {
            Some(reader) => reader,
            None => Arc::new(self.open_reader(id).await?),
        };
        let (mut owner, owned) = (tokio::task::JoinSet::new(), reader.clone());
        owner.spawn(async move {
            tokio::time::sleep(READER_LIFETIME).await;
            drop(owned);
        });
        readers.insert(0, OpenReader { id: id.clone(), reader: Arc::downgrade(&reader), _owner: owner });
        readers.truncate(MOST_READERS);
        Ok(reader)
    }

    async fn open_reader(&self, id: &CheckpointId) -> Result<SnapshotReader> {
        let local = self.shelf.path(id);
        if local.exists() || self.store.is_none() {
            return block_in_place(|| SnapshotReader::open(&local));
        }
        let (manifest, folder) = (self.manifest(id).await?, self.scratch.join(id.as_str()));
        block_in_place(|| durable::remove(&self.scratch))?;
        self.download(&manifest, &folder, &Progress::default()).await?;
        block_in_place(|| {
            let reader = SnapshotReader::open(&folder);
            durable::remove(&self.scratch).and(reader)
        })
    }
}
