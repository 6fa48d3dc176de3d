//! Everything below the GPU: the memory tier, the write-back queue, the SSD tier and RocksDB.
//!
//! One lock covers the first two. Lookups share it; a write holds it for one chunk of rows, and
//! no disk is touched under it. The shard lets in one writer at a time.

mod bulk;
mod fetch;
mod flush;
mod queue;
mod read;
mod sieve;
mod write;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use embank_api::plan::Plan;
use embank_api::spec::{Policy, RowLayout};
use embank_api::stats::{CacheStats, StoreStats};
use embank_api::{Code, Error, Result};
use parking_lot::{Condvar, Mutex, RwLock, RwLockWriteGuard};

use crate::config::Shape;
use crate::maths::Initial;
use crate::memory::MemoryTier;
use crate::ssd::SsdTier;
use crate::store::Store;
use crate::timing::Timer;
use crate::{Moment, ShardConfig, Workers};
use queue::Queue;
use sieve::Sieve;

pub struct Host {
    pub shape: Shape,
    pub chunk_rows: usize,
    pub workers: Arc<Workers>,
    observer: Arc<dyn Fn(Moment) + Send + Sync>,
    initial: Initial,
    tiers: RwLock<Tiers>,
    /// Whether the memory tier keeps every row.
    is_full_policy: bool,
    /// Set at the start, once a preserved file has been read.
    pub ssd: OnceLock<SsdTier>,
    pub store: Store,
    /// While there is one, it has a quarter of the store's cache.
    sieve: RwLock<Option<Sieve>>,
    hits: AtomicU64,
    misses: AtomicU64,
    store_reads: AtomicU64,
    memory_latency: Timer,
    store_latency: Timer,
    stalls: Timer,
    last_write: Mutex<Instant>,
    /// Taken before `tiers`, never under it.
    flusher: Mutex<FlusherState>,
    queue_changed: Condvar,
}

struct Tiers {
    memory: MemoryTier,
    queue: Queue,
    /// Rows that exist in the shard, the GPU tier included.
    rows: u64,
}

#[derive(Default)]
struct FlusherState {
    /// Why the oldest run can't be written. The flusher keeps trying.
    trouble: Option<Error>,
    /// Why the cut in progress can't end. It keeps trying too.
    cut_trouble: Option<Error>,
    /// Set while compaction is put off.
    compacts_at: Option<Instant>,
    stopped: bool,
}

impl FlusherState {
    fn check(&self) -> Result<()> {
        match &self.trouble {
            Some(error) => Err(error.clone()),
            None if self.stopped => Err(Code::Unavailable.error("the shard is stopping")),
            None => Ok(()),
        }
    }
}

impl Host {
    /// `stored` is the layout of the store's rows.
    pub fn new(
        config: &ShardConfig,
        plan: &Plan,
        stored: &RowLayout,
        store: Store,
        rows: u64,
    ) -> Result<Self> {
        let spec = &config.table.spec;
        let shape = Shape::of(&spec.layout());
        let memory = MemoryTier::new(shape, plan.memory_rows as usize, spec.caches.memory.policy, rows)?;
        let sieve_bytes = plan.store_cache_bytes / 4;
        let sieve = (rows == 0).then(|| Sieve::new(sieve_bytes, spec.shards)).transpose()?;
        sieve.iter().for_each(|_| store.lend_from_cache(sieve_bytes));
        Ok(Self {
            sieve: RwLock::new(sieve),
            shape,
            chunk_rows: config.tuning.chunk_rows,
            workers: config.workers.clone(),
            observer: config.observer.clone(),
            initial: Initial::new(stored).cached_as(spec.dtype),
            tiers: RwLock::new(Tiers {
                memory,
                queue: Queue::new(shape.width(), config.tuning.run_bytes),
                rows,
            }),
            is_full_policy: spec.caches.memory.policy == Policy::Full,
            ssd: OnceLock::new(),
            store,
            hits: AtomicU64::new(0),
            misses: AtomicU64::new(0),
            store_reads: AtomicU64::new(0),
            memory_latency: Timer::default(),
            store_latency: Timer::default(),
            stalls: Timer::default(),
            last_write: Mutex::new(Instant::now()),
            flusher: Mutex::default(),
            queue_changed: Condvar::new(),
        })
    }

