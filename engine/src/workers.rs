use std::num::NonZero;
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use embank_api::Result;
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// RocksDB reads one block at a time, so its queue depth comes from threads.
const READ_THREADS: usize = 32;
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
        let remaining = Mutex::new(parts.into_iter());
        let take_turns = || std::iter::from_fn(|| remaining.lock().next()).map(&work);
        helpers.in_place_scope(|scope| {
            let (sender, results) = mpsc::channel();
            for sender in std::iter::repeat_n(sender, helper_count) {
                scope.spawn(move |_| take_turns().for_each(|result| drop(sender.send(result))));
            }
            for result in take_turns() {
                done(result);
                results.try_iter().for_each(&mut done);
            }
            // The last parts are nearly done, and waking from sleep would take longer than they do.
            let patience = Instant::now() + SPIN_TIME;
            while Instant::now() < patience {
                match results.try_recv() {
                    Ok(result) => done(result),
                    Err(mpsc::TryRecvError::Empty) => std::hint::spin_loop(),
                    Err(mpsc::TryRecvError::Disconnected) => break,
                }
            }
            results.into_iter().for_each(done);
        });
    }
}
