//! A shard's operations, and the order in which a write is logged, applied and acknowledged.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Instant;

use embank_api::checkpoint::CheckpointId;
use embank_api::key::Key;
use embank_api::plan::Plan;
use embank_api::request::{Lookup, Write};
use embank_api::spec::{Durability, OptimizerKind};
use embank_api::stats::StoreStats;
use embank_api::status::{Epoch, Knowledge, ShardStatus};
use embank_api::wire::{Message, tensors};
use embank_api::{Code, Context, Error, Result, ensure};
use parking_lot::Mutex;

use crate::config::Shape;
use crate::cut::{Cutter, Purpose};
use crate::gpu::GpuTier;
use crate::journal::{self, Header, Journal, RetryKey, RetryKeys};
use crate::maths::Step;
use crate::ssd::SsdTier;
use crate::stack::{Prepared, Stack};
use crate::store::Store;
use crate::{Folder, LocalCheckpoint, ShardConfig};

/// Prefetches that may wait. One that is further behind would come too late to help.
const PREFETCH_BACKLOG: usize = 4;
/// Replaying a change to a row takes as long as this much journal does. A pooled update has less.
const BYTES_PER_CHANGE: u64 = 26;
const PREFETCH_IDS: usize = 1 << 22;

/// An open shard. Every method blocks, and may be called from many threads.
///
/// Dropping it without [`Shard::close`] is a crash: the next open recovers.
pub struct Shard {
    // Dropped in this order: the channel ends the prefetcher, and the threads end before the core.
    prefetches: SyncSender<Vec<i64>>,
    _threads: Threads,
    pub(crate) core: Arc<Core>,
}

pub(crate) struct Core {
    pub config: ShardConfig,
    pub stack: Arc<Stack>,
    pub journal: Journal,
    /// Held while a write is logged and applied, so both happen in one order.
    pub writer: Mutex<Writer>,
    pub cutter: Cutter,
    epoch: Epoch,
    /// Set when memory may no longer match the journal. Only opening the shard again mends that.
    fault: OnceLock<Error>,
    /// Last, so that its lock outlasts RocksDB.
    pub folder: Folder,
}

pub(crate) struct Writer {
    pub retry_keys: RetryKeys,
    closed: bool,
}

struct Threads {
    stack: Arc<Stack>,
    handles: Vec<JoinHandle<()>>,
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stack.host.stop_flusher();
        for handle in self.handles.drain(..) {
            let _ = handle.join();
        }
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        self.core.stack.host.stop_flusher();
        self.core.cutter.abandon();
    }
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    std::thread::Builder::new()
        .name(format!("embank-{name}"))
        .spawn(work)
        .or_code(Code::Unavailable, "starting a thread")
}

impl Shard {
    /// Opens a shard, creating it empty if it doesn't exist.
    pub fn open(config: ShardConfig) -> Result<Self> {
        Self::open_in(Folder::lock(&config)?, config)
    }

