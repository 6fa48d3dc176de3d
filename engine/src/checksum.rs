use crc_fast::{CrcAlgorithm, Digest};

/// CRC-64/NVME. It guards what is on disk, and tells a retry from another write with the same key.
pub fn fingerprint<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> u64 {
    let mut digest = Digest::new(CrcAlgorithm::Crc64Nvme);
    pieces.into_iter().for_each(|piece| digest.update(piece));
    digest.finalize()
}
