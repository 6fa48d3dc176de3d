//! A snapshot is a folder that holds a closed RocksDB and a summary. The base and each local
//! checkpoint are snapshots, and share their large files by hard links.

use std::fs;
use std::path::{Path, PathBuf};

use embank_api::Result;
use embank_api::spec::RowLayout;
use serde::{Deserialize, Serialize};

use super::FORMAT;
use super::durable::{self, at};

const SUMMARY: &str = "embank.json";
/// A checkpoint's list of its other files.
pub const SEAL: &str = "contents.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct Summary {
    pub format: u32,
    pub layout: RowLayout,
    pub shard: u32,
    pub shards: u32,
    pub rows: u64,
}

impl Summary {
    pub fn read(snapshot: &Path) -> Result<Self> {
        durable::read_json(&snapshot.join(SUMMARY), FORMAT)
    }

    pub fn write(&self, snapshot: &Path) -> Result<()> {
        durable::write_json(&snapshot.join(SUMMARY), self)
    }
}

/// RocksDB never changes a table file, but may write to the small ones.
pub fn is_shared(name: &str) -> bool {
    name.ends_with(".sst")
}

fn files_of(snapshot: &Path) -> Result<Vec<(String, PathBuf)>> {
    Ok(durable::list(snapshot)?.into_iter().filter(|(name, _)| !name.starts_with(SEAL)).collect())
}

/// Makes `to` a copy of a snapshot, whole or absent.
pub fn link(from: &Path, to: &Path) -> Result<()> {
    let draft = to.with_added_extension("new");
    durable::remove(&draft)?;
    durable::create_folder(&draft)?;
    for (name, source) in files_of(from)? {
        let target = draft.join(&name);
        if is_shared(&name) {
            at(&target, fs::hard_link(source, &target))?;
        } else {
            at(&target, fs::copy(source, &target))?;
            durable::sync(&target)?;
        }
    }
    durable::sync(&draft)?;
    durable::rename(&draft, to)
}

/// Removes a snapshot, so that no crash leaves part of one under its name.
pub fn unlink(snapshot: &Path) -> Result<()> {
    let doomed = snapshot.with_added_extension("old");
    if snapshot.exists() {
        durable::remove(&doomed)?;
        durable::rename(snapshot, &doomed)?;
    }
    durable::remove(&doomed)
}

/// One shard's part of a checkpoint.
#[derive(Clone, Debug)]
pub struct LocalCheckpoint {
    pub rows: u64,
    pub bytes: u64,
    /// Names and paths.
    pub files: Vec<(String, PathBuf)>,
}

impl LocalCheckpoint {
    pub(super) fn read(snapshot: &Path) -> Result<Self> {
        let files = files_of(snapshot)?;
        let sizes = files.iter().map(|(_, path)| Ok(at(path, fs::metadata(path))?.len()));
        Ok(Self { rows: Summary::read(snapshot)?.rows, bytes: sizes.sum::<Result<_>>()?, files })
    }
}