    /// As [`Shard::open`], for a caller that took the folder first to create it from a checkpoint.
    pub fn open_in(folder: Folder, config: ShardConfig) -> Result<Self> {
        if !folder.is_created() {
            folder.create(None)?;
        }
        folder.tidy()?;
        let spec = &config.table.spec;
        let (plan, shape) = (Plan::of(spec)?, Shape::of(&spec.layout()));
        let (store, rows) = folder.with_reserve(|| {
            let (live, rows) = folder.reset_live()?;
            Ok((Store::open(&live, shape, plan.store_cache_bytes, spec.caches.store.direct_io)?, rows))
        })?;
        let stack = Arc::new(Stack::new(&config, &plan, store, rows)?);

        let (prefetches, wanted) = sync_channel::<Vec<i64>>(PREFETCH_BACKLOG);
        let flushing = stack.clone();
        let mut threads = Threads {
            stack: stack.clone(),
            handles: vec![spawn("flush", move || flushing.host.run_flusher())?],
        };
        if stack.host.ssd.get().is_some() {
            let caching = stack.clone();
            threads.handles.push(spawn("ssd", move || {
                caching.host.ssd.get().into_iter().for_each(SsdTier::run_writer)
            })?);
        }
        stack.load_whole_shard(&config)?;

        let base = folder.state().base;
        let keys_path = journal::keys_path(&folder.journal(), base);
        let mut retry_keys = RetryKeys::load(&keys_path, config.tuning.retry_keys, Instant::now())?;
        let journal = Journal::recover(folder.journal(), base, |header, body| {
            if let Some(key) = header.retry_key() {
                retry_keys.insert(key, header.fingerprint, Instant::now());
            }
            let entry = tensors::decode(body)?;
            if let Some(bulk) = stack.logged_bulk(&folder.journal(), &entry)? {
                return stack.apply_bulk(&bulk, stack.make_way(&bulk)?, &folder);
            }
            let write = entry.into_write(header.kind(), shape.dimension)?;
            let step = Step { kind: spec.optimizer.kind, settings: header.settings };
            stack.apply(&stack.prepare(&write, step, false)?, &folder)
        })?;
        stack.check_fits()?;
        // A replay can be long, and the keys must still last for the clients that waited it out.
        retry_keys.renew(Instant::now());
        folder.commit(|state| {
            if state.unlogged {
                tracing::warn!(
                    "shard {} crashed without a journal, and went back to {}",
                    config.shard,
                    state.base_is
                );
                state.knowledge.epoch =
                    state.knowledge.epoch.next(state.base_is.clone(), jiff::Timestamp::now());
            }
            state.unlogged = spec.durability == Durability::Checkpoint;
        })?;

        let prefetching = stack.clone();
        // A prefetch is a hint: the lookup that follows will meet the same error and report it.
        threads
            .handles
            .push(spawn("prefetch", move || wanted.iter().for_each(|ids| drop(prefetching.prefetch(&ids))))?);
        let core = Core {
            config,
            stack,
            journal,
            writer: Mutex::new(Writer { retry_keys, closed: false }),
            cutter: Cutter::default(),
            epoch: folder.state().knowledge.epoch,
            fault: OnceLock::new(),
            folder,
        };
        let shard = Self { prefetches, _threads: threads, core: Arc::new(core) };
        shard.learn(&Knowledge::default()).map(|_| shard)
    }

    /// Fills `out`, which has room for exactly [`Lookup::result_rows`] rows.
    pub fn lookup(&self, lookup: &Lookup, out: &mut [f32]) -> Result<()> {
        lookup.validate()?;
        self.core.check_owned(&lookup.ids)?;
        let expected = lookup.result_rows() * self.core.stack.host.shape.dimension;
        ensure!(
            out.len() == expected,
            InvalidRequest,
            "the result has {expected} numbers, not {}",
            out.len()
        );
        self.core.check_sound()?;
        self.core.stack.lookup(lookup, out)
    }

    /// Starts loading rows into the caches, and returns at once.
    pub fn prefetch(&self, ids: &[i64]) -> Result<()> {
        self.core.check_owned(ids)?;
        let _ = self.prefetches.try_send(ids[..ids.len().min(PREFETCH_IDS)].to_vec());
        Ok(())
    }

