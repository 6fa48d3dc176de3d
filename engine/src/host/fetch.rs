//! Gets the rows that the memory tier missed, from the queue or else from RocksDB.

use embank_api::Result;
use embank_api::key::Key;

use super::{Host, Tiers};
use crate::Moment;
use crate::memory::Dirt;

/// Fewer keys than this aren't worth waking a thread for.
const MIN_KEYS_PER_READ: usize = 8;

pub(super) struct Fetch {
    pub ids: Vec<i64>,
    /// One whole row for each id; zeros where there is none.
    pub numbers: Vec<f32>,
    pub found: Vec<bool>,
    /// Positions in `ids` that only the store can answer for.
    unanswered: Vec<(Key, usize)>,
    retired: u64,
}

impl Host {
    /// The half that needs the lock, in the same hold in which the ids were missed.
    pub(super) fn begin_fetch(&self, tiers: &Tiers, ids: Vec<i64>) -> Fetch {
        let width = self.shape.width();
        let (mut numbers, mut found) = (vec![0.0; ids.len() * width], vec![false; ids.len()]);
        let mut unanswered = Vec::new();
        // When every row is in memory, a miss is an id that has none.
        if tiers.memory.len() as u64 != tiers.rows {
            for (position, &id) in ids.iter().enumerate() {
                match tiers.queue.get(id) {
                    Some(Some(row)) => {
                        numbers[position * width..][..width].copy_from_slice(row);
                        found[position] = true;
                    }
                    Some(None) => {}
                    None => unanswered.push((Key::of(id), position)),
                }
            }
        }
        Fetch { ids, numbers, found, unanswered, retired: tiers.queue.retired() }
    }

    pub(super) fn finish_fetch(&self, fetch: &mut Fetch) -> Result<()> {
        let (width, reads) = (self.shape.width(), &self.workers.reads);
        fetch.unanswered.sort_unstable();
        let part_len = fetch.unanswered.len().div_ceil(8 * reads.threads()).max(MIN_KEYS_PER_READ);
        let parts = reads.map(fetch.unanswered.chunks(part_len), |part| -> Result<_> {
            let (mut positions, mut numbers) = (Vec::new(), Vec::<f32>::new());
            self.store.read(part.iter().map(|entry| entry.0), |at, row| {
                positions.push(part[at].1);
                numbers.extend(row.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)));
            })?;
            Ok((positions, numbers))
        });
        for part in parts {
            let (positions, numbers) = part?;
            for (position, row) in positions.into_iter().zip(numbers.chunks_exact(width)) {
                fetch.numbers[position * width..][..width].copy_from_slice(row);
                fetch.found[position] = true;
            }
        }
        Ok(())
    }

    /// Caches what a lookup fetched. A write may have overtaken it, so it yields to any newer copy.
    /// It gives up rather than wait for room, since lookups are never held.
    pub(super) fn fill(&self, fetch: &Fetch) {
        if !fetch.found.contains(&true) {
            return;
        }
        (self.observer)(Moment::BeforeFill);
        self.edit(|Tiers { memory, queue, .. }| {
            if queue.retired() != fetch.retired || !queue.has_room() {
                return;
            }
            for (position, row) in fetch.numbers.chunks_exact(self.shape.width()).enumerate() {
                if let Some(&ahead) = fetch.ids.get(position + 8) {
                    memory.expect(ahead);
                }
                let id = fetch.ids[position];
                let same = |queued: &[f32]| {
                    bytemuck::cast_slice::<_, u8>(queued) == bytemuck::cast_slice::<_, u8>(row)
                };
                if fetch.found[position]
                    && !memory.contains(id)
                    && queue.get(id).is_none_or(|queued| queued.is_some_and(same))
                {
                    memory.insert(id, row, Dirt::Clean, queue);
                }
            }
        });
    }
}
