//! Moves a checkpoint's pieces between a folder and the bucket, in bounded memory.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use embank_api::checkpoint::{Piece, StoredFile};
use embank_api::spec::ByteSize;
use embank_api::{Code, Result, ensure};
use embank_engine::durable::{self, at};
use embank_engine::{gently, piece_of, read_piece};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::block_in_place;
use tokio::time::Instant;

use super::{Bucket, fail_point};
use crate::effort::{Progress, aside, patiently};

const PIECES_IN_MEMORY: usize = 4;
/// Most pieces only need to be looked for.
const PIECES_AT_ONCE: usize = 16;
/// Signing, encrypting and sending a piece, or syncing it to a folder, cost far more than reading it.
const SENDING_WEIGHT: u32 = 16;
/// After this an upload no longer gives way to writers, so that a large one meets its deadline.
const GENTLE_TIME: Duration = Duration::from_secs(5 * 60);

/// The ETag that each piece had when it was known to be sound, by its hash. A piece with another
/// may have been overwritten, whatever its name and size say.
pub type Tags = Mutex<BTreeMap<String, String>>;

#[derive(Serialize, Deserialize)]
pub struct Uploaded {
    pub files: Vec<StoredFile>,
    pub sent_bytes: u64,
}

/// The bounds that a table's shards in one process share.
pub(super) struct Traffic {
    memory: Semaphore,
    upload_rate: Option<ByteSize>,
    /// When the pieces so far will have been paid for at that rate.
    paid_until: Mutex<Instant>,
    sent_bytes: AtomicU64,
}

impl Traffic {
    pub fn new(upload_rate: Option<ByteSize>) -> Self {
        let (memory, paid_until) = (Semaphore::new(PIECES_IN_MEMORY), Mutex::new(Instant::now()));
        Self { memory, upload_rate, paid_until, sent_bytes: 0.into() }
    }

    async fn room(&self) -> SemaphorePermit<'_> {
        self.memory.acquire().await.expect("it is never closed")
    }

    async fn pace(&self, bytes: u64) {
        let Some(rate) = self.upload_rate else { return };
        let until = {
            let mut paid_until = self.paid_until.lock();
            *paid_until =
                Instant::now().max(*paid_until) + Duration::from_secs_f64(bytes as f64 / rate.0 as f64);
            *paid_until
        };
        tokio::time::sleep_until(until).await;
    }
}

/// Runs `work` on some pieces at a time, and adds up its answers.
async fn each_piece<'a, F: Future<Output = Result<u64>>>(
    files: &'a [StoredFile],
    progress: &Progress,
    work: impl Fn(&'a StoredFile, u64, &'a Piece) -> F,
) -> Result<u64> {
    let mut jobs = Vec::new();
    for file in files {
        jobs.extend(file.placed_pieces().map(|(offset, piece)| (file, offset, piece)));
    }
    let run = |index: usize| {
        let (file, offset, piece) = jobs[index];
        let job = work(file, offset, piece);
        async move { job.await.inspect(|_| progress.advance(piece.bytes)) }
    };
    let answers = stream::iter(0..jobs.len()).map(run).buffer_unordered(PIECES_AT_ONCE);
    answers.try_fold(0, |sum, answer| async move { Ok(sum + answer) }).await
}

impl Bucket {
    /// Since this process started.
    pub fn sent_bytes(&self) -> u64 {
        self.traffic.sent_bytes.load(Relaxed)
    }

    pub(super) fn piece_url(&self, piece: &Piece) -> String {
        format!("{}/files/{}", self.url, piece.hash)
    }

    /// Sends the pieces that the bucket lacks or has damaged.
    pub async fn upload(
        &self,
        folder: &Path,
        files: Vec<StoredFile>,
        tags: &Tags,
        progress: &Progress,
    ) -> Result<Uploaded> {
        let start = Instant::now();
        let upload = |file: &StoredFile, offset, piece| {
            self.upload_piece(folder.join(&file.name), offset, piece, tags, start.elapsed() < GENTLE_TIME)
        };
        let sent_bytes = each_piece(&files, progress, upload).await?;
        Ok(Uploaded { files, sent_bytes })
    }

