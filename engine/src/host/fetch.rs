//! Gets the rows that the memory tier missed: from the queue, the SSD tier or else RocksDB.

use std::sync::atomic::Ordering::Relaxed;

use embank_api::Result;
use embank_api::key::Key;

use super::{Host, Tiers};
use crate::Moment;
use crate::memory::Dirt;

/// Fewer keys than this aren't worth waking a thread for.
const MIN_KEYS_PER_READ: usize = 4;

pub(super) struct Fetch {
    pub ids: Vec<i64>,
    /// One whole row for each id; zeros where there is none.
    pub numbers: Vec<f32>,
    pub found: Vec<bool>,
    /// Positions in `ids` that only a disk can answer for. Afterwards, those that RocksDB was asked.
    unanswered: Vec<usize>,
    queue_version: u64,
    ssd_version: u64,
}

impl Fetch {
    pub fn row(&self, position: usize) -> &[f32] {
        let width = self.numbers.len() / self.ids.len();
        &self.numbers[position * width..][..width]
    }

    pub fn ids_where(&self, is_found: bool) -> impl Iterator<Item = i64> {
        self.ids.iter().zip(&self.found).filter_map(move |(&id, &found)| (found == is_found).then_some(id))
    }

    fn answer(&mut self, position: usize, row: &[f32]) {
        self.numbers[position * row.len()..][..row.len()].copy_from_slice(row);
        self.found[position] = true;
    }
}

impl Host {
    /// The half that needs the lock, in the same hold in which the ids were missed.
    pub(super) fn begin_fetch(&self, tiers: &Tiers, ids: Vec<i64>) -> Fetch {
        let mut fetch = Fetch {
            numbers: vec![0.0; ids.len() * self.shape.width()],
            found: vec![false; ids.len()],
            ids,
            unanswered: Vec::new(),
            queue_version: tiers.queue.version(),
            ssd_version: 0,
        };
        // When every row is in memory, a miss is an id that has none.
        if tiers.memory.len() as u64 != tiers.rows {
            for position in 0..fetch.ids.len() {
                match tiers.queue.get(fetch.ids[position]) {
                    Some(Some(row)) => fetch.answer(position, row),
                    Some(None) => {}
                    None => fetch.unanswered.push(position),
                }
            }
        }
        fetch
    }

    pub(super) fn finish_fetch(&self, fetch: &mut Fetch) -> Result<()> {
        let mut unanswered = std::mem::take(&mut fetch.unanswered);
        if let Some(ssd) = self.ssd.get().filter(|_| !unanswered.is_empty()) {
            let ids = Vec::from_iter(unanswered.iter().map(|&position| fetch.ids[position]));
            fetch.ssd_version = ssd.read(&self.workers, &ids, |at, row| fetch.answer(unanswered[at], row));
            unanswered.retain(|&position| !fetch.found[position]);
        }
        let keys =
            Vec::from_iter(unanswered.iter().map(|&position| (Key::of(fetch.ids[position]), position)));
        fetch.unanswered = unanswered;
        self.read_store(keys, |position, row| fetch.answer(position, row))
    }

    /// Gives `found` the number and the row of each key that has one.
    pub(super) fn read_store(
        &self,
        mut keys: Vec<(Key, usize)>,
        mut found: impl FnMut(usize, &[f32]),
    ) -> Result<()> {
        self.sieve.read().iter().for_each(|sieve| keys.retain(|entry| sieve.may_have(entry.0)));
        keys.sort_unstable();
        if keys.is_empty() {
            return Ok(());
        }
        let _timing = self.store_latency.start();
        self.store_reads.fetch_add(keys.len() as u64, Relaxed);
        let reads = &self.workers.reads;
        let part_len = keys.len().div_ceil(4 * reads.threads()).max(MIN_KEYS_PER_READ);
        let parts = reads.map(keys.chunks(part_len), |part| -> Result<_> {
            let (mut places, mut numbers) = (Vec::new(), Vec::<f32>::new());
            self.store.read(part.iter().map(|entry| entry.0), |at, row| {
                places.push(part[at].1);
                numbers.extend_from_slice(row);
            })?;
            Ok((places, numbers))
        });
        for part in parts {
            let (places, numbers) = part?;
            places
                .into_iter()
                .zip(numbers.chunks_exact(self.shape.width()))
                .for_each(|(at, row)| found(at, row));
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
        if let Some(ssd) = self.ssd.get() {
            let from_store = fetch.unanswered.iter().filter(|&&position| fetch.found[position]);
            ssd.fill(
                fetch.ssd_version,
                from_store.map(|&position| (fetch.ids[position], fetch.row(position))),
            );
        }
        self.edit(|Tiers { memory, queue, .. }| {
            if queue.version() != fetch.queue_version || !queue.has_room() {
                return;
            }
            for (position, &id) in fetch.ids.iter().enumerate() {
                if let Some(&ahead) = fetch.ids.get(position + 8) {
                    memory.expect(ahead);
                }
                let row = fetch.row(position);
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
