//! Polls the source, and fetches and opens the version that the node should serve next. Only this
//! task changes the node's folder.

use std::sync::Arc;
use std::time::{Duration, Instant};

use embank_api::checkpoint::{CheckpointId, CheckpointManifest, LATEST, StoredFile};
use embank_api::follow::Version;
use embank_api::{Code, Error, Result, ensure};
use tokio::task::block_in_place;

use super::Shared;
use super::files::Files;
use super::rules::MOST_HELD;
use super::source::{Source, is_of};
use super::versions::Loaded;
use crate::bucket::{Bucket, Pin};
use crate::effort::{Progress, RETRY_PAUSE, aside};

const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(30);
/// An outage can't be told from keys that may only read, and each failure is logged.
const PIN_RETRY_PAUSE: Duration = Duration::from_secs(5 * 60);
const READER_CHECK_PAUSE: Duration = Duration::from_millis(10);

/// A version that couldn't be loaded. Trying again may mean a large download, so that waits.
struct Failure {
    id: CheckpointId,
    error: Error,
    at: Instant,
    pause: Duration,
}

pub struct Loader {
    shared: Arc<Shared>,
    source: Source,
    files: Arc<Files>,
    failure: Option<Failure>,
    /// The version that the bucket pin is for, and when that was tried.
    protected: Option<(CheckpointId, Instant)>,
    /// Whether a file here has failed RocksDB's checks.
    suspects_damage: bool,
}

impl Loader {
    pub fn new(shared: Arc<Shared>, source: Source, files: Files) -> Self {
        Self { shared, source, files: files.into(), failure: None, protected: None, suspects_damage: false }
    }

    pub async fn run(mut self) {
        let shared = self.shared.clone();
        if let Err(error) = self.reopen().await {
            tracing::warn!("table {} can't use its local files: {error}", shared.name());
        }
        loop {
            let pin = shared.versions.read().pin.clone();
            let error = self.step(&pin).await.err();
            {
                let mut versions = shared.versions.write();
                if let Some(error) = error.as_ref().filter(|_| error != versions.source_error) {
                    tracing::warn!("table {} can't follow its source: {error}", shared.name());
                }
                versions.source_error = error;
            }
            let _ = tokio::time::timeout(self.source.poll_pause(), shared.to_loader.notified()).await;
        }
    }

    /// Opens the versions of the last run, which needs no bucket.
    async fn reopen(&mut self) -> Result<()> {
        let mut recorded = block_in_place(|| self.files.recorded())?;
        recorded.retain(|it| is_of(self.shared.follow(), &it.table) && self.files.lacking(it).is_empty());
        let mut opened = Vec::new();
        for manifest in recorded.into_iter().rev().take(MOST_HELD) {
            let id = manifest.checkpoint.id.clone();
            match self.open(manifest.into()).await {
                Ok(loaded) => opened.insert(0, loaded),
                Err(error) => tracing::warn!("table {} can't open version {id}: {error}", self.shared.name()),
            }
        }
        // Together, so that the first choice is among all of them.
        let mut versions = self.shared.versions.write();
        opened.into_iter().for_each(|loaded| versions.hold(loaded));
        let pin = versions.pin.clone();
        versions.set_pin(pin);
        self.shared.to_switcher.notify_one();
        Ok(())
    }

    async fn step(&mut self, pin: &str) -> Result<()> {
        self.free_retired().await?;
        if pin == LATEST && self.shared.versions.read().status().loading().is_none() {
            self.protected = None;
            Pin::release(self.shared.take_bucket_pin()).await;
        }
        let (bucket, manifest) = match self.choose(pin).await {
            Ok(chosen) => chosen,
            // This node has all that it needs, but a new one would find nothing.
            Err(error) if error.code == Code::NotFound => return Err(error),
            Err(_) if self.shared.versions.read().pinned().is_some_and(|it| it.is_sound()) => return Ok(()),
            Err(error) => return Err(error),
        };
        let id = manifest.checkpoint.id.clone();
        if pin != LATEST {
            self.protect(&bucket, &manifest).await?;
        }
        if !self.aim_at(&manifest, pin) {
            return Ok(());
        }
        let earlier = self.failure.as_ref().filter(|failure| failure.id == id);
        if let Some(failure) = earlier.filter(|failure| failure.at.elapsed() < failure.pause) {
            return Err(failure.error.clone());
        }
        let pause = earlier.map_or(RETRY_PAUSE, |failure| LONGEST_RETRY_PAUSE.min(2 * failure.pause));
        let outcome = self.load(&bucket, manifest, pin).await;
        let outcome = outcome.map_err(|error| error.within(format_args!("checkpoint {id}")));
        self.failure = outcome.clone().err().map(|error| Failure { id, error, at: Instant::now(), pause });
        outcome
    }

