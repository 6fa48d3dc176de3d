//! Takes a table's checkpoints, on shard 0's node.
//!
//! A request has every shard cut, and is answered. One task then does the slow work, a checkpoint
//! at a time: it waits for the shards' files, has them uploaded, writes the manifest and applies
//! retention. It works from the catalog, so a restart takes up what was unfinished.

mod catalog;
mod schedule;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use embank_api::checkpoint::{
    self, Checkpoint, CheckpointId, CheckpointManifest, CheckpointRequest, CheckpointState, MANIFEST_FORMAT,
};
use embank_api::{Code, Context, Result, ensure, spec};
use embank_client::route::Guards;
use embank_engine::{Shard, durable};
use jiff::{SignedDuration, Timestamp};
use tokio::sync::{Mutex, Notify, watch};
use tokio::task::{JoinSet, block_in_place};

use crate::bucket::Bucket;
use crate::place::{Order, Size};
use crate::shards::Shards;
use catalog::{Catalog, Entry};

/// Each one pins files on every shard until it is uploaded.
const MAX_UNFINISHED: usize = 8;
/// How long a shard or the bucket may stay away before a checkpoint fails.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const CLEANUP_RETRY_PAUSE: Duration = Duration::from_secs(30);

pub struct Coordinator {
    shards: Arc<Shards>,
    policy: spec::Checkpoints,
    bucket: Option<Bucket>,
    path: PathBuf,
    catalog: watch::Sender<Catalog>,
    saving: parking_lot::Mutex<()>,
    /// Held from listing a checkpoint until every shard has cut it.
    cutting: Mutex<()>,
    /// Held for an upload or a clean-up, which must not overlap.
    transferring: Mutex<()>,
    work: Notify,
    tasks: parking_lot::Mutex<JoinSet<()>>,
}

impl Coordinator {
    pub fn start(
        shards: Arc<Shards>,
        policy: spec::Checkpoints,
        bucket: Option<Bucket>,
        folder: &Path,
    ) -> Result<Arc<Self>> {
        let path = folder.join("checkpoints.json");
        let catalog =
            if path.exists() { durable::read_json(&path, catalog::FORMAT)? } else { Catalog::default() };
        let schedule = policy.parse_schedule()?;
        let coordinator = Arc::new(Self {
            shards,
            policy,
            bucket,
            path,
            catalog: watch::Sender::new(catalog),
            saving: Default::default(),
            cutting: Mutex::new(()),
            transferring: Mutex::new(()),
            work: Notify::new(),
            tasks: Default::default(),
        });
        // A schedule that is new has no run to make up.
        let first_due =
            |known: Option<Timestamp>| schedule.as_ref().map(|_| known.unwrap_or_else(Timestamp::now));
        coordinator.edit(|catalog| catalog.scheduled_until = first_due(catalog.scheduled_until))?;
        let mut tasks = coordinator.tasks.lock();
        tasks.spawn(coordinator.clone().run());
        if let Some(schedule) = schedule {
            tasks.spawn(coordinator.clone().follow(schedule));
        }
        drop(tasks);
        Ok(coordinator)
    }

    pub async fn stop(&self) {
        let mut tasks = std::mem::take(&mut *self.tasks.lock());
        tasks.shutdown().await;
        // A cut that was asked for gets a moment to end, but a silent peer mustn't keep the shards open.
        let _ = tokio::time::timeout(RETRY_PAUSE, self.cutting.lock()).await;
    }

    /// Others see a change only once it is durable.
    fn edit<T>(&self, change: impl FnOnce(&mut Catalog) -> T) -> Result<T> {
        block_in_place(|| {
            let _saving = self.saving.lock();
            let mut catalog = self.catalog.borrow().clone();
            let result = change(&mut catalog);
            if catalog != *self.catalog.borrow() {
                durable::write_json(&self.path, &catalog)?;
                self.catalog.send_replace(catalog);
            }
            Ok(result)
        })
    }

    pub fn list(&self) -> Vec<Checkpoint> {
        self.catalog.borrow().checkpoints().cloned().collect()
    }

