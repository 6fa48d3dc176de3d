//! Reads and writes the ring and the index by the quickest way that works here.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use embank_api::plan::{BLOCK_BYTES, SsdLayout};
use parking_lot::Mutex;

use super::uring::Uring;
use crate::slab::Slab;
use crate::{Tuning, Workers, system};

const SECTOR_BYTES: u64 = 512;
/// One thread keeps a disk busy for this many reads, and more threads share a larger batch.
const READS_PER_RING: usize = 4096;

pub struct Disk {
    /// Open for direct IO, where the filesystem allows it.
    pub file: File,
    layout: SsdLayout,
    alignment: u64,
    /// Those that aren't in use, or `None` where io_uring is refused.
    urings: Option<Mutex<Vec<Uring>>>,
    /// How it reads and why, in words.
    pub path: String,
}

impl Disk {
    pub fn new(file: &File, layout: SsdLayout, writable: bool, tuning: &Tuning) -> io::Result<Self> {
        let off = || io::Error::other("it is switched off");
        let direct = if tuning.direct_io { open_direct(file, writable) } else { Err(off()) };
        let (file, alignment, refusal) = match direct {
            Ok((file, alignment)) => (file, alignment, None),
            Err(error) => (file.try_clone()?, 1, Some(error)),
        };
        let mut disk = Self { file, layout, alignment, urings: None, path: String::new() };
        disk.path = match (refusal, if tuning.io_uring { Uring::new(disk.span()) } else { Err(off()) }) {
            // Reads of the page cache gain nothing from io_uring.
            (Some(error), _) => format!("through the page cache, since direct IO is refused: {error}"),
            (None, Err(error)) => format!("direct IO with threads, since io_uring is refused: {error}"),
            (None, Ok(uring)) => {
                disk.urings = Some(Mutex::new(vec![uring]));
                "direct IO with io_uring".into()
            }
        };
        Ok(disk)
    }

    /// The most bytes that reading one record takes.
    fn span(&self) -> usize {
        (self.layout.record_bytes + self.alignment - 1).next_multiple_of(self.alignment) as usize
    }

    pub fn segment_offset(&self, segment: u64) -> u64 {
        self.layout.segments_start() + segment % self.layout.segments() * self.layout.segment_bytes()
    }

    /// The aligned offset and length that cover a record, and where in those bytes it starts.
    fn cover(&self, position: u64) -> (u64, usize, usize) {
        let (rows, bytes) = (self.layout.segment_rows(), self.layout.record_bytes);
        let offset = self.segment_offset(position / rows) + position % rows * bytes;
        let skip = offset % self.alignment;
        (offset - skip, (skip + bytes).next_multiple_of(self.alignment) as usize, skip as usize)
    }

    /// Gives the records at these positions, by one read each. What can't be read is zeros.
    pub fn read_records(&self, workers: &Workers, positions: &[u64]) -> Vec<f32> {
        let bytes = self.layout.record_bytes as usize;
        let mut records = vec![0.0; positions.len() * bytes / size_of::<f32>()];
        let pool = &workers.reads;
        let part_len = match self.urings {
            Some(_) => positions.len().div_ceil(workers.compute.threads()).max(READS_PER_RING),
            None => positions.len().div_ceil(8 * pool.threads()).max(1),
        };
        let parts = positions
            .chunks(part_len)
            .zip(bytemuck::cast_slice_mut::<_, u8>(&mut records).chunks_mut(part_len * bytes));
        pool.map(parts, |(positions, records)| {
            let mut keep = |number: usize, read: &[u8]| {
                let skip = self.cover(positions[number]).2;
                read.get(skip..skip + bytes)
                    .inspect(|record| records[number * bytes..][..bytes].copy_from_slice(record));
            };
            let reads = positions.iter().map(|&position| (self.cover(position).0, self.cover(position).1));
            if self.read_at_once(reads.clone(), &mut keep).is_none() {
                self.read_in_turn(reads, keep);
            }
        });
        records
    }

    fn read_at_once(
        &self,
        reads: impl Iterator<Item = (u64, usize)>,
        done: impl FnMut(usize, &[u8]),
    ) -> Option<()> {
        let urings = self.urings.as_ref()?;
        let idle = urings.lock().pop();
        let mut uring = idle.or_else(|| Uring::new(self.span()).ok())?;
        uring.read(&self.file, reads, done).ok()?;
        urings.lock().push(uring);
        Some(())
    }

    fn read_in_turn(&self, reads: impl Iterator<Item = (u64, usize)>, mut done: impl FnMut(usize, &[u8])) {
        let mut buffer = vec![0_u8; self.span() + self.alignment as usize];
        let start = buffer.as_ptr().align_offset(self.alignment as usize);
        for (number, (offset, len)) in reads.enumerate() {
            let read = self.file.read_at(&mut buffer[start..start + len], offset).unwrap_or(0);
            done(number, &buffer[start..start + read]);
        }
    }
}

/// Also finds the least that the disk reads at once.
fn open_direct(file: &File, writable: bool) -> io::Result<(File, u64)> {
    let (file, mut buffer) = (
        system::reopen_direct(file, writable)?,
        Slab::<u8>::zeroed(2 * BLOCK_BYTES as usize).map_err(io::Error::other)?,
    );
    let mut attempt =
        |bytes: u64| file.read_at(&mut buffer[bytes as usize..][..bytes as usize], bytes).map(|_| bytes);
    let alignment = attempt(SECTOR_BYTES).or_else(|_| attempt(BLOCK_BYTES))?;
    Ok((file, alignment))
}