    async fn upload_piece(
        &self,
        path: PathBuf,
        offset: u64,
        piece: &Piece,
        tags: &Tags,
        is_gentle: bool,
    ) -> Result<u64> {
        let object = self.path("files", &piece.hash);
        let stored = self.found(self.store.head(&object).await)?.filter(|stored| stored.size == piece.bytes);
        let tag = stored.as_ref().and_then(|stored| stored.e_tag.as_ref());
        if tag.is_some() && tag == tags.lock().get(&piece.hash) {
            return Ok(0);
        }
        let _room = self.traffic.room().await;
        let remember = |tag: Option<String>| tags.lock().extend(tag.map(|tag| (piece.hash.clone(), tag)));
        if stored.is_some() {
            match self.fetch(piece).await {
                Ok((_, tag)) => {
                    remember(tag);
                    return Ok(0);
                }
                Err(error) if error.code == Code::Corrupt => tracing::warn!("{error}, so it is sent again"),
                Err(error) => return Err(error),
            }
        }
        self.traffic.pace(piece.bytes).await;
        let wanted = piece.clone();
        let read = move || read_piece(&path, offset, &wanted);
        let bytes = aside(move || if is_gentle { gently(SENDING_WEIGHT, read) } else { read() }).await?;
        fail_point("put", &object)?;
        remember(self.reached(self.store.put(&object, bytes.into()).await)?.e_tag);
        self.traffic.sent_bytes.fetch_add(piece.bytes, Relaxed);
        Ok(piece.bytes)
    }

    /// Gives a piece and its ETag, only if it matches its hash.
    async fn fetch(&self, piece: &Piece) -> Result<(Bytes, Option<String>)> {
        let (object, url) = (self.path("files", &piece.hash), self.piece_url(piece));
        fail_point("get", &object)?;
        let reply = self.found(self.store.get(&object).await)?;
        let reply = reply.ok_or_else(|| Code::Corrupt.error(format!("{url} is missing")))?;
        let (size, tag) = (reply.meta.size, reply.meta.e_tag.clone());
        ensure!(size == piece.bytes, Corrupt, "{url} has {size} bytes instead of {}", piece.bytes);
        let bytes = self.reached(reply.bytes().await)?;
        let hashed = bytes.clone();
        ensure!(
            aside(move || Ok(piece_of(&hashed))).await? == *piece,
            Corrupt,
            "{url} doesn't match its hash"
        );
        Ok((bytes, tag))
    }

    /// Makes `folder` a durable copy of a shard's files, whole or absent.
    pub async fn download(&self, files: &[StoredFile], folder: &Path, progress: &Progress) -> Result<()> {
        let draft = &folder.with_added_extension("new");
        let paths = || files.iter().map(|file| draft.join(&file.name));
        block_in_place(|| {
            durable::remove(draft)?;
            durable::create_folder(draft)?;
            paths().try_for_each(|path| at(&path, File::create(&path)).map(drop))
        })?;
        let download =
            |file: &StoredFile, offset, piece| self.download_piece(draft.join(&file.name), offset, piece);
        let outcome = each_piece(files, progress, download).await;
        block_in_place(|| {
            let finished = outcome.and_then(|_| {
                paths().try_for_each(|path| durable::sync(&path))?;
                durable::sync(draft)?;
                durable::rename(draft, folder)
            });
            finished.inspect_err(|_| drop(durable::remove(draft)))
        })
    }

    async fn download_piece(&self, path: PathBuf, offset: u64, piece: &Piece) -> Result<u64> {
        let _room = self.traffic.room().await;
        let (bytes, _) = patiently(|| self.fetch(piece)).await?;
        // Opened here, so that a write which outlives an interrupted download can't reach the next.
        let file = at(&path, OpenOptions::new().write(true).open(&path))?;
        aside(move || at(&path, file.write_all_at(&bytes, offset)).map(|()| bytes.len() as u64)).await
    }

    /// Reads every piece back, and counts the bytes.
    pub async fn check(&self, files: &[StoredFile], progress: &Progress) -> Result<u64> {
        each_piece(files, progress, |_, _, piece| async move {
            let _room = self.traffic.room().await;
            patiently(|| self.fetch(piece)).await.map(|_| piece.bytes)
        })
        .await
    }
}
