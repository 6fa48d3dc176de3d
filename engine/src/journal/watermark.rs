//! How far the journal is known to be synced, kept in a file of its own.
//!
//! It is written after each sync and before the writes are acknowledged, so it never says too
//! much, and it lets recovery tell damage to the last entries from a torn write. It isn't synced
//! itself, which would double the cost of a write: after a power loss it may lag.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::Path;

use embank_api::Result;

use super::entry::fingerprint;
use crate::durable::at;

const NAME: &str = "synced";

pub struct Watermark(File);

/// The number of a log file, and a length of it.
pub type Mark = (u64, u64);

fn encode((number, bytes): Mark) -> Vec<u8> {
    let mark = [number.to_le_bytes(), bytes.to_le_bytes()].concat();
    [&mark[..], &fingerprint([&mark[..]]).to_le_bytes()].concat()
}

impl Watermark {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(NAME);
        at(&path, OpenOptions::new().read(true).write(true).create(true).truncate(false).open(&path))
            .map(Self)
    }

    /// One that is missing or damaged says nothing.
    pub fn get(&self) -> Mark {
        let mut words = [0_u64; 3];
        let read = self.0.read_exact_at(bytemuck::bytes_of_mut(&mut words), 0);
        let mark = (words[0], words[1]);
        if read.is_ok() && bytemuck::bytes_of(&words) == encode(mark) { mark } else { (0, 0) }
    }

    /// The entries are durable whether or not this succeeds.
    pub fn set(&self, mark: Mark) {
        let _ = self.0.write_all_at(&encode(mark), 0);
    }
}
