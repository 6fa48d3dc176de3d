//! The GPU tier. Its index, lookups and updates are all on the GPU.
//!
//! An operation first locates its ids and works on the cached rows. While those kernels run, the
//! host reads the list of misses. It fetches them into pinned memory a window at a time, the same
//! kernels run on that window, and its rows then take the place of cold ones. So a batch may be far
//! larger than the cache, and one with no misses returns while its last kernel is still queued.
//!
//! One lock covers the tier and every use of the host below it. Nothing waits under it for the end
//! of a cut, since the cut needs it too.

mod args;
mod bulk;
mod compute;
mod cufile;
mod driver;
mod exchange;
mod layout;
mod pieces;

use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;

use embank_api::request::{Lookup, Missing, Update};
use embank_api::spec::{DirectStorage, GpuCache, Policy, TableSpec};
use embank_api::status::CacheStats;
use embank_api::{Code, Error, Result};
use parking_lot::Mutex;

use args::Args;
pub use bulk::Records;
pub use compute::{Batch, Verdict};
pub use driver::Stream;
use driver::{Device, Queue};
use layout::{Inbox, Layout};

use crate::Tuning;
use crate::config::Shape;
use crate::host::Host;
use crate::maths::Step;
use crate::memory::max_heat;
use crate::timing::Timer;

/// The bytes of GPU memory that a shard takes, and the rows that they hold.
pub fn gpu_needs(spec: &TableSpec) -> Result<Option<(u64, u64)>> {
    let Some(gpu) = &spec.caches.gpu else { return Ok(None) };
    let layout = Layout::new(Shape::of(&spec.layout()), gpu.budget(), Tuning::of(spec).chunk_rows);
    let layout = layout.map_err(|error| error.within("spec.caches.gpu"))?;
    Ok(Some((layout.place(0).bytes as u64, layout.capacity as u64)))
}

pub struct GpuTier {
    pub name: String,
    pub is_full_policy: bool,
    layout: Layout,
    timer: Timer,
    inner: Mutex<(Device, Cache)>,
    /// After a CUDA error the dirty rows can't be trusted, or even read.
    failure: OnceLock<Error>,
}

/// What the host knows of the tier.
struct Cache {
    layout: Layout,
    args: Args,
    inbox: Inbox,
    /// For `args`, once the cache is full. Until then heat would cost a write an id for nothing.
    max_heat: u32,
    /// The next slot that eviction looks at, counting on through every turn of the clock.
    hand: usize,
    /// During a cut, the first slot that may still be marked.
    unswept: Option<usize>,
    policy: Policy,
    lookups_since_update: u32,
    direct_storage: DirectStorage,
    /// Which way rows last went to or from a file, and why.
    transport: Option<String>,
    stats: CacheStats,
}

/// The tier during one operation.
struct Session<'a> {
    queue: Queue<'a>,
    cache: &'a mut Cache,
    host: &'a Host,
    /// An error of the host's, which unlike one of CUDA's leaves the tier sound.
    refusal: Option<Error>,
}

impl GpuTier {
    pub fn open(spec: &GpuCache, host: &Host) -> Result<Self> {
        let layout = Layout::new(host.shape, spec.budget(), host.chunk_rows)?;
        // It carries ids too.
        let pinned_bytes = layout.outbox_bytes().next_multiple_of(size_of::<i64>());
        let mut device = Device::open()?;
        let placed = layout.place(device.reserve(layout.place(0).bytes, pinned_bytes)?);
        let queue = device.begin(device.own_stream)?;
        queue.zero(placed.args.index, placed.zeroed_bytes).and_then(|()| queue.wait())?;
        drop(queue);
        let max_heat = max_heat(spec.policy).into();
        let cache = Cache {
            layout,
            args: Args {
                report: device.report_address(),
                salt: RandomState::new().hash_one(0),
                first_heat: (max_heat == 1).into(),
                ..placed.args
            },
            inbox: placed.inbox,
            max_heat,
            hand: 0,
            unswept: None,
            policy: spec.policy,
            lookups_since_update: u32::MAX,
            direct_storage: spec.direct_storage,
            transport: (spec.direct_storage == DirectStorage::Off)
                .then(|| "pinned copies, since it is off".into()),
            stats: CacheStats {
                bytes: placed.bytes as u64,
                capacity_rows: layout.capacity as u64,
                ..Default::default()
            },
        };
        Ok(Self {
            name: device.name.clone(),
            is_full_policy: spec.policy == Policy::Full,
            timer: Timer::default(),
            layout,
            inner: Mutex::new((device, cache)),
            failure: OnceLock::new(),
        })
    }