    /// Returns once the write is applied and, with a journal, durable. A write that repeats a
    /// `retry_key` isn't applied again.
    pub fn write(&self, write: &Write, retry_key: Option<&str>) -> Result<()> {
        let core = &self.core;
        let spec = &core.config.table.spec;
        let dimension = spec.dimension as usize;
        write.validate(dimension)?;
        core.check_owned(write.ids())?;
        if let Write::Import(import) = write {
            let (given, kept) = (import.state_len(), core.stack.host.shape.state_len);
            ensure!(
                given == 0 || given == kept,
                InvalidRequest,
                "state has rows of {given} numbers, but the table's optimiser keeps {kept}"
            );
            for (row, state) in import.state.chunks(kept.max(1)).enumerate() {
                if let Some(column) = spec.optimizer.kind.impossible_state(dimension, state) {
                    return Err(
                        Code::InvalidRequest.error(format!("state[{row}][{column}] can't be negative"))
                    );
                }
            }
        }
        let step = if let Write::Update(update) = write {
            core.step(update.learning_rate, update.step)
        } else {
            core.step(None, None)
        }?;

        let logged = spec.durability == Durability::Journal;
        let retry_key = retry_key.map(RetryKey::of);
        let mut prepared = core.stack.prepare(write, step, true)?;
        let message = match &prepared {
            Prepared::Bulk(bulk, _) => bulk.entry(),
            _ => Message::of_write(write, dimension),
        };
        let entry = (logged || retry_key.is_some()).then(|| {
            let body = tensors::encode(&message, dimension);
            (Header::new(write.kind(), &body, retry_key, step), body)
        });
        let keyed = retry_key.zip(entry.as_ref().map(|(header, _)| header.fingerprint));
        if logged && core.is_trim_due() {
            core.begin_cut(Purpose::Trim)?;
        }

        let mut writer = core.writer.lock();
        core.check_writable(&writer)?;
        let is_repeat = |(key, fingerprint)| writer.retry_keys.is_repeat(key, fingerprint, Instant::now());
        if keyed.map(is_repeat).transpose()? != Some(true) {
            core.stack.admit(&mut prepared)?;
            if let Some((header, body)) = entry.filter(|_| logged) {
                let log = || core.journal.append(header, &body);
                if let Prepared::Bulk(bulk, _) = &prepared {
                    bulk.attach(&core.folder.journal(), log)
                } else {
                    log()
                }?;
            }
            if let Some((key, fingerprint)) = keyed {
                writer.retry_keys.insert(key, fingerprint, Instant::now());
            }
            core.or_fault(|| core.stack.apply(&prepared, &core.folder))?;
        }
        // A repeat waits too, since the first attempt may not be durable yet.
        let end = core.journal.end();
        drop(writer);
        core.or_fault(|| core.journal.sync(end))
    }

    /// Fixes the contents of a checkpoint: every write that has returned, and none begun later.
    pub fn begin_checkpoint(&self, id: &CheckpointId) -> Result<()> {
        ensure!(self.core.folder.read_checkpoint(id).is_err(), Conflict, "checkpoint {id} already exists");
        self.core.begin_cut(Purpose::Checkpoint(id.clone()))
    }

    /// Waits until the checkpoint is on disk.
    pub fn local_checkpoint(&self, id: &CheckpointId) -> Result<LocalCheckpoint> {
        self.core.cutter.wait_for(&Purpose::Checkpoint(id.clone()))?;
        self.core.folder.read_checkpoint(id)
    }

    pub fn remove_checkpoint(&self, id: &CheckpointId) -> Result<()> {
        // One that is still being written would appear after its removal.
        self.core.cutter.wait_until_ended(&Purpose::Checkpoint(id.clone()))?;
        self.core.folder.remove_checkpoint(id)
    }

    /// Refuses further writes and stores everything, so that the next open has nothing to replay and
    /// starts warm.
    pub fn close(&self) -> Result<()> {
        self.core.writer.lock().closed = true;
        self.core.begin_cut(Purpose::Stop)?;
        self.core.cutter.wait_for(&Purpose::Stop)?;
        if let Err(error) = self.core.stack.preserve(&self.core.config) {
            tracing::warn!("shard {} will start with cold caches: {error}", self.core.config.shard);
        }
        Ok(())
    }

    /// Tells this shard from any other that had or will have its place.
    pub fn birth(&self) -> u64 {
        self.core.folder.state().birth
    }

