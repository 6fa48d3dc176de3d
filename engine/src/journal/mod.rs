//! The log of writes since the base. Each cut starts a new file, numbered like the base that it
//! will make, and recovery replays the files from the committed base's number on.

mod entry;
mod replay;
mod retry;
mod watermark;

use std::fs::{File, OpenOptions};
use std::io::{self, IoSlice, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use embank_api::wire::tensors::Encoded;
use embank_api::{Error, Result};
use parking_lot::Mutex;

use entry::HEADER_BYTES;
pub use entry::Header;
pub use retry::{Record, RetryKey, RetryKeys};
use watermark::Watermark;

use crate::durable::{self, at};
use crate::fail_point;

/// Of every file in the journal's folder.
const FORMAT: u32 = 1;
const FORMAT_FILE: &str = "format.json";

/// A place in the journal: bytes from the start of the oldest file that was open at start.
#[derive(Clone, Copy)]
pub struct Position(u64);

pub struct Journal {
    folder: PathBuf,
    tail: Mutex<Tail>,
    synced: AtomicU64,
    watermark: Watermark,
    /// Held during a sync, so writers that arrive meanwhile share the next one. After a failed
    /// sync the kernel may have dropped the pages, so the failure stays.
    sync_failure: Mutex<Option<Error>>,
}

struct Tail {
    file: Arc<File>,
    number: u64,
    /// The positions of the file's start, of the last cut and of the end.
    start: u64,
    last_cut: u64,
    end: u64,
    /// A failed append left bytes after the end.
    ragged: bool,
}

fn log_path(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("{number}.log"))
}

pub fn keys_path(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("{number}.keys"))
}

fn open_log(folder: &Path, number: u64) -> Result<File> {
    let path = log_path(folder, number);
    let file = at(&path, OpenOptions::new().create(true).append(true).open(&path))?;
    durable::sync(folder)?;
    Ok(file)
}

/// The files in the journal's folder, with the number that each name starts with.
fn numbered_files(folder: &Path) -> Result<impl Iterator<Item = (u64, PathBuf)>> {
    Ok(durable::list(folder)?
        .into_iter()
        .filter_map(|(name, path)| Some((name.split('.').next()?.parse().ok()?, path))))
}

fn last_number(folder: &Path, least: u64) -> Result<u64> {
    Ok(numbered_files(folder)?.map(|file| file.0).fold(least, u64::max))
}

impl Journal {
    pub fn create(folder: &Path, number: u64) -> Result<()> {
        durable::create_folder(folder)?;
        durable::write_json(&folder.join(FORMAT_FILE), &serde_json::json!({"format": FORMAT}))?;
        open_log(folder, number)?;
        RetryKeys::save(&keys_path(folder, number), &[])
    }

    pub fn check_format(folder: &Path) -> Result<()> {
        durable::read_json::<serde::de::IgnoredAny>(&folder.join(FORMAT_FILE), FORMAT).map(drop)
    }

    /// Starts an empty journal numbered above `base` and all that is in the folder, and gives the number.
    pub fn begin_after(folder: &Path, base: u64) -> Result<u64> {
        durable::create_folder(folder)?;
        let number = last_number(folder, base.max(Watermark::open(folder)?.get().0))? + 1;
        Self::create(folder, number).map(|()| number)
    }

    /// Replays the entries after base `base`, and gets ready to append after them.
    pub fn recover(
        folder: PathBuf,
        base: u64,
        mut apply: impl FnMut(&Header, &[u8]) -> Result<()>,
    ) -> Result<Self> {
        let watermark = Watermark::open(&folder)?;
        let (marked, marked_bytes) = watermark.get();
        let last = last_number(&folder, base.max(marked))?;
        let (mut start, mut end) = (0, 0);
        for number in base..=last {
            start = end;
            let synced = if number == marked { marked_bytes } else { 0 };
            end += replay::replay(&log_path(&folder, number), number == last, synced, &mut apply)?;
        }
        let file = open_log(&folder, last)?;
        // What a killed process wrote may be only in the page cache, and a retry will rely on it.
        at(&log_path(&folder, last), file.set_len(end - start).and_then(|()| file.sync_all()))?;
        watermark.set((last, end - start));
        let tail = Tail { file: Arc::new(file), number: last, start, last_cut: 0, end, ragged: false };
        let journal = Self {
            folder,
            tail: Mutex::new(tail),
            synced: end.into(),
            watermark,
            sync_failure: Mutex::new(None),
        };
        journal.drop_before(base)?;
        Ok(journal)
    }

    pub fn bytes_since_cut(&self) -> u64 {
        let tail = self.tail.lock();
        tail.end - tail.last_cut
    }