    async fn choose(&mut self, pin: &str) -> Result<(Bucket, Arc<CheckpointManifest>)> {
        let (bucket, ids) = self.source.list().await?;
        let newest = ids.last().expect("a listing isn't empty").clone();
        if pin != LATEST {
            return Ok((bucket.clone(), self.source.resolve(&bucket, ids, pin).await?));
        }
        let me = self.shared.versions.read().status();
        let peers = if me.serves(&newest) { Vec::new() } else { self.shared.peers.statuses(true).await };
        let failed = self.failure.as_ref().map(|failure| &failure.id);
        let next = self.shared.view(&me, &peers).next(&newest, failed).clone();
        if let Some(held) = self.shared.versions.read().find(&next) {
            return Ok((bucket, held.manifest.clone()));
        }
        let manifest = match self.source.resolve(&bucket, ids.clone(), next.as_str()).await {
            // Retention has taken it. The others will join this node at the newest.
            Err(_) if next != newest => self.source.resolve(&bucket, ids, newest.as_str()).await,
            manifest => manifest,
        };
        Ok((bucket, manifest?))
    }

    /// Tells the peers where this node is going, and says whether to load that now.
    fn aim_at(&self, manifest: &CheckpointManifest, pin: &str) -> bool {
        let mut versions = self.shared.versions.write();
        if versions.pin != pin {
            return false;
        }
        let target = Some(Version::of(&manifest.checkpoint));
        if std::mem::replace(&mut versions.target, target) != versions.target {
            self.shared.to_switcher.notify_one();
        }
        let has_room = versions.held.len() + versions.retired.len() < MOST_HELD;
        has_room && !versions.find(&manifest.checkpoint.id).is_some_and(|loaded| loaded.is_sound())
    }

    async fn load(&mut self, bucket: &Bucket, manifest: Arc<CheckpointManifest>, pin: &str) -> Result<()> {
        let (theirs, ours) = (manifest.layout.dimension, self.shared.config.table.spec.dimension);
        ensure!(theirs == ours, InvalidConfig, "it has dimension {theirs}, but this table has {ours}");
        self.tidy(Some(manifest.clone())).await?;
        if self.suspects_damage || !self.shared.versions.read().held.iter().all(|loaded| loaded.is_sound()) {
            let (files, manifest) = (self.files.clone(), manifest.clone());
            Progress::default().aside(move |tick| files.remove_damaged(&manifest, tick)).await?;
            self.suspects_damage = false;
        }
        // It stays until the switch, since slower peers need the same checkpoint.
        self.protect(bucket, &manifest).await?;
        tokio::select! {
            fetched = self.fetch(bucket, &manifest) => fetched?,
            // A roll-back mustn't wait for the download of what it is meant to avoid.
            () = self.shared.pin_leaves(pin) => return self.tidy(None).await,
        }
        let loaded = self.open(manifest).await?;
        tracing::info!("table {} has loaded version {}", self.shared.name(), loaded.id());
        let mut versions = self.shared.versions.write();
        versions.hold(loaded);
        versions.source_error = None;
        self.shared.to_switcher.notify_one();
        Ok(())
    }

    async fn protect(&mut self, bucket: &Bucket, manifest: &CheckpointManifest) -> Result<()> {
        let id = &manifest.checkpoint.id;
        let has_pin = self.shared.bucket_pin.lock().is_some();
        let is_done =
            |(last, at): &(CheckpointId, Instant)| last == id && (has_pin || at.elapsed() < PIN_RETRY_PAUSE);
        if !self.protected.as_ref().is_some_and(is_done) {
            let pin = bucket.pin(manifest).await?;
            let earlier = std::mem::replace(&mut *self.shared.bucket_pin.lock(), pin);
            self.protected = Some((id.clone(), Instant::now()));
            Pin::release(earlier).await;
        }
        Ok(())
    }

    async fn fetch(&self, bucket: &Bucket, manifest: &CheckpointManifest) -> Result<()> {
        let (lacking, progress) = (block_in_place(|| self.files.lacking(manifest)), Progress::default());
        progress.expect(StoredFile::total_bytes(&lacking));
        {
            let mut versions = self.shared.versions.write();
            versions.earlier_bytes +=
                std::mem::replace(&mut versions.progress, progress.clone()).done_bytes();
        }
        self.files.download(lacking, bucket, &progress).await
    }

    async fn open(&mut self, manifest: Arc<CheckpointManifest>) -> Result<Loaded> {
        let (shared, files) = (self.shared.clone(), self.files.clone());
        let opened = aside(move || {
            let previous = shared.versions.read().held.last().cloned();
            let (config, own) = (&shared.config, shared.peers.own.clone());
            files.open(&manifest, |parts| {
                Loaded::open(config, own, manifest.clone(), parts, previous.as_deref())
            })
        });
        opened.await.inspect_err(|error| self.suspects_damage |= error.code == Code::Corrupt)
    }

    async fn free_retired(&self) -> Result<()> {
        let retired = std::mem::take(&mut self.shared.versions.write().retired);
        if retired.is_empty() {
            return Ok(());
        }
        while retired.iter().any(|loaded| Arc::strong_count(loaded) > 1) {
            tokio::time::sleep(READER_CHECK_PAUSE).await;
        }
        block_in_place(|| drop(retired));
        self.tidy(None).await
    }

    /// Frees the disk of all but the held versions and the next.
    async fn tidy(&self, next: Option<Arc<CheckpointManifest>>) -> Result<()> {
        let held = Vec::from_iter(self.shared.versions.read().held.iter().map(|it| it.manifest.clone()));
        let files = self.files.clone();
        aside(move || files.keep_only(&Vec::from_iter(held.into_iter().chain(next)))).await
    }
}
