//! Takes, keeps and restores a table's checkpoints, on shard 0's node.
//!
//! A request has every shard cut, and is answered. The slow work is done by tasks that each follow
//! the catalog: one finishes checkpoints on the shards, one uploads them, one frees the disks. So
//! a restart takes up what was unfinished, and a bucket that is down holds up only its own task.

mod catalog;
mod finish;
mod moving;
mod restore;
mod schedule;
mod upload;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use embank_api::checkpoint::{self, Checkpoint, CheckpointId, CheckpointRequest, CheckpointState, Verified};
use embank_api::{Code, Context, Result, ensure, spec};
use embank_client::route::Guards;
use embank_engine::{Reserve, durable};
use jiff::{SignedDuration, Timestamp};
use tokio::sync::{Mutex, MutexGuard, watch};
use tokio::task::{JoinSet, block_in_place};
use tokio::time::timeout;

use crate::bucket::Bucket;
use crate::effort::RETRY_PAUSE;
use crate::place::Order;
use crate::shards::Shards;
pub use catalog::{Catalog, FILE_NAME as CATALOG_FILE};
use catalog::{Entry, Use, awaits_upload};

/// Each one pins files on every shard until it is uploaded.
const MAX_WAITING: usize = 8;
/// How long a delete waits for the copies to go, before it leaves them to the background.
const DELETE_PATIENCE: Duration = Duration::from_secs(10);

pub struct Coordinator {
    shards: Arc<Shards>,
    policy: spec::Checkpoints,
    bucket: Option<Bucket>,
    path: PathBuf,
    reserve: Reserve,
    catalog: watch::Sender<Catalog>,
    /// Held while the catalog is changed. It tells whether that is still this coordinator's to do.
    saving: parking_lot::Mutex<bool>,
    /// Held from listing a checkpoint until every shard has cut it, and while shards are switched.
    cutting: Mutex<()>,
    /// Held for an upload or a clean-up of the bucket, which must not overlap.
    transferring: Mutex<()>,
    restoring: watch::Sender<Option<restore::Underway>>,
    tasks: parking_lot::Mutex<JoinSet<()>>,
}

/// Why a checkpoint is taken.
enum Cause {
    Request(CheckpointRequest),
    Schedule,
    Move,
}

/// Keeps retention from a checkpoint until it is dropped.
pub struct InUse(Arc<Coordinator>, (CheckpointId, Use));

impl Drop for InUse {
    fn drop(&mut self) {
        let _saving = self.0.saving.lock();
        self.0
            .catalog
            .send_modify(|catalog| catalog.in_use.extract_if(.., |it| *it == self.1).take(1).for_each(drop));
    }
}

impl Coordinator {
    /// `store` is the bucket in the spec, and `folder` the table's.
    pub async fn start(
        shards: Arc<Shards>,
        policy: spec::Checkpoints,
        store: Option<&Bucket>,
        folder: &Path,
    ) -> Result<Arc<Self>> {
        let first = shards.local().next().expect("shard 0 is here");
        let (past, shelf, path) = (first.slot.past()?, first.copies.shelf.clone(), folder.join(CATALOG_FILE));
        let bucket = store.map(|store| store.for_table(&shards.membership.in_bucket(past.birth)));
        let stored = path.exists().then(|| Catalog::read(&path)).transpose()?;
        let stored = stored.filter(|catalog| catalog.folder_made == past.made);
        let is_new = stored.is_none();
        let generation = shards.membership.generation;
        let is_first = generation == 0 && past.made == past.birth;
        let mut catalog = match (stored, &bucket) {
            (Some(catalog), _) => catalog,
            _ if is_first && shelf.ids()?.is_empty() => Catalog::new(past.made, Vec::new()),
            (None, Some(bucket)) => Catalog::new(past.made, bucket.checkpoints().await?),
            // An empty list would have the shards remove what they hold.
            (None, None) => {
                let gone = format!("{}, the list of the table's checkpoints, is gone", path.display());
                return Err(
                    Code::Corrupt.error(format!("{gone}; move the shards' checkpoints away to go on"))
                );
            }
        };
        let (schedule, reserve) = (policy.parse_schedule()?, shelf.reserve());
        // Stored before any cut, and else done again.
        catalog.follow_move(generation);
        if is_new {
            block_in_place(|| reserve.spend(|| durable::write_json(&path, &catalog)))?;
        }
        let this = Arc::new(Self {
            shards,
            policy,
            bucket,
            path,
            reserve,
            catalog: watch::Sender::new(catalog),
            saving: true.into(),
            cutting: Mutex::new(()),
            transferring: Mutex::new(()),
            restoring: watch::Sender::new(None),
            tasks: Default::default(),
        });
        // A schedule that is new has no run to make up.
        let first_due =
            |known: Option<Timestamp>| schedule.as_ref().map(|_| known.unwrap_or_else(Timestamp::now));
        this.edit(|catalog| catalog.scheduled_until = first_due(catalog.scheduled_until))?;
        this.resume_restore().await?;

        let mut tasks = this.tasks.lock();
        tasks.spawn(this.clone().finish_checkpoints());
        tasks.spawn(this.clone().enforce_deadlines());
        tasks.spawn(this.clone().free_disks());
        tasks.spawn(this.clone().tend_bucket());
        tasks.spawn(this.clone().finish_restores());
        if let Some(schedule) = schedule {
            tasks.spawn(this.clone().follow(schedule));
        }
        drop(tasks);
        Ok(this)
    }

