//! The SSD tier: copies of the store's rows in one file, each found by one small read.
//!
//! It is worth having when the table is far larger than RAM, and this disk is quicker than the
//! store's or CPU is short. It holds nothing that the store lacks, so no failure here is an error:
//! it costs hits. A row that the store gets anew is replaced here before anything above lets it go.

mod disk;
pub mod file;
mod index;
pub mod record;
mod ring;
mod uring;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use embank_api::Result;
use embank_api::plan::{BLOCK_BYTES, SsdLayout};
use embank_api::spec::SsdCache;
use embank_api::stats::CacheStats;
use parking_lot::{Condvar, Mutex};

use disk::Disk;
use file::{Preserved, RingMark};
use index::Index;
use ring::Ring;

use crate::checksum::fingerprint;
use crate::durable::at;
use crate::timing::Timer;
use crate::{Tuning, Workers, system};

/// Short holds of the lock let other lookups through.
const ROWS_PER_HOLD: usize = 512;
/// How long write-back waits for a disk that takes nothing.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct SsdTier {
    pub layout: SsdLayout,
    /// Through the page cache, for the header and the hot rows. It holds the file's lock.
    pub file: File,
    pub is_writable: bool,
    disk: Disk,
    ring: Mutex<Ring>,
    changed: Condvar,
    /// Held while a segment is written or reclaimed, and taken before `ring`.
    working: Mutex<()>,
    timer: Timer,
}

impl SsdTier {
    /// Goes on from the preserved file if it has this layout. A reader takes any, and has no tier
    /// without one.
    pub fn open(
        spec: &SsdCache,
        layout: SsdLayout,
        path: &Path,
        spare_bytes: u64,
        preserved: Option<Preserved>,
        tuning: &Tuning,
    ) -> Result<Self> {
        let is_writable = !spec.read_only;
        let preserved = preserved.filter(|preserved| preserved.header.ring.is_some());
        let preserved = match is_writable {
            true => {
                preserved.filter(|old| old.header.layout == layout).and_then(|old| old.into_writable(path))
            }
            false => Some(
                preserved
                    .ok_or_else(|| embank_api::Code::NotFound.error("there is no preserved file to read"))?,
            ),
        };
        let (file, layout, mark) = match preserved {
            Some(Preserved { file, header }) => (file, header.layout, header.ring),
            None => (file::create(path, layout.file_bytes(), spare_bytes)?, layout, None),
        };
        let disk = at(path, Disk::new(&file, layout, is_writable, tuning))?;
        let mut kept = None;
        if let Some(mark) = mark {
            let is_whole = |bytes: &mut [u8]| {
                disk.file.read_exact_at(bytes, BLOCK_BYTES).is_ok()
                    && fingerprint([&*bytes]) == mark.index_checksum
            };
            kept = Index::new(&layout, mark.salt)?
                .load(is_whole)
                .map(|index| (mark.salt, index, mark.head, mark.tail));
        }
        let errors = u64::from(mark.is_some() && kept.is_none());
        let salt = system::random();
        let (salt, index, head, tail) =
            kept.map_or_else(|| Index::new(&layout, salt).map(|index| (salt, index, 0, 0)), Ok)?;
        let mut ring = Ring::new(layout, spec.policy, salt, index, head, tail)?;
        (ring.frozen, ring.stats.errors) = (!is_writable, errors);
        let (changed, working, timer) = Default::default();
        Ok(Self { layout, file, is_writable, disk, ring: Mutex::new(ring), changed, working, timer })
    }

    pub fn path(&self) -> &str {
        &self.disk.path
    }

    pub fn stats(&self) -> CacheStats {
        let ring = self.ring.lock();
        CacheStats { rows: ring.index.len(), latency: self.timer.latency(), ..ring.stats }
    }

    /// Gives `found` the place and the row of each id that is here. The result is for [`Self::fill`].
    pub fn read(&self, workers: &Workers, ids: &[i64], mut found: impl FnMut(usize, &[f32])) -> u64 {
        let _timing = self.timer.start();
        let (version, salt, len) = {
            let ring = self.ring.lock();
            (ring.version, ring.salt, ring.record_len())
        };
        let (mut hits, mut failed) = (0, Vec::new());
        let mut check = |place: usize, position: u64, bytes: &[f32]| match record::read(salt, position, bytes)
        {
            Some((id, row)) if id == ids[place] => {
                hits += 1;
                found(place, row);
            }
            Some(_) => {}
            None => failed.push(position),
        };
        let (mut places, mut positions) = (Vec::new(), Vec::new());
        for first in (0..ids.len()).step_by(ROWS_PER_HOLD) {
            let mut ring = self.ring.lock();
            for place in first..ids.len().min(first + ROWS_PER_HOLD) {
                ids.get(place + 8).inspect(|&&ahead| ring.index.expect(ahead));
                let Some(position) = ring.find(ids[place]) else { continue };
                match ring.buffered(position) {
                    Some(bytes) => check(place, position, bytes),
                    None => {
                        places.push(place);
                        positions.push(position);
                    }
                }
            }
        }
        let records = self.disk.read_records(workers, &positions);
        for ((place, position), bytes) in places.into_iter().zip(positions).zip(records.chunks_exact(len)) {
            check(place, position, bytes);
        }
        let mut ring = self.ring.lock();
        // A record that was reclaimed during the read has only been overwritten.
        let first = ring.tail * self.layout.segment_rows();
        ring.stats.errors += failed.iter().filter(|&&position| position >= first).count() as u64;
        ring.stats.hits += hits;
        ring.stats.misses += ids.len() as u64 - hits;
        version
    }

