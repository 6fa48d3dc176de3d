//! Moves rows to RocksDB: the flusher's loop, and the host's part of a cut.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embank_api::Result;

use super::queue::Run;
use super::{Host, Tiers};
use crate::Moment;

const RETRY_PAUSE: Duration = Duration::from_secs(1);
pub(super) const COMPACTION_PAUSE: Duration = Duration::from_millis(20);
/// Short holds of the lock let lookups through during a sweep.
const SWEEP_ROWS: usize = 2048;
/// While writes go on, a sweep rests this many times as long as it has kept them out.
const REST_PER_WORK: u32 = 16;
/// After a cut, so that its commit doesn't wait behind a compaction.
const COMPACTION_DELAY: Duration = Duration::from_secs(2);
const WRITER_GONE_AFTER: Duration = Duration::from_millis(50);

impl Host {
    /// Writes sealed runs in order, until [`Self::stop_flusher`].
    pub fn run_flusher(&self) {
        let (mut flusher, mut last_written) = (self.flusher.lock(), Instant::now());
        while !flusher.stopped {
            if self.tiers.read().queue.is_in_cut() {
                flusher.compacts_at = flusher.compacts_at.map(|_| Instant::now() + COMPACTION_DELAY);
            } else if flusher.compacts_at.take_if(|time| *time <= Instant::now()).is_some() {
                parking_lot::MutexGuard::unlocked(&mut flusher, || self.store.put_off_compaction(false));
                continue;
            }
            let oldest = self.tiers.read().queue.oldest_sealed().cloned();
            let Some(run) = oldest else {
                match flusher.compacts_at {
                    Some(time) => _ = self.queue_changed.wait_until(&mut flusher, time),
                    None => self.queue_changed.wait(&mut flusher),
                }
                continue;
            };
            let outcome = parking_lot::MutexGuard::unlocked(&mut flusher, move || {
                if self.store.is_behind(last_written.elapsed())? {
                    return Ok(false);
                }
                (self.observer)(Moment::BeforeWriteBack);
                self.write_back(run).map(|()| true)
            });
            flusher.trouble = outcome.clone().err();
            self.queue_changed.notify_all();
            let pause = match outcome {
                Ok(true) => {
                    last_written = Instant::now();
                    continue;
                }
                Ok(false) => COMPACTION_PAUSE,
                Err(error) => {
                    tracing::error!("writes are refused until this passes: {error}");
                    RETRY_PAUSE
                }
            };
            self.queue_changed.wait_while_for(&mut flusher, |flusher| !flusher.stopped, pause);
        }
    }

    fn write_back(&self, run: Arc<Run>) -> Result<()> {
        let order = run.order();
        self.sift(order.iter().map(|entry| entry.0.id()));
        self.store.ingest(&self.store.write_file(run.rows_in(&order))?)?;
        self.ssd.get().inspect(|ssd| ssd.replace(run.rows_in(&order).map(|(key, row)| (key.id(), row))));
        let wants_spare = self.edit(|Tiers { queue, .. }| {
            queue.retire();
            queue.wants_spare()
        });
        if let Some(spare) = Arc::into_inner(run).filter(|_| wants_spare).map(Run::emptied) {
            self.edit(|tiers| tiers.queue.keep_spare(spare));
        }
        Ok(())
    }

    pub fn stop_flusher(&self) {
        self.signal(|flusher| flusher.stopped = true);
        self.ssd.get().inspect(|ssd| ssd.freeze());
    }

    /// Fixes the contents of a cut, and gives its number of rows. No write is under way.
    pub fn begin_cut(&self) -> u64 {
        self.edit(|tiers| {
            tiers.memory.mark_dirty();
            tiers.queue.begin_cut();
            tiers.rows
        })
    }

    pub fn wait_to_sweep(&self) -> Result<()> {
        self.flusher.lock().check()?;
        // The queue's room is left to writers, while there are any.
        self.wait_until(|queue| {
            queue.oldest_sealed().is_none() || queue.has_room_for_marked() && !self.is_being_written()
        })
    }

    /// Writers hand marked rows over under the lock, and taking new pages would be most of that time.
    fn make_spare_run(&self) {
        let tiers = self.tiers.read();
        let run = tiers.queue.spare_to_make(tiers.memory.marked());
        drop(tiers);
        run.map(Run::ready).into_iter().for_each(|run| self.edit(|tiers| tiers.queue.keep_spare(run)));
    }

    /// Makes a sweep go gently for a moment.
    pub fn note_write(&self) {
        *self.last_write.lock() = Instant::now();
    }

    fn is_being_written(&self) -> bool {
        self.last_write.lock().elapsed() < WRITER_GONE_AFTER
    }

    /// Writes the marked rows, and makes `folder` a copy of the store as of the cut. It may be
    /// called again after a failure. The GPU tier has already handed over its marked rows.
    pub fn finish_cut(&self, folder: &Path) -> Result<()> {
        self.store.put_off_compaction(true);
        self.signal(|flusher| flusher.compacts_at = Some(Instant::now() + COMPACTION_DELAY));
        let (mut next, rows) = (Some(0), SWEEP_ROWS.min(self.chunk_rows));
        self.make_spare_run();
        while let Some(bucket) = next {
            self.wait_to_sweep()?;
            let took;
            (next, took) = self.edit(|Tiers { memory, queue, .. }| {
                let start = Instant::now();
                (memory.sweep(bucket, rows, queue), start.elapsed())
            });
            if self.is_being_written() {
                std::thread::sleep(took * REST_PER_WORK);
            }
        }
        self.edit(|tiers| tiers.queue.seal());
        self.wait_until(|queue| queue.oldest_sealed().is_none())?;
        self.store.link_into(folder)?;
        self.edit(|tiers| tiers.queue.end_cut());
        self.signal(|_| {});
        Ok(())
    }

    /// Tells writers that a cut can't go on, so that none waits for it.
    pub fn report_cut(&self, outcome: &Result<()>) {
        self.signal(|flusher| flusher.cut_trouble = outcome.clone().err());
    }
}