    pub fn end(&self) -> Position {
        Position(self.tail.lock().end)
    }

    /// After a failure the entry isn't in the journal.
    pub fn append(&self, header: Header, body: &Encoded) -> Result<()> {
        fail_point(format_args!("append to the journal"))?;
        let mut tail = self.tail.lock();
        let offset = tail.end - tail.start;
        let header = header.placed(offset, self.synced.load(Ordering::Acquire) - tail.start);
        let padding = [0; HEADER_BYTES as usize];
        let padding = &padding[..(header.entry_bytes() - HEADER_BYTES - header.body_bytes) as usize];
        let pieces = [bytemuck::bytes_of(&header)].into_iter().chain(body.pieces()).chain([padding]);
        let mut pieces: Vec<_> = pieces.map(IoSlice::new).collect();
        if let Err(error) = tail.trim_ragged().and_then(|()| write_all(&tail.file, &mut pieces)) {
            tail.ragged = true;
            let _ = tail.trim_ragged();
            return at(&log_path(&self.folder, tail.number), Err(error));
        }
        tail.end += header.entry_bytes();
        start_writeback(&tail.file, offset, header.entry_bytes());
        Ok(())
    }

    /// Returns once everything before `position` is durable.
    pub fn sync(&self, position: Position) -> Result<()> {
        let done = || self.synced.load(Ordering::Acquire) >= position.0;
        if done() {
            return Ok(());
        }
        let mut failure = self.sync_failure.lock();
        if failure.is_none() && !done() {
            let tail = self.tail.lock();
            let (file, number, start, end) = (tail.file.clone(), tail.number, tail.start, tail.end);
            drop(tail);
            match file.sync_data() {
                Ok(()) => {
                    self.watermark.set((number, end - start));
                    let before = self.synced.swap(end, Ordering::AcqRel);
                    drop_cached_pages(&file, before.saturating_sub(start)..end - start);
                }
                failed => *failure = at(&log_path(&self.folder, number), failed).err(),
            }
        }
        failure.clone().map_or(Ok(()), Err)
    }

    /// Starts the next file and gives its number. No append may run meanwhile.
    pub fn rotate(&self) -> Result<u64> {
        self.sync(self.end())?;
        let mut tail = self.tail.lock();
        // Only the last file may end in a torn entry.
        at(&self.folder, tail.trim_ragged().and_then(|()| tail.file.sync_all()))?;
        let number = tail.number + 1;
        let file = open_log(&self.folder, number).inspect_err(|_| {
            let _ = durable::remove(&log_path(&self.folder, number));
        })?;
        *tail = Tail {
            file: Arc::new(file),
            number,
            start: tail.end,
            last_cut: tail.end,
            end: tail.end,
            ragged: false,
        };
        Ok(number)
    }

    pub fn drop_before(&self, base: u64) -> Result<()> {
        numbered_files(&self.folder)?
            .filter(|file| file.0 < base)
            .try_for_each(|file| durable::remove(&file.1))
    }
}

impl Tail {
    fn trim_ragged(&mut self) -> io::Result<()> {
        if self.ragged {
            self.file.set_len(self.end - self.start)?;
            self.ragged = false;
        }
        Ok(())
    }
}

fn write_all(mut file: &File, mut pieces: &mut [IoSlice]) -> io::Result<()> {
    while !pieces.is_empty() {
        match file.write_vectored(pieces) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => IoSlice::advance_slices(&mut pieces, written),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Lets the disk take a large entry while the CPU applies it. The sync that follows reports errors.
#[allow(unsafe_code)]
fn start_writeback(file: &File, offset: u64, bytes: u64) {
    if bytes >= 64 << 10 {
        // SAFETY: the descriptor is open, and the call touches none of our memory.
        unsafe {
            libc::sync_file_range(file.as_raw_fd(), offset as i64, bytes as i64, libc::SYNC_FILE_RANGE_WRITE)
        };
    }
}

/// Only recovery reads the journal. Its pages would count against a container's memory, and reusing
/// them is quicker than taking new ones.
#[allow(unsafe_code)]
fn drop_cached_pages(file: &File, synced: std::ops::Range<u64>) {
    const STEP: u64 = 4 << 20;
    let (start, end) = (synced.start / STEP * STEP, synced.end / STEP * STEP);
    if start < end {
        // SAFETY: as above.
        unsafe {
            libc::posix_fadvise(
                file.as_raw_fd(),
                start as i64,
                (end - start) as i64,
                libc::POSIX_FADV_DONTNEED,
            )
        };
    }
}