    pub async fn create(
        self: &Arc<Self>,
        request: &CheckpointRequest,
        wait: bool,
        guards: Guards<'_>,
    ) -> Result<Checkpoint> {
        request.validate()?;
        let (this, request, retry_key) = (self.clone(), request.clone(), guards.retry_key.map(String::from));
        let epoch = guards.epoch;
        let mut changes = self.catalog.subscribe();
        // A task of its own, so that a caller who hangs up doesn't leave some shards cut.
        let cutting = tokio::spawn(async move { this.cut(request, retry_key, epoch).await });
        let cut = cutting.await.or_code(Code::Internal, "taking a checkpoint")??;
        if !wait {
            return Ok(cut);
        }
        let ended =
            changes.wait_for(|catalog| catalog.get(&cut.id).is_none_or(|now| now.state.is_final())).await;
        let ended = ended.or_code(Code::Internal, "waiting for a checkpoint")?.get(&cut.id).cloned();
        ended.ok_or_else(|| Code::NotFound.error(format!("checkpoint {} has already been removed", cut.id)))
    }

    async fn cut(
        &self,
        request: CheckpointRequest,
        retry_key: Option<String>,
        epoch: Option<u64>,
    ) -> Result<Checkpoint> {
        let _cutting = self.cutting.lock().await;
        let catalog = self.catalog.borrow().clone();
        if let Some(entry) =
            catalog.entries.iter().find(|entry| retry_key.is_some() && entry.retry_key == retry_key)
        {
            let same = entry.checkpoint.name == request.name && entry.checkpoint.step == request.step;
            ensure!(same, KeyReused, "this idempotency key was used for a different checkpoint");
            return Ok(entry.checkpoint.clone());
        }
        if let Some(name) = &request.name {
            let mut standing = catalog.checkpoints().filter(|other| other.state != CheckpointState::Failed);
            ensure!(
                standing.all(|other| other.name != request.name),
                Conflict,
                "a checkpoint is already named {name:?}"
            );
        }
        let unfinished = catalog.unfinished().count();
        ensure!(
            unfinished < MAX_UNFINISHED,
            Busy,
            "{unfinished} checkpoints are still being written or uploaded"
        );
        // While a shard is away, retries shouldn't make the others cut for nothing.
        self.shards.statuses().await?;
        self.shards.epoch().admit(epoch)?;

        let created_at = Timestamp::now().max(catalog.last_created + SignedDuration::from_millis(1));
        let CheckpointRequest { step, name } = request;
        let (id, state) = (CheckpointId::at(created_at), CheckpointState::Pending);
        let checkpoint = Checkpoint {
            id,
            state,
            name,
            step,
            created_at,
            rows: None,
            bytes: None,
            local: false,
            url: None,
            error: None,
        };
        self.edit(|catalog| {
            catalog.last_created = created_at;
            catalog.entries.push(Entry { checkpoint: checkpoint.clone(), retry_key: None });
        })?;
        let outcome = self.shards.ask_all::<()>(Order::Cut(checkpoint.id.clone(), epoch)).await;
        // The key is recorded only now, so that a retry never finds a cut that was left halfway.
        let recorded = self.edit(|catalog| match (&outcome, catalog.entries.last_mut()) {
            (Ok(_), Some(entry)) => entry.retry_key = retry_key,
            _ => catalog.forget(&checkpoint.id),
        });
        self.work.notify_one();
        outcome.and(recorded).map(|()| checkpoint)
    }

    /// Takes an id or a name.
    pub async fn delete(&self, wanted: &str) -> Result<()> {
        let _transferring = self.transferring.lock().await;
        let Checkpoint { id, state, .. } = checkpoint::select(&self.list(), wanted)?.clone();
        ensure!(state.is_final(), Conflict, "checkpoint {id} is {state}; delete it once it has ended");
        self.edit(|catalog| catalog.forget(&id))?;
        self.work.notify_one();
        // It is no longer listed, so a retry would find nothing. The background task tries again.
        let _ = self.remove_unwanted().await;
        Ok(())
    }

