use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use embank_api::Result;
use parking_lot::{Mutex, RwLock};
use rayon::{ThreadPool, ThreadPoolBuilder};

/// RocksDB reads one block at a time, so its queue depth comes from threads.
const READ_THREADS: usize = 48;
/// Below this many numbers a part is done sooner than a sleeping thread wakes.
const MIN_NUMBERS_PER_THREAD: usize = 1 << 17;
const SPIN_TIME: Duration = Duration::from_micros(200);

/// The threads that the shards of a process share. Work given to them never takes a shard's
/// locks, because the thread that waits for it may hold one.
pub struct Workers {
    pub(crate) compute: Pool,
    pub(crate) reads: Pool,
}

impl Workers {
    /// `threads` limits the cores that one request uses. The default is all of them.
    pub fn new(threads: Option<NonZero<usize>>) -> Result<Self> {
        let threads = threads.or(std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
        Ok(Self { compute: Pool::new("compute", threads, 8), reads: Pool::new("read", READ_THREADS, 1) })
    }

    /// How many of `rows` to put in each part of a batch.
    pub(crate) fn part_rows(&self, rows: usize, dimension: usize) -> usize {
        // A row costs a cache miss however narrow it is.
        let threads = (rows * dimension.max(32) / MIN_NUMBERS_PER_THREAD).min(self.compute.threads());
        // More parts than threads, so that one which wakes late takes less.
        rows.div_ceil(if threads > 1 { threads * 8 } else { 1 }).max(1)
    }
}

pub(crate) struct Pool {
    name: &'static str,
    threads: usize,
    /// How many parts are worth waking a helper for.
    parts_per_helper: usize,
    /// One fewer than the pool's threads, since the caller works too. They start when first needed,
    /// and if they can't, the caller works alone.
    helpers: OnceLock<Option<ThreadPool>>,
}

impl Pool {
    fn new(name: &'static str, threads: usize, parts_per_helper: usize) -> Self {
        Self { name, threads, parts_per_helper, helpers: OnceLock::new() }
    }

    fn helpers(&self) -> Option<&ThreadPool> {
        let name = self.name;
        let builder = || {
            ThreadPoolBuilder::new()
                .num_threads(self.threads - 1)
                .thread_name(move |_| format!("embank-{name}"))
        };
        let start =
            || builder().build().inspect_err(|error| tracing::warn!("no {name} threads: {error}")).ok();
        self.helpers.get_or_init(|| (self.threads > 1).then(start).flatten()).as_ref()
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Runs `work` on every part, and gives the results in the parts' order.
    pub fn map<P: Send, R: Send>(
        &self,
        parts: impl Iterator<Item = P>,
        work: impl Fn(P) -> R + Sync,
    ) -> Vec<R> {
        let mut results = Vec::new();
        self.run(parts.enumerate(), |(number, part)| (number, work(part)), |result| results.push(result));
        results.sort_unstable_by_key(|(number, _)| *number);
        results.into_iter().map(|(_, result)| result).collect()
    }

    /// Runs `work` on every part. The calling thread gives each result to `done` as it comes.
    pub fn run<P: Send, R: Send>(
        &self,
        parts: impl Iterator<Item = P>,
        work: impl Fn(P) -> R + Sync,
        mut done: impl FnMut(R),
    ) {
        let parts: Vec<P> = parts.collect();
        let Some(helpers) = (parts.len() > 1).then(|| self.helpers()).flatten() else {
            return parts.into_iter().map(work).for_each(done);
        };
        let helper_count =
            helpers.current_num_threads().min((parts.len() - 1).div_ceil(self.parts_per_helper));
        let mut awaited = parts.len();
        let (remaining, (sender, results)) = (Mutex::new(parts.into_iter()), mpsc::channel());
        let attempt = |part| catch_unwind(AssertUnwindSafe(|| work(part)));
        let take_turns = || std::iter::from_fn(|| remaining.lock().next()).map(attempt);
        let help = || take_turns().for_each(|result| drop(sender.send(result)));
        with_helpers(helpers, helper_count, &help, || {
            let mut own = take_turns();
            let mut patience = None;
            while awaited > 0 {
                let result = match results.try_recv().ok().or_else(|| own.next()) {
                    Some(result) => result,
                    // The last parts are nearly done, and waking from sleep would take longer than they do.
                    None if patience.get_or_insert_with(Instant::now).elapsed() < SPIN_TIME => continue,
                    None => results.recv().expect("the sender outlives this"),
                };
                done(result.unwrap_or_else(|panic| resume_unwind(panic)));
                awaited -= 1;
            }
        });
    }
}

/// Runs `own`, and `help` on those helpers that wake before it ends. A scope of rayon's would wait
/// for every one of them, which takes milliseconds while other threads have the cores.
#[allow(unsafe_code)]
fn with_helpers(helpers: &ThreadPool, count: usize, help: &(dyn Fn() + Sync), own: impl FnOnce()) {
    type Help = &'static (dyn Fn() + Sync);
    struct Closing(Arc<RwLock<Option<Help>>>);
    impl Drop for Closing {
        fn drop(&mut self) {
            *self.0.write() = None;
        }
    }
    // SAFETY: helpers use the reference only under the lock, and `Closing` takes it away before this
    // function returns or unwinds.
    let gate = Closing(Arc::new(RwLock::new(Some(unsafe {
        std::mem::transmute::<&(dyn Fn() + Sync), Help>(help)
    }))));
    for gate in std::iter::repeat_n(gate.0.clone(), count) {
        helpers.spawn(move || gate.read().iter().for_each(|help| help()));
    }
    own();
}
