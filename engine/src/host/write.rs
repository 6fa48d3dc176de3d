//! Writes on the CPU, one chunk of distinct ids at a time. The caller is the only writer, so a
//! row that it fetched stays current while the lock is released.

use std::ops::Range;

use embank_api::Result;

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

    /// Those of these distinct ids that have a row here. The GPU tier may have more.
    pub fn existing(&self, ids: &[i64]) -> Result<Vec<i64>> {
        let tiers = self.tiers.read();
        let (mut existing, missed): (Vec<i64>, Vec<i64>) =
            ids.iter().partition(|&&id| tiers.memory.contains(id));
        let mut fetch = self.begin_fetch(&tiers, missed);
        drop(tiers);
        self.finish_fetch(&mut fetch)?;
        existing.extend(fetch.ids.iter().zip(&fetch.found).filter_map(|(&id, &found)| found.then_some(id)));
        Ok(existing)
    }

    pub fn delete(&self, ids: &[i64]) -> Result<()> {
        let existing = self.existing(ids)?;
        self.edit(|Tiers { memory, queue, rows }| {
            *rows -= existing.len() as u64;
            for id in existing {
                memory.remove(id, queue);
                queue.delete(id);
            }
        });
        Ok(())
    }
}