    pub fn check_sound(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub fn capacity(&self) -> usize {
        self.layout.capacity
    }

    pub fn stats(&self, host: &Host) -> CacheStats {
        let dirty_rows = self.run(host, None, |session| session.count_dirty()).unwrap_or_default();
        CacheStats { dirty_rows, latency: self.timer.latency(), ..self.inner.lock().1.stats }
    }

    /// Those of these distinct ids that have no row in any tier.
    pub fn absent(&self, host: &Host, ids: &[i64]) -> Result<Vec<i64>> {
        self.run(host, None, |session| session.misses_of(ids).map(|missed| host.absent(&missed)))?
    }

    fn run<T>(
        &self,
        host: &Host,
        stream: Option<Stream>,
        work: impl FnOnce(&mut Session) -> Result<T>,
    ) -> Result<T> {
        let (device, cache) = &mut *self.inner.lock();
        self.check_sound()?;
        let fail = |error: Error| {
            let fault = || {
                Code::Unavailable
                    .error(format!("the GPU tier was lost, and the shard must be opened again: {error}"))
            };
            self.failure.get_or_init(fault).clone()
        };
        let queue = device.begin(stream.unwrap_or(device.own_stream)).map_err(fail)?;
        let mut session = Session { queue, cache, host, refusal: None };
        work(&mut session).map_err(|error| session.refusal.take().unwrap_or_else(|| fail(error)))
    }

    pub fn lookup(&self, host: &Host, lookup: &Lookup, out: &mut [f32]) -> Result<()> {
        let _timing = self.timer.start();
        pieces::lookup(self, host, lookup, out)
    }

    /// Whether [`Self::update`] takes this request whole.
    pub fn fits(&self, update: &Update) -> bool {
        update.ids.len() <= self.layout.max_ids
            && update.gradients.len() <= self.layout.stage_rows * self.layout.shape.dimension
    }

    /// The most distinct ids that [`Self::update`] and [`Self::bypass`] are sure to take.
    pub fn stage_rows(&self) -> usize {
        self.layout.stage_rows
    }

    pub fn update(&self, host: &Host, update: &Update, step: Step) -> Result<()> {
        host.wait_for_room();
        let _timing = self.timer.start();
        self.run(host, None, |session| session.update_from_host(update, step))
    }

    /// Runs a write on the host instead, with no copy of its distinct `ids` here meanwhile.
    pub fn bypass(&self, host: &Host, ids: &[i64], write: impl FnOnce() -> Result<()>) -> Result<()> {
        self.run(host, None, |session| session.release(ids).map(|()| write()))?
    }

    /// Loads rows without reading them.
    pub fn prefetch(&self, host: &Host, ids: &[i64]) -> Result<()> {
        for ids in ids.chunks(self.layout.stage_rows) {
            // The disk is read outside the lock, so that the batch before goes on meanwhile.
            let missed = self.run(host, None, |session| session.misses_of(ids))?;
            host.load(&missed)?;
            self.run(host, None, |session| session.load(&missed))?;
        }
        Ok(())
    }

    /// A batch in GPU memory, ordered with the work on `stream`.
    pub fn lookup_in_place(
        &self,
        host: &Host,
        stream: Stream,
        batch: &Batch,
        missing: Missing,
    ) -> Result<Verdict> {
        let _timing = self.timer.start();
        self.run(host, Some(stream), |session| session.lookup(batch, missing))
    }

    pub fn update_in_place(&self, host: &Host, stream: Stream, batch: &Batch, step: Step) -> Result<Verdict> {
        host.wait_for_room();
        let _timing = self.timer.start();
        self.run(host, Some(stream), |session| session.update(batch, step))
    }

    pub fn download<T: bytemuck::Pod>(
        &self,
        host: &Host,
        stream: Stream,
        from: u64,
        len: usize,
    ) -> Result<Vec<T>> {
        self.run(host, Some(stream), |session| session.queue.download_vec(from, len))
    }

    pub fn upload(&self, host: &Host, stream: Stream, to: u64, from: &[f32]) -> Result<()> {
        self.run(host, Some(stream), |session| session.queue.upload(to, from))
    }

    /// Marks the dirty rows here and on the host in one step, so that none slips between.
    pub fn begin_cut(&self, host: &Host) -> u64 {
        let cache = &mut self.inner.lock().1;
        cache.args.dirty ^= 1;
        cache.unswept = Some(0);
        host.begin_cut()
    }

    /// Hands every marked row to the host.
    pub fn sweep(&self, host: &Host) -> Result<()> {
        loop {
            host.wait_to_sweep()?;
            if !self.run(host, None, |session| session.sweep_some())? {
                return Ok(());
            }
        }
    }
}
