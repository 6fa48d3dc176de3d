//! A cut makes a new base from the shard as it is at one instant, while writes go on.
//!
//! Beginning one is quick: it starts a journal file and marks the dirty rows. A thread then writes
//! the marked rows, and a writer that reaches one first hands over its old value. One cut runs at
//! a time.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use embank_api::checkpoint::CheckpointId;
use embank_api::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::Moment;
use crate::journal::{self, Record, RetryKeys};
use crate::shard::{Core, spawn};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The number of a copy that never becomes the base.
const SCRATCH_BASE: u64 = 0;

#[derive(Clone, PartialEq)]
pub enum Purpose {
    Trim,
    Checkpoint(CheckpointId),
    Stop,
    /// Gives the dirty rows their ages, by writing them back.
    Expiry,
}

#[derive(Default)]
pub struct Cutter {
    progress: Mutex<Progress>,
    changed: Condvar,
}

#[derive(Default)]
struct Progress {
    running: bool,
    /// Of the running cut, or else of the last one.
    purpose: Option<Purpose>,
    error: Option<Error>,
    thread: Option<JoinHandle<()>>,
    abandoned: bool,
}

struct Cut {
    purpose: Purpose,
    base: u64,
    rows: u64,
    retry_keys: Vec<Record>,
}

impl Cutter {
    /// Waits for the running cut, but not for one that is failing.
    fn idle(&self) -> Result<MutexGuard<'_, Progress>> {
        let mut progress = self.progress.lock();
        self.changed.wait_while(&mut progress, |progress| progress.running && progress.error.is_none());
        match &progress.error {
            Some(error) if progress.running => Err(error.clone()),
            _ => Ok(progress),
        }
    }

    /// Waits while the cut for `purpose` runs, and fails if it can't end.
    pub fn wait_until_ended(&self, purpose: &Purpose) -> Result<()> {
        let is_running = |progress: &Progress| progress.running && progress.purpose.as_ref() == Some(purpose);
        let mut progress = self.progress.lock();
        self.changed.wait_while(&mut progress, |progress| is_running(progress) && progress.error.is_none());
        progress.error.clone().filter(|_| is_running(&progress)).map_or(Ok(()), Err)
    }

    /// As [`Self::wait_until_ended`], and fails too if that cut was the latest and ended badly.
    pub fn wait_for(&self, purpose: &Purpose) -> Result<()> {
        self.wait_until_ended(purpose)?;
        let progress = self.progress.lock();
        progress.error.clone().filter(|_| progress.purpose.as_ref() == Some(purpose)).map_or(Ok(()), Err)
    }

    /// Ends the running cut's thread. The flusher is stopped first, so that this is quick.
    pub fn abandon(&self) {
        let thread = {
            let mut progress = self.progress.lock();
            progress.abandoned = true;
            progress.thread.take()
        };
        self.changed.notify_all();
        let _ = thread.map(JoinHandle::join);
    }
}

impl Core {
    /// Returns once the cut's contents are fixed.
    pub fn begin_cut(self: &Arc<Self>, purpose: Purpose) -> Result<()> {
        let mut progress = self.cutter.idle()?;
        let mut writer = self.writer.lock();
        match purpose {
            // Another writer may have got here first.
            Purpose::Trim if !self.is_trim_due() => return Ok(()),
            Purpose::Stop => self.check_sound()?,
            _ => self.check_writable(&writer)?,
        }
        // Without a journal, a crash must still return to the last checkpoint.
        let is_scratch = purpose == Purpose::Expiry && self.folder.state().unlogged;
        let base = if is_scratch { SCRATCH_BASE } else { self.journal.rotate()? };
        let retry_keys = writer.retry_keys.records(Instant::now());
        let cut = Cut { purpose: purpose.clone(), base, rows: self.stack.begin_cut(), retry_keys };
        drop(writer);

        let core = self.clone();
        // Rows are marked now, and nothing else would ever write them.
        let thread = self.or_fault(|| spawn("cut", move || core.run_cut(&cut)))?;
        *progress =
            Progress { running: true, purpose: Some(purpose), thread: Some(thread), ..Progress::default() };
        Ok(())
    }

    fn run_cut(&self, cut: &Cut) {
        (self.config.observer)(Moment::BeforeSweep);
        let outcome = self.or_fault(|| Ok(self.finish(cut))).flatten();
        if let Err(error) = &outcome {
            tracing::warn!("a cut failed: {error}");
        }
        let mut progress = self.cutter.progress.lock();
        (progress.running, progress.error) = (false, outcome.err());
        self.cutter.changed.notify_all();
    }

    fn finish(&self, cut: &Cut) -> Result<()> {
        // Marks can't be taken back, so no error ends this part.
        self.keep_trying(|| self.stack.finish_cut(&self.folder.base(cut.base)), |_| true)?;
        if cut.base == SCRATCH_BASE {
            return self.folder.remove_other_bases();
        }
        self.keep_trying(|| self.commit(cut), |error| error.code.is_retryable())
    }

    /// Tries until it succeeds or the shard stops. Writes are refused meanwhile.
    fn keep_trying(&self, step: impl Fn() -> Result<()>, may_pass: impl Fn(&Error) -> bool) -> Result<()> {
        loop {
            let outcome = step();
            if outcome.as_ref().is_err_and(|error| !may_pass(error)) {
                self.stack.host.report_cut(&Ok(()));
                return outcome;
            }
            self.stack.host.report_cut(&outcome);
            let mut progress = self.cutter.progress.lock();
            progress.error = outcome.clone().err();
            if outcome.is_ok() || progress.abandoned || self.check_sound().is_err() {
                return outcome;
            }
            self.cutter.changed.notify_all();
            self.cutter.changed.wait_for(&mut progress, RETRY_PAUSE);
        }
    }

    /// It may be run again. Until the state is replaced, the old base and the whole journal stand.
    fn commit(&self, cut: &Cut) -> Result<()> {
        self.folder.summarise(&self.folder.base(cut.base), cut.rows)?;
        RetryKeys::save(&journal::keys_path(&self.folder.journal(), cut.base), &cut.retry_keys)?;
        self.folder.commit(|state| {
            state.base = cut.base;
            state.unlogged &= cut.purpose != Purpose::Stop;
            state.base_is = match &cut.purpose {
                Purpose::Trim | Purpose::Expiry => "the last trim of its journal".into(),
                Purpose::Checkpoint(id) => format!("checkpoint {id}"),
                Purpose::Stop => "its last clean stop".into(),
            };
        })?;
        if let Purpose::Checkpoint(id) = &cut.purpose {
            self.folder.publish(id)?;
        }
        self.journal.drop_before(cut.base)?;
        self.folder.drop_old_inherited_keys()?;
        self.folder.remove_other_bases()
    }
}
