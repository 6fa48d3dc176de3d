//! Reads one file of the journal back.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use bytemuck::Zeroable;
use embank_api::{Result, ensure};

use super::entry::{HEADER_BYTES, Header, fingerprint};
use crate::durable::at;

/// Calls `apply` for each entry, and gives the length of the file's sound part.
///
/// A crash can tear only what wasn't synced, and none of that was acknowledged. So a bad entry ends
/// the journal, unless it is known to have been synced: that is damage. A later entry or file shows
/// that, and so does `synced`, a length that the file is known to have had on disk.
pub fn replay(
    path: &Path,
    is_last: bool,
    synced: u64,
    apply: &mut impl FnMut(&Header, &[u8]) -> Result<()>,
) -> Result<u64> {
    let file = at(path, File::open(path))?;
    let file_bytes = at(path, file.metadata())?.len();
    let mut reader = BufReader::with_capacity(1 << 16, file);
    let mut header = Header::zeroed();
    // Words, so that the arrays in a body are aligned.
    let mut buffer = Vec::<u64>::new();
    let mut offset = 0;
    while offset + HEADER_BYTES <= file_bytes {
        at(path, reader.read_exact(bytemuck::bytes_of_mut(&mut header)))?;
        if !header.is_valid_at(offset) || header.entry_bytes() > file_bytes - offset {
            break;
        }
        buffer.resize((header.entry_bytes() - HEADER_BYTES) as usize / size_of::<u64>(), 0);
        at(path, reader.read_exact(bytemuck::cast_slice_mut(&mut buffer)))?;
        let body = &bytemuck::cast_slice(&buffer)[..header.body_bytes as usize];
        if fingerprint([body]) != header.fingerprint {
            break;
        }
        apply(&header, body)?;
        offset += header.entry_bytes();
    }

    let mut was_synced = offset < synced || (!is_last && offset < file_bytes);
    at(path, reader.seek(SeekFrom::Start(offset)))?;
    for later in (offset / HEADER_BYTES..file_bytes / HEADER_BYTES).map(|block| block * HEADER_BYTES) {
        at(path, reader.read_exact(bytemuck::bytes_of_mut(&mut header)))?;
        was_synced |= header.is_valid_at(later) && header.synced > offset;
    }
    ensure!(
        !was_synced,
        Corrupt,
        "{} is damaged at byte {offset}, where it holds acknowledged writes; to give up the writes since the last cut, create an empty file named discard-journal beside the journal's folder",
        path.display()
    );
    Ok(offset)
}
