//! A shard's operations, and how it opens, recovers and stops.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use embank_api::checkpoint::CheckpointId;
use embank_api::plan::Plan;
use embank_api::request::{Lookup, Write};
use embank_api::spec::{Durability, OptimizerKind};
use embank_api::stats::StoreStats;
use embank_api::status::{Epoch, Knowledge, ShardStatus};
use embank_api::wire::tensors;
use embank_api::{Code, Error, Result, ensure};
use parking_lot::Mutex;

use crate::admission::Counts;
use crate::config::Shape;
use crate::cut::{Cutter, Purpose};
use crate::expiry::Expiry;
use crate::journal::{self, Journal, RetryKey, RetryKeys};
use crate::maths::Step;
use crate::running::Running;
pub(crate) use crate::running::spawn;
use crate::stack::Stack;
use crate::store::{Ages, Store};
use crate::{Folder, LocalCheckpoint, ShardConfig};

/// Replaying a change to a row takes as long as this much journal does. A pooled update has less.
const BYTES_PER_CHANGE: u64 = 26;

/// An open shard. Every method blocks, and may be called from many threads.
///
/// Dropping it without [`Shard::close`] is a crash: the next open recovers.
pub struct Shard {
    // First, so that its threads end before the core.
    running: Running,
    expiry: Option<Expiry>,
    pub(crate) core: Arc<Core>,
}

pub(crate) struct Core {
    pub config: ShardConfig,
    pub stack: Arc<Stack>,
    pub journal: Journal,
    /// Held while a write is logged and applied, so both happen in one order.
    pub writer: Mutex<Writer>,
    pub cutter: Cutter,
    pub expired_rows: AtomicU64,
    pub unadmitted_ids: AtomicU64,
    epoch: Epoch,
    /// Set when memory may no longer match the journal. Only opening the shard again mends that.
    fault: OnceLock<Error>,
    /// Last, so that its lock outlasts RocksDB.
    pub folder: Folder,
}

pub(crate) struct Writer {
    pub retry_keys: RetryKeys,
    pub admission: Option<Counts>,
    closed: bool,
}

impl Drop for Shard {
    fn drop(&mut self) {
        self.core.stack.host.stop_flusher();
        self.expiry = None;
        self.core.cutter.abandon();
    }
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
        ensure!(spec.follow.is_none(), InvalidConfig, "a table with spec.follow has no rows of its own");
        let (plan, shape) = (Plan::of(spec)?, Shape::of(&spec.layout()));
        let (store, rows) = folder.with_reserve(|| {
            let (live, rows) = folder.reset_live()?;
            Ok((Store::open(&live, shape, plan.store_cache_bytes, spec.caches.store.direct_io)?, rows))
        })?;
        let base = folder.state().base;
        match spec.expire_after {
            Some(_) => _ = store.ages.set(Ages::resume(&folder.base(base), config.clock.clone())?),
            None => Ages::forget(&folder.base(base))?,
        }
        let admission = spec.counted_admission().map(Counts::new).transpose()?;
        let mut running = Running::start(Stack::new(&config, &plan, &spec.layout(), store, rows)?, &config)?;
        running.add("flush", |stack| stack.host.run_flusher())?;
        let stack = running.stack.clone();

        let keys_path = journal::keys_path(&folder.journal(), base);
        let mut retry_keys = RetryKeys::load(&keys_path, config.tuning.retry_keys, Instant::now())?;
        let journal = Journal::recover(folder.journal(), base, |header, body| {
            if let Some(key) = header.retry_key() {
                retry_keys.insert(key, header.request_fingerprint(), Instant::now());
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

        let core = Core {
            config,
            stack,
            journal,
            writer: Mutex::new(Writer { retry_keys, admission, closed: false }),
            cutter: Cutter::default(),
            expired_rows: AtomicU64::new(0),
            unadmitted_ids: AtomicU64::new(0),
            epoch: folder.state().knowledge.epoch,
            fault: OnceLock::new(),
            folder,
        };
        let mut shard = Self { running, expiry: None, core: Arc::new(core) };
        shard.learn(&Knowledge::default())?;
        shard.expiry = Expiry::start(&shard.core)?;
        Ok(shard)
    }

    /// Fills `out`, which has room for exactly [`Lookup::result_rows`] rows.
    pub fn lookup(&self, lookup: &Lookup, out: &mut [f32]) -> Result<()> {
        self.core.check_sound()?;
        self.core.stack.lookup(lookup, out)
    }

    /// Starts loading rows into the caches, and returns at once.
    pub fn prefetch(&self, ids: &[i64]) -> Result<()> {
        self.running.prefetch(ids)
    }

    /// Returns once the write is applied and, with a journal, durable. A write that repeats a
    /// `retry_key` isn't applied again.
    pub fn write(&self, write: &Write, retry_key: Option<&str>) -> Result<()> {
        self.core.write(write, retry_key.map(RetryKey::of))
    }

    /// Runs a round of expiry now, if the table has `expireAfter`, and waits for it.
    pub fn expire(&self) -> Result<()> {
        self.expiry.iter().try_for_each(|expiry| expiry.rounds.run())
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
        let (core, status) = (&self.core, self.core.stack.status());
        let store = StoreStats {
            journal_bytes: core.journal.bytes_since_cut(),
            expired_rows: core.expired_rows.load(Relaxed),
            unadmitted_ids: core.unadmitted_ids.load(Relaxed),
            ..status.store
        };
        ShardStatus { store, ..status }
    }
}

impl Core {
    pub fn step(&self, learning_rate: Option<f32>, step: Option<u64>) -> Result<Step> {
        let optimizer = &self.config.table.spec.optimizer;
        let counts_from_zero = optimizer.kind == OptimizerKind::Adam && step == Some(0);
        ensure!(!counts_from_zero, InvalidRequest, "step is 0, but Adam's first step is 1");
        Ok(Step::new(optimizer, learning_rate, step))
    }

    pub fn check_sound(&self) -> Result<()> {
        self.stack.check_sound()?;
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    pub fn check_writable(&self, writer: &Writer) -> Result<()> {
        self.check_sound()?;
        ensure!(!writer.closed, Unavailable, "the shard is stopping");
        crate::pace::note_write();
        // A cut has to hurry once the next is in sight, since writers would have to wait for it.
        if !self.is_logged() || self.replay_work() < self.config.tuning.journal_bytes / 2 {
            self.stack.host.note_write();
        }
        self.stack.host.check_writable()
    }

    pub fn is_logged(&self) -> bool {
        self.config.table.spec.durability == Durability::Journal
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
