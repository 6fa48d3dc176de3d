//! Deletes the rows that haven't been written for `expireAfter`.
//!
//! Rows are stamped on their way into the store, so writes and kernels pay nothing, and a stamp can
//! only be late. Every so often a round brings the stamps up to date with a cut, and then scans the
//! store. A row that is old there and has no newer copy above goes by an ordinary, journalled delete.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use embank_api::Result;
use embank_api::key::{Key, shard_range};
use embank_api::plan::Plan;
use embank_api::request::Write;
use parking_lot::Mutex;

use crate::Moment;
use crate::cut::Purpose;
use crate::running::spawn;
use crate::shard::Core;
use crate::store::{Ages, Reading};

/// A row waits up to a round for its stamp, and up to another for the scan.
const ROUNDS_PER_LIFETIME: u32 = 8;
const LONGEST_NAP: Duration = Duration::from_secs(10);
/// A scan pins the store's files, so it starts afresh after this many rows.
const ROWS_PER_SCAN: usize = 1 << 18;
/// Writers wait while these are checked and deleted.
const ROWS_PER_DELETE: usize = 4096;
/// Garbage that isn't worth a compaction, however few the rows.
const SLACK_BYTES: u64 = 64 << 10;
/// Files are replaced this much at a time.
const COMPACTION_BYTES: u64 = 1 << 30;

/// Ends its thread when it is dropped, which is quick once the flusher has been stopped.
pub struct Expiry {
    pub rounds: Arc<Rounds>,
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

pub struct Rounds {
    core: Arc<Core>,
    /// In seconds, as are all times here.
    lifetime: u32,
    /// When the last one began, or else the shard opened. Held during a round.
    last: Mutex<u32>,
}

impl Expiry {
    pub fn start(core: &Arc<Core>) -> Result<Option<Self>> {
        let Some((period, ages)) = core.config.table.spec.expire_after.zip(core.stack.host.store.ages.get())
        else {
            return Ok(None);
        };
        let rounds =
            Arc::new(Rounds { core: core.clone(), lifetime: period.seconds, last: ages.read().now.into() });
        let (running, (stop, stopped)) = (rounds.clone(), channel());
        let nap = LONGEST_NAP.min(Duration::from_secs(rounds.interval().into()) / 4);
        let run = move || {
            while stopped.recv_timeout(nap) == Err(RecvTimeoutError::Timeout) {
                let core = &running.core;
                // A shard that takes no writes has its own reason, and says so.
                let is_writable = || core.check_writable(&core.writer.lock()).is_ok();
                if running.is_due()
                    && let Err(error) = running.run()
                    && is_writable()
                {
                    tracing::warn!("old rows stay in shard {} for now: {error}", core.config.shard);
                }
            }
        };
        let thread = core.config.tuning.expires_unasked.then(|| spawn("expiry", run)).transpose()?;
        Ok(Some(Self { rounds, thread: thread.map(|thread| (stop, thread)) }))
    }
}

impl Drop for Expiry {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            self.rounds.core.stack.host.store.stop_compacting();
            let _ = thread.join();
        }
    }
}

impl Rounds {
    fn ages(&self) -> &Ages {
        self.core.stack.host.store.ages.get().expect("there are rounds only with ages")
    }

    fn interval(&self) -> u32 {
        (self.lifetime / ROUNDS_PER_LIFETIME).max(1)
    }

    fn is_due(&self) -> bool {
        let Reading { now, earliest, .. } = self.ages().read();
        let since_last = now.saturating_sub(*self.last.lock());
        // The second holds however often the shard is restarted.
        since_last >= self.interval() || now.saturating_sub(earliest) >= self.lifetime + self.interval()
    }

    pub fn run(&self) -> Result<()> {
        let mut last = self.last.lock();
        let reading = self.ages().read();
        *last = reading.now;
        // It also stores the last round's deletes, and lets go of the files that were replaced since.
        self.core.begin_cut(Purpose::Expiry)?;
        self.core.cutter.wait_for(&Purpose::Expiry)?;
        self.compact()?;
        if reading.now.saturating_sub(reading.earliest) >= self.lifetime {
            self.sweep(|stamp| reading.age(stamp) >= self.lifetime)?;
            self.ages().note_swept(reading.now - self.lifetime);
        }
        Ok(())
    }

    /// RocksDB compacts as files arrive, so a table that is written slowly would keep its garbage.
    fn compact(&self) -> Result<()> {
        let (config, host) = (&self.core.config, &self.core.stack.host);
        let bytes = host.store.file_bytes()?;
        if bytes <= 2 * Plan::of(&config.table.spec)?.stored_bytes(host.rows()) + SLACK_BYTES {
            return Ok(());
        }
        let parts = bytes.div_ceil(COMPACTION_BYTES) as u32;
        (0..parts).try_for_each(|part| {
            host.check_writable()?;
            host.store.compact(&shard_range(config.shard * parts + part, config.table.spec.shards * parts))
        })
    }

    fn sweep(&self, is_old: impl Fn(Option<u32>) -> bool) -> Result<()> {
        let host = &self.core.stack.host;
        let mut next = Some(Key(0));
        while let Some(first) = next.take() {
            host.check_writable()?;
            let (mut old, mut seen) = (Vec::new(), 0);
            host.store.scan_stamps(first, |key, stamp| {
                seen += 1;
                next = (seen > ROWS_PER_SCAN).then_some(key);
                old.extend((next.is_none() && is_old(stamp)).then(|| key.id()));
                next.is_none()
            })?;
            for ids in old.chunks(ROWS_PER_DELETE) {
                (self.core.config.observer)(Moment::BeforeExpiry);
                self.delete(ids, &is_old)?;
            }
        }
        Ok(())
    }

    /// Spares those that have been written since their stamps were read, or whose stamps lag.
    fn delete(&self, ids: &[i64], is_old: impl Fn(Option<u32>) -> bool) -> Result<()> {
        let core = &self.core;
        core.in_turn(|writer| {
            // A new value only moves down, so looking from the top can't miss one.
            let (settled, mut old) = (core.stack.without_newer_copies(ids)?, Vec::new());
            core.stack.host.store.read_stamps(settled.iter().map(|&id| Key::of(id)), |at, stamp| {
                old.extend(is_old(stamp).then_some(settled[at]));
            })?;
            if !old.is_empty() {
                let delete = Write::Delete { ids: old[..].into() };
                core.with_ready(&delete, core.step(None, None)?, None, |ready| {
                    core.commit_write(&mut writer.retry_keys, ready)
                })?;
                core.expired_rows.fetch_add(old.len() as u64, Relaxed);
            }
            core.stack.refill_gpu(ids)
        })
    }
}