    async fn run(self: Arc<Self>) {
        loop {
            match self.step().await {
                Ok(true) => {}
                Ok(false) => self.work.notified().await,
                Err(error) => {
                    tracing::warn!(
                        "tidying the checkpoints of {}: {error}",
                        self.shards.membership.table.name
                    );
                    let _ = tokio::time::timeout(CLEANUP_RETRY_PAUSE, self.work.notified()).await;
                }
            }
        }
    }

    /// Finishes the oldest unfinished checkpoint, and tells whether there was one.
    async fn step(&self) -> Result<bool> {
        let next = {
            let _cutting = self.cutting.lock().await;
            self.catalog.borrow().unfinished().next().cloned()
        };
        let _transferring = self.transferring.lock().await;
        let Some(mut checkpoint) = next else { return self.remove_unwanted().await.map(|()| false) };
        let table = &self.shards.membership.table.name;
        match self.finish(&mut checkpoint).await {
            Ok(()) => tracing::info!("checkpoint {} of {table} is complete", checkpoint.id),
            Err(error) => {
                tracing::error!("checkpoint {} of {table} failed: {error}", checkpoint.id);
                (checkpoint.state, checkpoint.error) = (CheckpointState::Failed, Some(error.message));
            }
        }
        self.edit(|catalog| {
            if checkpoint.rows.is_none() {
                catalog.unwanted_local.push(checkpoint.id.clone());
            }
            catalog.replace(&checkpoint);
            catalog.apply_retention(&self.policy);
        })?;
        // A failure here is reported once no checkpoint is waiting.
        let _ = self.remove_unwanted().await;
        Ok(true)
    }

    async fn finish(&self, checkpoint: &mut Checkpoint) -> Result<()> {
        let id = checkpoint.id.clone();
        let sizes: Vec<Size> = patiently(|| self.shards.ask_all(Order::Finish(id.clone()))).await?;
        checkpoint.rows = Some(sizes.iter().map(|size| size.rows).sum());
        checkpoint.bytes = Some(sizes.iter().map(|size| size.bytes).sum());
        checkpoint.local = true;
        if let Some(bucket) = &self.bucket {
            checkpoint.state = CheckpointState::Local;
            self.edit(|catalog| catalog.replace(checkpoint))?;
            let shards = patiently(|| self.shards.ask_all(Order::Upload(id.clone()))).await?;
            let (state, url) = (CheckpointState::Complete, Some(bucket.manifest_url(&id)));
            let membership = &self.shards.membership;
            let manifest = CheckpointManifest {
                format: MANIFEST_FORMAT,
                table: membership.in_bucket(self.shards.local().next().map_or(0, Shard::birth)),
                layout: membership.layout,
                checkpoint: Checkpoint { state, url, local: false, ..checkpoint.clone() },
                shards,
            };
            patiently(|| bucket.commit(&manifest)).await?;
            checkpoint.url = manifest.checkpoint.url;
        }
        checkpoint.state = CheckpointState::Complete;
        Ok(())
    }

    async fn remove_unwanted(&self) -> Result<()> {
        let Catalog { unwanted_local, unwanted_remote, .. } = self.catalog.borrow().clone();
        let local = async {
            for id in unwanted_local {
                self.shards.ask_all::<()>(Order::Remove(id.clone())).await?;
                self.edit(|catalog| catalog.unwanted_local.retain(|other| *other != id))?;
            }
            Ok(())
        };
        let local = local.await;
        if let Some(bucket) = self.bucket.as_ref().filter(|_| !unwanted_remote.is_empty()) {
            bucket.delete(&unwanted_remote).await?;
        }
        self.edit(|catalog| catalog.unwanted_remote.retain(|id| !unwanted_remote.contains(id))).and(local)
    }
}

/// Rides out the restart of a shard, or a short outage of the bucket.
async fn patiently<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let mut deadline = None;
    loop {
        let now = std::time::Instant::now;
        match attempt().await {
            Err(error) if error.code.is_retryable() && now() < *deadline.get_or_insert(now() + PATIENCE) => {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            outcome => return outcome,
        }
    }
}
