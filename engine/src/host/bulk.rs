//! The host's part in what moves rows in bulk: imports, preloads and preserving.

use embank_api::Result;
use embank_api::key::Key;

use super::{Host, Tiers};
use crate::memory::{Dirt, MemoryTier};

/// Short holds of the lock let lookups through.
const ROWS_PER_HOLD: usize = 8192;

impl Host {
    /// Takes rows that equal the store's, as far as there is room for them. Nothing else runs yet.
    pub fn preload<'a>(&self, rows: impl Iterator<Item = (i64, &'a [f32])> + Clone) {
        self.edit(|Tiers { memory, queue, .. }| {
            let mut ahead = rows.clone().skip(8);
            for (id, row) in rows.take(memory.capacity() - memory.len()) {
                ahead.next().inspect(|(id, _)| memory.expect(*id));
                memory.insert(id, row, Dirt::Clean, queue);
            }
        });
    }

    /// Gives `keep` the memory tier's rows, hottest first, in stretches of ids and whole rows, until
    /// it answers false.
    pub fn each_cached(&self, mut keep: impl FnMut(&[i64], &[f32]) -> Result<bool>) -> Result<()> {
        let (mut ids, mut rows) = (Vec::new(), Vec::new());
        for heats in [3..=3, 1..=2, 0..=0] {
            let steps = self.tiers.read().memory.parts(self.chunk_rows.div_ceil(8));
            for buckets in steps {
                self.tiers.read().memory.copy_out(buckets, &heats, &mut ids, &mut rows);
                if !keep(&ids, &rows)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn edit_cached(&self, ids: &[i64], edit: impl Fn(&mut MemoryTier, i64, &mut super::Queue)) {
        for ids in ids.chunks(ROWS_PER_HOLD) {
            self.edit(|Tiers { memory, queue, .. }| {
                for (position, &id) in
                    ids.iter().enumerate().take(if memory.len() > 0 { ids.len() } else { 0 })
                {
                    ids.get(position + 8).inspect(|&&ahead| memory.expect(ahead));
                    edit(memory, id, queue);
                }
            });
        }
    }

    /// Waits until no cut runs, or fails if that one can't end.
    pub fn wait_for_cut(&self) -> Result<()> {
        let mut flusher = self.flusher.lock();
        while self.tiers.read().queue.is_in_cut() {
            flusher.cut_trouble.clone().map_or_else(|| flusher.check(), Err)?;
            self.queue_changed.wait(&mut flusher);
        }
        Ok(())
    }

    /// Brings the store up to date for these ids, which are in its order, and counts those that it
    /// lacks. No cut runs, and the caller is the only writer.
    pub fn settle(&self, ids: &[i64]) -> Result<usize> {
        self.edit_cached(ids, |memory, id, queue| memory.evict(id, queue));
        let runs = self.edit(|tiers| {
            tiers.queue.seal();
            tiers.queue.sealed_count()
        });
        self.wait_until(|queue| queue.has_retired(runs))?;
        while self.store.is_behind(std::time::Duration::ZERO)? {
            self.flusher.lock().check()?;
            std::thread::sleep(super::flush::COMPACTION_PAUSE);
        }
        let mut created = ids.len();
        for ids in ids.chunks(self.chunk_rows) {
            self.read_store(ids.iter().map(|&id| (Key::of(id), 0)).collect(), |_, _| created -= 1)?;
        }
        Ok(created)
    }

    /// Runs `ingest`, which gives the store new rows for settled ids, and drops the older copies
    /// that lookups have cached since. The SSD tier takes those of the rows that are given.
    pub fn replace<'a>(
        &self,
        ids: &[i64],
        row: impl Fn(usize) -> Option<&'a [f32]> + Clone,
        created: usize,
        ingest: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // First, since a count that is too low could say that every row is in memory.
        self.edit(|tiers| tiers.rows += created as u64);
        self.sift(ids.iter().copied());
        ingest()?;
        if let Some(ssd) = self.ssd.get() {
            ssd.replace(ids.iter().enumerate().map(move |(at, &id)| (id, row(at))));
        }
        self.edit(|tiers| tiers.queue.note_store_changed());
        self.edit_cached(ids, |memory, id, queue| memory.remove(id, queue));
        Ok(())
    }
}
