//! A stack with the threads that work on it.

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use embank_api::{Code, Context, Result};

use crate::ShardConfig;
use crate::ssd::SsdTier;
use crate::stack::Stack;

/// Prefetches that may wait. One that is further behind would come too late to help.
const PREFETCH_BACKLOG: usize = 4;
const PREFETCH_IDS: usize = 1 << 22;

pub struct Running {
    pub stack: Arc<Stack>,
    /// Dropping it ends the prefetcher.
    prefetches: Option<SyncSender<Vec<i64>>>,
    threads: Vec<JoinHandle<()>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.prefetches = None;
        self.stack.host.stop_flusher();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    std::thread::Builder::new()
        .name(format!("embank-{name}"))
        .spawn(work)
        .or_code(Code::Unavailable, "starting a thread")
}

impl Running {
    /// Starts what reads need, and loads the tiers that hold the whole shard.
    pub fn start(stack: Stack, config: &ShardConfig) -> Result<Self> {
        let (prefetches, wanted) = sync_channel::<Vec<i64>>(PREFETCH_BACKLOG);
        let mut running = Self { stack: Arc::new(stack), prefetches: Some(prefetches), threads: Vec::new() };
        // A prefetch is a hint: the lookup that follows will meet the same error and report it.
        running.add("prefetch", move |stack| wanted.iter().for_each(|ids| drop(stack.prefetch(&ids))))?;
        if running.stack.host.ssd.get().is_some() {
            running.add("ssd", |stack| stack.host.ssd.get().into_iter().for_each(SsdTier::run_writer))?;
        }
        running.stack.load_whole_shard(config).map(|()| running)
    }

    /// The work must end once the flusher is stopped.
    pub fn add(&mut self, name: &str, work: impl FnOnce(&Stack) + Send + 'static) -> Result<()> {
        let stack = self.stack.clone();
        spawn(name, move || work(&stack)).map(|thread| self.threads.push(thread))
    }

    pub fn prefetch(&self, ids: &[i64]) -> Result<()> {
        self.stack.check_owned(ids)?;
        let wanted = &ids[..ids.len().min(PREFETCH_IDS)];
        self.prefetches.iter().for_each(|prefetches| drop(prefetches.try_send(wanted.to_vec())));
        Ok(())
    }
}