    /// Stores what the other shards know, and gives all that this one now does. If they knew an
    /// earlier shard in its place, it stops serving for good.
    pub fn learn(&self, told: &Knowledge) -> Result<Knowledge> {
        let (core, state) = (&self.core, self.core.folder.state());
        let mut knowledge = state.knowledge.clone();
        knowledge.learn(told);
        if knowledge != state.knowledge {
            core.folder.commit(|state| state.knowledge.learn(told))?;
        }
        let shard = core.config.shard;
        if knowledge.births.get(shard as usize).is_some_and(|&birth| birth != state.birth) {
            let advice = "the next start brings it back from the bucket, if that has a checkpoint";
            let loss = format!(
                "shard {shard} has lost its data: its peers know an earlier one in its place; {advice}"
            );
            return Err(core.fault.get_or_init(|| Code::Corrupt.error(loss)).clone());
        }
        Ok(knowledge)
    }

    /// The table's epoch as far as the shard knew when it opened.
    pub fn epoch(&self) -> &Epoch {
        &self.core.epoch
    }

    /// The checkpoint that the shard was created from.
    pub fn origin(&self) -> Option<String> {
        self.core.folder.state().origin
    }

    /// Fails once the shard must be opened again to go on.
    pub fn check_sound(&self) -> Result<()> {
        self.core.check_sound()
    }

    pub fn status(&self) -> ShardStatus {
        let Core { config, stack, journal, .. } = &*self.core;
        ShardStatus {
            index: config.shard,
            address: None,
            rows: stack.host.rows(),
            device: stack.device(),
            caches: stack.stats(),
            store: StoreStats { journal_bytes: journal.bytes_since_cut(), ..stack.host.store_stats() },
            paths: stack.paths(),
        }
    }
}

impl Core {
    fn check_owned(&self, ids: &[i64]) -> Result<()> {
        let (shard, shards) = (self.config.shard, self.config.table.spec.shards);
        match (shards > 1).then(|| ids.iter().find(|&&id| Key::of(id).shard(shards) != shard)).flatten() {
            Some(id) => {
                Err(Code::WrongShard.error(format!("id {id} doesn't belong to shard {shard} of {shards}")))
            }
            None => Ok(()),
        }
    }

    pub fn step(&self, learning_rate: Option<f32>, step: Option<u64>) -> Result<Step> {
        let optimizer = &self.config.table.spec.optimizer;
        let counts_from_zero = optimizer.kind == OptimizerKind::Adam && step == Some(0);
        ensure!(!counts_from_zero, InvalidRequest, "step is 0, but Adam's first step is 1");
        Ok(Step::new(optimizer, learning_rate, step))
    }

    pub fn check_sound(&self) -> Result<()> {
        self.stack.gpu.iter().try_for_each(GpuTier::check_sound)?;
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    pub fn check_writable(&self, writer: &Writer) -> Result<()> {
        self.check_sound()?;
        ensure!(!writer.closed, Unavailable, "the shard is stopping");
        // A cut has to hurry once the next is in sight, since writers would have to wait for it.
        let is_logged = self.config.table.spec.durability == Durability::Journal;
        if !is_logged || self.replay_work() < self.config.tuning.journal_bytes / 2 {
            self.stack.host.note_write();
        }
        self.stack.host.check_writable()
    }

    pub fn is_trim_due(&self) -> bool {
        self.replay_work() >= self.config.tuning.journal_bytes
    }

    /// What a crash would have to replay of the time since the last cut, in bytes of journal.
    fn replay_work(&self) -> u64 {
        let bytes = self.journal.bytes_since_cut() + self.stack.imported_bytes.load(Relaxed);
        bytes.max(self.stack.changes.load(Relaxed) * BYTES_PER_CHANGE)
    }

    /// Runs a step that can't be undone halfway. If it fails or panics, the shard stops serving.
    pub fn or_fault<T>(&self, step: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome =
            catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| Err(Code::Internal.error("it panicked")));
        outcome.map_err(|error| {
            let fault = || {
                Code::Unavailable.error(format!("shard {} must be opened again: {error}", self.config.shard))
            };
            self.fault.get_or_init(fault).clone()
        })
    }
}