    pub async fn stop(&self) {
        let mut tasks = std::mem::take(&mut *self.tasks.lock());
        tasks.shutdown().await;
        // A cut that was asked for gets a moment to end, but a silent peer mustn't keep the shards open.
        let _ = timeout(RETRY_PAUSE, self.cutting.lock()).await;
        self.restoring.send_replace(None);
    }

    fn table(&self) -> &str {
        &self.shards.membership.table.name
    }

    /// Applies retention too. Others see a change only once it is durable.
    fn edit<T>(&self, change: impl FnOnce(&mut Catalog) -> T) -> Result<T> {
        block_in_place(|| {
            let is_ours = self.saving.lock();
            ensure!(*is_ours, Unavailable, "the table is moving to another number of shards");
            let mut catalog = self.catalog.borrow().clone();
            let result = change(&mut catalog);
            catalog.apply_retention(&self.policy);
            if catalog != *self.catalog.borrow() {
                self.reserve.spend(|| durable::write_json(&self.path, &catalog))?;
                self.catalog.send_replace(catalog);
            }
            Ok(result)
        })
    }

    /// Does nothing to one that has been deleted.
    fn edit_one(&self, id: &CheckpointId, change: impl FnOnce(&mut Checkpoint)) -> Result<()> {
        self.edit(|catalog| catalog.checkpoints_mut().find(|checkpoint| checkpoint.id == *id).map(change))
            .map(drop)
    }

    fn take_into_use(self: &Arc<Self>, wanted: &str, purpose: Use) -> Result<(Checkpoint, InUse)> {
        let _saving = block_in_place(|| self.saving.lock());
        let checkpoint = checkpoint::select(self.catalog.borrow().checkpoints(), wanted)?.clone();
        let id = if purpose == Use::Reading { &checkpoint.readable()?.id } else { &checkpoint.id };
        self.catalog.send_modify(|catalog| catalog.in_use.push((id.clone(), purpose)));
        let in_use = InUse(self.clone(), (id.clone(), purpose));
        Ok((checkpoint, in_use))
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
        let (mut changes, retry_key) = (self.catalog.subscribe(), guards.retry_key.map(String::from));
        let cut = self.cut_aside(Cause::Request(request.clone()), retry_key, guards.epoch).await?;
        if !wait {
            return Ok(cut);
        }
        // So that newer checkpoints can't displace it before its end is seen.
        let _in_use = self.take_into_use(cut.id.as_str(), Use::Writing);
        let ended =
            changes.wait_for(|catalog| catalog.get(&cut.id).is_none_or(|now| now.state.is_final())).await;
        let ended = ended.or_code(Code::Internal, "waiting for a checkpoint")?.get(&cut.id).cloned();
        ended.ok_or_else(|| Code::NotFound.error(format!("checkpoint {} has already been removed", cut.id)))
    }

    /// In a task of its own, so that a caller who hangs up doesn't leave some shards cut.
    async fn cut_aside(
        self: &Arc<Self>,
        cause: Cause,
        key: Option<String>,
        epoch: Option<u64>,
    ) -> Result<Checkpoint> {
        let this = self.clone();
        let cutting = tokio::spawn(async move { this.cut(cause, key, epoch).await });
        cutting.await.or_code(Code::Internal, "taking a checkpoint")?
    }

