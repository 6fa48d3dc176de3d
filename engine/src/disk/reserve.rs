//! Disk space that is set aside, so that a shard can start, and delete a checkpoint, on a full disk.

use std::fs::{File, OpenOptions};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use embank_api::{Code, Result};

/// A start writes two copies of RocksDB's list of files, which takes some 200 bytes a file.
const RESERVE_BYTES: u64 = 8 << 20;
const STEP_BYTES: u64 = 256 << 10;

#[derive(Clone)]
pub struct Reserve(pub(super) PathBuf);

impl Reserve {
    /// Runs `work`, and while the disk refuses it, again with more of the reserve freed. Only a
    /// part goes each time, since the shard's other threads want the space too.
    pub fn spend<T>(&self, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(&self.0);
        let Ok(file) = file else { return work() };
        let mut outcome = work();
        let mut freed = STEP_BYTES;
        while outcome.as_ref().is_err_and(|error| error.code == Code::Unavailable) {
            let held = length(&file);
            if held == 0 || file.set_len(held.saturating_sub(freed)).is_err() {
                break;
            }
            freed *= 2;
            outcome = work();
        }
        refill(&file);
        outcome
    }
}

fn length(file: &File) -> u64 {
    file.metadata().map_or(0, |metadata| metadata.len())
}

/// Takes as much as the disk gives.
#[allow(unsafe_code)]
fn refill(file: &File) {
    for start in (length(file)..RESERVE_BYTES).step_by(STEP_BYTES as usize) {
        // SAFETY: the descriptor is open, and the call touches none of our memory.
        if unsafe { libc::posix_fallocate(file.as_raw_fd(), start as i64, STEP_BYTES as i64) } != 0 {
            break;
        }
    }
}