    /// Takes rows that the store gave after [`Self::read`] missed them, unless it has changed since.
    /// What finds no room is left out, since lookups never wait.
    pub fn fill<'a>(&self, version: u64, rows: impl Iterator<Item = (i64, &'a [f32])>) {
        let mut rows = rows.peekable();
        while rows.peek().is_some() {
            let mut ring = self.ring.lock();
            if ring.version != version || ring.frozen {
                break;
            }
            rows.by_ref().take(ROWS_PER_HOLD).for_each(|(id, row)| ring.offer(id, row));
            self.changed.notify_all();
        }
    }

    /// Follows a change that the store has just taken. An id without a row is only forgotten.
    pub fn replace<'a>(&self, changes: impl Iterator<Item = (i64, Option<&'a [f32]>)> + Clone) {
        self.ring.lock().version += 1;
        // Deletes come first, since the rows may need their room.
        let deletes = changes.clone().filter(|change| change.1.is_none());
        let changes = deletes.chain(changes.filter(|change| change.1.is_some()));
        let (mut ahead, mut changes) = (changes.clone().skip(8), changes.peekable());
        let mut is_patient = true;
        while changes.peek().is_some() {
            let mut ring = self.ring.lock();
            for (id, row) in changes.by_ref().take(ROWS_PER_HOLD) {
                ahead.next().inspect(|(id, _)| ring.index.expect(*id));
                let Some(row) = row else {
                    ring.index.forget(id);
                    continue;
                };
                if is_patient && !ring.has_room() {
                    self.changed.notify_all();
                    let is_stuck = |ring: &mut Ring| !ring.has_room() && !ring.frozen;
                    is_patient = !self.changed.wait_while_for(&mut ring, is_stuck, PATIENCE).timed_out();
                }
                ring.offer(id, row);
            }
            self.changed.notify_all();
        }
    }

    /// Writes full segments and reclaims old ones, until [`Self::freeze`].
    pub fn run_writer(&self) {
        let Ok(mut buffer) = ring::segment_buffer(&self.layout) else { return self.freeze() };
        loop {
            let mut ring = self.ring.lock();
            self.changed.wait_while(&mut ring, |ring| {
                !ring.frozen && ring.to_write().is_none() && ring.to_reclaim().is_none()
            });
            if ring.frozen {
                return;
            }
            drop(ring);
            let _working = self.working.lock();
            if !self.write_segment() {
                self.reclaim_segment(&mut buffer);
            }
            self.changed.notify_all();
        }
    }

    /// Tells whether there was one. If the disk refuses it, its records will fail their checksums.
    fn write_segment(&self) -> bool {
        let Some((number, segment)) = self.ring.lock().to_write() else { return false };
        let written =
            self.disk.file.write_all_at(bytemuck::cast_slice(&segment), self.disk.segment_offset(number));
        drop(segment);
        let mut ring = self.ring.lock();
        ring.note_written();
        if let Err(error) = written {
            ring.stats.errors += 1;
            if ring.stats.errors.is_power_of_two() {
                tracing::warn!("the SSD cache loses rows, since its disk refuses them: {error}");
            }
        }
        true
    }

    fn reclaim_segment(&self, buffer: &mut [f32]) {
        let ring = self.ring.lock();
        let (Some(number), salt, len) = (ring.to_reclaim(), ring.salt, ring.record_len()) else { return };
        drop(ring);
        // What isn't read is from another segment, and fails its checksums.
        let _ =
            self.disk.file.read_exact_at(bytemuck::cast_slice_mut(buffer), self.disk.segment_offset(number));
        let rows = self.layout.segment_rows();
        let records = (number * rows..(number + 1) * rows).zip(buffer.chunks_exact(len));
        let records = Vec::from_iter(records.map(|(position, bytes)| record::read(salt, position, bytes)));
        self.ring.lock().reclaim(&records);
    }

    /// From now on it takes no rows, and still serves those that it has.
    pub fn freeze(&self) {
        self.ring.lock().frozen = true;
        self.changed.notify_all();
    }

    /// Freezes the tier, and writes what it has in RAM.
    pub fn preserve(&self) -> io::Result<RingMark> {
        self.freeze();
        let _working = self.working.lock();
        while self.write_segment() {}
        self.ring.lock().seal();
        self.write_segment();
        let ring = self.ring.lock();
        self.disk.file.write_all_at(ring.index.as_bytes(), BLOCK_BYTES)?;
        Ok(RingMark {
            salt: ring.salt,
            head: ring.head,
            tail: ring.tail,
            index_checksum: fingerprint([ring.index.as_bytes()]),
        })
    }
}
