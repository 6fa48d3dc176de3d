//! Writes on the CPU, one chunk of distinct ids at a time. The caller is the only writer, so a
//! row that it fetched stays current while the lock is released.

use std::ops::Range;

use embank_api::Result;

use super::fetch::Fetch;
use super::{Host, Tiers};
use crate::maths::with_simd;
use crate::memory::{Change, Dirt, SCRATCH_ROWS, Spill};

impl Host {
    /// Changes the rows of `ids[range]`, creating those that don't exist.
    pub fn change<C: Change>(&self, ids: &[i64], range: Range<usize>, change: &C) -> Result<()> {
        let (missed, mut fetch) = self.edit(|tiers| {
            let _timing = self.memory_latency.start();
            let missed = tiers.memory.change(&self.workers, ids, range.clone(), change, &mut tiers.queue);
            let fetch = self.begin_fetch(tiers, missed.iter().map(|&position| ids[position]).collect());
            (missed, fetch)
        });
        self.count(range.len(), missed.len());
        if missed.is_empty() {
            return Ok(());
        }
        // Even a put reads the store, to keep the count of rows exact.
        self.finish_fetch(&mut fetch)?;
        let mut scratch = vec![0.0; SCRATCH_ROWS * self.shape.dimension];
        with_simd!(
            |simd| for (index, row) in fetch.numbers.chunks_exact_mut(self.shape.width()).enumerate() {
                let (weights, state) = row.split_at_mut(self.shape.weight_len);
                if C::READS_ROW && !fetch.found[index] {
                    self.initial.fill_stored(fetch.ids[index], weights, &mut scratch[..self.shape.dimension]);
                }
                change.apply(simd, missed[index], weights, state, &mut scratch);
            }
        );
        let created = fetch.found.iter().filter(|&&found| !found).count();
        self.store_rows(&fetch.ids, &fetch.numbers, |_| Dirt::Dirty, created);
        Ok(())
    }

    /// Takes whole rows that are newer than any here. `created` is how many rows the shard has
    /// gained, whether or not they are among these.
    pub fn store_rows(&self, ids: &[i64], numbers: &[f32], dirt: impl Fn(usize) -> Dirt, created: usize) {
        let weight_len = self.shape.weight_len;
        self.edit(|Tiers { memory, queue, rows }| {
            *rows += created as u64;
            for (position, (&id, row)) in ids.iter().zip(numbers.chunks_exact(self.shape.width())).enumerate()
            {
                if let Some(&ahead) = ids.get(position + 8) {
                    memory.expect(ahead);
                }
                if dirt(position) == Dirt::Marked {
                    // An older marked copy goes first, so that the cut ends up with this one.
                    memory.remove(id, queue);
                    queue.take(id, Dirt::Marked, &row[..weight_len], &row[weight_len..]);
                    if self.is_full_policy {
                        memory.insert(id, row, Dirt::Clean, queue);
                    }
                } else {
                    memory.insert(id, row, Dirt::Dirty, queue);
                }
            }
        });
    }

    /// Gives those of these distinct ids that are in memory, and fetches the others.
    fn look_for(&self, ids: &[i64]) -> Result<(Vec<i64>, Fetch)> {
        let tiers = self.tiers.read();
        let (cached, missed) = tiers.memory.expecting(ids).partition(|&id| tiers.memory.contains(id));
        let mut fetch = self.begin_fetch(&tiers, missed);
        drop(tiers);
        self.finish_fetch(&mut fetch).map(|()| (cached, fetch))
    }

    /// Those of these distinct ids that have no row here. The GPU tier may have one.
    pub fn absent(&self, ids: &[i64]) -> Result<Vec<i64>> {
        let (_, fetch) = self.look_for(ids)?;
        // The write that asks is about to need them.
        self.fill(&fetch);
        Ok(fetch.ids_where(false).collect())
    }

    /// Those of these ids for which nothing here is newer than the store.
    pub fn without_newer_copies(&self, ids: &[i64]) -> Vec<i64> {
        let Tiers { memory, queue, .. } = &*self.tiers.read();
        ids.iter().copied().filter(|&id| !memory.is_unwritten(id) && queue.get(id).is_none()).collect()
    }

    pub fn delete(&self, ids: &[i64]) -> Result<()> {
        let (mut existing, fetch) = self.look_for(ids)?;
        existing.extend(fetch.ids_where(true));
        self.edit(|Tiers { memory, queue, rows }| {
            *rows -= existing.len() as u64;
            for (position, &id) in existing.iter().enumerate() {
                if let Some(&ahead) = existing.get(position + 16) {
                    memory.expect(ahead);
                }
                memory.remove(id, queue);
                queue.delete(id);
            }
        });
        Ok(())
    }
}
