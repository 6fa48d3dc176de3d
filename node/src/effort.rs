//! What long work has in common: it shows its progress, can be interrupted, and rides out outages.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use embank_api::{Code, Context, Result, ensure};
use embank_engine::Tick;

/// How long a shard or a bucket may stay away before the work fails.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const RETRY_PAUSE: Duration = Duration::from_secs(1);
const LOG_PAUSE: Duration = Duration::from_secs(10);

/// Counts bytes. Clones share the count.
#[derive(Clone, Default)]
pub struct Progress(Arc<(AtomicU64, AtomicU64)>);

impl Progress {
    pub fn done_bytes(&self) -> u64 {
        self.0.0.load(Relaxed)
    }

    /// It may grow as the work goes on.
    pub fn total_bytes(&self) -> u64 {
        self.0.1.load(Relaxed)
    }

    pub(crate) fn advance(&self, bytes: u64) {
        self.0.0.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn expect(&self, bytes: u64) {
        self.0.1.fetch_add(bytes, Relaxed);
    }

    /// Whether the work has let go of every other clone.
    pub(crate) fn has_ended(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Runs `work` on a thread of its own. Once this future is dropped, its next tick fails.
    pub(crate) async fn aside<T: Send + 'static>(
        &self,
        work: impl FnOnce(Tick) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (progress, waiting) = (self.clone(), Arc::new(()));
        let waiter = Arc::downgrade(&waiting);
        let tick = move |bytes| {
            ensure!(waiter.strong_count() > 0, Unavailable, "the work was interrupted");
            progress.advance(bytes);
            Ok(())
        };
        aside(move || work(&tick)).await
    }

    /// For work that nobody can ask about, since its table isn't open yet.
    pub(crate) async fn logged<T>(&self, what: &str, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            match tokio::time::timeout(LOG_PAUSE, &mut work).await {
                Ok(outcome) => return outcome,
                Err(_) => {
                    tracing::info!("{what}: {} of {} MiB", self.done_bytes() >> 20, self.total_bytes() >> 20)
                }
            }
        }
    }
}

pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.or_code(Code::Unavailable, "a background thread")?
}

/// Rides out the restart of a shard, or a short outage of the bucket.
pub async fn patiently<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let mut first_failure = None;
    loop {
        match attempt().await {
            Err(error)
                if error.code.is_retryable()
                    && first_failure.get_or_insert_with(Instant::now).elapsed() < PATIENCE =>
            {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            outcome => return outcome,
        }
    }
}