    /// Keeps cuts from beginning, from a moment at which the catalog `is_ready`.
    async fn cutting_once(&self, is_ready: impl Fn(&Catalog) -> bool) -> MutexGuard<'_, ()> {
        loop {
            let _ = self.catalog.subscribe().wait_for(&is_ready).await;
            let cutting = self.cutting.lock().await;
            if is_ready(&self.catalog.borrow()) {
                return cutting;
            }
        }
    }

    async fn cut(&self, cause: Cause, retry_key: Option<String>, epoch: Option<u64>) -> Result<Checkpoint> {
        let (is_asked_for, is_for_move) = (matches!(cause, Cause::Request(_)), matches!(cause, Cause::Move));
        let request = if let Cause::Request(request) = cause { request } else { Default::default() };
        let _cutting = self.cutting.lock().await;
        let catalog = self.catalog.borrow().clone();
        if let Some(entry) =
            catalog.entries.iter().find(|entry| retry_key.is_some() && entry.retry_key == retry_key)
        {
            let same = entry.checkpoint.name == request.name && entry.checkpoint.step == request.step;
            ensure!(same, KeyReused, "this idempotency key was used for a different checkpoint");
            return Ok(entry.checkpoint.clone());
        }
        // One that has failed keeps its name for as long as it may become complete.
        let standing = catalog.checkpoints().filter(|it| it.has_copy()).chain(catalog.being_written());
        if let Some(name) =
            standing.filter_map(|it| it.name.as_ref()).find(|&it| request.name.as_ref() == Some(it))
        {
            return Err(Code::Conflict.error(format!("a checkpoint is already named {name:?}")));
        }
        self.make_room(request.name.is_some())?;
        // While a shard is away, retries shouldn't make the others cut for nothing.
        self.shards.statuses().await?;
        self.shards.epoch().admit(epoch)?;

        let created_at = Timestamp::now().max(catalog.last_created + SignedDuration::from_millis(1));
        let checkpoint = Checkpoint::pending(created_at, request.name.clone(), request.step);
        self.edit(|catalog| {
            catalog.last_created = created_at;
            let now = self.shards.epoch().number;
            let is_mixed = !is_asked_for
                && self.shards.places.len() > 1
                && catalog.accepted_epoch.is_some_and(|accepted| accepted < now);
            if !is_mixed {
                catalog.accepted_epoch = Some(now);
            }
            catalog.entries.push(Entry { is_mixed, is_for_move, ..Entry::new(checkpoint.clone()) });
        })?;
        let outcome = self.shards.ask_all::<()>(Order::Cut(checkpoint.id.clone(), epoch)).await;
        // The key is recorded only now, so that a retry never finds a cut that was left halfway.
        let recorded = self.edit(|catalog| {
            match catalog.entries.iter_mut().find(|entry| entry.checkpoint.id == checkpoint.id) {
                Some(entry) if outcome.is_ok() => entry.retry_key = retry_key,
                _ => catalog.forget(&checkpoint.id),
            }
        });
        outcome.and(recorded).map(|()| checkpoint)
    }

    /// A bucket that is down mustn't hold up new checkpoints, nor let them fill the disks.
    fn make_room(&self, adds_name: bool) -> Result<()> {
        let (unfinished, named) = self.edit(|catalog| {
            let trouble = catalog.unfinished().find_map(|checkpoint| checkpoint.error.clone());
            if trouble.is_some() && catalog.unfinished().count() >= MAX_WAITING {
                for waiting in catalog.checkpoints_mut().filter(|it| it.state == CheckpointState::Local) {
                    (waiting.state, waiting.error) = (CheckpointState::Failed, trouble.clone());
                }
            }
            let named = catalog.checkpoints().filter(|it| it.name.is_some() && awaits_upload(it));
            (catalog.unfinished().count().max(catalog.being_written().count()), named.count())
        })?;
        ensure!(
            unfinished < MAX_WAITING,
            Busy,
            "{unfinished} checkpoints are still being written or uploaded"
        );
        ensure!(
            !adds_name || named < MAX_WAITING,
            Busy,
            "{named} named checkpoints are waiting for the bucket"
        );
        Ok(())
    }

    pub async fn delete(&self, wanted: &str) -> Result<()> {
        self.edit(|catalog| {
            let Checkpoint { id, state, .. } = checkpoint::select(catalog.checkpoints(), wanted)?.clone();
            ensure!(state.is_final(), Conflict, "checkpoint {id} is {state}; delete it once it has ended");
            ensure!(!catalog.is_being_read(&id), Conflict, "checkpoint {id} is being restored or verified");
            catalog.forget(&id);
            Ok(())
        })??;
        // It is no longer listed, so a retry would find nothing. The background tasks try again.
        let wanted = self.catalog.borrow().wanted();
        let removals = async { tokio::join!(self.shards.ask_all::<()>(Order::Keep(wanted)), self.collect()) };
        let _ = timeout(DELETE_PATIENCE, removals).await;
        Ok(())
    }

    pub async fn verify(self: &Arc<Self>, wanted: &str) -> Result<Verified> {
        let (checkpoint, _in_use) = self.take_into_use(wanted, Use::Reading)?;
        let (id, local, uploaded) = (checkpoint.id.clone(), checkpoint.local, checkpoint.url.is_some());
        let sizes: Vec<(u64, u64)> = self.shards.ask_all(Order::Verify { id, local, uploaded }).await?;
        let (local_bytes, bucket_bytes) =
            sizes.iter().fold((0, 0), |sum, size| (sum.0 + size.0, sum.1 + size.1));
        Ok(Verified { checkpoint, local_bytes, bucket_bytes })
    }
}