    pub fn rows(&self) -> u64 {
        self.tiers.read().rows
    }

    /// Whether the memory tier has room for the whole shard.
    pub fn holds_every_row(&self) -> bool {
        let tiers = self.tiers.read();
        tiers.rows <= tiers.memory.capacity() as u64
    }

    pub fn store_stats(&self) -> StoreStats {
        let (stalls, (volume_bytes, volume_free_bytes)) = (self.stalls.latency(), self.store.volume_bytes());
        StoreStats {
            reads: self.store_reads.load(Relaxed),
            queued_rows: self.tiers.read().queue.rows() as u64,
            stalls: stalls.counts.iter().sum(),
            stall_seconds: stalls.nanoseconds as f64 / 1e9,
            volume_bytes,
            volume_free_bytes,
            latency: self.store_latency.latency(),
            ..StoreStats::default()
        }
    }

    pub fn stats(&self) -> CacheStats {
        let memory = &self.tiers.read().memory;
        CacheStats {
            hits: self.hits.load(Relaxed),
            misses: self.misses.load(Relaxed),
            evictions: memory.evictions(),
            rows: memory.len() as u64,
            bytes: memory.bytes() as u64,
            capacity_rows: memory.capacity() as u64,
            dirty_rows: memory.unwritten() as u64,
            errors: 0,
            latency: self.memory_latency.latency(),
        }
    }

    /// Comes before the store gets these ids.
    fn sift(&self, ids: impl Iterator<Item = i64>) {
        let mut ids = ids.peekable();
        while ids.peek().is_some() && self.sieve.read().is_some() {
            // Short holds of the lock let lookups through.
            let spent = self.sieve.write().take_if(|sieve| !sieve.add(ids.by_ref().take(4096)));
            spent.inspect(|_| self.store.lend_from_cache(0));
        }
    }

    fn count(&self, ids: usize, misses: usize) {
        self.hits.fetch_add((ids - misses) as u64, Relaxed);
        self.misses.fetch_add(misses as u64, Relaxed);
    }

    /// Runs `edit` under the lock, and wakes the flusher if that filled a run.
    fn edit<T>(&self, edit: impl FnOnce(&mut Tiers) -> T) -> T {
        let mut tiers = self.tiers.write();
        let before = tiers.queue.sealed_count();
        let result = edit(&mut tiers);
        let sealed = tiers.queue.sealed_count() > before;
        // A sweep comes straight back for the lock, and would otherwise get it before a waiting lookup.
        RwLockWriteGuard::unlock_fair(tiers);
        if sealed {
            self.signal(|_| {});
        }
        result
    }

    fn signal(&self, change: impl FnOnce(&mut FlusherState)) {
        change(&mut self.flusher.lock());
        self.queue_changed.notify_all();
    }

    /// Fails instead of waiting for a flusher that can't go on.
    fn wait_until(&self, ready: impl Fn(&Queue) -> bool) -> Result<()> {
        let mut flusher = self.flusher.lock();
        while !ready(&self.tiers.read().queue) {
            flusher.check()?;
            self.queue_changed.wait(&mut flusher);
        }
        Ok(())
    }

    /// Fails while the disk takes no rows, so that a new write is refused before it changes anything.
    pub fn check_writable(&self) -> Result<()> {
        let flusher = self.flusher.lock();
        flusher.cut_trouble.clone().map_or_else(|| flusher.check(), Err)
    }

    pub fn has_room(&self) -> bool {
        self.tiers.read().queue.has_room()
    }

    /// Back-pressure on a write that has begun. It must finish, so trouble lets it through.
    pub fn wait_for_room(&self) {
        if self.has_room() {
            return;
        }
        let _timing = self.stalls.start();
        self.queue_changed.wait_while(&mut self.flusher.lock(), |flusher| {
            !self.has_room() && flusher.check().is_ok() && flusher.cut_trouble.is_none()
        });
    }

    /// As [`Self::wait_for_room`], but never for the end of a cut, which may need the caller's lock.
    pub fn wait_for_flusher(&self) {
        let _ = self.wait_until(Queue::has_room_for_marked);
    }
}
