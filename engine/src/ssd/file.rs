//! The cache file as a whole: its lock, its header, and the hot rows at its end.
//!
//! The header is blank while the file is in use. A clean stop writes it last, with the name of the
//! store's contents, and the file is believed only by a store with the same ones.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use embank_api::checkpoint::parse_versioned;
use embank_api::plan::{BLOCK_BYTES, SsdLayout};
use embank_api::spec::ByteSize;
use embank_api::{Code, Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::durable::{self, at};
use crate::system;

const MAGIC: &[u8; 8] = b"EMBANKSD";
const FORMAT: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    pub format: u32,
    pub contents: String,
    pub layout: SsdLayout,
    pub ring: Option<RingMark>,
    pub hot: HotRows,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RingMark {
    pub salt: u64,
    pub head: u64,
    pub tail: u64,
    pub index_checksum: u64,
}

/// Records of the GPU tier, then of the memory tier. Their positions count from zero.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct HotRows {
    pub salt: u64,
    pub gpu: u64,
    pub memory: u64,
}

impl Header {
    pub fn new(contents: String, layout: SsdLayout, ring: Option<RingMark>, hot: HotRows) -> Self {
        Self { format: FORMAT, contents, layout, ring, hot }
    }

    /// The magic, a CRC-32C of the rest, and JSON padded with spaces to a block.
    pub fn write(&self, file: &File) -> io::Result<()> {
        let mut json = serde_json::to_vec(self)?;
        json.resize(BLOCK_BYTES as usize - MAGIC.len() - size_of::<u32>(), b' ');
        file.sync_data()?;
        file.write_all_at(&[MAGIC, &crc_fast::crc32_iscsi(&json).to_le_bytes()[..], &json].concat(), 0)?;
        file.sync_data()
    }

    fn read(file: &File) -> Result<Self> {
        let mut block = [0; BLOCK_BYTES as usize];
        file.read_exact_at(&mut block, 0).or_code(Code::Corrupt, "reading its header")?;
        let rest =
            block.strip_prefix(MAGIC).ok_or_else(|| Code::Corrupt.error("no clean stop preserved it"))?;
        let (checksum, json) = rest.split_at(size_of::<u32>());
        ensure!(checksum == crc_fast::crc32_iscsi(json).to_le_bytes(), Corrupt, "its header is damaged");
        parse_versioned(json, FORMAT)
    }
}

/// A file that matches the store. Other readers may share it.
pub struct Preserved {
    pub file: File,
    pub header: Header,
}

impl Preserved {
    /// The error says why the file is of no use.
    pub fn open(path: &Path, contents: Option<&str>) -> Result<Self> {
        ensure!(path.exists(), NotFound, "there is none");
        let file = File::open(path).or_code(Code::Unavailable, "opening it")?;
        file.try_lock_shared().or_code(Code::Conflict, "another process writes it")?;
        let header = Header::read(&file)?;
        ensure!(Some(&*header.contents) == contents, Conflict, "it is of other rows than the store's");
        Ok(Self { file, header })
    }

    /// Takes the file for writing, unless others are reading it.
    pub fn into_writable(self, path: &Path) -> Option<Self> {
        drop(self.file);
        let file = OpenOptions::new().read(true).write(true).open(path).ok()?;
        file.try_lock().ok()?;
        Header::read(&file).ok().filter(|header| *header == self.header)?;
        blank_header(&file).and_then(|()| system::allocate(&file, self.header.layout.file_bytes())).ok()?;
        Some(Self { file, header: self.header })
    }
}

fn blank_header(file: &File) -> io::Result<()> {
    file.write_all_at(&[0; BLOCK_BYTES as usize], 0).and_then(|()| file.sync_data())
}

/// Makes a new file in the place of any other, whose readers keep theirs. It takes all of its space
/// now, and so can't fill the disk later. It leaves `spare` bytes free.
pub fn create(path: &Path, bytes: u64, spare: u64) -> Result<File> {
    let folder = path.parent().expect("the file is in a table's folder");
    durable::create_folder(folder)?;
    durable::remove(path)?;
    let (size, free) = at(folder, File::open(folder).and_then(|folder| system::volume_bytes(&folder)))?;
    // A filesystem in RAM may state no size.
    if size > 0 {
        let (place, wanted) = (folder.display(), ByteSize(bytes));
        ensure!(
            bytes <= size,
            InvalidConfig,
            "the file needs {wanted} bytes, but the volume of {place} has {size} in all"
        );
        let (needed, besides) =
            (bytes + spare, if spare > 0 { format!(" and the table {spare} more") } else { String::new() });
        ensure!(
            needed <= free,
            Unavailable,
            "the file needs {wanted} bytes{besides}, but the volume of {place} has {free} free"
        );
    }
    let file = at(path, OpenOptions::new().read(true).write(true).create_new(true).open(path))?;
    let ready = file.try_lock().map_err(io::Error::from).and_then(|()| system::allocate(&file, bytes));
    // Only a block that was written shows the alignment that direct reads need.
    let ready = ready.and_then(|()| blank_header(&file));
    at(path, ready).inspect_err(|_| drop(durable::remove(path)))?;
    Ok(file)
}
